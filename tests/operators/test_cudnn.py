"""The code around cuDNN's attention, on a CPU, with a double in the kernel's place."""

import functools
import itertools
import logging
import math
import os
import subprocess
import sys

import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jaxops
import jaxops.linen
from jaxops._attention.cudnn import choice, passes
from jaxops._base.settings import assumed_platform
from jaxops._testing.compiling import quick_jit
from tests.contract.rows import case
from tests.operators.attention_reference import FLOATS, errors, in_float64, normal, with_gradients
from tests.operators.cudnn_double import double
from tests.platforms import VARIANTS, cpu_only, cpu_variants, four_devices

pytestmark = [cpu_only, pytest.mark.slow]
JAXS_ATTENTION = jax.nn.dot_product_attention
LENGTH = 12
DROPOUT = {"dropout_rate": 0.3, "broadcast_dropout": True}
KEY = {"dropout_key": jax.random.key(0)}


@pytest.fixture
def on_double(monkeypatch, caplog):
    """The CPU passes for an H100. It yields a function that counts the passes on the kernel."""
    monkeypatch.setattr(jax.nn, "dot_product_attention", double)
    monkeypatch.setattr(choice, "_cuda_device", lambda: jax.devices()[0])
    monkeypatch.setattr(choice, "_capability", lambda _: 9.0)
    monkeypatch.setattr(choice, "_ANSWER", "cudnn")
    caplog.set_level(logging.DEBUG, "jaxops")

    def kernel_or_cpu(name, *arrays, method, **options):
        return VARIANTS[name, "gpu" if method.cudnn else "cpu"](*arrays, method=method, **options)

    names = ("attention_forward", "attention_backward")
    with cpu_variants({name: functools.partial(kernel_or_cpu, name) for name in names}):
        yield lambda: sum(f"{name} runs on cuDNN" in caplog.text for name in names)
    choice.passes_check.cache_clear()
    choice._warn_of_several_hosts.cache_clear()
    jax.clear_caches()


def half(*shape, seed=2):
    return normal(np.random.default_rng(seed), *shape).astype(jnp.bfloat16)


def arrays_of(batch=(2,), key_heads=2, width=8, queries=LENGTH, keys=None, heads=4):
    shapes = [(queries, heads), *[(keys or queries, key_heads)] * 2]
    return {FLOATS[i]: half(*batch, *shape, width, seed=i) for i, shape in enumerate(shapes)}


def some_mask(*shape):
    mask = np.random.default_rng(1).random(shape) < 0.6
    mask[..., 0] = False  # With `is_causal`, the first query then sees nothing.
    return mask


def some_bias(*shape, hidden=-np.inf):
    return np.where(some_mask(*shape), half(*shape), hidden).astype(jnp.bfloat16)


def gradients_of(**static):
    return functools.partial(
        with_gradients, functools.partial(jaxops.dot_product_attention, **static)
    )


def assert_right(found, arrays, **static):
    assert np.max(list(errors(found, in_float64(arrays, static)))) < 2**-6


