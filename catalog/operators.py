"""One row for every operator. The contract, the accuracy tests and the benchmarks all read it."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

import jaxops
from catalog import attention, definitions, peers
from catalog.activations import ACTIVATIONS, BY_LABEL, NUMPY
from catalog.peers import Peers

# An axis is known by its size.
BATCH, WIDTH, VOCABULARY = 8, 4, 10
_rng = np.random.default_rng(0)


def uniform(low, high, *shape):
    return np.asarray(_rng.uniform(low, high, shape), np.float32)


# Every kink is at a multiple of 1/2, and finite differences must not straddle one.
X = np.float32(_rng.permutation(np.arange(-16, 16) / 4 + 0.11).reshape(BATCH, WIDTH))
KEY = np.uint32([7, 11])
LABELS = np.int32([2, 0, -100, 3, 1, 1, 0, 2])


@dataclasses.dataclass(frozen=True)
class Operator:
    """A small call with its float64 `definition`, and a large one to race against `peers`.

    `arguments` are arrays, the input first, and `options` are constants. `combine` turns a result
    into one array. `raced` takes the peers' arguments; by default it is the function itself.
    """

    name: str
    kind: str  # "elementwise", "rows", "loss", "head" or "attention"
    definition: Callable
    arguments: dict
    options: dict = dataclasses.field(default_factory=dict)
    variant: str = ""
    peers: Peers | None = None
    raced: Callable | None = None
    combine: Callable = lambda result: result

    @property
    def label(self):
        return self.name + self.variant

    @property
    def input(self):
        return next(iter(self.arguments))

    @property
    def elementwise(self):
        return self.kind == "elementwise"

    @property
    def ours(self):
        return self.raced or getattr(jaxops, self.name)

    def __call__(self, arguments):
        return self.combine(getattr(jaxops, self.name)(**arguments, **self.options))

    def reference(self, arguments):
        result = self.definition(**definitions.widen(arguments), **self.options)
        return np.asarray(self.combine(result))


def _activation(row):
    def definition(x, **given):
        return row.value(NUMPY, x, **{name: given[name] for name in row.parameters})

    # The first parameter has one value per channel, the others are scalars.
    parameters = {
        name: np.float32(value) + uniform(0, 0.002, *[WIDTH][i:])
        for i, (name, value) in enumerate(row.parameters.items())
    }
    arguments, variant = {"x": X, **parameters}, row.label.removeprefix(row.name)
    race = Peers(row.stock, row.torch), row.function
    return Operator(row.name, "elementwise", definition, arguments, row.options, variant, *race)


def _gated(name, label, peers, **options):
    row = BY_LABEL[label]

    def definition(gate, up, approximate=None, **parameters):
        return row.value(NUMPY, gate, **parameters) * up

    parameters = {name: uniform(1, 2) for name in row.parameters}
    arguments = {"gate": X, "up": uniform(-1, 1, BATCH, WIDTH), **parameters}
    variant = label.removeprefix(row.name)
    return Operator(name, "elementwise", definition, arguments, options, variant, peers)


def _fast_dropout(x, key, rate, generator):
    """Its masks have no outside definition, so this takes the plain call's."""
    kept = jaxops.dropout(np.ones(x.shape), key, rate, generator=generator) != 0
    return np.where(kept, x / (1 - rate), 0)


def _row(kind, name, arguments, options=None, variant="", peers=None, raced=None, **others):
    """`raced` may be a dict of the options for the race."""
    if isinstance(raced, dict):
        raced = functools.partial(getattr(jaxops, name), **raced)
    definition = others.pop("definition", None) or getattr(definitions, name)
    return Operator(
        name, kind, definition, arguments, options or {}, variant, peers, raced, **others
    )


def _with_stats(result):
    value, (log_probs, entropy, logsumexp, _) = result
    return value + 0.5 * log_probs + entropy - 0.25 * logsumexp


def log_probs_with_bonus(*arguments, **options):
    log_probs, stats = jaxops.linear_log_probs(*arguments, return_stats=True, **options)
    return log_probs + peers.ENTROPY_BONUS * stats.entropy


