import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
import jaxops.linen
import jaxops.nnx
from catalog import definitions
from tests.modules.inputs import LABELS, X

WEIGHTS = np.float32([1, 2, 3, 4])


def assert_same_trees(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    jax.tree.map(assert_array_equal, a, b)


def parameters_of(module):
    return nnx.to_pure_dict(nnx.state(module, nnx.Param))


def test_both_namespaces_offer_the_same_classes():
    def own_classes(module):
        return {
            n
            for n in module.__all__
            if "jaxops" in getattr(getattr(module, n), "__module__", "") and n[0].isupper()
        }

    only_in_linen = {"MultiHeadDotProductAttention", "SelfAttention"}
    assert own_classes(jaxops.nnx) == own_classes(jaxops.linen) - only_in_linen
    assert len(own_classes(jaxops.nnx)) == 16


_LABEL_OPTIONS = {"ignore_index": -100, "class_weights": WEIGHTS, "reduction": "none"}
_LOGIT_OPTIONS = _LABEL_OPTIONS | {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 2.0}


@pytest.mark.parametrize(
    ("name", "options", "inputs", "expected"),
    [
        (
            "Softplus",
            {"beta": 2, "threshold": 3},
            [X],
            np.where(X > 1.5, X, np.logaddexp(0, 2 * X) / 2),
        ),
        ("LeakyReLU", {"negative_slope": 0.3}, [X], np.maximum(X, 0.3 * X)),
        ("LeakyReLU", {"alpha": WEIGHTS}, [X], np.minimum(X, 0) * WEIGHTS + np.maximum(X, 0)),
        ("HardSigmoid", {"alpha": 0.5, "beta": 0.6}, [X], np.clip(X / 2 + 0.6, 0, 1)),
        ("RReLU", {"upper": 0.375, "deterministic": True}, [X], np.maximum(X, X / 4)),
        (
            "NLLLoss",
            _LABEL_OPTIONS | {"log_probs": True},
            [X, LABELS],
            definitions.nll_loss(X, LABELS, True, **_LABEL_OPTIONS),
        ),
        (
            "CrossEntropyLoss",
            _LOGIT_OPTIONS,
            [X, LABELS, LABELS > 0],
            definitions.cross_entropy(X, LABELS, sample_weights=LABELS > 0, **_LOGIT_OPTIONS),
        ),
    ],
)
def test_fields_are_the_arguments_of_the_function(name, options, inputs, expected):
    module = getattr(jaxops.nnx, name)(**options)
    assert_allclose(nnx.jit(lambda module: module(*inputs))(module), expected, 1e-5)
    assert_allclose(getattr(jaxops.linen, name)(**options).apply({}, *inputs), expected, 1e-5)


def test_a_learnable_softplus():
    module = jaxops.nnx.Softplus(2, learnable=True)
    assert_allclose(nnx.grad(lambda module: module(1.0))(module)["beta"][...], -0.0913335, 1e-5)
    module = jaxops.linen.Softplus(2, learnable=True)
    gradients = jax.grad(module.apply)(module.init(jax.random.key(0), 1.0), 1.0)
    assert_allclose(gradients["params"]["beta"], -0.0913335, 1e-5)


def test_prelu_has_the_parameters_of_flax():
    ours, theirs = jaxops.nnx.PReLU(0.2), nnx.PReLU(0.2)
    assert_same_trees(parameters_of(ours), parameters_of(theirs))
    assert_array_equal(ours(X), theirs(X))
    variables = flax.linen.PReLU(negative_slope_init=0.2).init(jax.random.key(0), X)
    assert_same_trees(
        jaxops.linen.PReLU(negative_slope_init=0.2).init(jax.random.key(0), X), variables
    )
    assert_array_equal(jaxops.linen.PReLU().apply(variables, X), theirs(X))


def test_prelu_per_channel():
    gradient = nnx.grad(lambda module: module(X).sum())(jaxops.nnx.PReLU(num_features=4))
    assert_allclose(gradient["negative_slope"][...], np.minimum(X, 0).sum(0), 1e-6)
    variables = jaxops.linen.PReLU(num_features=4).init(jax.random.key(0), X)
    assert variables["params"]["negative_slope"].shape == (4,)
    with pytest.raises(ValueError, match="num_features=4"):
        jaxops.nnx.PReLU(num_features=4)(X[:, :1])


@pytest.mark.parametrize("use_bias", [True, False])
def test_the_head_has_the_parameters_of_a_dense_layer(use_bias):
    options = {"use_bias": use_bias, "bias_init": jax.nn.initializers.normal()}
    dense = nnx.Linear(4, 5, rngs=nnx.Rngs(0), **options)
    head = jaxops.nnx.LinearCrossEntropy(4, 5, ignore_index=-100, rngs=nnx.Rngs(0), **options)
    assert_same_trees(parameters_of(head), parameters_of(dense))
    assert_allclose(head.logits(X), dense(X), 1e-6)
    expected = definitions.cross_entropy(np.float64(dense(X)), LABELS, ignore_index=-100)
    assert_allclose(head(X, LABELS), expected, 1e-6)

    dense = flax.linen.Dense(5, **options)
    head = jaxops.linen.LinearCrossEntropy(5, ignore_index=-100, **options)
    variables = dense.init(jax.random.key(0), X)
    assert_same_trees(head.init(jax.random.key(0), X, LABELS), variables)
    logits = dense.apply(variables, X)
    assert_allclose(head.apply(variables, X, method="logits"), logits, 1e-6)
    expected = definitions.cross_entropy(np.float64(logits), LABELS, ignore_index=-100)
    assert_allclose(head.apply(variables, X, LABELS), expected, 1e-6)


class Block(nnx.Module):
    def __init__(self, dropout, rngs):
        self.linear = nnx.Linear(4, 4, rngs=rngs)
        self.layers = nnx.List([dropout(rate, rngs=rngs) for rate in (0.0, 0.5)])
        self.channels = dropout(0.5, broadcast_dims=(0,), rngs=rngs)

    def __call__(self, x):
        return x + self.channels(self.layers[1](self.layers[0](self.linear(x))))


def test_nnx_dropout_follows_flax_through_its_modes():
    def outputs(dropout):
        model, results = Block(dropout, nnx.Rngs(0, dropout=1)), []
        for switch in (model.train, model.train, model.eval, model.train):
            switch()
            results.append(model(X))
        return results

    assert_same_trees(outputs(jaxops.nnx.Dropout), outputs(nnx.Dropout))


def test_nnx_dropout_draws_keys_only_where_flax_does():
    def outputs(dropout):
        rngs = nnx.Rngs(0)
        calls = [(0.0, False), (1.0, False), (0.5, True), (0.5, False), (0.75, False)]
        return [dropout(rate)(X, deterministic=off, rngs=rngs) for rate, off in calls]

    assert_same_trees(outputs(jaxops.nnx.Dropout), outputs(nnx.Dropout))


@pytest.mark.slow
def test_nnx_transformations():
    def outputs(dropout):
        @nnx.split_rngs(splits=3)
        @nnx.vmap
        def stack(rngs):
            return Block(dropout, rngs)

        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat
        def layers(x, block):
            return block(x)

        step = nnx.jit(nnx.value_and_grad(lambda blocks: layers(jnp.array(X), blocks).var()))
        blocks = stack(nnx.Rngs(0))
        return jax.tree.leaves([step(blocks), step(blocks)])

    for ours, theirs in zip(outputs(jaxops.nnx.Dropout), outputs(nnx.Dropout), strict=True):
        assert_allclose(ours, theirs, 1e-4, 1e-5)


@pytest.mark.slow
def test_linen_dropout_follows_flax_through_its_transformations():
    linen = flax.linen

    def outputs(dropout):
        class Layer(linen.Module):
            @linen.compact
            def __call__(self, x, _):
                x = dropout(0.5, deterministic=True)(linen.Dense(4)(x))
                shared = dropout(0.5, deterministic=False)
                return shared(x) + shared(x) + dropout(0.0)(x, deterministic=False), None

        split = {"variable_axes": {"params": 0}, "split_rngs": {"params": True, "dropout": True}}
        model = linen.vmap(linen.scan(linen.remat(linen.jit(Layer)), length=2, **split), **split)()
        rngs = {"params": jax.random.key(0), "dropout": jax.random.key(1)}
        variables = jax.jit(model.init)(rngs, X, None)
        step = jax.value_and_grad(lambda v: model.apply(v, X, None, rngs=rngs)[0].var())
        return jax.tree.leaves(jax.jit(step)(variables))

    for ours, theirs in zip(outputs(jaxops.linen.Dropout), outputs(linen.Dropout), strict=True):
        assert_allclose(ours, theirs, 1e-4, 1e-5)


@pytest.mark.parametrize("name", ["dropout", "alpha_dropout"])
def test_a_call_may_override_the_rate(name):
    key, title = jax.random.key(0), name.title().replace("_", "")
    expected = getattr(definitions, name)(X, key, 0.25)
    assert_allclose(getattr(jaxops.nnx, title)(0.9)(X, rngs=key, rate=0.25), expected, atol=1e-6)
    module = getattr(jaxops.linen, title)(0.9, deterministic=False)
    assert_allclose(module.apply({}, X, rng=key, rate=0.25), expected, atol=1e-6)


def test_modules_pass_on_the_generator_and_the_key():
    key = jax.random.key(0)
    expected = jaxops.dropout(X, key, generator="fast")
    assert_array_equal(jaxops.nnx.Dropout(0.5, generator="fast")(X, rngs=key), expected)
    assert_array_equal(
        jaxops.linen.Dropout(0.5, generator="fast").apply({}, X, False, key), expected
    )
    expected = definitions.rrelu(X, key, 1 / 8, 1 / 3)
    assert_allclose(jaxops.nnx.RReLU()(X, rngs=key), expected, 1e-6)
    assert_allclose(jaxops.linen.RReLU().apply({}, X, False, key), expected, 1e-6)


class Everything(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.softplus = jaxops.nnx.Softplus(1.0 + seed, learnable=True)
        self.prelu = jaxops.nnx.PReLU(0.1 + seed, num_features=4)
        self.rrelu = jaxops.nnx.RReLU(rngs=rngs)
        self.dropout = jaxops.nnx.Dropout(0.5, rngs=rngs)
        self.alpha_dropout = jaxops.nnx.AlphaDropout(0.5, rngs=rngs)
        self.head = jaxops.nnx.LinearCrossEntropy(4, 5, ignore_index=-100, rngs=rngs)

    @nnx.jit
    def __call__(self):
        x = self.softplus(self.dropout(self.prelu(self.rrelu(X))))
        return self.head(self.alpha_dropout(x), LABELS)


def test_stored_parameters_keep_their_names_and_shapes():
    assert jax.tree.map(np.shape, parameters_of(Everything(0))) == {
        "softplus": {"beta": ()},
        "prelu": {"negative_slope": (4,)},
        "head": {"kernel": (4, 5), "bias": (5,)},
    }


def test_eval_reaches_every_random_module():
    model = Everything(0)
    assert model() != model()
    model.eval()
    assert model() == model()


def test_parameters_and_random_state_survive_orbax(tmp_path):
    saved, restored = Everything(0), Everything(1)
    saved()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(saved))
        checkpointer.wait_until_finished()
        nnx.update(restored, checkpointer.restore(tmp_path / "state", nnx.state(restored)))
    assert [restored(), restored()] == [saved(), saved()]


def test_a_head_inside_lora_is_refused():
    rngs = flax.nnx.Rngs(0)
    head = jaxops.nnx.LinearCrossEntropy(4, 5, rngs=rngs)
    wrapped = flax.nnx.LoRA(4, 2, 5, base_module=head, rngs=rngs)
    with pytest.raises(TypeError, match="`low_rank="):
        wrapped(X, labels=np.zeros(len(X), int))
