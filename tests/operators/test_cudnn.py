"""The code around cuDNN's attention, on a CPU, with a double in the kernel's place."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jaxops
from jaxops._attention import cudnn, kernels
from tests.compiling import quick_jit
from tests.operators.attention_reference import FLOATS, errors, in_float64, normal, with_gradients
from tests.platforms import VARIANTS, cpu_only, cpu_variants

pytestmark = cpu_only
LENGTH = 12


def double(query, key, value, mask, call):
    """Like cuDNN, it hides keys by a finite bias, and saves its result and a float32 logsumexp."""
    assert {query.ndim, key.ndim, value.ndim, 4 if mask is None else mask.ndim} == {4}
    assert mask is None or mask.shape[0] in (1, len(query))
    assert mask is None or mask.shape[2:] == (query.shape[1], key.shape[1])

    def repeated(x):
        return jnp.repeat(jnp.float32(x), query.shape[2] // x.shape[2], 2)

    def scores(q, k, mask):
        z = call.scale * jnp.einsum("btnh,bsnh->bnts", jnp.float32(q), repeated(k))
        z = z if mask is None else z + jnp.where(mask, 0, -(2.0**41))
        return jnp.where(jnp.tri(*z.shape[2:], dtype=bool), z, -jnp.inf) if call.is_causal else z

    def mix(p, v):
        return jnp.einsum("bnts,bsnh->btnh", p, repeated(v))

    def forward(q, k, v, mask):
        logsumexp = jax.nn.logsumexp(z := scores(q, k, mask), -1)
        y = mix(jnp.exp(z - logsumexp[..., None]), v).astype(q.dtype)
        return y, (q, k, v, mask, logsumexp, y)

    def backward(saved, g):
        q, k, v, mask, logsumexp, y = saved
        z, pull_scores = jax.vjp(lambda q, k: scores(q, k, mask), q, k)
        p, g = jnp.exp(z - logsumexp[..., None]), jnp.float32(g)
        d_p, d_v = jax.vjp(mix, p, v)[1](g)
        return *pull_scores(p * (d_p - jnp.einsum("btnh,btnh->bnt", g, y)[..., None])), d_v, None

    attend = jax.custom_vjp(lambda *operands: forward(*operands)[0])
    attend.defvjp(forward, backward)
    return attend(query, key, value, mask)


@pytest.fixture
def on_double(monkeypatch, caplog):
    """The CPU passes for a CUDA device. It yields a function that tells whether the kernel ran."""
    monkeypatch.setattr(kernels, "fused_attention", double)
    monkeypatch.setattr(cudnn, "_cuda_device", lambda: jax.devices()[0])
    monkeypatch.setattr(cudnn, "_ANSWER", "cudnn")
    caplog.set_level(logging.DEBUG, "jaxops")

    def kernel_or_cpu(name, *arrays, method, **options):
        return VARIANTS[name, "gpu" if method.cudnn else "cpu"](*arrays, method=method, **options)

    names = ("attention_forward", "attention_backward")
    with cpu_variants({name: functools.partial(kernel_or_cpu, name) for name in names}):
        yield lambda: "runs on cuDNN" in caplog.text
    cudnn._passes_check.cache_clear()
    jax.clear_caches()


def arrays_of(batch=(2,), key_heads=2, width=8):
    rng = np.random.default_rng(0)
    shapes = [(*batch, LENGTH, heads, width) for heads in (4, key_heads, key_heads)]
    return {
        name: normal(rng, *shape).astype(jnp.bfloat16)
        for name, shape in zip(FLOATS, shapes, strict=False)
    }


def some_mask(*shape):
    mask = np.random.default_rng(1).random(shape) < 0.6
    mask[..., 0] = False  # With `is_causal`, the first query then sees nothing.
    return mask


def gradients_of(**static):
    return functools.partial(
        with_gradients, functools.partial(jaxops.dot_product_attention, **static)
    )


def assert_right(found, arrays, **static):
    assert np.max(list(errors(found, in_float64(arrays, static)))) < 2**-6


CALLS = {
    "causal and masked": ({"mask": some_mask(2, 1, LENGTH, LENGTH)}, {"is_causal": True}),
    "causal": ({}, {"is_causal": True}),
    "a mask per head": ({"mask": some_mask(4, 1, LENGTH)}, {}),
    "an offset": ({"query_offset": np.int32([-3, 2])}, {"is_causal": True}),
    "a window": ({"segment_ids": np.arange(LENGTH) // 5}, {"local_window_size": (2, 0)}),
    "more batch axes": (arrays_of((3, 2)) | {"mask": some_mask(3, 1, 1, 1, LENGTH)}, {}),
    "no batch axis": (arrays_of(()), {"scale": 0.1}),
    "fewer queries": ({"query": arrays_of()["query"][:, :6]}, {"is_causal": True}),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_kernel_gets_every_rule(name, on_double):
    arrays, static = arrays_of() | CALLS[name][0], CALLS[name][1]
    assert_right(quick_jit(gradients_of(**static))(arrays), arrays, **static)
    assert on_double()


def test_nan_beyond_the_lengths(on_double):
    clean = arrays_of() | {"query_seq_lengths": 7, "key_value_seq_lengths": np.int32([0, 5])}
    dirty = jax.tree.map(np.array, clean)
    dirty["query"][:, 7:] = dirty["key"][:, 5:] = dirty["value"][:, 5:] = np.nan
    assert_right(quick_jit(gradients_of())(dirty), clean)
    assert on_double()


@pytest.mark.whole_contract
def test_a_mapped_mask(on_double):
    masks = some_mask(3, LENGTH, LENGTH)
    found = quick_jit(jax.vmap(lambda mask: gradients_of()(arrays_of() | {"mask": mask})))(masks)
    assert_right(jax.tree.map(lambda x: x[2], found), arrays_of() | {"mask": masks[2]})
    assert on_double()


@pytest.mark.whole_contract
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
@pytest.mark.parametrize("spec", [jax.P("a", None, "b"), jax.P(None, "a")], ids=str)
def test_a_mesh_with_a_whole_mask(kind, spec, on_double):
    types = (getattr(jax.sharding.AxisType, kind.replace("Manual", "Auto")),) * 2
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=types)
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


@pytest.mark.whole_contract
def test_other_derivatives_and_exports_take_ours(on_double):
    query, key, value = arrays_of().values()

    def tangent(**options):
        attend = functools.partial(jaxops.dot_product_attention, key=key, value=value, **options)
        return np.float32(quick_jit(lambda q: jax.jvp(attend, [q], [q])[1])(query))

    exported = export.export(jax.jit(jaxops.dot_product_attention), platforms=["cuda"])
    assert "custom_call" not in exported(query, key, value).mlir_module()
    assert not on_double()
    np.testing.assert_allclose(tangent(), tangent(implementation="xla"), atol=2**-5)


def raising(*_):
    raise NotImplementedError("no such kernel")


def ignoring_the_mask(query, key, value, mask, call):
    return double(query, key, value, None, call)


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        (double, None),
        (raising, "no such kernel"),
        (ignoring_the_mask, "wrong numbers"),
    ],
)
def test_the_check_decides_and_warns_once(kernel, fault, on_double, monkeypatch, recwarn):
    monkeypatch.setattr(kernels, "fused_attention", kernel)
    monkeypatch.setattr(cudnn, "_ANSWER", None)
    for batch in (1, 2):
        arrays = arrays_of((batch,)) | {"mask": some_mask(LENGTH)}
        found = quick_jit(gradients_of())(arrays)
    assert_right(found, arrays)
    assert on_double() == (fault is None)
    assert [fault in str(warning.message) for warning in recwarn] == [True] * (fault is not None)


@pytest.mark.parametrize("is_sound", [True, False])
def test_the_check_tries_the_calls_own_kind(is_sound, on_double, monkeypatch, recwarn):
    """This kernel is 5% off, and only for a causal call with grouped heads and a mask per head."""

    def kernel(query, key, value, mask, call):
        is_special = call.is_causal and key.shape[2] < query.shape[2] and mask.shape[1] > 1
        factor = 1.05 if is_special and not is_sound else 1
        return double(query, key, factor * value, mask, call)

    monkeypatch.setattr(kernels, "fused_attention", kernel)
    monkeypatch.setattr(cudnn, "_ANSWER", None)
    attend = functools.partial(jaxops.dot_product_attention, is_causal=True)
    jax.jit(attend).lower(**arrays_of(), mask=some_mask(4, 1, LENGTH))
    assert (on_double(), len(recwarn)) == (is_sound, not is_sound)


@pytest.mark.parametrize(
    ("answer", "implementation", "is_taken"),
    [("cudnn", None, True), ("xla", None, False), ("xla", "cudnn", True), ("", None, False)],
)
def test_the_environment_answers_for_the_default(
    answer, implementation, is_taken, on_double, monkeypatch
):
    monkeypatch.setenv("JAXOPS_ATTENTION", answer)
    monkeypatch.setattr(cudnn, "_ANSWER", cudnn._answer_of_environment())
    monkeypatch.setattr(cudnn, "_cuda_device", lambda: None)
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
        (2, 3, 8, "keys", False),
        (1, 2, 8, None, False),
        (2, 2, 136, None, False),
    ],
)
def test_the_sizes_that_the_default_gives_the_kernel(
    queries, keys, width, mask, is_taken, on_double
):
    query, key = (jax.ShapeDtypeStruct((n, 1, width), jnp.bfloat16) for n in (queries, keys))
    mask = mask and np.ones((queries if mask == "dense" else 1, keys), bool)
    jax.jit(jaxops.dot_product_attention).lower(query, key, key, mask=mask)
    assert on_double() == is_taken


def test_a_kernel_that_cannot_be_traced_is_passed_over(on_double, monkeypatch):
    monkeypatch.setattr(kernels, "fused_attention", raising)
    jax.jit(jaxops.dot_product_attention).lower(**arrays_of())
    assert not on_double()


def test_several_hosts_need_the_environments_word(on_double, monkeypatch, caplog):
    monkeypatch.setattr(cudnn, "_ANSWER", None)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    jax.jit(jaxops.dot_product_attention).lower(**arrays_of())
    assert not on_double()
    assert "several hosts" in caplog.text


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
        {"mask": True, "query": arrays_of()["query"][:, :5]},
        {"implementation": "cudnn"},  # This is no CUDA device.
    ],
    ids=lambda obstacle: next(iter(obstacle)),
)
def test_asking_for_cudnn_names_what_is_in_the_way(obstacle):
    with pytest.raises(ValueError, match=f"`{next(iter(obstacle))}`"):
        jaxops.dot_product_attention(**arrays_of() | obstacle | {"implementation": "cudnn"})
