"""The Llama example on chats, and with adapters."""

import json

import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

from examples import chats, finetune_gpt2, finetune_llama, llama, plumbing, tokenizing


def line(*contents):
    roles = ["user", "assistant"] * len(contents)
    return json.dumps(
        {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]}
    )


TEXT = "\n".join(line(f"{n}²?", str(n * n)) for n in range(8))
BYTES = tokenizing.Bytes()


def rows_of(text, length):
    return chats.packed(chats.read(text, BYTES, length), length)


def test_only_the_answers_are_labels():
    rows = rows_of(f"{line('a', 'B', 'c', 'D')}\n\n{line('e', 'F')}\n", 200)
    counts = rows.labels != chats.IGNORED
    assert bytes(rows.labels[counts].tolist()) == b"B<|im_end|>D<|im_end|>F<|im_end|>"
    assert_array_equal(rows.labels[counts], np.roll(rows.tokens, -1)[counts])
    assert_array_equal(np.unique(rows.segment_ids), [0, 1, 2])


@pytest.mark.slow
def test_a_packed_chat_sees_no_other():
    rows, model = rows_of(TEXT, 200), llama.Llama(llama.Config(dtype="float32"), nnx.Rngs(0))
    alone = chats.unpacked(rows)._replace(segment_ids=np.zeros((8, 200), int))
    assert len(rows.tokens) == 3
    assert_allclose(*(nnx.jit(finetune_llama.sft)(model, None, r)[0] for r in (rows, alone)), 1e-6)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("{", "not JSON"),
        ("[]", "must be"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', "must be"),
        ('{"messages": [{"role": "assistant", "content": null}]}', "must be"),
        (line("a"), "no message from the assistant"),
        ('{"messages": []}', "no message from the assistant"),
        (line("a", "\ud800"), "surrogate"),
        (line("a", "b").replace('"b"', 'null, "tool_calls": [{}]'), "`tool_calls`"),
        (line("a", "b").replace('"b"', '"b", "weight": 0.5'), "`weight`"),
        (line("a", "b").replace('"b"', '"b", "train": "no"'), "`train`"),
        (line("a", "b").replace('"a"', '"a", "train": true'), "`train` is set for the user"),
        (line("a", "b").replace('"b"', '"b", "reasoning_content": "c"'), "`reasoning_content`"),
        (line("a", "b").replace("]", '], "tools": [{}]'), "`tools`.*--ignore-field tools"),
        (line("a", "b").replace("user", "system").replace("]", '], "system": "c"'), "both"),
        (line("a", "b").replace("user", "assistant"), "opens with the assistant"),
    ],
)
def test_a_bad_line_is_named(bad, message):
    with pytest.raises(ValueError, match=f"line 3: .*{message}"):
        rows_of(f"{line('a', 'b')}\n\n{bad}", 128)


@pytest.mark.slow
@pytest.mark.parametrize("objective", finetune_llama.OBJECTIVES)
def test_adapters_train_alike_on_both_stacks(objective, tmp_path):
    path = tmp_path / ("chats.jsonl" if objective == "sft" else "text.txt")
    path.write_text(TEXT if objective == "sft" else TEXT.replace("{", "("))
    arguments = [str(path), "--tiny", "--steps=3", "--batch=2", "--lora=2"]
    arguments += ["--dtype=float32", f"--objective={objective}", "--length=130"]
    ours, stock = finetune_llama.main(arguments), finetune_llama.main([*arguments, "--stock"])
    assert_allclose(ours, stock, 1e-5)
    assert len(set(ours)) == 3


@pytest.mark.slow
def test_only_the_adapters_change():
    model = llama.Llama(llama.Config(stock=True), nnx.Rngs(0))
    table = np.array(model.embed_tokens.embedding[...])
    model.add_adapters(2, nnx.Rngs(1))
    plumbing.train(model, finetune_llama.sft, [rows_of(TEXT, 600)], 0.1, trained=nnx.LoRAParam)
    assert_array_equal(model.embed_tokens.embedding[...], table)
    assert all(each.lora_b[...].any() for each in model.layers.adapters.values())


