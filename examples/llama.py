"""A Llama in Flax NNX, with scanned layers and a tied head. Its parameters are float32."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import nnx

import jaxops
import jaxops.nnx
from examples.checkpoints import refuse


@dataclasses.dataclass(frozen=True)
class Config:
    """The sizes have the names of a Hugging Face `config.json`. `stock` leaves jaxops out."""

    vocab_size: int = 256
    hidden_size: int = 32
    intermediate_size: int = 64
    num_hidden_layers: int = 2
    num_attention_heads: int = 4
    num_key_value_heads: int = 2
    head_dim: int | None = None
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    dtype: str = "bfloat16"
    stock: bool = False

    @property
    def head_width(self):
        return self.head_dim or self.hidden_size // self.num_attention_heads


def _norm(config, rngs):
    norm = nnx.RMSNorm if config.stock else jaxops.nnx.RMSNorm
    return norm(config.hidden_size, epsilon=config.rms_norm_eps, dtype=config.dtype, rngs=rngs)


def _rotated(x, theta):
    """Rotary positions, for `[batch, length, heads, width]`."""
    half = x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), theta ** (-jnp.arange(half) / half))[None, :, None]
    cos, sin, a, b = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


class Layer(nnx.Module):
    def __init__(self, config, rngs):
        linear = functools.partial(nnx.Linear, use_bias=False, dtype=config.dtype, rngs=rngs)
        width, inner, self.config = config.hidden_size, config.intermediate_size, config
        queries = config.head_width * config.num_attention_heads
        shared = config.head_width * config.num_key_value_heads
        self.input_layernorm = _norm(config, rngs)
        self.q_proj, self.o_proj = linear(width, queries), linear(queries, width)
        self.k_proj, self.v_proj = linear(width, shared), linear(width, shared)
        self.post_attention_layernorm = _norm(config, rngs)
        self.gate_proj, self.up_proj = linear(width, inner), linear(width, inner)
        self.down_proj = linear(inner, width)

    def __call__(self, x):
        config, h = self.config, self.input_layernorm(x)
        heads = (*x.shape[:2], -1, config.head_width)
        q, k, v = (project(h).reshape(heads) for project in (self.q_proj, self.k_proj, self.v_proj))
        q, k = _rotated(q, config.rope_theta), _rotated(k, config.rope_theta)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += self.o_proj(attended.reshape(*x.shape[:2], -1))
        h = self.post_attention_layernorm(x)
        gate, up = self.gate_proj(h), self.up_proj(h)
        return x + self.down_proj(nnx.silu(gate) * up if config.stock else jaxops.swiglu(gate, up))


class Llama(nnx.Module):
    def __init__(self, config, rngs):
        self.config = config
        self.embed_tokens = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        keys = jax.random.split(rngs.params(), config.num_hidden_layers)
        self.layers = nnx.vmap(lambda key: Layer(config, nnx.Rngs(key)))(keys)
        self.norm = _norm(config, rngs)

    def __call__(self, tokens):
        """The last activations and the embedding table. Their product would be the logits."""
        graph, layers = nnx.split(self.layers)
        x = self.embed_tokens(tokens).astype(self.config.dtype)
        x, _ = jax.lax.scan(lambda x, layer: (nnx.merge(graph, layer)(x), None), x, layers)
        return self.norm(x), self.embed_tokens.embedding[...].astype(self.config.dtype)

    def copy(self, every=1, **changes):
        """A copy that keeps one layer in `every`, with `changes` to the config."""
        state = nnx.to_pure_dict(nnx.state(self))
        state["layers"] = jax.tree.map(lambda stacked: stacked[::every], state["layers"])
        depth = len(range(0, self.config.num_hidden_layers, every))
        config = dataclasses.replace(self.config, num_hidden_layers=depth, **changes)
        return _with_parameters(config, state)


def _with_parameters(config, parameters):
    graph, state = nnx.split(nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0))))
    nnx.replace_by_pure_dict(state, jax.tree.map(lambda a: jnp.array(a, jnp.float32), parameters))
    return nnx.merge(graph, state)


# What `transformers` takes for a field that a config leaves out.
_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}


def pretrained(checkpoint, **options):
    """The model in a `checkpoints.Checkpoint`. `options` are further fields of its `Config`."""
    stored = checkpoint.config
    field = "rope_scaling" if stored.get("rope_scaling") else "rope_parameters"
    rope = stored.get(field) or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        refuse(f"`{field}` is {rope} in config.json, and RoPE must be unscaled")
    checkpoint.config = {"tie_word_embeddings": False} | stored | rope
    checkpoint.require(
        model_type="llama",
        hidden_act="silu",
        tie_word_embeddings=True,
        attention_bias=False,
        mlp_bias=False,
        attention_dropout=0.0,
        rope_interleaved=False,
        partial_rotary_factor=1.0,
    )
    sizes = checkpoint.fields(_DEFAULTS)
    sizes["num_key_value_heads"] = sizes["num_key_value_heads"] or sizes["num_attention_heads"]
    config = Config(**sizes, **options)
    layer = nnx.eval_shape(lambda: Layer(config, nnx.Rngs(0)))

    def stacked(path):
        name = path.rpartition(".")[2]
        ((field, blank),) = nnx.to_pure_dict(nnx.state(getattr(layer, name))).items()
        names = (f"layers.{i}.{path}.weight" for i in range(config.num_hidden_layers))
        return name, {field: jnp.stack([checkpoint.take(n, blank.shape[::-1]).T for n in names])}

    paths = [f"self_attn.{n}_proj" for n in "qkvo"] + [
        f"mlp.{n}_proj" for n in ("gate", "up", "down")
    ]
    layers = dict(map(stacked, [*paths, "input_layernorm", "post_attention_layernorm"]))
    table = checkpoint.take_table("embed_tokens.weight", (config.vocab_size, config.hidden_size))
    scale = checkpoint.take("norm.weight", (config.hidden_size,))
    checkpoint.check_all_taken("rotary_emb.inv_freq")
    return _with_parameters(
        config, {"embed_tokens": {"embedding": table}, "layers": layers, "norm": {"scale": scale}}
    )