_random, _rows, _loss, _head = (
    functools.partial(_row, k) for k in ("elementwise", "rows", "loss", "head")
)
_DRAW, _RATE, _RACED_RATE = {"x": X, "key": KEY}, {"rate": 0.3}, {"rate": peers.RATE}
_FAST = {"generator": "fast"}
_SCALED = {"x": X, "scale": uniform(0.5, 1.5, WIDTH), "epsilon": uniform(0.5, 1)}
_AFFINE = _SCALED | {"bias": uniform(-1, 1, WIDTH)}
_IGNORE, _EACH = {"ignore_index": -100}, {"reduction": "none"}
_WEIGHTS = {"class_weights": uniform(1, 2, WIDTH), "sample_weights": uniform(1, 2, BATCH)}
_EXTRAS = {"label_smoothing": uniform(0.1, 0.2), "z_loss": uniform(0.1, 0.2), "softcap": X.max()}
_SOFT = {"logits": X, "labels": uniform(0.1, 0.4, BATCH, WIDTH)}
_FOCAL = {"label_smoothing": uniform(0.1, 0.2), "focal_gamma": uniform(1, 2)}
_BINARY = _SOFT | {"sample_weights": uniform(1, 2, BATCH, 1), "pos_weight": uniform(1, 2, WIDTH)}
_TEACHER = {
    "logits": X,
    "teacher_logits": uniform(-2, 2, BATCH, WIDTH),
    "temperature": uniform(1, 2),
}
_STUDENT = {"x": X, "kernel": uniform(-0.5, 0.5, WIDTH, VOCABULARY)}
_HEAD, _BIAS = _STUDENT | {"labels": LABELS}, {"bias": uniform(-1, 1, VOCABULARY)}
_PADDED = {"where": np.arange(VOCABULARY) != 7}
_HEADS = _STUDENT | {
    "teacher_x": uniform(-2, 2, BATCH, 3),
    "teacher_kernel": uniform(-1, 1, 3, VOCABULARY),
}
_CHUNKS, _SPEED, _MEMORY = {"chunk_size": 4}, {"optimize": "speed"}, {"optimize": "memory"}
_QKV = {
    "query": uniform(-1, 1, BATCH, 3, WIDTH, 2),
    "key": uniform(-1, 1, BATCH, 5, WIDTH, 2),
    "value": uniform(-1, 1, BATCH, 5, WIDTH, 2),
}
_SCORE_OPTIONS = {
    "bias": uniform(-1, 1, 1, WIDTH, 3, 5),
    "scale": uniform(0.5, 1),
    "softcap": uniform(1, 2),
    "sinks": uniform(-1, 1, WIDTH),
    "key_value_seq_lengths": np.int32([5, 2, 4, 5, 1, 3, 0, 5]),
}
_attention = functools.partial(
    _row, "attention", "dot_product_attention", definition=attention.dot_product_attention
)

