"""The fused heads beside `x @ kernel` and a separate loss."""

import functools

import jax
import jax.numpy as jnp

import jaxops
from benchmarks.work import Work
from catalog import peers, samples
from catalog.operators import races
from catalog.samples import Sample

# The mesh, and the axes of the tokens and of the kernel.
LAYOUTS = {
    "batch split": ({"d": 4}, "d", ()),
    "batch and hidden axis split": ({"d": 4}, "d", ("d", None)),
    "batch and vocabulary split": ({"d": 2, "m": 2}, "d", (None, "m")),
    "vocabulary split": ({"m": 4}, None, (None, "m")),
}


def setting_of(shape, dtype):
    return f"{'x'.join(map(str, shape))} {dtype}"


def _logging(x, kernel, labels):
    loss, stats = jaxops.linear_cross_entropy(x, kernel, labels, return_stats=True)
    return loss, (jnp.mean(stats.predictions == labels), jnp.mean(stats.entropy))


def head(its_peers, shape, dtype, gradient=True):
    setting = setting_of(shape, dtype) + " forward" * (not gradient)
    work = Work.of(its_peers, races("head")[its_peers], setting, shape, dtype, gradient)
    if its_peers is peers.HEAD and gradient:
        work.ours[f"linear_cross_entropy(logging) {setting}"] = _logging
    return work


def on_table(loss):
    """`loss` for an embedding table in the kernel's place."""
    return lambda x, table, labels: loss(x, table.T, labels)


def tied(shape, dtype):
    tokens, hidden, words = shape
    ours = functools.partial(jaxops.linear_cross_entropy, transposed=True)
    return Work(
        {f"linear_cross_entropy(tied) {setting_of(shape, dtype)}": ours},
        {name: on_table(loss) for name, loss in peers.HEAD.baselines.items()},
        [Sample((tokens, hidden), dtype), samples.kernel((words, hidden), dtype, hidden_axis=-1)],
        [samples.labels((tokens,), words)],
    )


def on_mesh(layout, shape, dtype):
    mesh, token_axis, kernel_axes = LAYOUTS[layout]
    work = head(peers.HEAD, shape, dtype)
    (x, kernel), (labels,) = work.inputs, work.constants
    return work._replace(
        ours={f"{name}, {layout}": f for name, f in list(work.ours.items())[:2]},
        inputs=[x._replace(axes=(token_axis,)), kernel._replace(axes=kernel_axes)],
        constants=[labels._replace(axes=(token_axis,))],
        mesh=mesh,
    )


def _summed_by_vmap(loss):
    return lambda x, kernel, labels: jax.vmap(loss, (0, None, 0))(x, kernel, labels).sum()


def _summed_by_scan(loss):
    def summed(x, kernel, labels):
        return jax.lax.map(lambda pair: loss(pair[0], kernel, pair[1]), (x, labels)).sum()

    return summed


def ways_to_call():
    """Calls that could cost a careless head more memory than the unfused loss."""

    def work(name, wrap, tokens, hidden, words, dtype="float32", transposed=False, **options):
        ours = functools.partial(jaxops.linear_cross_entropy, **options)
        kernel = samples.kernel((words, hidden) if transposed else (hidden, words), dtype)
        inputs = [Sample((*tokens, hidden), dtype), kernel]
        name = f"{name}, {setting_of((*tokens, hidden, words), dtype)}"
        baselines = {"stock": wrap(peers.HEAD.stock), "tuned": wrap(peers.HEAD.tuned)}
        return Work({name: wrap(ours)}, baselines, inputs, [samples.labels(tokens, words)])

    def frozen(work):
        return work._replace(inputs=work.inputs[:1], constants=[work.inputs[1], *work.constants])

    def gradient_alone(loss):
        return lambda x, kernel, labels: jax.grad(loss, (0, 1))(x, kernel, labels)

    yield work("call on embedding.T", on_table, (1024,), 2048, 128256, transposed=True)
    yield frozen(work("call with a frozen kernel", lambda f: f, (1024,), 2048, 128256, "bfloat16"))
    yield work("call under vmap", _summed_by_vmap, (64, 256), 1024, 50257)
    yield work("call in a scan", _summed_by_scan, (64, 256), 1024, 50257)
    yield work("call under vmap of single tokens", _summed_by_vmap, (512,), 1024, 50257)
    yield work("call by jax.grad", gradient_alone, (4096,), 256, 32768)._replace(gradient=False)