@pytest.mark.parametrize("switch", ['"weight": 0', '"train": false'])
def test_an_answer_that_is_switched_off_is_no_label(switch):
    rows = rows_of(line("a", "B", "c", "D").replace('"B"', f'"B", {switch}'), 200)
    assert bytes(rows.labels[rows.labels != chats.IGNORED].tolist()) == b"D<|im_end|>"


def test_a_system_prompt_beside_the_messages_is_the_first_of_them():
    ((tokens, _),) = chats.read(line("a", "b").replace("]", '], "system": "S"'), BYTES, 99)
    assert bytes(tokens).startswith(b"<|im_start|>system\nS<|im_end|>\n<|im_start|>user\na")


RECORDS = [json.loads(each) for each in TEXT.splitlines()]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=4) for record in RECORDS),
        TEXT.replace("]", '], "prompt_id": 7, "tools": [], "score": 1'),
    ],
    ids=["an array", "indented", "more fields"],
)
def test_chats_as_people_save_them(text):
    assert chats.read(text, BYTES, 99, ["score"]) == chats.read(TEXT, BYTES, 99)


def test_a_bad_chat_in_an_array_is_named():
    with pytest.raises(ValueError, match="chat 9 of the array at line 1: it must be"):
        rows_of(json.dumps([*RECORDS, {"text": "a"}], indent=2), 99)


@pytest.mark.parametrize("record", ['{"text": "a"}', '[{"from": "a"}]', '["a", "b"]', "[1, 2]"])
@pytest.mark.parametrize(
    ("example", "message"), [(finetune_llama, 'must be {"messages"'), (finetune_gpt2, "holds JSON")]
)
def test_records_of_another_kind_are_no_prose(record, example, message, tmp_path, capsys):
    (tmp_path / "a.txt").write_text(f"{record}\n" * 500)
    with pytest.raises(SystemExit):
        example.main([str(tmp_path / "a.txt"), "--tiny"])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("prose", ["[1] A note.", "[1]\nA note.", "{A} poem", '"Yes": he said.'])
def test_prose_is_no_json(prose, tmp_path):
    assert not plumbing.holds_json(tmp_path / "a.txt", prose)


def test_a_prompt_that_is_too_long_is_skipped_and_counted(capsys):
    long = line("a" * 200, "b")
    assert rows_of(f"{long}\n{line('a', 'b')}\n{long}", 128).segment_ids.max() == 1
    assert "beyond --length: 2" in capsys.readouterr().err
    with pytest.raises(ValueError, match="--length"):
        rows_of(long, 128)


@pytest.mark.parametrize("name", ["a.json", "a.JSONL", "a.ndjson", "a.txt"])
def test_no_example_trains_on_raw_json(name, tmp_path, capsys):
    (tmp_path / name).write_text(TEXT, "utf-8-sig", newline="\r\n")
    for example, more, message in [
        (finetune_llama, [], "its chats fill 8 rows"),
        (finetune_llama, ["--objective=dpo"], "only sft reads"),
        (finetune_gpt2, [], "holds JSON"),
    ]:
        with pytest.raises(SystemExit):
            example.main([str(tmp_path / name), "--tiny", "--batch=9", "--length=64", *more])
        assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("stock", [False, True])
def test_the_cache_gives_what_whole_passes_give(stock):
    model, tokens = llama.Llama(llama.Config(dtype="float32", stock=stock), nnx.Rngs(0)), [5, 9, 2]
    found = model.generate(tokens, 6)
    logits = nnx.jit(lambda model, x: model(x).logits())(model, np.int32([tokens + found]))
    assert found == logits[0, 2:-1].argmax(-1).tolist()
    assert model.generate(tokens, 6, found[-1]) == found[: found.index(found[-1])]
