"""The Llama example on chats, and with adapters."""

import json

import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

from examples import chats, finetune_llama, llama, plumbing


def line(*contents):
    roles = ["user", "assistant"] * len(contents)
    return json.dumps(
        {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]}
    )


TEXT = "\n".join(line(f"{n}²?", str(n * n)) for n in range(8))


def rows_of(text, length):
    return chats.packed(chats.read(text, plumbing.encode_bytes, length), length)


def test_only_the_answers_are_labels():
    rows = rows_of(f"{line('a', 'B', 'c', 'D')}\n\n{line('e', 'F')}\n", 200)
    counts = rows.labels != chats.IGNORED
    assert bytes(rows.labels[counts].tolist()) == b"B<|im_end|>D<|im_end|>F<|im_end|>"
    assert_array_equal(rows.labels[counts], np.roll(rows.tokens, -1)[counts])
    assert_array_equal(np.unique(rows.segment_ids), [0, 1, 2])


@pytest.mark.whole_contract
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
        (line("a" * 200, "b"), "--length"),
    ],
)
def test_a_bad_line_is_named(bad, message):
    with pytest.raises(ValueError, match=f"line 3: .*{message}"):
        rows_of(f"{line('a', 'b')}\n\n{bad}", 128)


@pytest.mark.whole_contract
@pytest.mark.parametrize("objective", finetune_llama.OBJECTIVES)
def test_adapters_train_alike_on_both_stacks(objective, tmp_path):
    (tmp_path / "chats.jsonl").write_text(TEXT)
    arguments = [str(tmp_path / "chats.jsonl"), "--tiny", "--steps=3", "--batch=2", "--lora=2"]
    arguments += ["--dtype=float32", f"--objective={objective}", "--length=130"]
    ours, stock = finetune_llama.main(arguments), finetune_llama.main([*arguments, "--stock"])
    assert_allclose(ours, stock, 1e-5)
    assert len(set(ours)) == 3


@pytest.mark.whole_contract
def test_only_the_adapters_change():
    model = llama.Llama(llama.Config(stock=True), nnx.Rngs(0))
    table = np.array(model.embed_tokens.embedding[...])
    model.add_adapters(2, nnx.Rngs(1))
    plumbing.train(model, finetune_llama.sft, [rows_of(TEXT, 600)], 0.1, trained=nnx.LoRAParam)
    assert_array_equal(model.embed_tokens.embedding[...], table)
    assert all(
        each.lora_b[...].any() for each in (model.adapters["head"], *model.layers.adapters.values())
    )
