"""Fine-tunes a Llama: on a text or on chats, by preference, or into a smaller copy."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxops
from examples import chats, checkpoints, llama_files, plumbing, tokenizing
from examples.llama import Config, Llama

DPO_BETA = 0.1
MOST_NEW_TOKENS = 48


def sft(model, _, rows):
    """Predicts each label. Prompts and padding are ignored, and our head skips them."""
    head, labels = model(rows.tokens, rows.segment_ids), rows.labels
    counts = labels != chats.IGNORED
    if model.config.stock:
        logits = head.logits()
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
        loss, predictions = losses.mean(where=counts), logits.argmax(-1)
    else:
        ignored = None if rows.segment_ids is None else chats.IGNORED
        loss, stats = jaxops.linear_cross_entropy(
            head.x, head.table, labels, ignore_index=ignored, return_stats=True, **head.options
        )
        predictions = stats.predictions
    return loss, {"accuracy": jnp.mean(predictions == labels, where=counts)}


def _continuation_log_probs(model, rows):
    """Of each row's second half, given its first."""
    head, half = model(rows[:, :-1]), rows.shape[1] // 2
    head, labels = head._replace(x=head.x[:, half - 1 :]), rows[:, half:]
    if model.config.stock:
        return -optax.softmax_cross_entropy_with_integer_labels(head.logits(), labels).sum(-1)
    return jaxops.linear_log_probs(head.x, head.table, labels, **head.options).sum(-1)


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
        log_q, log_p = (jax.nn.log_softmax(each.logits()) for each in (head, teacher_head))
        loss = optax.losses.kl_divergence_with_log_targets(log_q, log_p).mean()
        return loss, {"accuracy": jnp.mean(log_q.argmax(-1) == labels)}
    loss = jaxops.linear_distillation_loss(
        *head, *teacher_head, teacher_transposed=True, **head.options
    )
    head = jax.lax.stop_gradient(head)
    _, stats = jaxops.linear_log_probs(*head, labels, return_stats=True, **head.options)
    return loss, {"accuracy": jnp.mean(stats.predictions == labels)}


OBJECTIVES = {"sft": (sft, 2e-5), "dpo": (dpo, 2e-6), "distill": (distill, 1e-4)}


def _chosen(count, args, rng):
    return np.stack([rng.choice(count, args.batch, replace=False) for _ in range(args.steps)])


