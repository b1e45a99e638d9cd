"""Modules that hold arrays as settings. `stored/settings-*` are these, as releases saved them."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops.linen
import jaxops.nnx
from catalog import definitions

X, LABELS = np.linspace(0.1, 0.9, 24, dtype="f").reshape(6, 4), np.arange(6) % 3
WHERE, WEIGHTS = np.arange(4) < 3, np.float32([1, 2, 3, 4])


def modules(flavor, factor=1):
    """With another `factor`, all their arrays differ."""
    weights, where = jnp.asarray(WEIGHTS**factor), jnp.asarray(WHERE | (factor != 1))
    head = {"kernel_init": jax.nn.initializers.ones, "where": where, "class_weights": weights}
    is_nnx = flavor is jaxops.nnx
    head |= {"rngs": flavor.Rngs(0)} if is_nnx else {}
    return {
        "nll": flavor.NLLLoss(class_weights=np.asarray(weights)),
        "entropy": flavor.CrossEntropyLoss(where=where, class_weights=weights, z_loss=weights[1]),
        "head": flavor.LinearCrossEntropy(*[4] * (1 + is_nnx), **head),
        "leaky": flavor.LeakyReLU(weights),
    }


ARGUMENTS = dict.fromkeys(["nll", "entropy", "head"], (X, LABELS)) | {"leaky": (-X,)}
EXPECTED = {
    "nll": definitions.nll_loss(X, LABELS, class_weights=WEIGHTS),
    "entropy": definitions.cross_entropy(X, LABELS, class_weights=WEIGHTS, where=WHERE, z_loss=2),
    "head": np.log(3),
    "leaky": -X * WEIGHTS,
}
