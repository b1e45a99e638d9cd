"""Runs attention's two passes on cuDNN's kernels, which it reaches through `jax.nn`."""

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning

from jaxops._attention.operands import (
    Attended,
    CudnnCall,
    Differentiable,
    Method,
    Operands,
    Rules,
    like_query,
    numbers_along,
)
from jaxops._base.arrays import cast
from jaxops._base.types import Function, Tree

# A letter for each axis after the batch. Of these, only the key heads, `k`, are ever split.
_QUERY, _KEY, _LOGSUMEXP = "tkgh", "skoh", "kgto"
_ABOVE_ANY_SCORE = 2.0**30


def rules_for_mask(rules: Rules, call: CudnnCall) -> Rules:
    """Returns the rules that the kernel's own causal flag leaves to a mask."""
    return rules._replace(last=None) if call.is_causal else rules


def fused_attention(
    query: Array, key: Array, value: Array, mask: Array | None, call: CudnnCall
) -> Array:
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        mask=mask,
        scale=call.scale,
        is_causal=call.is_causal,
        implementation="cudnn",
    )


def _linearized(
    call: CudnnCall, query: Array, key: Array, value: Array, mask: Array | None
) -> tuple[Array, Array, Tree]:
    """Returns the kernel's result, the logsumexp that it saves, and its pullback."""
    batch = query.shape[:-4]
    if mask is not None:
        if math.prod(mask.shape[:-4]) > 1:
            mask = jnp.broadcast_to(mask, (*batch, *mask.shape[-4:]))
        mask = mask.reshape(-1, math.prod(mask.shape[-4:-2]), *mask.shape[-2:])
    flat = (x.reshape(math.prod(batch), x.shape[-4], -1, x.shape[-1]) for x in (query, key, value))
    result, pull = jax.vjp(lambda q, k, v: fused_attention(q, k, v, mask, call), *flat)
    # JAX returns the logsumexp only in half precision, but its pullback holds it in float32.
    (logsumexp,) = (leaf for leaf in jax.tree.leaves(pull) if leaf.dtype == np.float32)
    if logsumexp.shape != (result.shape[0], result.shape[2], result.shape[1]):
        raise NotImplementedError(f"cuDNN saves a float32 array of shape {logsumexp.shape}.")
    return result, logsumexp, pull


def _forward_on_shard(
    call: CudnnCall, query: Array, key: Array, value: Array, mask: Array | None = None
) -> tuple[Array, Array]:
    result, logsumexp, _ = _linearized(call, query, key, value, mask)
    return result.reshape(query.shape), logsumexp.reshape(
        *Differentiable(query, key, value, None).scores_shape[:-1], 1
    )


def _backward_on_shard(
    call: CudnnCall,
    query: Array,
    key: Array,
    value: Array,
    result: Array,
    logsumexp: Array,
    g: Array,
    mask: Array | None = None,
) -> tuple[Array, Array, Array]:
    """Builds the pullback around the saved arrays, so that no forward kernel runs again."""
    again, its_logsumexp, pull = _linearized(call, query, key, value, mask)
    saved: Any = {id(again): result, id(its_logsumexp): logsumexp}
    pull = jax.tree.map(lambda leaf: saved.get(id(leaf), leaf).reshape(leaf.shape), pull)
    d_query, d_key, d_value = pull(g.reshape(again.shape))
    return d_query.reshape(query.shape), d_key.reshape(key.shape), d_value.reshape(value.shape)


