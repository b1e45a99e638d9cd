"""A GPT-2 in ordinary Flax NNX. With jaxops, only the import and the head differ."""

import dataclasses

import flax.nnx
import jax.numpy as jnp
import optax

import jaxops
import jaxops.nnx
from examples.plumbing import IGNORED

_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields have the names of a Hugging Face `config.json`. `stock` leaves jaxops out."""

    vocab_size: int = 256
    n_positions: int = 128
    n_embd: int = 32
    n_head: int = 2
    n_layer: int = 1
    n_inner: int | None = None
    layer_norm_epsilon: float = 1e-5
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    resid_pdrop: float = 0.1
    stock: bool = False


def _imported(config):
    """Stands for the line `from flax import nnx`, or `from jaxops import nnx`."""
    return flax.nnx if config.stock else jaxops.nnx


def _layer_norm(config, rngs):
    return _imported(config).LayerNorm(
        config.n_embd, epsilon=config.layer_norm_epsilon, use_fast_variance=False, rngs=rngs
    )


class Block(flax.nnx.Module):
    def __init__(self, config, rngs):
        nnx, width, self.config = _imported(config), config.n_embd, config
        inner = config.n_inner or 4 * width
        self.ln_1, self.ln_2 = _layer_norm(config, rngs), _layer_norm(config, rngs)
        self.attention = nnx.MultiHeadAttention(
            config.n_head,
            width,
            dropout_rate=config.attn_pdrop,
            broadcast_dropout=False,
            deterministic=False,
            decode=False,
            rngs=rngs,
        )
        self.up = nnx.Linear(width, inner, rngs=rngs)
        self.down = nnx.Linear(inner, width, rngs=rngs)
        self.dropout = nnx.Dropout(config.resid_pdrop, rngs=rngs)

    def __call__(self, x):
        nnx = _imported(self.config)
        x += self.dropout(self.attention(self.ln_1(x), mask=nnx.make_causal_mask(x[:1, :, 0])))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.ln_2(x)))))


class GPT2(flax.nnx.Module):
    def __init__(self, config, rngs):
        nnx, self.config = _imported(config), config
        self.wte = nnx.Embed(config.vocab_size, config.n_embd, rngs=rngs)
        self.wpe = nnx.Embed(config.n_positions, config.n_embd, rngs=rngs)
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.n_layer)])
        self.ln_f = _layer_norm(config, rngs)
        self.dropout = nnx.Dropout(config.embd_pdrop, rngs=rngs)

    def __call__(self, tokens):
        """The mean loss of predicting each next token. Rows end in any number of IGNORED."""
        inputs, labels = jnp.maximum(tokens[:, :-1], 0), tokens[:, 1:]
        x = self.dropout(self.wte(inputs) + self.wpe(jnp.arange(inputs.shape[1]))[None])
        for block in self.blocks:
            x = block(x)
        x, table = self.ln_f(x), self.wte.embedding[...]
        if not self.config.stock:
            return jaxops.linear_cross_entropy(
                x, table, labels, ignore_index=IGNORED, transposed=True
            )
        losses = optax.softmax_cross_entropy_with_integer_labels(
            x @ table.T, jnp.maximum(labels, 0)
        )
        return losses.mean(where=labels != IGNORED)


def _load_attention(checkpoint, path, attention):
    """The checkpoint joins queries, keys and values in one layer, and has no axis of heads."""
    width = attention.in_features
    stored = {
        "c_attn": (attention.query, attention.key, attention.value),
        "c_proj": (attention.out,),
    }
    for name, layers in stored.items():
        outputs = len(layers) * width
        kernels = checkpoint.take(f"{path}.{name}.weight", (width, outputs))
        biases = checkpoint.take(f"{path}.{name}.bias", (outputs,))
        for i, layer in enumerate(layers):
            for parameter, joined in (layer.kernel, kernels), (layer.bias, biases):
                part = joined[..., i * width : (i + 1) * width]
                parameter[...] = jnp.asarray(part, jnp.float32).reshape(parameter.shape)


def pretrained(checkpoint, stock, rngs):
    """The model in a `checkpoints.Checkpoint`."""
    checkpoint.require(
        model_type="gpt2",
        activation_function="gelu_new",
        tie_word_embeddings=True,
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
        add_cross_attention=False,
        pruned_heads=None,
    )
    # These are the defaults of `transformers`, which also takes other names for four sizes.
    default = Config(vocab_size=50257, n_positions=1024, n_embd=768, n_head=12, n_layer=12)
    fields = checkpoint.fields(dataclasses.asdict(default)) | {"stock": stock}
    fields |= {name: checkpoint.config[k] for k, name in _ALIASES.items() if k in checkpoint.config}
    model = GPT2(Config(**fields), rngs)

    layers = {"wte": model.wte, "wpe": model.wpe, "ln_f": model.ln_f}
    for i, block in enumerate(model.blocks):
        layers |= {f"h.{i}.ln_1": block.ln_1, f"h.{i}.ln_2": block.ln_2}
        _load_attention(checkpoint, f"h.{i}.attn", block.attention)
        layers |= {f"h.{i}.mlp.c_fc": block.up, f"h.{i}.mlp.c_proj": block.down}
    for path, layer in layers.items():
        for field in flax.nnx.state(layer, flax.nnx.Param):
            key = f"{path}.{'bias' if field == 'bias' else 'weight'}"
            take = checkpoint.take_table if path == "wte" else checkpoint.take
            parameter = getattr(layer, field)
            parameter[...] = jnp.asarray(take(key, parameter.shape), jnp.float32)
    checkpoint.check_all_taken(".attn.bias", ".attn.masked_bias")
    return model
