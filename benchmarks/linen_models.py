"""Models of a realistic size in ordinary Linen, each written once and run under both imports."""

import functools

import flax.linen
import jax
import jax.numpy as jnp

import jaxops.linen
from benchmarks.work import Work
from catalog import samples
from catalog.samples import Sample


def mean_square(nn, y):
    return jnp.mean(jnp.square(y.astype(jnp.float32)))


def _switched(name, *model):
    return under_both_imports(f"switch {name}", *model)


def under_both_imports(name, build, x, loss_of=mean_square):
    """`build(nn)` gives a module. Its parameters get gradients, from `loss_of(nn, result)`."""

    def loss_under(nn):
        def loss(variables, x, key):
            y, _ = build(nn).apply(variables, x, rngs={"dropout": key}, mutable="batch_stats")
            return loss_of(nn, y)

        return loss

    def initial(x):
        return {"params": build(flax.linen).init(jax.random.key(0), x)["params"]}

    shapes = jax.eval_shape(initial, samples.abstract(x))
    variables = jax.tree.map(lambda a: Sample(a.shape, a.dtype, 0.02), shapes)
    ours, stock = loss_under(jaxops.linen), loss_under(flax.linen)
    return Work({name: ours}, {"stock": stock}, [variables], [x, samples.KEY])


def attention_module(rate, batch=2, length=4096, width=256, heads=4):
    def build(nn):
        return nn.MultiHeadAttention(heads, dropout_rate=rate, deterministic=False)

    name = "attention module" + " with dropout" * bool(rate)
    return _switched(name, build, Sample((batch, length, width)))


def embedding(ids=8192, rows=128256, width=2048):
    def look_up(nn, table, ids):
        layer = nn.Embed(rows, width, dtype=table.dtype)
        return layer.apply({"params": {"embedding": table}}, ids)

    ours, stock = (functools.partial(look_up, nn) for nn in (jaxops.linen, flax.linen))
    arguments = [Sample((rows, width), "bfloat16")], [samples.labels((ids,), rows)]
    return Work({"switch Embed": ours}, {"stock": stock}, *arguments)


def _bottleneck(nn, x, inner, window, stride=1):
    convolve = functools.partial(nn.Conv, use_bias=False, dtype=x.dtype)
    norm = functools.partial(nn.BatchNorm, use_running_average=False, dtype=x.dtype)
    h = nn.relu(norm()(convolve(inner, (1, 1))(x)))
    h = nn.relu(norm()(convolve(inner, window, stride)(h)))
    h = norm()(convolve(4 * inner, (1, 1))(h))
    return nn.relu(
        h + (x if x.shape == h.shape else norm()(convolve(4 * inner, (1, 1), stride)(x)))
    )


def resnet50(batch):
    def build(nn):
        class ResNet(nn.Module):
            @nn.compact
            def __call__(self, x):
                x = nn.BatchNorm(use_running_average=False)(nn.Conv(64, (7, 7), 2)(x))
                x = nn.max_pool(nn.relu(x), (3, 3), (2, 2), "SAME")
                for stage, blocks in enumerate((3, 4, 6, 3)):
                    for block in range(blocks):
                        x = _bottleneck(nn, x, 64 << stage, (3, 3), 1 + (stage > 0 and block == 0))
                return nn.Dense(1000)(x.mean((1, 2)))

        return ResNet()

    return _switched(f"ResNet-50, batch {batch}", build, Sample((batch, 224, 224, 3)))


def resnet_blocks():
    """Four bottleneck blocks in bfloat16, with products for their 1 x 1 convolutions."""

    def build(nn):
        class Blocks(nn.Module):
            @nn.compact
            def __call__(self, x):
                def layer(h, width):
                    h = nn.Dense(width, use_bias=False, dtype=x.dtype)(h)
                    return nn.BatchNorm(use_running_average=False, dtype=x.dtype)(h)

                for _ in range(4):
                    x = nn.relu(x + layer(nn.relu(layer(nn.relu(layer(x, 64)), 64)), 256))
                return x

        return Blocks()

    return _switched("ResNet blocks", build, Sample((128, 56, 56, 256), "bfloat16"))


def handwritten_attention(batch=4, length=2048, heads=16, width=128, widened=True):
    """In bfloat16, with `nn.softmax`. If `widened`, it is causal and has float32 scores."""

    def attend(nn, q, k, v):
        scores = jnp.einsum("btnh,bsnh->bnts", q, k)
        if widened:
            scores = scores.astype(jnp.float32) * width**-0.5
            weights = nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e30))
        else:
            weights = nn.softmax(scores * width**-0.5)
        return jnp.einsum("bnts,bsnh->btnh", weights.astype(v.dtype), v)

    ours, stock = (functools.partial(attend, nn) for nn in (jaxops.linen, flax.linen))
    inputs = [Sample((batch, length, heads, width), "bfloat16", 1.0, seed) for seed in range(3)]
    name = "switch hand-written attention" + ", scores in bfloat16" * (not widened)
    return Work({name: ours}, {"stock": stock}, inputs, [])


def group_norm_and_silu(shape=(4, 64, 64, 320)):
    """As a diffusion model has them before each convolution."""

    def run(nn, x, scale, bias):
        norm = nn.GroupNorm(32, dtype=x.dtype)
        return nn.silu(norm.apply({"params": {"scale": scale, "bias": bias}}, x))

    ours, stock = (functools.partial(run, nn) for nn in (jaxops.linen, flax.linen))
    inputs = [Sample(shape, "bfloat16"), Sample(shape[-1:]), Sample(shape[-1:])]
    return Work({"switch GroupNorm and silu": ours}, {"stock": stock}, inputs, [])


def actor_and_critic(steps=10240, features=87, actions=8):
    """The two networks of Brax's PPO, in float32 and at its default widths."""

    def build(nn):
        def mlp(x, widths, outputs):
            for width in widths:
                x = nn.swish(nn.Dense(width)(x))
            return nn.Dense(outputs)(x)

        class Networks(nn.Module):
            @nn.compact
            def __call__(self, x):
                return jnp.concatenate([mlp(x, [32] * 4, 2 * actions), mlp(x, [256] * 5, 1)], -1)

        return Networks()

    return _switched("PPO networks", build, Sample((5, steps // 5, features)))


def for_accelerators():
    yield handwritten_attention()
    yield handwritten_attention(4, 4096, 8, 40, widened=False)
    yield group_norm_and_silu()
    yield actor_and_critic()
    yield resnet_blocks()
    yield embedding()


def for_cpus():
    yield from map(attention_module, (0.0, 0.1))
