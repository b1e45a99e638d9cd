"""The forward and the backward pass, tile by tile. With one tile, they are attention's definition.

With `p` the softmax of a query's scores `z`, `g` its result's cotangent and `y` its result:

    y = sum(p * value)        dz = p * (g . value - g . y)        d_value = p * g

The forward pass keeps a running maximum, and rescales its sums when that rises. The backward pass
recomputes the scores. Dropout multiplies `p` in `y` and `d_value`, and so `g . value` in `dz`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._attention.operands import Attended, AttentionInputs, Method, Operands
from jaxops._attention.tiles import KEY_COLUMNS, KEYS, QUERIES, SCORES, AxisOrder, Tile, TileLoop
from jaxops._base.arrays import (
    at_least,
    cast,
    in_float16,
    largest_finite,
    only_where,
    row_peak,
    row_sum,
)
from jaxops._base.checks import nan_unless
from jaxops._base.opaque import computed_once, in_order
from jaxops._base.sharding import vary_like
from jaxops._base.trees import all_present
from jaxops._base.types import Shape
from jaxops._math.denominators import centred
from jaxops._math.logits import capped
from jaxops._math.special import exp_nonpositive


class _Scores:
    """The scores of one tile, and what their gradient needs."""

    def __init__(
        self,
        operands: Operands,
        method: Method,
        loop: TileLoop,
        tile: Tile,
        query: Array,
        clears_key: bool,
    ) -> None:
        inputs, self._method, self._wide = operands.inputs, method, operands.inputs.scale.dtype
        small = inputs.scale, inputs.softcap, inputs.bias, operands.rules, operands.dropout
        scale, softcap, bias, rules, self._dropout = jax.tree.map(tile.take, small)
        self._tile, self._exists, self._keys = tile, rules.key_exists, tile.positions(-1)
        # To scale the queries is cheaper, but in half precision it would round them.
        is_wide = method.dtype == self._wide
        self._in_columns = loop.key_layout == KEY_COLUMNS
        key = self.take(loop.keys_and_values[0], loop.key_layout, clears_key)
        z = self.dot_keys(query * scale if is_wide else query, key)
        z, self._softcap = z if is_wide else z * scale, softcap
        if softcap is not None:
            self._uncapped = at_least(z, jnp.finfo(z.dtype).min)  # Or `-inf` would hide its key.
            z = capped(self._uncapped, softcap)
        z = z if bias is None else z + cast(bias, self._wide)
        visible = all_present(rules.allow(self._keys), tile.after_overlap(-1))
        self.z = only_where(z, visible, -jnp.inf)
        self._allowed = rules.allow(self._keys, bias)
        self._is_product = is_wide and softcap is None and bias is None

    def take(self, x: Array, layout: AxisOrder = KEYS, clears: bool = True) -> Array:
        """Takes this tile's keys or values. It `clears` those that do not exist."""
        exists = self._exists if clears else None
        exists = exists.mT if exists is not None and layout == KEYS else exists
        return only_where(self._tile.take(x, layout), exists, 0)[..., 0, :, :]

    def dot_keys(self, rows: Array, keys: Array) -> Array:
        """Multiplies each query's row with each of the keys or values, in the loop's layout."""
        return self.product("gth,hs->gts" if self._in_columns else "gth,sh->gts", rows, keys)

    def sum_per_key(self, columns: Array, weights: Array) -> Array:
        """Returns each key's weighted sum of the queries' columns, in the loop's layout."""
        sums = computed_once(self.product("hgt,gts->hs", columns, weights))[..., None, :, :]
        return sums if self._in_columns else sums.mT

    def product(self, axes: str, a: Array, b: Array) -> Array:
        axes = "..." + axes.replace(",", ",...").replace(">", ">...")
        a, b = (cast(x, self._method.dtype) for x in (a, b))
        precision = self._method.precision
        return jnp.einsum(axes, a, b, precision=precision, preferred_element_type=self._wide)

    @property
    def sees(self) -> Array | bool:
        """Tells which queries see a key here."""
        if self._allowed is None or self.z.shape[-1] == 0:
            return self.z.shape[-1] != 0
        return jnp.any(self._allowed, -1, keepdims=True)

    def exponentials(self, peak: Array) -> Array:
        # Arithmetic after the product may be done twice, and rounded differently each time.
        info = jnp.finfo(self._wide)
        rounding = jnp.where(peak > -info.max / 2, info.eps * jnp.abs(peak), 0)
        slack = None if self._is_product else rounding
        return exp_nonpositive(centred(self.z, peak, slack))

    @functools.cached_property
    def _kept(self) -> Array:
        return self._dropout(self._keys)

    def dropped(self, x: Array) -> Array:
        gain = None if self._dropout is None else self._dropout.gain
        return x if gain is None else jnp.where(self._kept | jnp.isnan(gain), x * gain, 0)

    def narrowed(
        self, d_z: Array, g: Array, value: Array, level: Array
    ) -> tuple[Array, Array | int]:
        """Returns the scores' gradient for a product, and a factor that keeps it in range."""
        if self._method.dtype != np.float16:
            return d_z, 1
        # This bound takes no pass over the scores. Each key head has its own, as each device may.
        gain = 1 if self._dropout is None else self._dropout.gain
        lengths = jnp.linalg.norm(cast(value, self._wide), axis=-2 if self._in_columns else -1)
        size = largest_finite(lengths, (-1,))[..., None, None]
        bound = jnp.linalg.norm(g, axis=-1, keepdims=True) * size * gain + jnp.abs(level)
        return in_float16(d_z, largest_finite(bound, (-3, -2)))

    def cap_vjp(self, d_z: Array) -> tuple[Array, Array | None]:
        """Returns the cotangents of the scores before the cap, and of the cap for each query."""
        if self._softcap is None:
            return d_z, None
        each = jnp.broadcast_to(self._softcap, (*d_z.shape[:-1], 1))
        return jax.vjp(capped, self._uncapped, each)[1](d_z)


