"""What the fine-tuning examples share: the command line and the training loop."""

import argparse
import re
import resource
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

IGNORED = -100  # The label of a token that does not count.
# An object's first key, or a first line that is an array of strings or of numbers.
_START_OF_JSON = re.compile(
    r'[\s[]*\{\s*"[^"\n]*"\s*:|\s*\[\s*("[^\n]*"|[\d\s.-]+,[\d\s,.-]+)\s*\] *$', re.M
)


def parser_for(name, description, model):
    parser = argparse.ArgumentParser(prog=f"python -m examples.{name}", description=description)
    parser.add_argument("text", type=Path, help="a text file in UTF-8")
    parser.add_argument("--model", default=model, help=f"a hub name or a folder; default: {model}")
    parser.add_argument("--stock", action="store_true", help="run on jax.nn, Flax and Optax")
    parser.add_argument("--tiny", action="store_true", help="a small random model; no download")
    parser.add_argument("--compare", action="store_true", help="first check against transformers")
    for option, default in {"steps": 10, "batch": 8, "length": 128, "seed": 0}.items():
        parser.add_argument(f"--{option}", type=int, default=default, help=f"default: {default}")
    return parser


def parse(parser, argv):
    """The checked arguments, and the text."""
    args = parser.parse_args(argv)
    if min(args.steps, args.batch, args.length) < 1:
        parser.error("--steps, --batch and --length must be at least 1")
    if args.tiny and args.compare:
        parser.error("--compare needs the pretrained model; leave out --tiny")
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    if not text.strip():
        parser.error(f"{args.text} is empty")
    return args, text


def holds_json(path, text):
    """Tells it by the file's name or its start, so that no model is trained on raw JSON."""
    has_suffix = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    return has_suffix or bool(_START_OF_JSON.match(text))


def compare_with_transformers(name, tokens, labels, loss):
    """`loss` is ours in float32, for predicting `labels` after `tokens`. -100 is no label."""
    import torch
    from transformers import AutoModelForCausalLM

    tokens, labels = (torch.tensor(each, dtype=torch.long) for each in (tokens, labels))
    with torch.no_grad():
        peer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        logits = peer(tokens).logits.flatten(0, 1)
        expected = torch.nn.functional.cross_entropy(logits, labels.flatten()).item()
    print(f"loss before training: {loss:.6f}; transformers: {expected:.6f}")
    if not abs(loss - expected) <= 1e-4:
        raise SystemExit("The two losses differ by more than 1e-4.")


def train(model, objective, batches, learning_rate, frozen=None, trained=nnx.Param):
    """`objective(model, frozen, batch)` gives a loss and a dict of metrics. Returns the losses.

    Only variables of the type `trained` change. A batch is split over as many devices as divide it.
    """
    rows = len(jax.tree.leaves(batches[0])[0])
    count = max(n for n in range(1, jax.device_count() + 1) if rows % n == 0)
    mesh = Mesh(jax.devices()[:count], "batch")
    whole, split = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ([], ["batch"]))
    optimizer = nnx.Optimizer(model, optax.adamw(learning_rate), wrt=trained)
    (graph, state), (frozen_graph, frozen) = nnx.split((model, optimizer)), nnx.split([frozen])

    def step(state, frozen, batch):
        (model, optimizer), (frozen,) = nnx.merge(graph, state), nnx.merge(frozen_graph, frozen)
        (loss, metrics), gradients = nnx.value_and_grad(
            objective, argnums=nnx.DiffState(0, trained), has_aux=True
        )(model, frozen, batch)
        optimizer.update(model, gradients)
        return {"loss": loss} | metrics, nnx.state((model, optimizer))

    state, frozen = jax.device_put((state, frozen), whole)
    with jax.set_mesh(mesh):
        jitted = jax.jit(
            step, in_shardings=(whole, whole, split), out_shardings=whole, donate_argnums=0
        )
        compiled = jitted.lower(state, frozen, batches[0]).compile()
    losses, seconds = [], []
    for batch in (bar := tqdm(batches, unit="step")):
        start = time.perf_counter()
        metrics, state = jax.block_until_ready(compiled(state, frozen, batch))
        seconds.append(time.perf_counter() - start)
        losses.append(float(metrics["loss"]))
        bar.set_postfix({name: f"{value:.4f}" for name, value in metrics.items()})
    nnx.update((model, optimizer), state)

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print("losses:", *(f"{loss:.5f}" for loss in losses))
    print(f"median step: {np.median(seconds):.2f} s on {count} x {mesh.devices[0].device_kind}")
    print(f"temporary memory: {compiled.memory_analysis().temp_size_in_bytes / 2**20:.0f} MiB")
    print(f"peak host memory: {peak / (2**20 if sys.platform == 'darwin' else 2**10):.0f} MiB")
    return losses
