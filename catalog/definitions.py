"""Every operator but the elementwise activations, as its definition in NumPy's float64."""

import functools

import jax
import numpy as np
from scipy import special

SELU_FLOOR = -1.6732632423543772 * 1.0507009873554805

softmax = functools.partial(special.softmax, axis=-1)
log_softmax = functools.partial(special.log_softmax, axis=-1)


def inverse_softplus(y, beta=1.0):
    return np.log(np.expm1(beta * y)) / beta


def glu(x):
    first, second = np.split(x, 2, -1)
    return first * special.expit(second)


def mask(key, rate, shape):
    return np.asarray(jax.random.bernoulli(key, 1.0 - rate, shape))


def dropout(x, key, rate, kept=None):
    return np.where(mask(key, rate, x.shape) if kept is None else kept, x / (1 - rate), 0)


def alpha_dropout(x, key, rate, kept=None):
    dropped = np.where(mask(key, rate, x.shape) if kept is None else kept, x, SELU_FLOOR)
    variance = (1 - rate) + rate * (1 - rate) * SELU_FLOOR**2
    return (dropped - rate * SELU_FLOOR) / np.sqrt(variance)


def rrelu(x, key, lower, upper):
    draws = np.float64(jax.random.uniform(key, x.shape))
    return np.where(x < 0, x * (lower + (upper - lower) * draws), x)


def embed(table, ids):
    return table[ids]


def reduce(losses, weights, reduction):
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    total = np.broadcast_to(weights, losses.shape).sum()
    return losses.sum() / total if total else 0.0


def _labelled(labels, classes, ignore_index, class_weights, sample_weights):
    """One-hot targets, and the weights of the classes and of the samples."""
    kept = np.ones(labels.shape) if ignore_index is None else labels != ignore_index
    w = np.ones(classes) if class_weights is None else class_weights
    s = kept * (1.0 if sample_weights is None else np.float64(sample_weights))
    return np.float64(labels[..., None] == np.arange(classes)), w, s


def nll_loss(
    x,
    labels,
    log_probs=False,
    reduction="mean",
    ignore_index=None,
    class_weights=None,
    sample_weights=None,
    axis=-1,
):
    x = np.moveaxis(x, axis, -1)
    q, w, s = _labelled(labels, x.shape[-1], ignore_index, class_weights, sample_weights)
    log_p = x if log_probs else np.log(np.maximum(x, 1e-7))
    return reduce(-s * (w * q * log_p).sum(-1), s * (q @ w), reduction)


def adjusted(logits, softcap=None, temperature=1.0, where=None):
    z = logits if softcap is None else softcap * np.tanh(logits / softcap)
    return z / temperature if where is None else np.where(where, z / temperature, -np.inf)


def _times(weights, values):
    """0 times an infinity is 0."""
    return weights * np.where(np.isinf(values) & (weights == 0), 0, values)


def cross_entropy(
    logits,
    labels,
    reduction="mean",
    ignore_index=None,
    class_weights=None,
    sample_weights=None,
    label_smoothing=0.0,
    z_loss=0.0,
    softcap=None,
    where=None,
    focal_gamma=0.0,
    axis=-1,
):
    z = np.moveaxis(adjusted(logits, softcap, where=where), axis, -1)
    exists = np.moveaxis(np.broadcast_to(True if where is None else where, logits.shape), axis, -1)
    soft = labels.dtype.kind == "f"
    hard = np.zeros(z.shape[:-1], int) if soft else labels
    q, w, s = _labelled(hard, z.shape[-1], ignore_index, class_weights, sample_weights)
    weight = s if soft else s * (q @ w)
    q = (1 - label_smoothing) * (np.moveaxis(labels, axis, -1) if soft else q)
    q = q + label_smoothing * exists / exists.sum(-1, keepdims=True)
    log_p = special.log_softmax(z, -1)
    losses = -s * _times(w * q, (-np.expm1(log_p)) ** focal_gamma * log_p).sum(-1)
    return reduce(losses + weight * z_loss * special.logsumexp(z, -1) ** 2, weight, reduction)


def binary_cross_entropy_with_logits(
    logits,
    labels,
    reduction="mean",
    sample_weights=None,
    pos_weight=None,
    ignore_index=None,
    label_smoothing=0.0,
    focal_gamma=0.0,
):
    s = (labels != ignore_index) * (1.0 if sample_weights is None else np.float64(sample_weights))
    y = np.where(labels == ignore_index, 0, labels) * (1 - label_smoothing) + label_smoothing / 2
    positive = (1 if pos_weight is None else pos_weight) * y * special.log_expit(logits)
    wrong = special.expit(-logits) * y + special.expit(logits) * (1 - y)
    losses = -(positive + (1 - y) * special.log_expit(-logits)) * wrong**focal_gamma
    return reduce(s * losses, s, reduction)


