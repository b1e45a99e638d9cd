"""The Llama example's loss at the sizes of SmolLM2-135M, with and without `--stock`."""

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.work import Work
from catalog import samples
from catalog.samples import Sample
from examples import chats, finetune_llama, llama

SIZES = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
SIZES |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}


def _split(stock):
    config = llama.Config(**SIZES, dtype="float32", stock=stock)
    return nnx.split(nnx.eval_shape(lambda: llama.Llama(config, nnx.Rngs(0))))


def step(length=2048):
    """One row of random tokens, whose second half counts, and random weights."""

    def loss(stock):
        graph, state = _split(stock)

        def of_leaves(leaves, tokens, segment_ids):
            model = nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), leaves))
            labels = jnp.where(jnp.arange(length) < length // 2, chats.IGNORED, tokens[:, 1:])
            return finetune_llama.sft(model, None, chats.Rows(tokens[:, :-1], labels, segment_ids))

        return lambda *arguments: of_leaves(*arguments)[0]

    weights = jax.tree.leaves(_split(False)[1])
    return Work(
        {f"example SmolLM2-135M, {length} tokens, half counted": loss(False)},
        {"stock": loss(True)},
        [[Sample(w.shape, "float32", 0.04, seed) for seed, w in enumerate(weights)]],
        [samples.labels((1, length + 1), SIZES["vocab_size"]), samples.labels((1, length), 1)],
    )
