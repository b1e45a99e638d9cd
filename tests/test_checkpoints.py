"""The examples' loaders, on small models that are written in the Hugging Face layout."""

import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_array_equal
from tokenizers import Tokenizer, models, pre_tokenizers

from examples import checkpoints, gpt2, llama_files
from tests.modules.releases import STORED


def drawn(shapes):
    rng = np.random.default_rng(0)
    return {name: np.float32(rng.normal(size=shape)) for name, shape in shapes.items()}


LLAMA = {"model_type": "llama", "tie_word_embeddings": True, "vocab_size": 5, "hidden_size": 4}
LLAMA |= {"intermediate_size": 3, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 6}
_LLAMA_LAYER = {f"self_attn.{n}_proj": (12, 4) for n in "qkv"} | {"self_attn.o_proj": (4, 12)}
_LLAMA_LAYER |= {"mlp.gate_proj": (3, 4), "mlp.up_proj": (3, 4), "mlp.down_proj": (4, 3)}
_LLAMA_LAYER |= {"input_layernorm": 4, "post_attention_layernorm": 4}
LLAMA_WEIGHTS = drawn(
    {f"model.layers.0.{name}.weight": shape for name, shape in _LLAMA_LAYER.items()}
    | {"model.norm.weight": 4, "lm_head.weight": (5, 4)}
)
GPT2 = {"model_type": "gpt2", "vocab_size": 5, "n_positions": 7, "n_embd": 4, "n_head": 2}
GPT2 |= {"n_layer": 1, "n_inner": 3, "layer_norm_epsilon": 0.5, "attn_pdrop": 0.25}
_GPT2_LAYERS = {"h.0.attn.c_attn": (4, 12), "h.0.attn.c_proj": (4, 4), "h.0.mlp.c_fc": (4, 3)}
_GPT2_LAYERS |= {"h.0.mlp.c_proj": (3, 4), "h.0.ln_1": (4,), "h.0.ln_2": (4,), "ln_f": (4,)}
GPT2_WEIGHTS = drawn(
    {f"{name}.weight": shape for name, shape in _GPT2_LAYERS.items()}
    | {f"{name}.bias": shape[-1] for name, shape in _GPT2_LAYERS.items()}
    | {"wte.weight": (5, 4), "wpe.weight": (7, 4), "h.0.attn.bias": (1, 1, 7, 7)}
)


def load_llama(config=(), weights=()):
    return llama_files.pretrained(
        checkpoints.Checkpoint(LLAMA | dict(config), LLAMA_WEIGHTS | dict(weights))
    )


def load_gpt2(config=(), weights=()):
    checkpoint = checkpoints.Checkpoint(GPT2 | dict(config), GPT2_WEIGHTS | dict(weights))
    return gpt2.pretrained(checkpoint, False, nnx.Rngs(0))


def test_a_llama_takes_the_defaults_of_transformers_and_a_table_stored_as_its_head():
    model = load_llama()
    config = model.config
    assert (config.num_key_value_heads, config.rope_theta, config.rms_norm_eps) == (2, 1e4, 1e-6)
    assert_array_equal(model.embed_tokens.embedding[...], LLAMA_WEIGHTS["lm_head.weight"])
    assert nnx.eval_shape(lambda m: m(np.zeros((1, 3), int)), model)[0].shape == (1, 3, 4)
    assert load_llama({"rope_parameters": {"rope_theta": 5.0}}).config.rope_theta == 5


def test_loading_a_llama_leaves_the_config_that_will_be_saved():
    config = LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}
    checkpoint = checkpoints.Checkpoint(dict(config), LLAMA_WEIGHTS)
    llama_files.pretrained(checkpoint)
    assert checkpoint.config == config


def test_a_gpt2_honours_its_config():
    block = load_gpt2().blocks[0]
    assert (block.ln_1.epsilon, block.attention.dropout_rate, block.dropout.rate) == (
        0.5,
        0.25,
        0.1,
    )
    assert_array_equal(block.up.kernel[...], GPT2_WEIGHTS["h.0.mlp.c_fc.weight"])
    joined = GPT2_WEIGHTS["h.0.attn.c_attn.weight"]
    assert_array_equal(block.attention.key.kernel[...], joined[:, 4:8].reshape(4, 2, 2))


@pytest.mark.parametrize(
    ("load", "field", "value"),
    [
        (load_gpt2, "scale_attn_by_inverse_layer_idx", True),
        (load_gpt2, "scale_attn_weights", False),
        (load_gpt2, "activation_function", "relu"),
        (load_gpt2, "tie_word_embeddings", False),
        (load_gpt2, "model_type", "llama"),
        (load_llama, "hidden_act", "gelu"),
        (load_llama, "attention_bias", True),
        (load_llama, "attention_dropout", 0.1),
        (load_llama, "quantization_config", {"quant_method": "fp8"}),
        (load_llama, "rope_scaling", {"type": "linear", "factor": 2.0}),
        (load_llama, "rope_parameters", {"rope_type": "llama3"}),
    ],
)
def test_a_field_that_would_change_the_outputs_is_refused_by_name(load, field, value):
    with pytest.raises(SystemExit, match=field):
        load({field: value})


@pytest.mark.parametrize(
    ("load", "name", "array"),
    [
        (load_gpt2, "lm_head.weight", np.zeros((5, 4))),
        (load_llama, "embed_tokens.weight", np.zeros((5, 4))),
        (load_llama, "layers.0.mlp.up_proj.weight_scale", np.ones(1)),
        (load_llama, "layers.0.mlp.up_proj.weight", np.ones((3, 4), np.int8)),
        (load_llama, "norm.weight", np.ones(1)),
    ],
)
def test_a_weight_that_does_not_fit_is_refused_by_name(load, name, array):
    with pytest.raises(SystemExit, match=name):
        load(weights={name: array})


def test_a_tokenizer_neither_cuts_nor_pads_the_text(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"a": 0}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(2048)
    tokenizer.enable_padding(length=2048)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    encode = checkpoints.encoder(str(tmp_path))
    assert [len(encode("a " * count)) for count in (3, 100_000)] == [3, 100_000]


def test_a_llama_that_an_earlier_release_saved_gives_that_releases_output():
    model = llama_files.pretrained(checkpoints.load(STORED / "llama-0.4.0"), dtype="float32")
    expected = np.load(STORED / "llama-0.4.0-output.npy")
    np.testing.assert_allclose(model(np.int32([[1, 4, 2]]))[0], expected, atol=1e-5)
