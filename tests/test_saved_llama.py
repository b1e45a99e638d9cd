"""The Llama example on a small model in a folder, which has a chat template of its own."""

import json

import numpy as np
import pytest
import transformers
from flax import nnx
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from examples import chats, checkpoints, finetune_llama, llama, llama_files, tokenizing
from tests.contract.rows import case

pytestmark = pytest.mark.slow
TEMPLATE = (
    "Be brief.{% for m in messages %}[{{ m.role[0] }}]{{ '\\n' + m.content }}</s>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}[a]{{ '\\n' }}{% endif %}"
)
SIZES = {"vocab_size": 259, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}


def chat(question, answer):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return json.dumps({"messages": turns})


@pytest.fixture
def folder(tmp_path):
    """Its tokens are the bytes, a newline with a space, and two marks for an end."""
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĠ"]
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, [("Ċ", "Ġ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", "<|im_end|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(about | {"chat_template": TEMPLATE}))
    config = SIZES | {"model_type": "llama", "tie_word_embeddings": True}
    llama_files.save(tmp_path, llama.Llama(llama.Config(**SIZES), nnx.Rngs(0)), config)
    return tmp_path


def test_a_chat_has_the_tokens_of_the_whole_rendered_text(folder):
    tokenizer = tokenizing.Pretrained(str(folder))
    ((tokens, labels),) = chats.read(chat("hi", " yes"), tokenizer, 99)
    assert tokens == tokenizer.encode("Be brief.[u]\nhi</s>\n[a]\n yes</s>")
    assert [label for label in labels if label != chats.IGNORED] == [
        256,
        *tokenizer.encode("yes"),
        257,
    ]


@pytest.mark.parametrize(
    "options", [["--learning-rate=0.01"], case(["--lora=8", "--learning-rate=0.03"], always=False)]
)
def test_the_saved_model_gives_the_answer_that_it_learned(folder, options, capsys):
    (folder / "chats.jsonl").write_text("\n".join(chat(f"{n}?", "ok") for n in range(12)))
    common = [str(folder / "chats.jsonl"), "--prompt=77?", "--batch=4", "--length=40"]
    output = folder / "new" / "model"
    finetune_llama.main(
        [*common, f"--model={folder}", "--steps=60", f"--output={output}", *options]
    )
    first = capsys.readouterr().out
    assert "before training: 'ok'" not in first
    assert "after training: 'ok'" in first
    finetune_llama.main([*common, f"--model={output}", "--steps=1", "--learning-rate=0"])
    assert capsys.readouterr().out.count("training: 'ok'") == 2


@pytest.mark.parametrize("has_end_of_turn", [True, False])
def test_a_base_model_is_saved_with_the_template_and_stop_token_of_its_chats(
    folder, has_end_of_turn
):
    def edit(name, change):
        (folder / name).write_text(json.dumps(change(json.loads((folder / name).read_text()))))

    edit("tokenizer_config.json", lambda about: about | {"chat_template": None})
    edit("config.json", lambda config: config | {"eos_token_id": 257})
    if not has_end_of_turn:
        edit("tokenizer.json", lambda its: its | {"added_tokens": its["added_tokens"][:1]})
    settings = {"eos_token_id": 257, "do_sample": True, "temperature": 0.6}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    (folder / "chats.jsonl").write_text(chat("hi", "ok"))
    output = folder / "new"
    arguments = [f"--model={folder}", f"--output={output}", "--steps=1", "--batch=1"]
    finetune_llama.main([str(folder / "chats.jsonl"), *arguments])

    end, stops = ("<|im_end|>", [258, 257]) if has_end_of_turn else ("</s>", 257)
    saved = transformers.AutoTokenizer.from_pretrained(output)
    turns = json.loads(chat("hi", "ok"))["messages"][:1]
    prompt = saved.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    assert (prompt, saved.eos_token) == (f"<|im_start|>user\nhi{end}\n<|im_start|>assistant\n", end)
    assert transformers.AutoConfig.from_pretrained(output).eos_token_id == stops
    assert checkpoints.generation_config(output) == settings | {"eos_token_id": stops}


def test_a_distilled_model_is_saved_with_its_own_depth(folder):
    (folder / "text.txt").write_text("All work and no play. " * 9)
    arguments = [str(folder / "text.txt"), f"--model={folder}", f"--output={folder / 'new'}"]
    finetune_llama.main([*arguments, "--objective=distill", "--length=8", "--learning-rate=0"])
    before, after = (llama_files.pretrained(checkpoints.load(f)) for f in (folder, folder / "new"))
    np.testing.assert_array_equal(after.layers.q_proj.kernel[...], before.layers.q_proj.kernel[:1])


@pytest.mark.parametrize(
    "flag", ["--output=x", "--learning-rate=nan", "--learning-rate=-1", "--prompt="]
)
def test_a_bad_flag_is_named(flag, folder, capsys):
    with pytest.raises(SystemExit):
        finetune_llama.main([str(folder / "config.json"), "--tiny", flag])
    assert flag.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]
