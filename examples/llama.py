"""A Llama in Flax NNX, with scanned, checkpointed layers, a tied head and float32 parameters."""

import dataclasses
import functools
from typing import NamedTuple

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
    norm = (nnx if config.stock else jaxops.nnx).RMSNorm
    return norm(config.hidden_size, epsilon=config.rms_norm_eps, dtype=config.dtype, rngs=rngs)


def _rotated(x, theta):
    """Rotary positions, for `[batch, length, heads, width]`."""
    half = x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), theta ** (-jnp.arange(half) / half))[None, :, None]
    cos, sin, a, b = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _attention(config, q, k, v, segment_ids):
    """Causal, within each packed document. Rotary positions are relative, so they need no reset."""
    if not config.stock:
        return jaxops.dot_product_attention(q, k, v, is_causal=True, segment_ids=segment_ids)
    ids = segment_ids
    mask = None if ids is None else ids[:, None, :, None] == ids[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True)


def _adapter(config, inputs, rank, outputs, key):
    return nnx.LoRA(inputs, rank, outputs, dtype=config.dtype, rngs=nnx.Rngs(key))


class Head(NamedTuple):
    """The last activations, the embedding table and its adapter, which together give the logits."""

    x: jax.Array
    table: jax.Array
    low_rank: tuple | None

    def logits(self):
        x, table, low_rank = jax.tree.map(lambda a: a.astype(self.x.dtype), self)
        logits = x @ table.T if low_rank is None else x @ table.T + x @ low_rank[0] @ low_rank[1]
        return logits.astype(jnp.float32)

    @property
    def options(self):
        """The keywords of a fused head."""
        return {"transposed": True, "dtype": self.x.dtype, "low_rank": self.low_rank}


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
        self.adapters = nnx.Dict()

    def _project(self, name, h):
        y = getattr(self, name)(h)
        return y + self.adapters[name](h) if hasattr(self.adapters, name) else y

    def __call__(self, x, segment_ids):
        config, h = self.config, self.input_layernorm(x)
        heads = (*x.shape[:2], -1, config.head_width)
        q, k, v = (self._project(f"{name}_proj", h).reshape(heads) for name in "qkv")
        q, k = _rotated(q, config.rope_theta), _rotated(k, config.rope_theta)
        attended = _attention(config, q, k, v, segment_ids)
        x += self.o_proj(attended.reshape(*x.shape[:2], -1))
        h = self.post_attention_layernorm(x)
        gate, up = self.gate_proj(h), self.up_proj(h)
        return x + self.down_proj(nnx.silu(gate) * up if config.stock else jaxops.swiglu(gate, up))


class Llama(nnx.Module):
    def __init__(self, config, rngs):
        self.config = config
        self.embed_tokens = (nnx if config.stock else jaxops.nnx).Embed(
            config.vocab_size, config.hidden_size, dtype=config.dtype, rngs=rngs
        )
        keys = jax.random.split(rngs.params(), config.num_hidden_layers)
        self.layers = nnx.vmap(lambda key: Layer(config, nnx.Rngs(key)))(keys)
        self.norm = _norm(config, rngs)
        self.adapters = nnx.Dict()

    def __call__(self, tokens, segment_ids=None):
        graph, layers = nnx.split(self.layers)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def through(x, layer):
            return nnx.merge(graph, layer)(x, segment_ids), None

        x, _ = jax.lax.scan(through, self.embed_tokens(tokens), layers)
        low_rank = None
        if hasattr(self.adapters, "head"):
            low_rank = self.adapters["head"].lora_a[...], self.adapters["head"].lora_b[...]
        return Head(self.norm(x), self.embed_tokens.embedding[...], low_rank)

    def add_adapters(self, rank, rngs):
        """Adds LoRA adapters, which start at zero, to the queries, the values and the head."""
        config = self.config
        new = functools.partial(_adapter, config, config.hidden_size, rank)
        for name in ("q_proj", "v_proj"):
            keys = jax.random.split(rngs.params(), config.num_hidden_layers)
            width = getattr(self.layers, name).out_features
            self.layers.adapters[name] = nnx.vmap(new, in_axes=(None, 0))(width, keys)
        self.adapters["head"] = new(config.vocab_size, rngs.params())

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
