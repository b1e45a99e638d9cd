"""Our attention against its definition, at its edges, and on bad input."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from catalog import attention as definition
from jaxops._testing.compiling import quick_jit
from jaxops._testing.residuals import saved_bytes
from tests.contract.rows import case
from tests.operators.attention_reference import FLOATS, errors, in_float64, normal, with_gradients
from tests.platforms import (
    VARIANTS,
    cpu_only,
    cpu_variants,
    four_devices,
    idle_devices,
    one_device,
    running_like,
    variants_of,
)

attend = jaxops.dot_product_attention


def random_call(seed, lengths=(1, 33, 300, 512, 590), window=70, share=0.35):
    """Returns the arrays and the static options of a call."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def broadcast_shape():
        shape = tuple(pick(1, n, n) for n in scores)[pick(0, 0, 1, 2) :]
        return (1, *shape) if len(shape) == 3 and shape[0] in batch else shape

    batch, key_heads, queries = pick((), (2,), (3,), (2, 1)), pick(1, 2), pick(*lengths)
    heads, keys = key_heads * pick(1, 3), pick(queries, *lengths[1:])
    scores = (*batch, heads, queries, keys)
    arrays = {
        "query": 2 * normal(rng, *batch, queries, heads, 4),
        "key": 2 * normal(rng, *batch, keys, key_heads, 4),
        "value": normal(rng, *batch, keys, key_heads, 3),
    }
    its_bias = normal(rng, *broadcast_shape())
    optional = {
        "bias": np.where(its_bias < -2, -np.inf, its_bias),
        "mask": rng.random(broadcast_shape()) < pick(0.02, 0.8),
        "scale": np.float32(pick(0.7, -0.3)),
        "softcap": np.float32(3),
        "sinks": normal(rng, heads),
        "query_seq_lengths": np.int32(rng.integers(queries // 2, queries + 1, batch)),
        "key_value_seq_lengths": np.int32(rng.integers(keys // 4, keys + 1, batch)),
        "query_offset": np.int32(rng.integers(-(queries // 3), keys // 2 + 1, pick((), batch))),
        "segment_ids": tuple(
            np.int32(np.sort(rng.integers(0, 3, (*batch, n)))) for n in scores[-2:]
        ),
        "dropout_key": jax.random.key(seed, impl=pick("threefry2x32", "threefry2x32", "rbg")),
    }
    arrays |= {name: value for name, value in optional.items() if rng.random() < share}
    static = {
        "is_causal": pick(False, True),
        "local_window_size": pick(None, None, window, (window, 0), (None, 5), (-3, 4 * window)),
        "return_logsumexp": pick(False, False, True),
    }
    static["is_causal"] &= static["local_window_size"] != (-3, 4 * window)  # Or nothing is visible.
    if "dropout_key" in arrays:
        static |= {"dropout_rate": 0.3, "broadcast_dropout": pick(False, True)}
    return arrays, static


def check_call(arrays, static, tolerance=1e-5):
    found = quick_jit(functools.partial(with_gradients, functools.partial(attend, **static)))(
        arrays
    )
    assert np.max(list(errors(found, in_float64(arrays, static)))) < tolerance


@pytest.mark.mesh
@pytest.mark.parametrize("seed", [case(seed, always=seed == 0) for seed in range(12)])
def test_random_options_in_a_cpus_tiles(seed):
    """Only on one device does a CPU take the heads and sequences a few at a time."""
    with one_device() if seed % 2 == 0 else idle_devices():
        check_call(*random_call(seed))


@pytest.mark.parametrize("seed", [case(seed, always=False) for seed in range(100, 104)])
def test_random_options_in_an_accelerators_tiles(seed):
    with variants_of("reference"):
        check_call(*random_call(seed, lengths=(1100, 1300)))


def tiny_tiles(rows, columns, splits_lanes):
    """Runs an accelerator's passes in such tiles, so that a small call crosses many edges."""

    def suggest(shape, devices):
        lanes = [1] * len(shape[:-2]) if splits_lanes else shape[:-2]
        return *lanes, min(rows, shape[-2]), min(columns, shape[-1])

    names = "attention_forward", "attention_backward"
    return cpu_variants({n: functools.partial(VARIANTS[n, "tpu"], suggest=suggest) for n in names})


@pytest.mark.parametrize("seed", [case(seed, always=seed < 8) for seed in range(48)])
def test_random_options_in_tiny_tiles(seed):
    arrays, static = random_call(seed, lengths=(5, 13, 14), window=4, share=0.5)
    is_half = seed % 4 == 3
    if is_half:
        arrays |= {name: (arrays[name] / 2).astype(jnp.bfloat16) for name in FLOATS[:3]}
    with running_like("tpu"), tiny_tiles(3 + seed % 2, 2 + seed % 3, splits_lanes=seed % 4 < 2):
        check_call(arrays, static, 2**-6 if is_half else 1e-5)


def test_heads_and_sequences_that_see_different_tiles():
    rng = np.random.default_rng(0)
    arrays = {
        name: normal(rng, 2, 6, heads, 4) for name, heads in zip(FLOATS[:3], (4, 2, 2), strict=True)
    }
    arrays["mask"] = np.arange(6) // 2 == rng.integers(0, 3, (2, 4, 6, 1))
    with running_like("tpu"), tiny_tiles(2, 2, splits_lanes=True):
        check_call(arrays, {})


def test_a_window_in_tiny_tiles():
    arrays = dict(zip(FLOATS, normal(np.random.default_rng(0), 3, 23, 1, 2), strict=False))
    with tiny_tiles(5, 2, splits_lanes=False):
        check_call(arrays, {"local_window_size": (3, 2)})


def column(*numbers, dtype=np.float32):
    return jnp.array(numbers, dtype).reshape(-1, 1, 1)


ZEROS, VALUES, LOWEST = column(0, 0, 0, 0), column(1, 2, 4, 8), np.finfo(np.float32).min


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"is_causal": True, "mask": np.arange(4) > 0}, [0, 2, 3, 14 / 3]),
        ({"local_window_size": (1, 0)}, [1, 1.5, 3, 6]),
        ({"local_window_size": (-1, 1)}, [2, 4, 8, 0]),
        ({"local_window_size": 2**40}, [3.75] * 4),
        ({"is_causal": True, "segment_ids": np.int32([0, 0, 1, 1])}, [1, 1.5, 4, 6]),
        ({"is_causal": True, "query_offset": -2}, [0, 0, 1, 1.5]),
        ({"dropout_rate": 1.0}, [0] * 4),
    ],
)
def test_equal_scores(options, expected):
    assert_allclose(attend(ZEROS, ZEROS, VALUES, **options).ravel(), expected, 1e-6)


def test_what_lies_beyond_the_lengths_may_be_nan():
    lengths = {"query_seq_lengths": 300, "key_value_seq_lengths": 450}
    clean = dict(zip(FLOATS, normal(np.random.default_rng(0), 3, 600, 1, 2), strict=False))
    dirty = {name: x.copy() for name, x in clean.items()}
    dirty["query"][300:] = dirty["key"][450:] = dirty["value"][450:] = np.nan
    found = quick_jit(functools.partial(with_gradients, functools.partial(attend, **lengths)))(
        dirty
    )
    assert np.max(list(errors(found, in_float64(clean, lengths)))) < 1e-5


def test_heads_are_repeated_and_not_tiled():
    y = attend(np.zeros((1, 4, 1)), np.zeros((1, 2, 1)), np.float32([[[1], [5]]]))
    assert_array_equal(y.ravel(), [1, 1, 5, 5])


def test_sinks_caps_and_low_scores():
    def of(key, value, **options):
        return attend(column(1), key, value, **options).sum()

    y, slope = jax.value_and_grad(lambda s: of(column(0, 1), column(2, 4), sinks=s))(jnp.ones(1))
    assert_allclose([y, slope[0]], [2, -0.844638], 2e-6)
    y, slopes = jax.value_and_grad(of)(column(-100, -101), column(2, 4))
    assert_allclose([y, *slopes.ravel()], [2.537883, -0.393224, 0.393224], 2e-6)
    y = of(column(0, 3, 9), column(2, 4, 100), softcap=2, mask=np.arange(3) < 2)
    assert_allclose(y, 3.718795, 1e-6)
    tangent = jax.jvp(lambda key: of(key, column(2, 4)), [column(0, 1)], [column(0, 1)])[1]
    assert_allclose(tangent, 0.393224, 2e-6)


def test_the_lowest_bias_everywhere_hides_nothing():
    zeros, values = np.zeros((600, 1, 1), np.float32), jnp.tile(VALUES, (150, 1, 1))
    y, slopes = jax.value_and_grad(lambda v: attend(zeros, zeros, v, LOWEST).sum())(values)
    assert_allclose(y / 600, 3.75, 1e-6)
    assert_allclose(slopes, 1, 1e-5)
    assert_allclose(attend(ZEROS, ZEROS, VALUES, LOWEST, np.arange(4) < 2), 1.5, 1e-6)


@pytest.mark.parametrize("bias", [None, 0.5])
def test_huge_scores_pick_the_largest(bias):
    q, k, v = normal(np.random.default_rng(0), 3, 300, 1, 8)
    y = jax.jit(lambda q, k, v: attend(q, k, v, bias, scale=1.234e20))(q, k, v)
    assert_allclose(y, v[np.argmax(q[:, 0] @ k[:, 0].T, 1)], 1e-6)


def test_the_backward_pass_reads_the_unrounded_result():
    q, k, v = (column(*x, dtype=jnp.bfloat16) for x in ([1, 1], [0, 0], [256, 258]))
    assert_array_equal(jax.grad(lambda k: attend(q, k, v).sum())(k).ravel(), [-1, 1])


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, case(jnp.float16, always=False)])
def test_half_precision_is_as_accurate_as_jax_nn(dtype, platform):
    inputs = normal(np.random.default_rng(0), 3, 300, 1, 24).astype(dtype)
    arrays, static = dict(zip(FLOATS, inputs, strict=False)), {"is_causal": True}
    expected = in_float64(arrays, static)

    def errors_of(f):
        found = quick_jit(functools.partial(with_gradients, functools.partial(f, **static)))(arrays)
        return np.array(list(errors(found, expected)))

    with variants_of(platform):
        ours = errors_of(functools.partial(attend, implementation="xla"))
    # A CPU lacks the product that `jax.nn` asks for in float16.
    stock = errors_of(jax.nn.dot_product_attention) if dtype == jnp.bfloat16 else 0
    assert (ours <= np.maximum(1.5 * stock, jnp.finfo(dtype).eps)).all()


def test_float16_gradients_of_the_scores_do_not_underflow():
    """An accelerator multiplies them in float16, where they would be about 1e-9."""
    query, key, value = normal(np.random.default_rng(0), 3, 300, 2, 8)
    arrays = np.float16(query / 2**9), np.float16(key * 2**9), np.float16(value / 2**7)
    g = np.float16(value * [[2.0**-13], [64]])

    def gradient(attend, query, key, value, g):
        return jax.vjp(lambda query: attend(query, key, value), query)[1](g)[0]

    with running_like("tpu"):
        step = quick_jit(functools.partial(gradient, attend))
        assert not re.search(r"dot_general.*300x300xf32>.*->", step.lower(*arrays, g).as_text())
        found = np.float32(step(*arrays, g))
    expected = gradient(jax.nn.dot_product_attention, *map(np.float32, (*arrays, g)))
    assert (abs(found - expected).max((0, 2)) < 2**-8 * abs(expected).max((0, 2))).all()


def test_a_nan_or_a_bad_traced_number_gives_nan():
    q = np.ones((300, 1, 2), np.float32)
    key = q.copy()
    key[290] = np.nan
    assert np.isnan(attend(q, key, q)).all()
    traced = quick_jit(
        functools.partial(attend, ZEROS, ZEROS, VALUES, dropout_key=jax.random.key(0))
    )
    good = {"scale": 1.0, "softcap": 1.0, "dropout_rate": 0.5}
    for name, bad in {"scale": np.inf, "softcap": -1.0, "dropout_rate": 1.5}.items():
        assert np.isnan(traced(**good | {name: bad})).all()


@pytest.mark.parametrize("keys", [2, 1200])
@pytest.mark.parametrize("sinks", [None, np.zeros(1)])
def test_an_overflow_shows_in_its_own_row(keys, sinks):
    query, key = jnp.tile(column(np.inf, -np.inf, 0, -np.inf), (75, 1, 1)), np.ones((keys, 1, 1))
    mask = np.tile(np.arange(4) < 3, 75)[:, None] & (np.arange(keys) < 2)
    y = quick_jit(lambda q: attend(q, key, 3 * key, mask=mask, sinks=sinks))(query)
    assert_allclose(y[:4].ravel(), [np.nan, np.nan, 3 if sinks is None else 2, 0], 1e-6)


def test_an_infinite_product_that_does_no_harm():
    key, value = column(-np.inf, 0), column(2, 4)
    assert attend(column(1), key, value) == 4
    assert_allclose(attend(column(1), key, value, softcap=1.0), 4 - 2 / (1 + np.e), 1e-6)
    assert attend(column(1), key, value, bias=np.float32([-np.inf] * 2)) == 0
    assert np.isnan(attend(column(1), key[:1], value[:1]))


@pytest.mark.parametrize("sizes", [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_arrays(sizes):
    batch, queries, keys = sizes
    q, k = np.ones((batch, queries, 2, 4), np.float32), np.ones((batch, keys, 2, 4), np.float32)
    y, slopes = quick_jit(jax.value_and_grad(lambda q: attend(q, k, k, is_causal=True).sum()))(q)
    assert y == 0
    assert_array_equal(slopes, 0 * q)


def test_a_mask_that_allows_all_of_no_keys_gives_zero():
    q, k = np.ones((2, 3, 2, 4), np.float32), np.ones((2, 0, 2, 4), np.float32)
    assert_array_equal(attend(q, k, k, mask=np.ones((3, 1), bool)), 0 * q)


def test_a_mapped_mask_key_and_gradient_over_several_tiles():
    rng = np.random.default_rng(0)
    shared = dict(zip(FLOATS, normal(rng, 3, 300, 1, 2), strict=False)) | {"bias": normal(rng, 300)}
    mapped = {"mask": np.stack([np.tri(300, dtype=bool), ~np.tri(300, k=200, dtype=bool)])}
    mapped["dropout_key"] = jax.random.split(jax.random.key(0))
    static = {"dropout_rate": 0.3, "broadcast_dropout": False}
    run = functools.partial(with_gradients, functools.partial(attend, **static))
    found = quick_jit(jax.vmap(lambda own: run(shared | own)))(mapped)
    for i in range(2):
        its, own = jax.tree.map(lambda x, i=i: x[i], (found, mapped))
        assert np.max(list(errors(its, in_float64(shared | own, static)))) < 1e-5


@pytest.mark.parametrize("seed", [case(seed, always=seed < 2) for seed in range(24)])
def test_the_gradient_of_a_map_over_some_arguments(seed):
    rng = np.random.default_rng(seed)
    arrays, static = random_call(seed, lengths=(1, 5, 12))
    names = [name for name in arrays if rng.random() < 0.3 and name != "segment_ids"] or ["query"]

    def other(name):
        x = arrays[name]
        return jax.random.fold_in(x, 1) if name == "dropout_key" else np.roll(x, 1)

    def mapped(f):
        def run(**given):
            own = {name: given.pop(name) for name in names}
            return jax.vmap(lambda own: f(**own, **given, **static))(own)

        return run

    def looped(**given):
        items = (given | {name: given[name][i] for name in names} for i in range(2))
        return jax.tree.map(lambda *each: jnp.stack(each), *(attend(**i, **static) for i in items))

    if "dropout_key" in names and jax.random.key_impl(arrays["dropout_key"]) == "rbg":
        arrays["dropout_key"] = jax.random.key(0)  # `vmap` changes what the other kind draws.
    arrays |= {name: jnp.stack([arrays[name], other(name)]) for name in names}
    found, expected = (
        quick_jit(functools.partial(with_gradients, f))(arrays) for f in (mapped(attend), looped)
    )
    assert np.max(list(errors(found, jax.device_get(expected)))) < 1e-5


def test_export_with_a_symbolic_length_and_width():
    shape = export.symbolic_shape("t, 2, h")
    arrays = normal(np.random.default_rng(0), 3, 7, 2, 4)
    abstract = [jax.ShapeDtypeStruct(shape, np.float32)] * 3
    exported = export.export(jax.jit(functools.partial(attend, is_causal=True)))(*abstract)
    expected = definition.dot_product_attention(*arrays, is_causal=True)
    assert_allclose(exported.call(*arrays), expected, atol=1e-6)


@pytest.mark.mesh
@pytest.mark.parametrize("spec", [jax.P("d"), jax.P(None, "d"), jax.P(None, None, "d")], ids=str)
def test_several_tiles_on_a_mesh(spec):
    mesh = jax.sharding.Mesh(four_devices()[:2], "d")
    arrays = dict(zip(FLOATS, normal(np.random.default_rng(0), 3, 2, 600, 2, 4), strict=False))
    ids = {"segment_ids": np.int32([np.arange(600) // 100, np.arange(600) // 400])}
    placed = jax.device_put(arrays, jax.NamedSharding(mesh, spec))
    placed |= jax.device_put(ids, jax.NamedSharding(mesh, jax.P(*spec[:2])))
    compiled = quick_jit(functools.partial(with_gradients, attend)).lower(placed).compile()
    assert np.max(list(errors(compiled(placed), in_float64(arrays | ids, {})))) < 1e-5
    if spec != jax.P(None, "d"):
        assert not any(move in compiled.as_text() for move in ("all-gather", "all-to-all"))


def test_memory_grows_with_the_length_and_the_program_does_not():
    def compiled(length):
        def loss(q, k, v):
            return attend(
                q, k, v, is_causal=True, dropout_key=jax.random.key(0), dropout_rate=0.1
            ).sum()

        x = jax.ShapeDtypeStruct((length, 1, 64), np.float32)
        return quick_jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x).compile()

    short, long = compiled(4096), compiled(40960)
    assert (
        long.memory_analysis().temp_size_in_bytes < 11 * short.memory_analysis().temp_size_in_bytes
    )
    assert long.as_text().count("\n") < 1.2 * short.as_text().count("\n")


def test_decoding_does_not_turn_the_cache_into_columns():
    """That copy takes a CPU longer than the products do."""
    query, cache = (jax.ShapeDtypeStruct((3, n, 2, 8), np.float32) for n in (1, 700))
    program = jax.jit(attend).lower(query, cache, cache).as_text()
    assert "x700x8xf32" in program
    assert "x8x700xf32" not in program


def test_the_backward_pass_keeps_no_scores():
    x = np.ones((512, 1, 16), np.float32)
    options = {"is_causal": True, "dropout_key": jax.random.key(0), "dropout_rate": 0.1}
    assert saved_bytes(functools.partial(attend, **options), x, x, x) <= 4 * x.nbytes + 32 * 512


@pytest.mark.mesh
@cpu_only
@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_idle_devices_cost_no_memory(platform):
    def memory():
        step = jax.grad(lambda x: jaxops.nn.dot_product_attention(x, x, x).sum())
        x = jax.ShapeDtypeStruct((8, 2048, 32, 16), np.float32)  # Its scores take 4 GiB.
        return quick_jit(step).lower(x).compile().memory_analysis().temp_size_in_bytes

    with variants_of(platform):
        with one_device():
            alone = memory()
        with idle_devices():
            assert memory() == alone < 2**31


def test_hidden_tiles_are_skipped():
    """A NaN that only the mask hides would spread, if its tile were computed."""
    x = np.ones((4096, 1, 1), np.float32)
    value = np.where(np.arange(4096)[:, None, None] < 3072, x, np.nan)
    y = quick_jit(lambda mask: attend(x, x, value, mask=mask))(np.tri(4096, dtype=bool))
    assert_allclose(y[:3072], 1, 1e-5)


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_three_axes_that_could_be_the_batch_or_the_heads_are_refused(name):
    def call(batch, heads, *first, attend=attend):
        x = np.ones((*batch, 3, heads, 1))
        dense = np.ones((*first, 3, 3), bool if name == "mask" else float)
        assert jax.eval_shape(functools.partial(attend, **{name: dense}), x, x, x).shape == x.shape

    for clear in [((1,), 1, 1), ((2,), 2, 1), ((3,), 2, 2), ((2,), 2, 2, 1), ((), 2, 2)]:
        call(*clear)
    call((2,), 2, 2, attend=jaxops.nn.dot_product_attention)
    for batch in [(4,), (4, 2), (2, 4)]:
        with pytest.raises(ValueError, match=rf"`{name}\[:, None\]`.*`{name}\[None\]`"):
            call(batch, 4, 4)


X = np.zeros((2, 4, 6, 8), np.float32)


@pytest.mark.parametrize(
    "bad",
    [
        {"query": X[0, 0]},
        {"key": X[..., :4]},
        {"key": X[:, :, :4], "value": X[:, :, :4]},
        {"value": X[:, :3]},
        {"bias": X[..., :4, :4] > 0},
        {"bias": X},
        {"mask": np.zeros((4, 4))},
        {"mask": X > 0},
        {"scale": np.nan},
        {"is_causal": "yes"},
        {"query_seq_lengths": np.int32([1, 2, 3])},
        {"key_value_seq_lengths": np.int32([1, -2])},
        {"local_window_size": (-1, -1)},
        {"local_window_size": (1, 2, 3)},
        {"query_offset": 0.5},
        {"segment_ids": np.zeros((2, 5), int)},
        {"segment_ids": np.zeros((2, 4), int), "query": X[:, :3]},
        {"softcap": 0},
        {"sinks": np.zeros(5)},
        {"dropout_key": None, "dropout_rate": 0.5},
        {"dropout_rate": 2},
        {"implementation": "flash"},
    ],
    ids=lambda bad: next(iter(bad)),
)
def test_an_error_names_the_argument(bad):
    with pytest.raises((TypeError, ValueError), match=f"`{next(iter(bad))}`"):
        attend(**{"query": X, "key": X, "value": X} | bad)