CAUSAL, WINDOW = {"is_causal": True}, {"local_window_size": (2, 0)}
LENGTHS = {"query_seq_lengths": np.int32([9, 0]), "key_value_seq_lengths": np.int32([4, 7])}
CALLS = {
    "causal and masked": ({"mask": some_mask(2, 1, LENGTH, LENGTH)}, CAUSAL),
    "odd": (arrays_of(queries=7, keys=9), {}),
    "a window and lengths": (LENGTHS, WINDOW),
    "a bias": (arrays_of(queries=9) | {"bias": some_bias(4, 9, 9)}, CAUSAL),
    "odd with dropout": (arrays_of(queries=9) | KEY | LENGTHS, DROPOUT | CAUSAL),
    "an offset": ({"query_offset": np.int32([-3, 2])}, CAUSAL),
    "causal": ({}, CAUSAL),
    "odd queries": (arrays_of(queries=7, keys=8), {}),
    "odd and causal": (arrays_of(queries=9), CAUSAL),
    "odd and masked": (arrays_of(queries=4, keys=9) | {"mask": some_mask(9)}, {}),
    "a mask per head": ({"mask": some_mask(4, 1, LENGTH)}, {}),
    "a window and segments": ({"segment_ids": np.arange(LENGTH) // 5}, WINDOW),
    "a window to both sides": ({}, {"local_window_size": (2, 1)}),
    "lengths of the queries": ({"query_seq_lengths": 5}, {}),
    "more batch axes": (arrays_of((3, 2)) | {"mask": some_mask(3, 1, 1, 1, LENGTH)}, {}),
    "no batch axis": (arrays_of(()) | {"key_value_seq_lengths": 5}, {"scale": 0.1}),
    "fewer queries": (arrays_of(queries=6, keys=LENGTH), CAUSAL | WINDOW),
    "heads of 256": (arrays_of(key_heads=1, width=256), WINDOW),
    "a bias on the keys": ({"bias": half(4, 1, LENGTH), "mask": some_mask(2, 1, 1, LENGTH)}, {}),
    "a bias and lengths": ({"bias": half(LENGTH, LENGTH)} | LENGTHS, WINDOW),
    "a bias that is a mask": ({"bias": some_bias(2, 1, LENGTH, LENGTH, hidden=-1e6)}, CAUSAL),
    "dropout": (KEY, DROPOUT),
    "dropout with a bias": (KEY | {"bias": some_bias(4, LENGTH, LENGTH)}, DROPOUT | WINDOW),
    "dropout of another generator": ({"dropout_key": jax.random.key(0, impl="rbg")}, DROPOUT),
    "float16": (
        jax.tree.map(np.float16, arrays_of() | {"bias": some_bias(LENGTH, LENGTH)}) | KEY,
        DROPOUT,
    ),
}


@pytest.mark.parametrize("name", [case(name, always=i < 6) for i, name in enumerate(CALLS)])
def test_the_kernel_gets_every_rule(name, on_double):
    arrays, static = arrays_of() | CALLS[name][0], CALLS[name][1]
    assert_right(quick_jit(gradients_of(**static))(arrays), arrays, **static)
    assert on_double() == 2


def recording(calls):
    """Returns the double, which notes all that it is given but the sizes."""

    def kernel(query, key, value, bias, mask, **options):
        dense = [None if x is None else tuple(n > 1 for n in x.shape[:2]) for x in (bias, mask)]
        flags = (options[name] is not None for name in ("query_seq_lengths", "local_window_size"))
        grouped = key.shape[2] < query.shape[2]
        calls.add((*dense, *flags, options["is_causal"], grouped, query.shape[3], query.dtype))
        return double(query, key, value, bias, mask, **options)

    return kernel


@pytest.mark.parametrize(
    "name", [case(name, always=name == "a bias on the keys") for name in CALLS]
)
def test_the_check_gives_the_kernel_what_the_call_does(name, on_double, monkeypatch):
    arrays, static = arrays_of() | CALLS[name][0], CALLS[name][1]
    of_call, of_check, fault_of = set(), set(), choice._fault_of

    def recorded_check(*kind_and_device):
        with monkeypatch.context() as patch:
            patch.setattr(jax.nn, "dot_product_attention", recording(of_check))
            return fault_of(*kind_and_device)

    monkeypatch.setattr(jax.nn, "dot_product_attention", recording(of_call))
    monkeypatch.setattr(choice, "_fault_of", recorded_check)
    monkeypatch.setattr(choice, "_ANSWER", None)
    jax.jit(gradients_of(**static)).lower(arrays)
    assert on_double() == 2
    assert of_call <= of_check


def with_low_scores(keys, **sizes):
    """The scores of the second query are all near -120."""
    arrays = arrays_of((1,), queries=sizes.pop("queries", 4), keys=keys, **sizes)
    arrays["key"][..., 0], arrays["query"][..., 0] = 1, 0
    arrays["query"][:, 1, :, 0] = -120 * 8**0.5
    return arrays


def alibi(length, existing):
    """A padded query is far from every key that exists."""
    distance = np.abs(np.arange(length)[:, None] - np.arange(length))
    bias = (-(2.0 ** -np.arange(1, 5))[:, None, None] * distance).astype(jnp.bfloat16)
    return {"bias": bias, "mask": np.arange(length) < existing}


HALF_BLOCKS = {
    "padded to 192": (with_low_scores(191) | {"mask": np.arange(191) > 3}, {}),
    "96 doubled": (with_low_scores(96) | KEY, DROPOUT),
    "32 doubled": (with_low_scores(32) | KEY, DROPOUT),
    "ALiBi": (arrays_of((1,), queries=320) | alibi(320, 40), {}),
    "no mask": (with_low_scores(64), {}),
    "causal": (with_low_scores(63, queries=63), CAUSAL),
    "a window and lengths": (with_low_scores(64, queries=64) | {"query_seq_lengths": 9}, WINDOW),
}


@pytest.mark.parametrize("name", HALF_BLOCKS)
def test_keys_that_fill_half_a_block_give_no_nan(name, on_double):
    arrays, static = HALF_BLOCKS[name]
    found, expected = quick_jit(gradients_of(**static))(arrays), in_float64(arrays, static)
    assert np.max(list(errors(found, expected))) < 2**-5
    assert on_double() == 2


@pytest.mark.parametrize("is_padded", [True, False])
def test_the_check_meets_the_fault_of_half_a_block(is_padded, on_double, monkeypatch, recwarn):
    monkeypatch.setattr(choice, "_ANSWER", None)
    if not is_padded:
        monkeypatch.setattr(passes, "padded_lengths", lambda *given: given[:2])
    jax.jit(gradients_of()).lower(arrays_of(queries=64))
    assert (on_double(), len(recwarn)) == ((2, 0) if is_padded else (0, 1))


def test_a_window_and_lengths_build_no_mask(on_double, monkeypatch):
    monkeypatch.setattr(jax.nn, "dot_product_attention", recording(calls := set()))
    jax.jit(gradients_of(**WINDOW)).lower(arrays_of(queries=9) | LENGTHS)
    assert [call[:5] for call in calls] == [(None, None, True, True, True)]


@pytest.mark.parametrize("lowest", [-1e9, -1e30, jnp.finfo(jnp.bfloat16).min])
def test_a_bias_that_absorbs_the_scores_gives_stocks_gradients(lowest, on_double):
    exists = np.arange(LENGTH) < np.array([[LENGTH], [5]])
    visible = exists[:, None, :, None] & exists[:, None, None, :]
    arrays = arrays_of(key_heads=4) | {"bias": np.where(visible, 0, lowest).astype(jnp.bfloat16)}

    def run(nn, arrays):
        return quick_jit(functools.partial(with_gradients, nn.dot_product_attention))(arrays)

    with assumed_platform("gpu"):
        found = run(jaxops.linen, arrays)
    assert np.max(list(errors(found, run(flax.linen, jax.tree.map(np.float32, arrays))))) < 2**-6
    assert on_double() == 2


def test_a_padded_query_on_two_keys(on_double):
    query = jnp.ones((1, 2, 1, 8), jnp.bfloat16)
    key = query.at[:, 1].set(-1)

    def attend(query):
        bias = jnp.full((1, 1, 2, 2), -1e9, jnp.bfloat16)
        return jaxops.linen.dot_product_attention(query, key, key, bias)

    y, pull = quick_jit(functools.partial(jax.vjp, attend))(query)
    np.testing.assert_allclose(np.float32(y), 0, atol=1e-6)
    np.testing.assert_allclose(np.float32(pull(query)[0]), 8**0.5, 2**-7)
    assert on_double() == 2


def test_the_lowest_bias_everywhere_hides_nothing(on_double):
    query, key, value = arrays_of(key_heads=4).values()
    bias = np.full((), jnp.finfo(jnp.bfloat16).min)
    attend = functools.partial(jaxops.dot_product_attention, query, key, bias=bias)
    y, pull = quick_jit(functools.partial(jax.vjp, attend))(value)
    mean = np.broadcast_to(np.float32(value).mean(1, keepdims=True), y.shape)
    np.testing.assert_allclose(np.float32(y), mean, 2**-7)
    np.testing.assert_allclose(np.float32(pull(jnp.ones_like(y))[0]), 1, 2**-7)
    assert on_double() == 2


@pytest.mark.parametrize("is_mapped", [False, case(True, always=False)])
def test_our_backward_pass_serves_a_bias_whose_gradient_the_kernel_lacks(
    is_mapped, on_double, monkeypatch
):
    def kernel(query, key, value, bias, mask, **options):
        """It gives a gradient only to a bias that the batch shares."""
        refused = jax.custom_jvp(lambda bias: bias)
        refused.defjvp(raising)
        return double(query, key, value, refused(bias) if len(bias) > 1 else bias, mask, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
    arrays = arrays_of() | {"bias": some_bias(*[2] * (not is_mapped), 4, LENGTH, LENGTH)}

    def run(arrays, **static):
        if not is_mapped:
            return gradients_of(**static)(arrays)
        mapped = jax.vmap(lambda q: gradients_of(**static)(arrays | {"query": q}))
        return jax.tree.map(lambda x: x[1], mapped(jnp.stack([arrays["query"]] * 2)))

    assert_right(quick_jit(run)(arrays), arrays)
    assert on_double() == 1
    with pytest.raises(ValueError, match="gradient of `bias`"):
        jax.jit(functools.partial(run, implementation="cudnn")).lower(arrays)


@pytest.mark.parametrize("has_bias", [False, case(True, always=False)])
def test_linens_dropout_and_its_queries_without_a_key(has_bias, on_double):
    exists = np.arange(9) < np.array([[9], [5]])
    options = {"dropout_rng": jax.random.key(0), "dropout_rate": 0.3}
    options["mask"] = flax.linen.make_attention_mask(exists, exists)
    arrays = arrays_of(key_heads=4, queries=9) | ({"bias": half(4, 9, 9)} if has_bias else {})

    def run(nn, arrays):
        attend = functools.partial(nn.dot_product_attention, **options)
        return quick_jit(functools.partial(with_gradients, attend))(arrays)

    with assumed_platform("gpu"):
        found = run(jaxops.linen, arrays)
    assert np.max(list(errors(found, run(flax.linen, jax.tree.map(np.float32, arrays))))) < 2**-6
    assert on_double() == 2


def test_nan_beyond_the_lengths(on_double):
    clean = arrays_of() | {"query_seq_lengths": 7, "key_value_seq_lengths": np.int32([0, 5])}
    dirty = jax.tree.map(np.array, clean)
    dirty["query"][:, 7:] = dirty["key"][:, 5:] = dirty["value"][:, 5:] = np.nan
    assert_right(quick_jit(gradients_of())(dirty), clean)
    assert on_double()


def test_a_mapped_mask(on_double):
    masks = some_mask(3, LENGTH, LENGTH)
    found = quick_jit(jax.vmap(lambda mask: gradients_of()(arrays_of() | {"mask": mask})))(masks)
    assert_right(jax.tree.map(lambda x: x[2], found), arrays_of() | {"mask": masks[2]})
    assert on_double()


@pytest.mark.mesh
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
@pytest.mark.parametrize("spec", [jax.P("a", None, "b"), jax.P(None, "a")], ids=str)
def test_a_mesh_with_a_whole_mask(kind, spec, on_double):
    types = (getattr(jax.sharding.AxisType, kind.replace("Manual", "Auto")),) * 2
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=types, devices=four_devices())
    arrays, mask = arrays_of(), some_mask(2, 1, LENGTH, LENGTH)
    attend = jaxops.dot_product_attention
    if kind == "Manual":
        split = jax.P("a", None, "b")
        mapped = jax.shard_map(
            lambda q, k, v, mask: jaxops.dot_product_attention(q, k, v, mask=mask),
            in_specs=(split, split, split, jax.P("a")),
            out_specs=split,
        )
        attend = lambda query, key, value, mask: mapped(query, key, value, mask)  # noqa: E731
    with jax.set_mesh(mesh):
        found = quick_jit(functools.partial(with_gradients, attend))(
            jax.device_put(arrays, spec) | {"mask": mask}
        )
    assert_right(found, arrays | {"mask": mask})
    assert on_double()


def layouts():
    """Batch, heads and key heads, on meshes that divide them and that do not."""
    meshes = [((4,), jax.P(None, None, "a")), ((2, 2), jax.P("b", None, "a")), ((3,), jax.P("a"))]
    meshes += [((2, 2), jax.P(None, None, ("b", "a"))), ((2, 2), jax.P("a", "b"))]
    sizes = [(2, 8, 2), (1, 4, 1), (6, 6, 3), (3, 6, 6), (2, 12, 3)]
    for i, (mesh, its) in enumerate(itertools.product(meshes, sizes)):
        yield case(*mesh, *its, always=i == 0)


@pytest.mark.mesh
@pytest.mark.parametrize(("shape", "spec", "batch", "heads", "key_heads"), list(layouts()), ids=str)
def test_every_layout_on_a_mesh(shape, spec, batch, heads, key_heads, on_double):
    devices = np.reshape(four_devices()[: math.prod(shape)], shape)
    mesh = jax.sharding.Mesh(devices, ("a", "b")[: len(shape)])
    arrays = arrays_of((batch,), key_heads, heads=heads) | {"bias": half(1, heads, LENGTH, LENGTH)}
    if batch > 2:
        arrays["key_value_seq_lengths"] = np.int32(np.arange(batch) + 5)

    def attend(query, **others):
        query = jax.lax.with_sharding_constraint(query, jax.NamedSharding(mesh, spec))
        return jaxops.dot_product_attention(query, **others, is_causal=True)

    whole = jax.device_put(arrays, jax.NamedSharding(mesh, jax.P()))
    assert_right(quick_jit(functools.partial(with_gradients, attend))(whole), arrays, **CAUSAL)
    assert on_double() == 2


def split_over(devices, arrays):
    return jax.device_put(arrays, jax.NamedSharding(jax.sharding.Mesh(devices, "a"), jax.P("a")))


@pytest.mark.mesh
def test_a_mesh_without_shardy(on_double):
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        found = quick_jit(gradients_of())(split_over(four_devices(), arrays_of((4,))))
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    assert_right(found, arrays_of((4,)))
    assert on_double() == 2


@pytest.mark.parametrize("devices", [1, 4])
def test_the_persistent_cache_serves_another_process(devices, tmp_path):
    """On several devices that takes the setting which the manual gives."""
    program = f"""
import jax
jax.config.update("jax_num_cpu_devices", {devices})
from tests.operators import test_cudnn as t
from tests.platforms import variants_of
jax.nn.dot_product_attention, t.choice._ANSWER = t.double, "cudnn"
with variants_of("gpu"):
    jax.jit(t.gradients_of()).lower(t.split_over(jax.devices(), t.arrays_of((4,)))).compile()
"""
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": str(devices > 1),
    }
    for _ in range(2):
        subprocess.run([sys.executable, "-c", program], env=os.environ | settings, check=True)
    assert len(list(tmp_path.glob("*with_gradients*cache"))) == 1


def test_other_derivatives_and_exports_take_ours(on_double):
    query, key, value = arrays_of().values()

    def tangent(**options):
        attend = functools.partial(jaxops.dot_product_attention, key=key, value=value, **options)
        return np.float32(quick_jit(lambda q: jax.jvp(attend, [q], [q])[1])(query))

    exported = export.export(jax.jit(jaxops.dot_product_attention), platforms=["cuda"])
    assert "custom_call" not in exported(query, key, value).mlir_module()
    assert not on_double()
    np.testing.assert_allclose(tangent(), tangent(implementation="xla"), atol=2**-5)


def raising(*_, **__):
    raise NotImplementedError("no such kernel")


def ignoring_the_mask(query, key, value, bias, mask, **options):
    return double(query, key, value, bias, None, **options)


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (double, None),
        (raising, "no such kernel"),
        (ignoring_the_mask, "wrong numbers"),
    ],
)
def test_the_check_decides_and_warns_once(kernel, fault, on_double, monkeypatch, recwarn):
    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
    monkeypatch.setattr(choice, "_ANSWER", None)
    for batch in (1, 2):
        arrays = arrays_of((batch,)) | {"mask": some_mask(LENGTH)}
        found = quick_jit(gradients_of())(arrays)
    assert_right(found, arrays)
    assert on_double() == 2 * (fault is None)
    assert [fault in str(warning.message) for warning in recwarn] == [True] * (fault is not None)