def text_batches(text, tokenizer, args, rng):
    """For `dpo` they hold pairs of passages, and otherwise passages."""
    tokens, size = np.int32(tokenizer.encode(text)), args.length + 1
    needed = max(args.batch, 2 if args.objective == "dpo" else 1) * size
    if len(tokens) < needed:
        raise ValueError(
            f"it has {len(tokens)} tokens, and a batch needs {needed}. Give a longer text, or "
            "lower --batch or --length"
        )
    passages = tokens[: len(tokens) // size * size].reshape(-1, size)
    chosen = _chosen(len(passages), args, rng)
    if args.objective != "dpo":
        return list(passages[chosen])
    others = (chosen + rng.integers(1, len(passages), chosen.shape)) % len(passages)
    spliced = np.concatenate([passages[chosen, : size // 2], passages[others, size // 2 :]], -1)
    return list(np.stack([passages[chosen], spliced], 2))


def chat_batches(text, tokenizer, args, rng):
    tokenizer.prepare_for_chats()
    rows = chats.packed(chats.read(text, tokenizer, args.length, args.ignore_field), args.length)
    if (count := len(rows.tokens)) < args.batch:
        raise ValueError(f"its chats fill {count} rows. Give more, or lower --batch or --length")
    return [chats.Rows(*(each[batch] for each in rows)) for batch in _chosen(count, args, rng)]


def _shifted(passages):
    passages = passages.reshape(-1, passages.shape[-1])
    return chats.Rows(passages[:, :-1], passages[:, 1:])


def _parse(argv):
    """The parser, the checked arguments, the text, and whether that holds chats."""
    parser = plumbing.parser_for("finetune_llama", __doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--objective", choices=OBJECTIVES, default="sft", help="default: sft")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train only adapters of this rank")
    parser.add_argument(
        "--learning-rate", type=float, help="default: by objective; more for --lora"
    )
    parser.add_argument("--prompt", help="generate from this before and after training")
    parser.add_argument("--output", type=Path, metavar="DIR", help="save the model in this folder")
    parser.add_argument(
        "--ignore-field", action="append", default=[], metavar="NAME", help="of the chats"
    )
    parser.epilog = "With sft, a file of JSON holds chats: one on each line, or an array of them."
    args, text = plumbing.parse(parser, argv)
    has_chats = plumbing.holds_json(args.text, text)
    faults = {
        "--lora must be at least 1": args.lora is not None and args.lora < 1,
        "--learning-rate must be a finite number, and at least 0": (
            not 0 <= (args.learning_rate or 0) < np.inf
        ),
        "--prompt is empty": args.prompt == "",
        "--output needs a pretrained model; leave out --tiny": args.output and args.tiny,
        f"{args.text} holds JSON, which only sft reads, as chats": has_chats
        and args.objective != "sft",
    }
    for message in filter(faults.get, faults):
        parser.error(message)
    if args.output:
        try:
            args.output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"cannot make the folder for --output: {error}")
    return parser, args, text, has_chats


def _generated(model, tokenizer, prompt, is_chat):
    if is_chat:
        ids, _ = tokenizer.with_spans(tokenizer.render([{"role": "user", "content": prompt}], True))
    else:
        ids = tokenizer.encode(prompt)
    text = tokenizer.decode(model.generate(ids, MOST_NEW_TOKENS, tokenizer.end_of_text))
    return text.partition(tokenizing.END_OF_TURN)[0]


def main(argv=None):
    parser, args, text, has_chats = _parse(argv)
    options = {"dtype": args.dtype, "stock": args.stock}
    if args.tiny:
        model, tokenizer = Llama(Config(**options), nnx.Rngs(args.seed)), tokenizing.Bytes()
    else:
        checkpoint = checkpoints.load(args.model)
        model = llama_files.pretrained(checkpoint, **options)
        tokenizer = tokenizing.Pretrained(args.model)

    try:
        draw = chat_batches if has_chats else text_batches
        batches = draw(text, tokenizer, args, np.random.default_rng(args.seed))
    except ValueError as error:
        parser.error(f"{args.text}: {error}")
    if args.compare:
        rows = batches[0] if has_chats else _shifted(batches[0])
        loss, _ = nnx.jit(sft)(model.copy(dtype="float32"), None, rows)
        tokens, labels, _ = chats.unpacked(rows) if has_chats else rows
        plumbing.compare_with_transformers(args.model, tokens, labels, loss)
    if args.objective == "sft" and not has_chats:
        batches = list(map(_shifted, batches))

    frozen = None if args.objective == "sft" else model
    if frozen is not None:
        model = frozen.copy(every=2 if args.objective == "distill" else 1)
    (objective, learning_rate), trained = OBJECTIVES[args.objective], nnx.Param
    if args.lora:
        model.add_adapters(args.lora, nnx.Rngs(args.seed))
        learning_rate, trained = 10 * learning_rate, nnx.LoRAParam
    learning_rate = learning_rate if args.learning_rate is None else args.learning_rate
    if args.prompt:
        print(f"before training: {_generated(model, tokenizer, args.prompt, has_chats)!r}")
    losses = plumbing.train(model, objective, batches, learning_rate, frozen, trained)
    if args.prompt:
        print(f"after training: {_generated(model, tokenizer, args.prompt, has_chats)!r}")
    if args.output:
        configs = checkpoint.config, checkpoints.generation_config(args.model)
        stop = tokenizer.end_of_text if has_chats else None
        llama_files.save(
            args.output, model, *(checkpoints.with_stop_token(c, stop) for c in configs)
        )
        tokenizer.save(args.output)
        print(f"saved the model in {args.output}")
    return losses


if __name__ == "__main__":
    main()
