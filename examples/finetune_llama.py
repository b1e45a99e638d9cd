"""Fine-tunes a Llama on a text: by next-token prediction, by preference, or into a smaller copy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxops
from examples import checkpoints, plumbing
from examples.llama import Config, Llama, pretrained

DPO_BETA = 0.1


def _logits(x, table):
    return (x @ table.T).astype(jnp.float32)


def sft(model, _, rows):
    """Predicts each next token."""
    (x, table), labels = model(rows[:, :-1]), rows[:, 1:]
    if model.config.stock:
        logits = _logits(x, table)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        return loss, {"accuracy": jnp.mean(logits.argmax(-1) == labels)}
    loss, stats = jaxops.linear_cross_entropy(x, table, labels, transposed=True, return_stats=True)
    return loss, {"accuracy": jnp.mean(stats.predictions == labels)}


def _continuation_log_probs(model, rows):
    """Of each row's second half, given its first."""
    (x, table), half = model(rows[:, :-1]), rows.shape[1] // 2
    x, labels = x[:, half - 1 :], rows[:, half:]
    if model.config.stock:
        return -optax.softmax_cross_entropy_with_integer_labels(_logits(x, table), labels).sum(-1)
    return jaxops.linear_log_probs(x, table, labels, transposed=True).sum(-1)


def dpo(model, reference, pairs):
    """Prefers a passage's true continuation, the first of its pair, to another passage's."""
    rows = pairs.reshape(-1, pairs.shape[-1])
    rewards = _continuation_log_probs(model, rows) - _continuation_log_probs(reference, rows)
    margins = DPO_BETA * (rewards[0::2] - rewards[1::2])
    return -jax.nn.log_sigmoid(margins).mean(), {"accuracy": jnp.mean(margins > 0)}


def distill(student, teacher, rows):
    """Matches the teacher's distribution. The accuracy is the student's, on the text."""
    head, teacher_head, labels = student(rows[:, :-1]), teacher(rows[:, :-1]), rows[:, 1:]
    if student.config.stock:
        log_q, log_p = (jax.nn.log_softmax(_logits(*each)) for each in (head, teacher_head))
        loss = optax.losses.kl_divergence_with_log_targets(log_q, log_p).mean()
        return loss, {"accuracy": jnp.mean(log_q.argmax(-1) == labels)}
    tied = {"transposed": True}
    loss = jaxops.linear_distillation_loss(*head, *teacher_head, teacher_transposed=True, **tied)
    _, stats = jaxops.linear_log_probs(
        *jax.lax.stop_gradient(head), labels, return_stats=True, **tied
    )
    return loss, {"accuracy": jnp.mean(stats.predictions == labels)}


OBJECTIVES = {"sft": (sft, 2e-5), "dpo": (dpo, 2e-6), "distill": (distill, 1e-4)}


def draw_batches(passages, objective, steps, batch, rng):
    chosen = np.stack([rng.choice(len(passages), batch, replace=False) for _ in range(steps)])
    if objective != "dpo":
        return passages[chosen]
    others = (chosen + rng.integers(1, len(passages), chosen.shape)) % len(passages)
    half = passages.shape[1] // 2
    spliced = np.concatenate([passages[chosen, :half], passages[others, half:]], -1)
    return np.stack([passages[chosen], spliced], 2)


def main(argv=None):
    parser = plumbing.parser_for("finetune_llama", __doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--objective", choices=OBJECTIVES, default="sft", help="default: sft")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    args, text = plumbing.parse(parser, argv)
    options = {"dtype": args.dtype, "stock": args.stock}
    if args.tiny:
        model, encode = Llama(Config(**options), nnx.Rngs(args.seed)), plumbing.encode_bytes
    else:
        checkpoint, encode = checkpoints.load(args.model)
        model = pretrained(checkpoint, **options)

    tokens, size = np.int32(encode(text)), args.length + 1
    needed = max(args.batch, 2 if args.objective == "dpo" else 1) * size
    if len(tokens) < needed:
        parser.error(
            f"{args.text} has {len(tokens)} tokens, and a batch needs {needed}. Give a longer "
            "text, or lower --batch or --length"
        )
    passages = tokens[: len(tokens) // size * size].reshape(-1, size)
    if args.compare:
        loss, _ = nnx.jit(sft)(model.copy(dtype="float32"), None, passages[: args.batch])
        plumbing.compare_with_transformers(args.model, passages[: args.batch], loss)

    frozen = None if args.objective == "sft" else model
    if frozen is not None:
        model = frozen.copy(every=2 if args.objective == "distill" else 1)
    rng = np.random.default_rng(args.seed)
    batches = draw_batches(passages, args.objective, args.steps, args.batch, rng)
    objective, learning_rate = OBJECTIVES[args.objective]
    return plumbing.train(model, objective, batches, learning_rate, frozen)


if __name__ == "__main__":
    main()
