"""For every public function and module, calls that together give each argument a say.

A case is a dict of arguments. Float arrays in a function's case are differentiated. In a module's
case, a name that starts with a dot goes to the call, and the others to the constructor.
"""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np

import jaxops
import jaxops.linen
import jaxops.nnx
from catalog import attention, definitions
from catalog.activations import ACTIVATIONS, BY_LABEL, NUMPY
from catalog.operators import KEY, LABELS, X
from jaxops._testing.compiling import quick_jit
from tests.platforms import four_devices

f32, _rng = np.float32, np.random.default_rng(5)


def uniform(low, high, *shape):
    return f32(_rng.uniform(low, high, shape))


class Subject(NamedTuple):
    """Something public, its parameters, and what it must equal in each of the `cases`."""

    name: str
    parameters: set
    ours: Callable
    reference: Callable
    cases: list


def parameters_of(function):
    listed = inspect.signature(function).parameters.items()
    return {n for n, p in listed if n != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def _of_function(name, definition, *cases):
    ours = getattr(jaxops, name)

    def reference(**given):
        return definition(**definitions.widen(given))

    return Subject(name, parameters_of(ours), ours, reference, list(cases))


def _activation(label, x, **parameters):
    return BY_LABEL[label].value(NUMPY, x, **BY_LABEL[label].parameters | parameters)


def _softplus(x, beta=1.0, threshold=20.0):
    return np.where(beta * x > threshold, x, np.logaddexp(0, beta * x) / beta)


def _leaky_relu(x, alpha=0.01, negative_slope=None):
    return np.where(x < 0, x * (alpha if negative_slope is None else negative_slope), x)


def _shrink(x, lambd=0.5, bias=0.0):
    return np.where(abs(x) > lambd, x - np.sign(x) * bias, 0)


def _gelu(x, approximate=True):
    return _activation("gelu" if approximate else "gelu(approximate=False)", x)


def _softmax(of_rows, x, axis=-1, where=True):
    return of_rows(np.where(where, x, -np.inf), axis=axis)


def _dropping(definition):
    def drop(x, key=None, rate=0.5, deterministic=False, broadcast_dims=(), **options):
        shape = [1 if axis in broadcast_dims else n for axis, n in enumerate(x.shape)]
        mask = definitions.mask(key, rate, shape)
        if options.get("generator") == "fast":  # Its masks have no outside definition.
            mask = np.asarray(jaxops.dropout(np.ones(shape), key, rate, generator="fast") != 0)
        y = x if deterministic else definition(x, key, rate, mask)
        return (y, np.broadcast_to(mask, x.shape)) if options.get("return_mask") else y

    return drop


def _rrelu(x, key=None, lower=1 / 8, upper=1 / 3, deterministic=False):
    mean = _leaky_relu(x, (lower + upper) / 2)
    return mean if deterministic else definitions.rrelu(x, key, lower, upper)


def _under_dtype(definition, *rounded):
    def head(dtype=None, **given):
        cast = {name: np.float64(given[name].astype(dtype or float)) for name in rounded}
        return definition(**given | cast)

    return head


_OTHER_VALUES = {"alpha": 0.4, "gamma": 2, "min_val": -0.5, "max_val": 2, "lambd": 1.25}
_DROPS = [
    {"x": X, "key": KEY, "rate": 0.3, "broadcast_dims": (1,), "return_mask": True},
    {"x": X, "key": KEY, "generator": "fast"},
    {"x": X, "key": KEY, "deterministic": True},
]
_ROWS = {"x": X, "axis": 0, "where": X > -3}
_NORM = {"x": X, "scale": uniform(0.5, 2, 8), "epsilon": f32(0.7), "axis": 0}
_WEIGHED = {"ignore_index": -100, "sample_weights": uniform(1, 2, 8), "reduction": "sum"}
_LABELLED = _WEIGHED | {"labels": LABELS, "class_weights": uniform(1, 2, 4)}
_SMOOTHED = {"label_smoothing": f32(0.2), "z_loss": f32(0.1), "softcap": f32(3)}
_TWO_ORDERS = np.stack([LABELS, np.roll(LABELS, 1)])  # A test maps over both.
_NLL = _LABELLED | {"x": X.T / 12 + 0.6, "axis": 0, "labels": LABELS % 4, "ignore_index": 1}
_ENTROPY = _LABELLED | _SMOOTHED | {"logits": X.T, "focal_gamma": f32(1.5), "axis": 0}
_ENTROPY |= {"where": (X.T < 3) | (np.arange(4)[:, None, None] == _TWO_ORDERS).any(1)}
_BINARY = {"logits": X[:, 0], "labels": np.minimum(LABELS, 1), "pos_weight": uniform(2, 3, 8)}
_BINARY |= _WEIGHED | {"label_smoothing": f32(0.2), "focal_gamma": f32(1.5)}
_TEACHING = {"beta": 0.3, "temperature": f32(2), "reduction": "sum"}
_HEAD = {"x": X, "kernel": uniform(-1, 1, 6, 4), "transposed": True, "labels": LABELS}
_HEAD |= {"bias": uniform(-1, 1, 6), "softcap": f32(3), "where": np.arange(6) < 5}
_HEAD |= {"ignore_index": -100, "low_rank": (uniform(-1, 1, 4, 2), uniform(-1, 1, 2, 6))}
_HEAD_LOSS = _WEIGHED | _SMOOTHED | {"class_weights": uniform(1, 2, 6), "return_stats": True}
_ROUNDED = {"x": X, "kernel": uniform(-1, 1, 4, 6), "dtype": jnp.bfloat16}
_TEACHER = {"teacher_x": uniform(-2, 2, 8, 4), "teacher_kernel": uniform(-1, 1, 4, 6)}
_QKV = {name: uniform(-2, 2, 2, 7, 2, 4) for name in ("query", "key", "value")}
_SCORES = {"bias": uniform(-1, 1, 2, 2, 7, 7), "mask": uniform(0, 1, 2, 1, 7, 7) < 0.8}
_LENGTHS = {"query_seq_lengths": np.int32([7, 5]), "key_value_seq_lengths": np.int32([4, 7])}
_WINDOW = {"scale": 0.7, "is_causal": True, "local_window_size": (3, 1)}
_DROPPED = {"dropout_rate": 0.3, "broadcast_dropout": True, "dropout_key": KEY}

_BY_HAND = [
    ("softplus", _softplus, {"x": X, "beta": uniform(1.99, 2.01, 4), "threshold": f32(1.5)}),
    ("inverse_softplus", definitions.inverse_softplus, {"y": -abs(X) - 1, "beta": f32(-2)}),
    ("leaky_relu", _leaky_relu, {"x": X, "alpha": f32(3)}, {"x": X, "negative_slope": f32(-2)}),
    ("gelu", _gelu, {"x": X, "approximate": False}),
    (
        "hard_sigmoid",
        functools.partial(_activation, "hard_sigmoid"),
        {"x": X, "alpha": f32(0.5), "beta": f32(0.25)},
    ),
    (
        "threshold",
        lambda x, threshold=1.0, value=0.0: np.where(x > threshold, x, value),
        {"x": X, "threshold": f32(-0.5), "value": f32(3)},
    ),
    ("shrink", _shrink, {"x": X, "lambd": f32(1), "bias": f32(0.3)}),
    ("hard_shrink", _shrink, {"x": X, "lambd": f32(1)}),
    (
        "swiglu",
        lambda gate, up, **alpha: _activation("silu", gate, **alpha) * up,
        {"gate": X, "up": X[::-1], "alpha": f32(1.7)},
    ),
    (
        "geglu",
        lambda gate, up, **form: _gelu(gate, **form) * up,
        {"gate": X, "up": X[::-1], "approximate": False},
    ),
    (
        "glu",
        lambda x, axis=-1: definitions.glu(x.swapaxes(axis, -1)).swapaxes(axis, -1),
        {"x": X, "axis": 0},
    ),
    ("softmax", functools.partial(_softmax, definitions.softmax), _ROWS),
    ("log_softmax", functools.partial(_softmax, definitions.log_softmax), _ROWS),
    ("dropout", _dropping(definitions.dropout), *_DROPS),
    ("alpha_dropout", _dropping(definitions.alpha_dropout), *_DROPS),
    (
        "rrelu",
        _rrelu,
        {"x": X, "key": KEY, "lower": f32(0.3), "upper": f32(2)},
        {"x": X, "key": KEY, "lower": f32(0.3), "upper": f32(2), "deterministic": True},
    ),
    ("rms_norm", definitions.rms_norm, _NORM | {"scale_offset": f32(1)}),
    ("layer_norm", definitions.layer_norm, _NORM | {"bias": uniform(-1, 1, 8)}),
    (
        "group_norm",
        definitions.group_norm,
        {"x": X.T, "num_groups": 2, "scale": X[:, 0], "bias": X[:, 1], "epsilon": f32(0.7)},
    ),
    (
        "embed",
        lambda table, ids, dtype=float: table[ids].astype(dtype),
        {"table": X, "ids": LABELS % 8, "dtype": jnp.bfloat16},
    ),
    ("nll_loss", definitions.nll_loss, _NLL, _NLL | {"log_probs": True}),
    ("cross_entropy", definitions.cross_entropy, _ENTROPY),
    (
        "binary_cross_entropy_with_logits",
        definitions.binary_cross_entropy_with_logits,
        _BINARY,
        {"logits": X, "labels": f32(0.9), "sample_weights": X > 0, "ignore_index": -100},
    ),
    (
        "distillation_loss",
        definitions.distillation_loss,
        {"logits": X, "teacher_logits": X[::-1], "sample_weights": uniform(1, 2, 4), "axis": 0}
        | _TEACHING
        | {"where": X > -3},
    ),
    (
        "linear_cross_entropy",
        _under_dtype(definitions.linear_cross_entropy, "x", "kernel"),
        _HEAD | _HEAD_LOSS,
        _ROUNDED | {"labels": LABELS % 4, "reduction": "none"},
    ),
    (
        "linear_log_probs",
        _under_dtype(definitions.linear_log_probs, "x", "kernel"),
        _HEAD | {"temperature": uniform(1, 2, 8), "return_stats": True},
        _ROUNDED | {"labels": LABELS % 4},
    ),
    (
        "linear_distillation_loss",
        _under_dtype(definitions.linear_distillation_loss, "x", "kernel", *_TEACHER),
        (_HEAD | _WEIGHED | _TEACHING | _TEACHER | {"label_weight": f32(0.5)})
        | {"teacher_kernel": uniform(-1, 1, 6, 4), "teacher_transposed": True}
        | {"teacher_bias": uniform(-1, 1, 6), "teacher_softcap": f32(2)},
        _ROUNDED | _TEACHER,
    ),
    (
        "dot_product_attention",
        attention.dot_product_attention,
        (_QKV | _SCORES | _LENGTHS | _WINDOW | _DROPPED)
        | {"query_offset": 1, "segment_ids": np.arange(7) // 4, "softcap": f32(2)}
        | {"sinks": uniform(-1, 1, 2), "return_logsumexp": True},
    ),
]
FUNCTIONS = [_of_function(*row) for row in _BY_HAND] + [
    _of_function(
        row.name,
        functools.partial(_activation, row.name),
        {"x": X} | {name: f32(_OTHER_VALUES[name]) for name in row.parameters},
    )
    for row in ACTIVATIONS
    if row.name not in [name for name, *_ in _BY_HAND]
]


def _standing_in(home, stock, name, *cases):
    ours, theirs = getattr(home, name), getattr(stock, name)
    parameters = parameters_of(ours) & parameters_of(theirs)
    return Subject(f"{home.__name__}.{name}", parameters, ours, theirs, list(cases))


def _clipped(*arrays, **_):
    """A `promote_dtype`, for Linen, which passes arrays, and for NNX, which passes a tuple."""
    return jax.tree.map(
        lambda x: jnp.clip(x, -0.5, 0.5), arrays[0] if isinstance(arrays[0], tuple) else arrays
    )


def _twice(f):
    return lambda *arguments, **options: 2 * f(*arguments, **options)


_IN_JAX_NN = {
    "celu": {"alpha": 0.4},
    "elu": {"alpha": 0.4},
    "gelu": {"approximate": False},
    "glu": {"axis": 0},
    "leaky_relu": {"negative_slope": 0.3},
    "log_softmax": _ROWS,
    "softmax": _ROWS,
}
_FLAX_DROPPED = {"dropout_rng": KEY, "dropout_rate": 0.3, "broadcast_dropout": False}
_IN_FLAX = [
    _QKV | _SCORES | _FLAX_DROPPED | {"is_causal": True, "promote_dtype": _clipped},
    _QKV | _FLAX_DROPPED | {"deterministic": True},
    _QKV | {"dtype": jnp.bfloat16, "force_fp32_for_softmax": True},
    _QKV | {"einsum_dot_general": _twice(jax.lax.dot_general)},
    _QKV
    | dict.fromkeys(["qk_attn_weights_einsum", "attn_weights_value_einsum"], _twice(jnp.einsum)),
]
STAND_INS = [
    *(_standing_in(jaxops.nn, jax.nn, name, {"x": X} | case) for name, case in _IN_JAX_NN.items()),
    _standing_in(jaxops.linen, flax.linen, "softmax", _ROWS),
    _standing_in(
        jaxops.nn,
        jax.nn,
        "dot_product_attention",
        _QKV | _SCORES | _LENGTHS | _WINDOW,
        _QKV | {"return_residual": True},
    ),
    _standing_in(jaxops.linen, flax.linen, "dot_product_attention", *_IN_FLAX),
    _standing_in(jaxops.nnx, flax.nnx, "dot_product_attention", *_IN_FLAX),
]


def _applied(flavor, name, **given):
    """Builds a module and calls it. With groups of devices, each row of the input is on its own."""

    def call(x):
        its = {k[1:]: v for k, v in given.items() if k[0] == "."} | ({} if x is None else {"x": x})
        fields = {k: v for k, v in given.items() if k[0] != "."}
        keys = {"params": 0, "dropout": 1, "other": 2}
        if flavor.__name__.endswith("linen"):
            keys = jax.tree.map(jax.random.key, keys)
            return getattr(flavor, name)(**fields).init_with_output(keys, **its)[0]
        fields |= {"rngs": flax.nnx.Rngs(**keys)} if "rngs" in fields else {}
        return getattr(flavor, name)(**fields)(**its)

    if "axis_index_groups" not in given:
        return call(None)
    mesh, split = jax.sharding.Mesh(four_devices(), "d"), jax.P("d")
    return quick_jit(
        jax.shard_map(call, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
    )(given[".x"])


def _of_module(flavor, name, reference, *cases):
    module = getattr(flavor, name)
    own = parameters_of(module.__init__) | {f".{n}" for n in parameters_of(module.__call__)}
    if name in ("PReLU", "RMSNorm") and flavor is jaxops.nnx:  # They pass the others on.
        own |= parameters_of(getattr(flax.nnx, name).__init__)
    ours = functools.partial(_applied, flavor, name)
    return Subject(f"{flavor.__name__}.{name}", own, ours, reference, list(cases))


def _as_function(name, **given):
    """Computes what a module gives, from the definition of its function."""
    (subject,) = (each for each in FUNCTIONS if each.name == name)
    given = {key.lstrip("."): given[key] for key in sorted(given, reverse=True)}
    return subject.reference(**given)


def _to_call(case, *names):
    return {f".{k}" if k in names else k: v for k, v in case.items()}


def _module_subjects(flavor, stock):
    is_nnx, random = stock is flax.nnx, jax.nn.initializers.normal(1.0)
    own_key = {".rngs" if is_nnx else ".rng": KEY}

    def of_function(name, function, *cases):
        return _of_module(flavor, name, functools.partial(_as_function, function), *cases)

    def standing_in(name, *cases, translate=lambda **given: given):
        def reference(**given):
            return _applied(stock, name, **translate(**given))

        return _of_module(flavor, name, reference, *cases)

    def drawing(name, function, *cases):
        def reference(**given):
            # A module of Flax's, under the same name, shows which key is drawn.
            spy = type(name, (stock.Dropout,), {"__call__": _next_key, "__module__": __name__})
            stream = {k: given.pop(k) for k in ("rngs", "rng_collection") if k in given}
            key = given.pop(*own_key, None)
            if key is None:
                home = SimpleNamespace(__name__=stock.__name__, **{name: spy})
                key = _applied(home, name, rate=0.5, **stream)
            return _as_function(function, x=given.pop(".inputs"), key=key, **given)

        base = {".inputs": X, "rngs": ...} | ({} if is_nnx else {"deterministic": False})
        others = [own_key, {"rng_collection": "other"}, {"deterministic": True}]
        cases = [base | cases[0] | case for case in (*cases, *others)]
        cases.append({k: v for k, v in cases[0].items() if k != "deterministic"})
        cases[-1] |= {".deterministic": True}
        return _of_module(flavor, name, reference, *cases)

    def head(**given):
        if is_nnx:
            del given["in_features"], given["rngs"]
        size, dtype = (
            given.pop("out_features" if is_nnx else "features"),
            given.pop("param_dtype", f32),
        )
        shape = (size, 4) if given.get("transposed") else (4, size)
        kernel, bias = given.pop("kernel_init")(KEY, shape, dtype), given.pop("bias_init", None)
        if given.pop("use_bias", True) and bias is not None:
            given["bias"] = np.asarray(bias(KEY, (size,), dtype))
        if given.pop("promote_dtype", None):
            given[".x"], kernel = jax.device_get(_clipped(given[".x"], kernel))
        return _as_function("linear_cross_entropy", kernel=np.asarray(kernel), **given)

    def without_offset(scale_offset=0.0, **given):
        start = given.get("scale_init", jax.nn.initializers.ones)
        return given | {"scale_init": lambda *shape: start(*shape) + scale_offset}

    x = uniform(-2, 3, 4, 3, 8)
    norm = {".x": x, "num_features": 8, "rngs": ..., "scale_init": random, "bias_init": random}
    norms = [
        norm | {"epsilon": 0.5, ".mask": x > -1, "param_dtype": jnp.bfloat16},
        norm | {"use_scale": False, "dtype": jnp.bfloat16},
        norm | {"use_bias": False, "reduction_axes": (1, 2), "feature_axes": 1, "num_features": 3},
        norm | {"axis_name": "d", "axis_index_groups": [[0, 1], [2, 3]], "promote_dtype": _clipped},
    ]
    groups = [case | {"num_groups": 2} for case in (*norms[:2], norms[3])]
    groups.append(norm | {"use_bias": False, "num_groups": None, "group_size": 2})
    groups += [] if is_nnx else [norm | {"num_groups": 2, "reduction_axes": (-1,)}]
    table = {"num_embeddings": 5, "features": 3, ".inputs": LABELS % 4, "embedding_init": random}
    sized = {"in_features": 4, "out_features": 6, "features": 6, "rngs": ..., "kernel_init": _waves}
    called = ("x", "labels", "sample_weights", "low_rank", "return_stats")
    full = {k: v for k, v in (_HEAD | _HEAD_LOSS).items() if k not in ("kernel", "bias")}
    small = sized | {".x": X, ".labels": LABELS % 4, "bias_init": _waves}
    drops = {"rate": 0.3, "broadcast_dims": (1,)}, {".rate": 0.6}, {"generator": "fast"}
    return [
        of_function("Softplus", "softplus", {".x": X, "beta": 2.0, "threshold": 1.5}),
        of_function(
            "LeakyReLU", "leaky_relu", {".x": X, "alpha": 3.0}, {".x": X, "negative_slope": 2.0}
        ),
        of_function("HardSigmoid", "hard_sigmoid", {".x": X, "alpha": 0.5, "beta": 0.25}),
        of_function("NLLLoss", "nll_loss", _to_call(_NLL | {"log_probs": True}, *called)),
        of_function("CrossEntropyLoss", "cross_entropy", _to_call(_ENTROPY, "logits", *called)),
        of_function(
            "BinaryCrossEntropyLoss",
            "binary_cross_entropy_with_logits",
            _to_call(_BINARY, "logits", *called),
        ),
        drawing("Dropout", "dropout", *drops),
        drawing("AlphaDropout", "alpha_dropout", *drops),
        drawing("RReLU", "rrelu", {"lower": 0.3, "upper": 2.0}),
        _of_module(
            flavor,
            "LinearCrossEntropy",
            head,
            small | _to_call(full, *called) | {"param_dtype": jnp.bfloat16},
            small | {".reduction": "none", "use_bias": False, "dtype": jnp.bfloat16},
            small | {"use_bias": False, "promote_dtype": _clipped},
        ),
        standing_in("RMSNorm", *norms, norm | {"scale_offset": 1.0}, translate=without_offset),
        standing_in("LayerNorm", *norms),
        standing_in("GroupNorm", *groups),
        standing_in(
            "Embed",
            table | {"rngs": ..., "dtype": jnp.float16, "param_dtype": jnp.bfloat16},
            table | {"rngs": ..., "promote_dtype": _clipped},
        ),
        standing_in(
            "PReLU",
            {".inputs": X, "negative_slope_init": 0.3, "param_dtype": jnp.bfloat16},
            {".inputs": X, "dtype": jnp.bfloat16, "promote_dtype": _clipped},
        ),
    ]


def _next_key(module):
    if isinstance(module, flax.nnx.Module):
        return module.rngs()
    return module.make_rng(module.rng_collection)


def _waves(_, shape, dtype):
    return jnp.cos(jnp.arange(np.prod(shape))).reshape(shape).astype(dtype)


MODULES = _module_subjects(jaxops.nnx, flax.nnx) + _module_subjects(jaxops.linen, flax.linen)