def distillation_loss(
    logits,
    teacher_logits,
    beta=0.0,
    temperature=1.0,
    reduction="mean",
    sample_weights=None,
    where=None,
    axis=-1,
):
    q, p = (
        special.softmax(adjusted(z, None, temperature, where), axis)
        for z in (logits, teacher_logits)
    )
    m = beta * p + (1 - beta) * q
    ends = {0: [(1, p, q)], 1: [(1, q, p)]}
    parts = ends.get(beta, [(beta, p, m), (1 - beta, q, m)])
    losses = sum(weight * special.rel_entr(a, b).sum(axis) for weight, a, b in parts)
    s = 1.0 if sample_weights is None else np.float64(sample_weights)
    return reduce(s * losses, s, reduction)


def _head(
    x, kernel, bias=None, transposed=False, low_rank=None, optimize=None, chunk_size=None, **others
):
    """The logits, and the options that the head does not use."""
    kernel = kernel.T if transposed else kernel
    kernel = kernel if low_rank is None else kernel + np.float64(low_rank[0]) @ low_rank[1]
    return x @ kernel + (0 if bias is None else bias), others


def token_stats(z, labels, counted):
    log_p = special.log_softmax(z, -1)
    own = np.take_along_axis(log_p, np.where(counted, labels, 0)[..., None], -1)[..., 0]
    floats = own, special.entr(np.exp(log_p)).sum(-1), special.logsumexp(z, -1)
    return *(np.where(counted, field, 0) for field in floats), np.where(counted, z.argmax(-1), -1)


def linear_cross_entropy(x, kernel, labels, return_stats=False, **options):
    logits, options = _head(x, kernel, **options)
    loss = cross_entropy(logits, labels, **options)
    if not return_stats:
        return loss
    counted = (labels != options.get("ignore_index")) & (options.get("sample_weights", 1) != 0)
    z = adjusted(logits, options.get("softcap"), where=options.get("where"))
    return loss, token_stats(z, labels, counted)


def linear_log_probs(x, kernel, labels, ignore_index=None, return_stats=False, **options):
    logits, options = _head(x, kernel, **options)
    options["temperature"] = np.expand_dims(options.get("temperature", 1.0), -1)
    z, counted = adjusted(logits, **options), labels != ignore_index
    if np.ndim(labels) == z.ndim:
        own = token_stats(z[..., None, :], labels, counted)[0]
        stats = own, *token_stats(z, z.argmax(-1), counted.any(-1))[1:]
    else:
        stats = token_stats(z, labels, counted)
    return (stats[0], stats) if return_stats else stats[0]


def linear_distillation_loss(
    x,
    kernel,
    teacher_x,
    teacher_kernel,
    reduction="mean",
    sample_weights=1.0,
    labels=None,
    ignore_index=None,
    label_weight=0.0,
    teacher_bias=None,
    teacher_softcap=None,
    teacher_transposed=False,
    softcap=None,
    **options,
):
    student, options = _head(x, kernel, **options)
    teacher, _ = _head(teacher_x, teacher_kernel, teacher_bias, teacher_transposed)
    student, teacher = adjusted(student, softcap), adjusted(teacher, teacher_softcap)
    losses, s = distillation_loss(student, teacher, reduction="none", **options), sample_weights
    if labels is not None:
        s, where = s * (labels != ignore_index), options.get("where")
        losses += label_weight * cross_entropy(student, labels, "none", ignore_index, where=where)
    return reduce(s * losses, np.float64(s), reduction)


def rms_norm(x, scale=None, epsilon=1e-6, scale_offset=0.0, axis=-1):
    y = x / np.sqrt(np.mean(x * x, axis, keepdims=True) + epsilon)
    return y if scale is None else y * _along(scale + scale_offset, x, axis)


def _along(parameter, x, axis):
    axes = np.atleast_1d(axis)
    padded = np.reshape(parameter, np.shape(parameter) + (1,) * (x.ndim - len(axes)))
    return np.moveaxis(padded, range(len(axes)), axes)


def layer_norm(x, scale=None, bias=None, epsilon=1e-6, axis=-1):
    y = rms_norm(x - x.mean(axis, keepdims=True), scale, epsilon, axis=axis)
    return y if bias is None else y + _along(bias, x, axis)


def group_norm(x, num_groups, scale=1.0, bias=0.0, epsilon=1e-6):
    groups = [
        layer_norm(g, None, None, epsilon, tuple(range(1, x.ndim)))
        for g in np.split(x, num_groups, -1)
    ]
    return np.concatenate(groups, -1) * scale + bias


def widen(arguments):
    """The arguments, with floating arrays as float64."""
    return {name: np.float64(a) if is_float(a) else a for name, a in arguments.items()}


def is_float(value):
    is_array = hasattr(value, "dtype") and not isinstance(value, type)
    return is_array and jax.numpy.issubdtype(value.dtype, np.floating)
