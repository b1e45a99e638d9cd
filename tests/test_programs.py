"""The demo, the example and the benchmark commands, run as their users run them."""

import json
import re
import runpy
import sys

import jax
import pytest
from numpy.testing import assert_allclose

import jaxops
from benchmarks import device, tables
from examples import finetune_gpt2, finetune_llama


@pytest.fixture
def run(monkeypatch, capsys):
    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module, *map(str, arguments)])
        monkeypatch.delitem(sys.modules, module, raising=False)
        runpy.run_module(module, run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.slow
def test_the_demo_learns(run):
    last_line = run("jaxops.demo", "--epochs", 3, "--seed", 1).splitlines()[-1]
    assert float(re.fullmatch(r"test accuracy: (\d\.\d\d)", last_line)[1]) > 0.9


def test_the_demo_says_what_to_install(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "optax", None)
    with pytest.raises(SystemExit, match=r"pip install .*\[demo\]"):
        run("jaxops.demo")


@pytest.mark.slow
def test_a_tiny_gpt2_trains_alike_on_both_stacks(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("Short.\n\nA paragraph that is long enough to take two rows.\n\nThe end.")
    arguments = [str(text), "--tiny", "--steps=4", "--length=32"]
    assert_allclose(
        finetune_gpt2.main(arguments), finetune_gpt2.main([*arguments, "--stock"]), 1e-5
    )


def test_a_line_of_spaces_parts_paragraphs():
    rows = finetune_gpt2.padded_paragraphs("ab\n \t\ncd\ne", lambda text: list(text.encode()), 3)
    assert rows.tolist() == [[97, 98, -100, -100], [99, 100, 32, 101]]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(f"{n} squared is {n * n}." for n in range(9)))
    return str(tmp_path / "text.txt")


@pytest.mark.slow
@pytest.mark.parametrize("objective", finetune_llama.OBJECTIVES)
def test_a_tiny_llama_trains_alike_on_both_stacks(text, objective, capsys):
    arguments = [
        text,
        "--tiny",
        "--steps=3",
        "--length=15",
        "--dtype=float32",
        "--objective",
        objective,
    ]
    ours, stock = finetune_llama.main(arguments), finetune_llama.main([*arguments, "--stock"])
    assert_allclose(ours, stock, 1e-5)
    assert len(set(ours)) == 3
    assert "accuracy=" in capsys.readouterr().err


def test_the_llama_example_explains_bad_input(text, tmp_path, capsys):
    (tmp_path / "empty.txt").write_text("\n")
    for name, message in [
        ("none.txt", "cannot read"),
        ("empty.txt", "is empty"),
        (text, "longer text"),
    ]:
        with pytest.raises(SystemExit):
            finetune_llama.main([str(tmp_path / name), "--tiny"])
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_speed_benchmark_writes_its_data(run, tmp_path):
    run("benchmarks.speed", r"^relu 2\^14 float32 gradient", "--output", tmp_path / "speed.json")
    (results,) = json.loads((tmp_path / "speed.json").read_text())["results"].values()
    assert {"jaxops", "stock", "floor", "control"} <= set(results)
    assert results["jaxops"]["saved_bytes"] == 2**14


@pytest.mark.slow
@pytest.mark.mesh
def test_the_device_command_checks_times_and_feeds_the_report(tmp_path):
    arguments = [r"^cross_entropy (64x|bfloat16|on)", "--small", f"--output={tmp_path}/cpu.json"]
    assert device.main(arguments) == 0
    data = json.loads((tmp_path / "cpu.json").read_text())
    count = 1 + (jax.device_count() > 1)  # The second check splits the batch.
    assert len(data["checks"]) == count
    (results,) = data["results"].values()
    assert all(results[side]["seconds"] > 0 for side in ("jaxops", "stock", "tuned"))
    assert f"{count} of {count} checks passed" in tables.on_device(data)


def test_the_device_command_fails_on_a_wrong_operator(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(jaxops, "relu6", jaxops.tanh)
    assert device.main(["^relu6 float32$", "--small", f"--output={tmp_path}/cpu.json"]) == 1
    assert "FAILED relu6" in capsys.readouterr().out


def test_the_device_command_fails_if_jaxops_cannot_race(tmp_path, capsys, monkeypatch):
    """By then, the checks are in the file."""

    def broken(*_, **__):
        raise RuntimeError(f"{len(json.loads(output.read_text())['checks'])} check saved")

    output = tmp_path / "cpu.json"
    monkeypatch.setattr(jaxops, "linear_cross_entropy", broken)
    assert device.main(["^relu6 float32$|^tuning", "--small", f"--output={output}"]) == 1
    assert "4096 bfloat16: RuntimeError: 1 check saved" in capsys.readouterr().out