def _queries(operands: Operands, row: Tile) -> Array:
    query = cast(row.take(operands.inputs.query, QUERIES), operands.inputs.scale.dtype)
    return only_where(query, jax.tree.map(row.take, operands.rules.query_exists), 0)


def finite(peak: Array) -> Array:
    """Returns the peak as it is saved. `debug_infs` would object to a `-inf`."""
    return at_least(peak, jnp.finfo(peak.dtype).min)


def _zeros(inputs: AttentionInputs, shape: Shape) -> Array:
    return vary_like(jnp.zeros(shape, inputs.scale.dtype), inputs.query)


def _fading(score: Array, peak: Array) -> Array:
    return exp_nonpositive(centred(score, peak))


def _joined(sums: Attended, part: Attended) -> Attended:
    """Adds a part whose peak is at least that of the sums."""
    fading = _fading(sums.peak, part.peak)
    return Attended(sums.result * fading + part.result, part.peak, sums.total * fading + part.total)


def _reciprocal(total: Array) -> Array:
    return 1 / jnp.where(total == 0, 1, total)


def _split_scale(scale: Array) -> tuple[Array, Array | None]:
    """Returns one scale for all the heads that share a key, and each head's share of it."""
    if scale.shape[-3] == 1:
        return scale, None
    largest = row_peak(jnp.abs(scale), (-3,))  # No share exceeds 1, so float16 cannot overflow.
    largest = jnp.where(largest > 0, largest, 1)
    return largest, scale / largest


def forward(operands: Operands, method: Method, sizes: Shape) -> Attended:
    """Attends in tiles of `sizes`."""
    inputs, loop = operands.inputs, TileLoop(operands, sizes)
    width = inputs.value.shape[-1]

    def attend_row(wholes: Attended, row: Tile) -> Attended:
        query = _queries(operands, row)

        def absorb(carry: tuple[Attended | None, Array], tile: Tile) -> tuple[Attended, Array]:
            sums, sees = carry
            scores = _Scores(operands, method, loop, tile, query, clears_key=False)
            peak = row_peak(scores.z, (-1,))
            peak = peak if sums is None else jnp.maximum(sums.peak, peak)
            e = scores.exponentials(finite(peak))
            result = scores.product("gts,sv->gtv", scores.dropped(e), scores.take(inputs.value))
            part = Attended(result, peak, row_sum(e, (-1,)))
            return part if sums is None else _joined(sums, part), sees | scores.sees

        nothing = _zeros(inputs, (*sizes[:-1], 1))
        sums = Attended(_zeros(inputs, (*sizes[:-1], width)), nothing - jnp.inf, nothing)
        start = None if row.counts[-1] == 1 else sums
        found, sees = loop.tiles(row, absorb, (start, nothing != 0))
        assert found is not None
        # A query that sees a key and has no finite peak has overflowed. The loss must show that.
        validity = nan_unless(jnp.isfinite(found.peak) | ~sees, nothing.dtype)
        sums = found._replace(total=found.total * validity)
        if inputs.sinks is not None:
            sinks = row.take(inputs.sinks)
            peak = jnp.maximum(sums.peak, lax.stop_gradient(sinks))
            sums = _joined(sums, Attended(jnp.zeros_like(sums.result), peak, _fading(sinks, peak)))
        result, peak, total = sums
        result = jnp.where(total == 0, 0, result * _reciprocal(total))
        return Attended(
            row.put(wholes.result, result, QUERIES),
            row.put(wholes.peak, peak),
            row.put(wholes.total, total),
        )

    per_query = _zeros(inputs, (*inputs.scores_shape[:-1], 1))
    return loop.rows(
        attend_row,
        Attended(_zeros(inputs, (*inputs.query.shape[:-1], width)), per_query, per_query),
    )


