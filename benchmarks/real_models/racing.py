"""Turns a model that is written once into a race of its three forms."""

import flax.linen
import jax

import jaxops.linen
from benchmarks.fine_tuning import trips_for
from benchmarks.work import Work
from catalog import samples
from catalog.samples import Sample


def race(name, build, data, has_port=True):
    """`build(nn, ported)` gives a Linen module that returns the loss of `data`."""

    def loss_of(nn, ported):
        def loss(variables, key, *data):
            return build(nn, ported).apply(variables, *data, rngs={"dropout": key})

        return loss

    def initial(*data):
        return build(flax.linen, False).init(jax.random.key(0), *data)

    shapes = jax.eval_shape(initial, *samples.abstract(data))
    leaves, tree = jax.tree.flatten(shapes)
    variables = tree.unflatten(Sample(a.shape, a.dtype, 0.02, i) for i, a in enumerate(leaves))
    ours = {f"model {name}, one import": loss_of(jaxops.linen, False)}
    if has_port:
        ours[f"model {name}, ported"] = loss_of(jaxops.linen, True)
    every_token_counts = trips_for(data[0].shape[0] * data[0].shape[1], 1)
    stock = {"stock": loss_of(flax.linen, False)}
    return Work(ours, stock, [variables], [samples.KEY, *data], stated=every_token_counts)
