"""Converts between the Llama of `llama.py` and the files of Hugging Face."""

import copy

import jax.numpy as jnp
import numpy as np
from flax import nnx

from examples import checkpoints
from examples.checkpoints import refuse
from examples.llama import Config, Layer, with_parameters

_IN_A_LAYER = [
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
    "input_layernorm",
    "post_attention_layernorm",
]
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
    stored, checkpoint = checkpoint.config, copy.copy(checkpoint)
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

    layers = dict(map(stacked, _IN_A_LAYER))
    table = checkpoint.take_table("embed_tokens.weight", (config.vocab_size, config.hidden_size))
    scale = checkpoint.take("norm.weight", (config.hidden_size,))
    checkpoint.check_all_taken("rotary_emb.inv_freq")
    return with_parameters(
        config, {"embed_tokens": {"embedding": table}, "layers": layers, "norm": {"scale": scale}}
    )


def save(folder, model, config, generation=None):
    """Writes the model with its adapters merged. The settings are those of `checkpoints.save`."""
    state = nnx.to_pure_dict(nnx.state(model))
    layers, depth = state["layers"], model.config.num_hidden_layers
    weights = {"model.embed_tokens.weight": state["embed_tokens"]["embedding"]}
    weights["model.norm.weight"] = state["norm"]["scale"]
    for path in _IN_A_LAYER:
        name = path.rpartition(".")[2]
        (stacked,) = map(np.asarray, layers[name].values())
        if adapter := layers.get("adapters", {}).get(name):
            stacked = stacked + np.asarray(adapter["lora_a"]) @ np.asarray(adapter["lora_b"])
        weights |= {f"model.layers.{i}.{path}.weight": stacked[i].T for i in range(depth)}
    checkpoints.save(folder, config | {"num_hidden_layers": depth}, weights, generation)