OPERATORS = [
    *map(_activation, ACTIVATIONS),
    _row("elementwise", "inverse_softplus", {"y": abs(X) + 1, "beta": np.float32([1, 2, 0.5, 3])}),
    _gated("swiglu", "silu", peers.SWIGLU),
    _gated("geglu", "gelu", peers.GEGLU),
    _gated("geglu", "gelu(approximate=False)", None, approximate=False),
    _rows("glu", {"x": X}, peers=peers.GLU),
    _rows("softmax", {"x": X}, peers=peers.SOFTMAX),
    _rows("log_softmax", {"x": X}, peers=peers.LOG_SOFTMAX),
    _random("dropout", _DRAW, _RATE, "", peers.DROPOUT, _RACED_RATE),
    _random(
        "dropout",
        _DRAW,
        _RATE | _FAST,
        "(fast)",
        peers.DROPOUT,
        _RACED_RATE | _FAST,
        definition=_fast_dropout,
    ),
    _random("alpha_dropout", _DRAW, _RATE, "", peers.ALPHA_DROPOUT, _RACED_RATE),
    _random("rrelu", _DRAW | {"lower": uniform(0, 0.2), "upper": uniform(1, 2)}, peers=peers.RRELU),
    _rows("rms_norm", _SCALED | {"scale_offset": uniform(0, 1)}, peers=peers.RMS_NORM),
    _rows("layer_norm", _AFFINE, peers=peers.LAYER_NORM),
    _rows(
        "group_norm",
        _AFFINE,
        {"num_groups": 2},
        "",
        peers.GROUP_NORM,
        lambda x, *affine: jaxops.group_norm(x, peers.GROUPS, *affine),
    ),
    _loss(
        "nll_loss",
        {"x": X / 12 + 0.6, "labels": LABELS} | _WEIGHTS,
        _IGNORE,
        "",
        peers.NLL,
        {"log_probs": True},
    ),
    _loss(
        "cross_entropy",
        {"logits": X, "labels": LABELS} | _WEIGHTS | _EXTRAS,
        _IGNORE,
        "",
        peers.CROSS_ENTROPY,
    ),
    _loss("cross_entropy", _SOFT, _EACH, "(soft)"),
    _loss(
        "cross_entropy",
        {"logits": X, "labels": LABELS % 3, "where": np.arange(WIDTH) < 3} | _FOCAL,
        {},
        "(focal)",
    ),
    _loss("binary_cross_entropy_with_logits", _BINARY, peers=peers.BINARY),
    _loss("binary_cross_entropy_with_logits", _BINARY | _FOCAL, _IGNORE, "(focal)"),
    _loss("distillation_loss", _TEACHER, peers=peers.DISTILLATION),
    _loss("distillation_loss", _TEACHER, _EACH | {"beta": 0.25}, "(mixture)"),
    # The heads' rows cover the three plans: accumulate, recompute and store.
    _head("linear_cross_entropy", _HEAD | _BIAS, _IGNORE | _CHUNKS, "", peers.HEAD),
    _head(
        "linear_cross_entropy",
        _HEAD | _BIAS | _PADDED,
        _IGNORE | _CHUNKS | _EACH | _MEMORY,
        "(memory)",
        peers.HEAD,
        _MEMORY,
    ),
    _head(
        "linear_cross_entropy",
        _HEAD | _BIAS | {"kernel": _HEAD["kernel"].T},
        _IGNORE | _EACH | _SPEED | {"transposed": True},
        "(speed)",
        peers.HEAD,
        _SPEED,
    ),
    _head(
        "linear_log_probs",
        _HEAD | {"temperature": uniform(1, 2)},
        _IGNORE | _CHUNKS | {"return_stats": True},
        "(memory)",
        peers.LOG_PROBS,
        functools.partial(log_probs_with_bonus, optimize="memory"),
        combine=_with_stats,
    ),
    _head("linear_distillation_loss", _HEADS, _SPEED, "(speed)", peers.DISTILLING_HEAD, _SPEED),
    _head(
        "linear_distillation_loss",
        _HEADS | {"labels": LABELS, "label_weight": uniform(1, 2)} | _BIAS,
        _IGNORE | _CHUNKS | _MEMORY | {"beta": 1.0},
        "(memory)",
        peers.DISTILLING_HEAD,
        _MEMORY,
    ),
    _rows("embed", {"table": uniform(-1, 1, VOCABULARY, 3), "ids": LABELS % 3}),
    _attention(_QKV | {"mask": uniform(0, 1, BATCH, 1, 3, 5) < 0.6}, {"is_causal": True}),
    _attention(
        _QKV | _SCORE_OPTIONS | {"dropout_key": KEY},
        {"dropout_rate": 0.3, "return_logsumexp": True},
        "(all)",
        combine=lambda result: result[0] + result[1][..., None].astype(result[0].dtype),
    ),
]
BY_NAME = {op.label: op for op in OPERATORS}


def races(*kinds):
    """The rows of these kinds that are raced, grouped by their peers."""
    groups = {}
    for op in OPERATORS:
        if op.peers is not None and op.kind in kinds:
            groups.setdefault(op.peers, []).append(op)
    return groups
