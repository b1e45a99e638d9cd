"""Reads and writes Hugging Face models. It refuses by name whatever an example cannot reproduce."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np

_UNQUANTISED = ("float16", "bfloat16", "float32", "float64")
# In any architecture, another value of these would change the outputs.
_ALWAYS_REQUIRED = {"quantization_config": None, "auto_map": None, "is_causal": True}


def _located(model, name):
    from huggingface_hub import hf_hub_download

    found = Path(model, name) if Path(model).is_dir() else hf_hub_download(model, name)
    return str(Path(found).resolve(strict=True))


def _path(model, name):
    try:
        return _located(model, name)
    except (OSError, ValueError) as error:
        raise SystemExit(
            f"Found no {name} for the model {model!r}. Give --model a hub name or a folder "
            f"with that file, or try --tiny.\n{error}"
        ) from None


def load(model):
    """The `Checkpoint` of a hub name or a folder."""
    from safetensors.flax import load_file

    config = json.loads(Path(_path(model, "config.json")).read_bytes())
    _path(model, "tokenizer.json")  # It is needed too, and better missed before a large download.
    return Checkpoint(config, load_file(_path(model, "model.safetensors")))


def generation_config(model):
    """The settings in the model's `generation_config.json`, or None without that file."""
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return json.loads(Path(_located(model, "generation_config.json")).read_bytes())
    except (FileNotFoundError, EntryNotFoundError):
        return None


def with_stop_token(config, token):
    """A copy of a `config.json` or a `generation_config.json` that stops at this token too."""
    if config is None or token is None:
        return config
    stops = config.get("eos_token_id")
    stops = stops if isinstance(stops, list) else [stops] * (stops is not None)
    return config if token in stops else config | {"eos_token_id": [token, *stops]}


def encoder(model):
    """The model's function from text to token ids."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(_path(model, "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: tokenizer.encode(text).ids


def save(folder, config, weights, generation=None):
    """Writes float32 weights, their `config.json`, and the settings for generation, if any."""
    from safetensors.numpy import save_file

    config = {name: value for name, value in config.items() if name != "torch_dtype"}
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "float32"}, indent=2))
    if generation is None:  # An earlier run into this folder may have left one.
        (folder / "generation_config.json").unlink(missing_ok=True)
    else:
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
    weights = {name: np.ascontiguousarray(array) for name, array in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def refuse(reason):
    raise SystemExit(f"This example cannot run that model: {reason}. Give another --model.")


class Checkpoint:
    """A model's `config.json` and its weights. Each weight is to be taken exactly once."""

    def __init__(self, config, weights):
        self.config = config
        self._weights = {
            name.removeprefix("transformer.").removeprefix("model."): array
            for name, array in weights.items()
        }

    def fields(self, defaults):
        """The config's values of these fields. One that is absent or null takes its default."""
        return {k: v if self.config.get(k) is None else self.config[k] for k, v in defaults.items()}

    def require(self, **supported):
        """Refuses a config that sets one of these fields to another value."""
        supported = supported | _ALWAYS_REQUIRED
        for name, value in self.fields(supported).items():
            if (value or None) != (supported[name] or None):
                refuse(f"`{name}` is {value!r} in config.json, and must be {supported[name]!r}")

    def take(self, name, shape):
        if name not in self._weights:
            refuse(f"it has no weight `{name}`")
        array = self._weights.pop(name)
        if array.dtype.name not in _UNQUANTISED:
            refuse(f"`{name}` is quantised to {array.dtype}")
        if array.shape != shape:
            refuse(f"`{name}` has shape {array.shape}, where config.json implies {shape}")
        return array

    def take_table(self, name, shape):
        """The embedding table that is the head too, under either name or both."""
        stored = [each for each in (name, "lm_head.weight") if each in self._weights]
        table, *copies = (self.take(each, shape) for each in stored or [name])
        if not all(jnp.array_equal(table, copy) for copy in copies):
            refuse(f"`lm_head.weight` differs from `{name}`, and the head must be tied")
        return table

    def check_all_taken(self, *buffers):
        """`buffers` are the endings of stored names that hold nothing learned."""
        if left := [name for name in self._weights if not name.endswith(buffers)]:
            refuse(f"it has {len(left)} weights that would go unused, such as `{min(left)}`")
