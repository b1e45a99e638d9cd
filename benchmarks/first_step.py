"""Times the wait for a first step: tracing, lowering and compiling, each in a fresh process.

With --target h100 it uses that compiler, in bfloat16. Set JAXOPS_ATTENTION=cudnn for it.
"""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import time
from pathlib import Path
from types import SimpleNamespace

import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
import jaxops.linen
import jaxops.nnx
from benchmarks import command, speed
from benchmarks.offline.targets import TARGETS
from catalog import gpt, peers, samples
from catalog.operators import BY_NAME
from catalog.samples import Sample

RESULTS = {name: Path(__file__).with_name(f"first_step_{name}.json") for name in ("cpu", "h100")}
PHASES = ("trace", "lower", "compile")
LAYERS, BATCH, GPT = 24, 4, gpt.Config()
LINEN = {"stock": flax.linen, "jaxops": jaxops.linen}
NNX = {"stock": flax.nnx, "jaxops": jaxops.nnx}


def _core_operators(side):
    def of(name):
        return BY_NAME[name].ours if side == "jaxops" else BY_NAME[name].peers.baselines["stock"]

    return SimpleNamespace(**{name: of(name) for name in speed.CORE})


def mlp(side, dtype):
    """The three activations take turns, and dropout follows each."""
    core = _core_operators(side)
    activations = core.softplus, core.leaky_relu, core.hard_sigmoid

    def loss(layers, x, labels, key):
        keys = jax.random.split(key, LAYERS)
        for i, (kernel, bias) in enumerate(layers[:-1]):
            x = x @ kernel.astype(dtype) + bias.astype(dtype)
            x = core.dropout(activations[i % 3](x), keys[i])
        kernel, bias = layers[-1]
        return core.nll_loss(jax.nn.log_softmax(x @ kernel + bias), labels)

    layers = [(Sample((500, n)), Sample((n,))) for n in [500] * LAYERS + [10]]
    return loss, layers, Sample((256, 500), dtype), samples.labels((256,), 10), samples.KEY


def _language_model(apply, parameters, length):
    def loss(parameters, tokens, labels, key):
        logits = apply(parameters, tokens, key).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    tokens = samples.labels((BATCH, length), GPT.words)
    parameters = jax.tree.map(lambda a: Sample(a.shape, a.dtype, 0.02), parameters)
    return loss, parameters, tokens, tokens, samples.KEY


def linen_gpt(length, side, dtype):
    def apply(parameters, tokens, key):
        return gpt.in_linen(LINEN[side], GPT, dtype).apply(
            parameters, tokens, rngs={"dropout": key}
        )

    init = functools.partial(gpt.in_linen(flax.linen, GPT, dtype).init, jax.random.key(0))
    return _language_model(apply, jax.eval_shape(init, np.zeros((1, 3), np.int32)), length)


def nnx_gpt(length, side, dtype):
    nnx = NNX[side]
    graph, parameters = nnx.split(nnx.eval_shape(lambda: gpt.in_nnx(nnx, GPT, dtype)))

    def apply(parameters, tokens, key):
        return nnx.merge(graph, parameters)(tokens, nnx.Rngs(dropout=jax.random.wrap_key_data(key)))

    return _language_model(apply, parameters, length)


def head(side, dtype):
    loss = jaxops.linear_cross_entropy if side == "jaxops" else peers.HEAD.baselines["stock"]
    inputs, (labels,) = peers.HEAD.arguments((4096, GPT.width, GPT.words), dtype)
    return lambda inputs, labels: loss(*inputs, labels), inputs, labels


def _phases(build, target, side):
    """Returns the seconds of each phase, for a value and its gradient."""
    placed, options, context = None, None, contextlib.nullcontext()
    if target != "cpu":
        placed = jax.NamedSharding(TARGETS[target].mesh(d=1), jax.P())
        options, context = TARGETS[target].options, TARGETS[target].as_if_present()
    loss, *arguments = build(side, "float32" if target == "cpu" else "bfloat16")
    arguments = samples.abstract(arguments, lambda _: placed)
    jax.jit(jnp.sin).lower(samples.abstract(Sample((3,)), lambda _: placed)).compile(options)
    times = [time.perf_counter()]

    def noted(result):
        times.append(time.perf_counter())
        return result

    with context:
        traced = noted(jax.jit(jax.value_and_grad(loss)).trace(*arguments))
        noted(noted(traced.lower()).compile(options))
    return {f"{phase}_seconds": s for phase, s in zip(PHASES, np.diff(times), strict=True)} | {
        "seconds": times[-1] - times[0]
    }


def eager_init(side):
    model = gpt.in_linen(LINEN[side], GPT._replace(words=1000), jnp.float32)
    return functools.partial(model.init, jax.random.key(0), jnp.zeros((1, 128), np.int32))


def eager_call(name, side):
    inputs, constants = BY_NAME[name].peers.arguments((256, 500), "float32")
    function = getattr(_core_operators(side), name)
    return functools.partial(function, *samples.drawn([*inputs, *constants]))


def _first_call(build, _, side):
    call = build(side)
    jax.jit(jnp.sin)(np.zeros(3)).block_until_ready()  # The backend starts for both sides alike.
    start = time.perf_counter()
    jax.block_until_ready(call())
    return {"seconds": time.perf_counter() - start}


def _race(timer, build, target, rounds, names):
    """The sides take turns, and each keeps its quickest round."""
    found = {"jaxops": [], "stock": []}
    spawn = multiprocessing.get_context("spawn")
    for side in list(found) * rounds:
        with concurrent.futures.ProcessPoolExecutor(1, spawn) as process:
            found[side].append(process.submit(timer, build, target, side).result())
    return {names[0]: {side: min(runs, key=command.seconds) for side, runs in found.items()}}


def workloads(target, rounds):
    works = {"An MLP with the core operators": (_phases, mlp)}
    for length in (128, 1024):
        for flavor, build in (("Linen", linen_gpt), ("NNX", nnx_gpt)):
            works[f"A GPT in {flavor}, {length:,} tokens"] = (
                _phases,
                functools.partial(build, length),
            )
    works["A fused head"] = _phases, head
    if target == "cpu":
        works["An eager `init` of the Linen GPT"] = _first_call, eager_init
        for name in speed.CORE:
            works[f"An eager `{name}`"] = _first_call, functools.partial(eager_call, name)
    return [([n], functools.partial(_race, *work, target, rounds)) for n, work in works.items()]


def main():
    parser = command.parser_for("first_step", __doc__)
    parser.add_argument("--target", choices=RESULTS, default="cpu")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")  # The H100's plugin would look for a device.
    command.run(
        parser, args, workloads(args.target, args.rounds), speed.machine(), RESULTS[args.target]
    )


if __name__ == "__main__":
    main()