def backward(
    operands: Operands,
    attended: Attended,
    cotangents: tuple[Array, Array | None],
    wanted: AttentionInputs,
    method: Method,
    sizes: Shape,
) -> AttentionInputs:
    """Returns the `wanted` gradients, from the cotangents of the result and of the logsumexp."""
    inputs, loop, wide = operands.inputs, TileLoop(operands, sizes), operands.inputs.scale.dtype

    def row_vjp(sums: AttentionInputs, row: Tile) -> AttentionInputs:
        query, scale = _queries(operands, row), row.take(inputs.scale)
        peak, total = row.take(attended.peak), row.take(attended.total)
        counts = all_present(total != 0, row.after_overlap(-2))
        g = jnp.where(counts, cast(row.take(cotangents[0], QUERIES), wide), 0)
        level = computed_once(
            jnp.einsum("...v,...v", g, row.take(attended.result, QUERIES), precision="highest")
        )[..., None]
        if cotangents[1] is not None:
            level -= jnp.where(counts, row.take(cotangents[1]), 0)

        # To divide by the total early saves a pass, but in half precision it would round `g`.
        early, late = (_reciprocal(total), 1) if method.dtype == wide else (1, _reciprocal(total))
        g, level = g * early, level * early
        of_group, share = _split_scale(scale)
        # With these transposed once, no product has to transpose a tile.
        query_t, g_t = (jnp.moveaxis(x, -1, -3) for x in (query, g))

        def tile_vjp(
            carry: tuple[AttentionInputs, Array], tile: Tile
        ) -> tuple[AttentionInputs, Array]:
            sums, d_scaled = carry
            scores = _Scores(operands, method, loop, tile, query, clears_key=True)
            p = computed_once(scores.exponentials(peak) * late)
            value = scores.take(loop.keys_and_values[1], loop.key_layout)
            d_value = scores.sum_per_key(g_t, scores.dropped(p))
            if wanted.value and tile.sizes == tile.shape:  # Then `p` can make room for `d_z`.
                d_value, value = in_order(d_value, value)
            d_z = p * (scores.dropped(scores.dot_keys(g, value)) - level)
            d_uncapped, d_softcap = scores.cap_vjp(d_z)
            d_narrow, factor = scores.narrowed(d_uncapped, g, value, level)
            d_key = scores.sum_per_key(query_t, d_narrow if share is None else d_narrow * share)
            parts = AttentionInputs(None, d_key * factor * of_group, d_value, None, d_softcap, d_z)
            d_scaled += factor * scores.product("gts,sh->gth", d_narrow, scores.take(inputs.key))
            return _added(sums, parts, tile, loop.key_layout), d_scaled

        sums, d_scaled = loop.tiles(row, tile_vjp, (sums, _zeros(inputs, query.shape)))
        parts = AttentionInputs(d_scaled * scale, None, None, d_scaled * query)
        if inputs.sinks is not None:
            of_sink = _fading(row.take(inputs.sinks), peak) * late
            parts = parts._replace(sinks=-of_sink * level)
        return _added(sums, parts, row, loop.key_layout)

    pairs = zip((inputs.query, *loop.keys_and_values, *inputs[3:]), wanted, strict=True)
    zeros = AttentionInputs(*(_zeros(inputs, x.shape) if flag else None for x, flag in pairs))
    sums = loop.rows(row_vjp, zeros)
    if loop.key_layout == KEY_COLUMNS:
        d_key, d_value = jax.tree.map(lambda x: jnp.moveaxis(x, -1, -4), sums[1:3])
        return sums._replace(key=d_key, value=d_value)
    return sums


def _added(
    sums: AttentionInputs, parts: AttentionInputs, tile: Tile, keys: AxisOrder
) -> AttentionInputs:
    each = zip(sums, parts, (QUERIES, keys, keys, *[SCORES] * 4), strict=True)
    return AttentionInputs(
        *(x if x is None or part is None else tile.add(x, part, its) for x, part, its in each)
    )