def test_the_check_notices_five_percent(on_double, monkeypatch):
    def kernel(query, key, value, *others, **options):
        return double(query, key, 1.05 * value, *others, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
    monkeypatch.setattr(choice, "_ANSWER", None)
    with pytest.warns(RuntimeWarning, match="wrong numbers"):
        jax.jit(jaxops.dot_product_attention).lower(**arrays_of())
    assert not on_double()


@pytest.mark.parametrize(
    ("capability", "width", "is_taken"),
    [
        (7.5, 8, False),
        (8.0, 128, True),
        (8.9, 136, False),
        (9.0, 256, True),
        (10.0, 136, False),
        (12.0, 256, False),
        (12.0, 128, True),
    ],
)
def test_a_gpu_that_lacks_the_kernel_gets_no_warning(
    capability, width, is_taken, on_double, monkeypatch, recwarn
):
    monkeypatch.setattr(choice, "_capability", lambda _: capability)
    monkeypatch.setattr(choice, "_ANSWER", "cudnn" if is_taken else None)
    jax.jit(jaxops.dot_product_attention).lower(**arrays_of(width=width))
    assert (on_double(), len(recwarn)) == (is_taken, 0)


@pytest.mark.parametrize(
    ("answer", "implementation", "is_taken"),
    [("cudnn", None, True), ("xla", None, False), ("xla", "cudnn", True), ("", None, False)],
)
def test_the_environment_answers_for_the_default(
    answer, implementation, is_taken, on_double, monkeypatch
):
    monkeypatch.setenv("JAXOPS_ATTENTION", answer)
    monkeypatch.setattr(choice, "_ANSWER", choice._answer_of_environment())
    monkeypatch.setattr(choice, "_cuda_device", lambda: None)
    attend = functools.partial(jaxops.dot_product_attention, implementation=implementation)
    jax.jit(attend).lower(**arrays_of())
    assert on_double() == is_taken


@pytest.mark.parametrize(
    ("queries", "keys", "width", "mask", "is_taken"),
    [
        (2, 4096, 128, "keys", True),
        (2, 4098, 8, "keys", False),
        (2, 4098, 8, "dense", True),
        (3, 4099, 8, None, True),
        (2, 3, 8, "keys", True),
        (1, 2, 8, None, False),
        (2, 2, 264, None, False),
        (2, 4096, 8, "dropout", True),
        (2, 4097, 8, "dropout", False),
    ],
)
def test_the_sizes_that_the_default_gives_the_kernel(
    queries, keys, width, mask, is_taken, on_double
):
    query, key = (jax.ShapeDtypeStruct((n, 1, width), jnp.bfloat16) for n in (queries, keys))
    options = {"mask": mask and np.ones((queries if mask == "dense" else 1, keys), bool)}
    options = KEY | DROPOUT if mask == "dropout" else options
    jax.jit(functools.partial(jaxops.dot_product_attention, **options)).lower(query, key, key)
    assert on_double() == is_taken


def test_a_kernel_that_cannot_be_traced_is_passed_over(on_double, monkeypatch):
    monkeypatch.setattr(jax.nn, "dot_product_attention", raising)
    jax.jit(jaxops.dot_product_attention).lower(**arrays_of())
    assert not on_double()


def test_several_hosts_need_the_environments_word(on_double, monkeypatch, recwarn):
    monkeypatch.setattr(choice, "_ANSWER", None)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    for batch in (1, 2):
        jax.jit(jaxops.dot_product_attention).lower(**arrays_of((batch,)))
    assert not on_double()
    assert ["several hosts" in str(warning.message) for warning in recwarn] == [True]


@pytest.mark.parametrize(
    "obstacle",
    [
        {"query": np.float32(arrays_of()["query"])},
        {"value": arrays_of(width=16)["value"]},
        arrays_of(width=12),
        {"scale": -1.0},
        {"bias": 1.0},
        {"softcap": 1.0},
        {"sinks": np.zeros(4)},
        {"dropout_rate": 1.0},
        {"return_logsumexp": True},
        {"query": arrays_of()["query"][:, :1]},
        {"implementation": "cudnn"},  # This is no CUDA device.
    ],
    ids=lambda obstacle: next(iter(obstacle)),
)
def test_asking_for_cudnn_names_what_is_in_the_way(obstacle):
    with pytest.raises(ValueError, match=f"`{next(iter(obstacle))}`"):
        jaxops.dot_product_attention(**arrays_of() | obstacle | {"implementation": "cudnn"})


def test_jaxs_own_wrapper_keeps_the_residuals_that_we_replace(on_double, monkeypatch):
    """It only traces, which needs no GPU. With other residuals, tracing would raise."""
    wrapper = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{wrapper}.check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(f"{wrapper}.check_compute_capability", lambda least: float(least) <= 9)
    monkeypatch.setattr(f"{wrapper}.is_cuda_compute_capability_equal", lambda its: its == "9.0")
    monkeypatch.setattr(jax.nn, "dot_product_attention", JAXS_ATTENTION)
    program = str(jax.make_jaxpr(gradients_of(implementation="cudnn"))(arrays_of()))
    assert "dot_product_attention_fwd" in program
    assert "dot_product_attention_bwd" in program


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda y, q: y[::-1][::-1], "does not keep"),
        (lambda y, q: y * jnp.exp(jnp.float32(q)).astype(y.dtype), "other float32 residuals"),
    ],
    ids=["a copy of the result", "one more float32 array"],
)
def test_a_wrapper_with_other_residuals_is_refused(change, words, on_double, monkeypatch):
    def kernel(query, *arrays, **options):
        return change(double(query, *arrays, **options), query)

    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
    with pytest.raises(ValueError, match=words):
        jax.jit(gradients_of(implementation="cudnn")).lower(arrays_of())