def _on_shards(
    f: Function,
    arrays: list[Array],
    mask: Array | None,
    axes: Sequence[Sequence[str]],
    results: Sequence[Sequence[str]],
) -> Sequence[Array]:
    """Calls `f` on each device's sequences and heads. JAX alone would give each the whole mask."""
    batch = string.ascii_uppercase[: arrays[0].ndim - 4]
    axes, results = ([[*batch, *its] for its in each] for each in (axes, results))
    if mask is not None:
        # An axis along which the mask broadcasts gets a name of its own.
        lanes = [a if n > 1 else f"one_{a}" for a, n in zip(batch + "kg", mask.shape, strict=False)]
        arrays, axes = [*arrays, mask], [*axes, [*lanes, "t", "s"]]
    splittable = [*batch, "k"]

    def on_shard(*arrays: Array) -> Sequence[Array]:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return f(*arrays)

    def partition(
        mesh: jax.sharding.Mesh, shapes: Sequence[jax.ShapeDtypeStruct], _: object
    ) -> tuple[object, ...]:
        pairs = zip(axes[0], shapes[0].sharding.spec, strict=False)
        split = {axis: name for axis, name in pairs if axis in splittable}

        def shardings(each: Sequence[Sequence[str]]) -> tuple[jax.NamedSharding, ...]:
            return tuple(jax.NamedSharding(mesh, jax.P(*map(split.get, its))) for its in each)

        return mesh, on_shard, shardings(results), shardings(axes)

    partitioned = custom_partitioning(lambda *arrays: f(*arrays))
    partitioned.def_partition(
        partition,
        sharding_rule=" -> ".join(", ".join(map(" ".join, each)) for each in (axes, results)),
        need_replication_factors=tuple(
            dict.fromkeys(a for its in axes for a in its if a not in splittable)
        ),
    )
    return partitioned(*arrays)


def _mask_of(operands: Operands, call: CudnnCall) -> Array | None:
    shape = operands.inputs.scores_shape
    mask = rules_for_mask(operands.rules, call).allow(numbers_along(shape, -1))
    return None if mask is None else jnp.broadcast_to(mask, (*mask.shape[:-2], *shape[-2:]))


def forward(operands: Operands, method: Method) -> Attended:
    assert method.cudnn is not None
    mask, inputs = _mask_of(operands, method.cudnn), operands.without_padding().inputs
    kernel = functools.partial(_forward_on_shard, method.cudnn)
    result, peak = _on_shards(
        kernel, [*inputs[:3]], mask, [_QUERY, _KEY, _KEY], [_QUERY, _LOGSUMEXP]
    )
    total = jnp.ones_like(peak)
    if mask is not None:
        # The kernel hides a key by a finite bias, so a query without a key needs our care.
        allowed = jnp.asarray(operands.rules.allow(numbers_along(mask.shape, -1)))
        sees = jnp.any(allowed, -1, keepdims=True)
        result = jnp.where(like_query(sees), result, 0)
        peak, total = jnp.where(sees, peak, -jnp.inf), jnp.where(sees, total, 0)
    return Attended(cast(result, np.float32), peak, total)


def backward(
    operands: Operands,
    attended: Attended,
    cotangents: tuple[Array, Array | None],
    wanted: Differentiable,
    method: Method,
) -> Differentiable:
    assert method.cudnn is not None
    mask, inputs = _mask_of(operands, method.cudnn), operands.without_padding().inputs
    result, g = (cast(x, inputs.query.dtype) for x in (attended.result, cotangents[0]))
    logsumexp = attended.peak + jnp.log(attended.total)
    if mask is not None:
        sees = attended.total != 0
        g, logsumexp = (
            jnp.where(like_query(sees), g, 0),
            jnp.where(sees, logsumexp, _ABOVE_ANY_SCORE),
        )
    gradients = _on_shards(
        functools.partial(_backward_on_shard, method.cudnn),
        [*inputs[:3], result, logsumexp, g],
        mask,
        [_QUERY, _KEY, _KEY, _QUERY, _LOGSUMEXP, _QUERY],
        [_QUERY, _KEY, _KEY],
    )
    pairs = zip(gradients, wanted, strict=False)
    d_query, d_key, d_value = (cast(d, np.float32) if flag else None for d, flag in pairs)
    return Differentiable(d_query, d_key, d_value, None)
