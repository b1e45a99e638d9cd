"""A Llama in Flax NNX, with scanned, checkpointed layers, a tied head and float32 parameters."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import jaxops
import jaxops.nnx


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


def _rotated(x, theta, first):
    """Rotary positions, for `[batch, length, heads, width]`."""
    half = x.shape[-1] // 2
    angles = jnp.outer(first + jnp.arange(x.shape[1]), theta ** (-jnp.arange(half) / half))
    angles = angles[None, :, None]
    cos, sin, a, b = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _attention(config, q, k, v, segment_ids):
    """Causal, within each packed document. Rotary positions are relative, so they need no reset."""
    if not config.stock:
        return jaxops.dot_product_attention(q, k, v, is_causal=True, segment_ids=segment_ids)
    ids = segment_ids
    mask = None if ids is None else ids[:, None, :, None] == ids[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True)


def _attention_to_cache(config, q, k, v, first):
    """The queries stand from `first` on, and the keys after them are not yet written."""
    if not config.stock:
        return jaxops.dot_product_attention(q, k, v, is_causal=True, query_offset=first)
    mask = jnp.arange(k.shape[1]) <= first + jnp.arange(q.shape[1])[:, None]
    return jax.nn.dot_product_attention(q, k, v, mask=mask)


def _adapter(config, inputs, rank, outputs, key):
    return nnx.LoRA(inputs, rank, outputs, dtype=config.dtype, rngs=nnx.Rngs(key))


class Head(NamedTuple):
    """The last activations and the embedding table, which together give the logits."""

    x: jax.Array
    table: jax.Array

    def logits(self):
        return (self.x @ self.table.astype(self.x.dtype).T).astype(jnp.float32)

    @property
    def options(self):
        """The keywords of a fused head."""
        return {"transposed": True, "dtype": self.x.dtype}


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

    def __call__(self, x, segment_ids=None, cache=None, first=0):
        """Returns the result, and the `cache` of keys and values with those from `first` on."""
        config, h = self.config, self.input_layernorm(x)
        heads = (*x.shape[:2], -1, config.head_width)
        q, k, v = (self._project(f"{name}_proj", h).reshape(heads) for name in "qkv")
        q, k = (_rotated(each, config.rope_theta, first) for each in (q, k))
        if cache is None:
            attended = _attention(config, q, k, v, segment_ids)
        else:
            cache = jax.lax.dynamic_update_slice_in_dim(cache, jnp.stack([k, v]), first, 2)
            attended = _attention_to_cache(config, q, *cache, first)
        x += self.o_proj(attended.reshape(*x.shape[:2], -1))
        h = self.post_attention_layernorm(x)
        gate, up = self.gate_proj(h), self.up_proj(h)
        gated = nnx.silu(gate) * up if config.stock else jaxops.swiglu(gate, up)
        return x + self.down_proj(gated), cache


class Llama(nnx.Module):
    def __init__(self, config, rngs):
        self.config = config
        self.embed_tokens = (nnx if config.stock else jaxops.nnx).Embed(
            config.vocab_size, config.hidden_size, dtype=config.dtype, rngs=rngs
        )
        keys = jax.random.split(rngs.params(), config.num_hidden_layers)
        self.layers = nnx.vmap(lambda key: Layer(config, nnx.Rngs(key)))(keys)
        self.norm = _norm(config, rngs)

    def __call__(self, tokens, segment_ids=None):
        return self._run(tokens, segment_ids, None, 0)[0]

    def _run(self, tokens, segment_ids, caches, first):
        graph, layers = nnx.split(self.layers)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def through(x, layer_and_cache):
            layer, cache = layer_and_cache
            return nnx.merge(graph, layer)(x, segment_ids, cache, first)

        x, caches = jax.lax.scan(through, self.embed_tokens(tokens), (layers, caches))
        return Head(self.norm(x), self.embed_tokens.embedding[...]), caches

    def generate(self, prompt, most, end_of_text=None):
        """Returns the likeliest tokens after `prompt`, one by one, up to `end_of_text`."""
        config, (graph, state) = self.config, nnx.split(self)

        @functools.partial(jax.jit, donate_argnums=2)
        def step(state, tokens, caches, first):
            head, caches = nnx.merge(graph, state)._run(tokens[None], None, caches, first)
            return head._replace(x=head.x[0, -1]).logits().argmax(), caches

        sizes = len(prompt) + most, config.num_key_value_heads, config.head_width
        caches = jnp.zeros((config.num_hidden_layers, 2, 1, *sizes), config.dtype)
        tokens, seen = list(prompt), 0
        for _ in range(most):
            token, caches = step(state, jnp.array(tokens[seen:]), caches, seen)
            if int(token) == end_of_text:
                break
            seen, tokens = len(tokens), [*tokens, int(token)]
        return tokens[len(prompt) :]

    def add_adapters(self, rank, rngs):
        """Adds LoRA adapters, which start at zero, to the queries and the values."""
        config = self.config
        new = functools.partial(_adapter, config, config.hidden_size, rank)
        for name in ("q_proj", "v_proj"):
            keys = jax.random.split(rngs.params(), config.num_hidden_layers)
            width = getattr(self.layers, name).out_features
            self.layers.adapters[name] = nnx.vmap(new, in_axes=(None, 0))(width, keys)

    def copy(self, every=1, **changes):
        """A copy that keeps one layer in `every`, with `changes` to the config."""
        state = nnx.to_pure_dict(nnx.state(self))
        state["layers"] = jax.tree.map(lambda stacked: stacked[::every], state["layers"])
        depth = len(range(0, self.config.num_hidden_layers, every))
        config = dataclasses.replace(self.config, num_hidden_layers=depth, **changes)
        return with_parameters(config, state)


def with_parameters(config, parameters):
    graph, state = nnx.split(nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0))))
    nnx.replace_by_pure_dict(state, jax.tree.map(lambda a: jnp.array(a, jnp.float32), parameters))
    return nnx.merge(graph, state)
