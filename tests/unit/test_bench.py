import json

import pytest
import torch

from sprat.cli.main import main
from support import tiny_llama


def test_table_and_json_hold_the_same_figures(tmp_path, capsys):
    file = tmp_path / "times.json"
    assert main(["bench", "--shapes", "256x512", "--tokens", "4", "1", "--json", str(file)]) == 0
    table, timings = capsys.readouterr().out, json.loads(file.read_text())["timings"]
    assert ("interleaved" in timings[0]["block"]) == torch.cuda.is_available()
    timings = [timing for timing in timings if timing["block"] == "256x512"]
    kernels = list(dict.fromkeys(timing["kernel"] for timing in timings))
    assert kernels[0].startswith("torch ") and kernels[-1].startswith("sprat ")
    assert [timing["tokens"] for timing in timings] == [1, 4] * len(kernels)
    assert all(t["microseconds"] > 0 and f"{t['microseconds']:.1f}" in table for t in timings)


def test_formats_that_round_their_inputs_are_timed_with_and_without_that(capsys):
    assert main(["bench", "--format", "w8a8", "--shapes", "256x512", "--tokens", "2"]) == 0
    rows = [line.rsplit(maxsplit=1)[0] for line in capsys.readouterr().out.splitlines()[-3:]]
    assert rows[:2] == ["torch _int_mm, GEMM alone", f"{rows[2]}, GEMM alone"]


def test_a_peer_that_refuses_a_shape_is_left_out(capsys):
    assert main(["bench", "--device", "cpu", "--shapes", "12x100", "--tokens", "1"]) == 0
    output = capsys.readouterr()
    assert "torch int4 is left out" in output.err and "sprat cpu" in output.out


def test_the_plot_has_a_line_for_each_kernel(tmp_path):
    pytest.importorskip("matplotlib")
    file = tmp_path / "plot.svg"
    arguments = ["--device", "cpu", "--shapes", "64x128", "--tokens", "1", "8", "--plot", str(file)]
    assert main(["bench", *arguments]) == 0
    assert all(words in file.read_text() for words in ("sprat cpu", "torch int4", "speed-up"))


def test_a_whole_model(tmp_path, capsys):
    tiny_llama(hidden_size=256, intermediate_size=512).config.save_pretrained(tmp_path)
    assert main(["bench", "--model", str(tmp_path), "--json", str(tmp_path / "times.json")]) == 0
    plain, quantized = json.loads((tmp_path / "times.json").read_text())["models"]
    assert quantized["megabytes"] < 0.4 * plain["megabytes"]
    assert {"a token, optimized", "prefill of 2048"} <= set(quantized["milliseconds"])
    assert quantized["kernel"] in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--shapes", "big"], "'big' is not llama-8b"),
        (["--tokens", "0"], "not a positive whole number"),
        (["--json", "no/such/folder.json"], "cannot write"),
        (["--group-size", "100"], "group_size of w4a16 must be one of"),
        (["--plot", "speed.txt"], "does not end in .png"),
        (["--backend", "tpu"], "unknown back end 'tpu'"),
        (["--device", "cuda:99"], "there is no device cuda:99"),
    ],
)
def test_bad_arguments_are_named(arguments, words, capsys):
    with pytest.raises(SystemExit) as stop:
        raise SystemExit(main(["bench", *arguments]))
    assert stop.value.code != 0 and words in capsys.readouterr().err


def test_a_layer_of_experts(monkeypatch, capsys):
    from sprat.cli.bench import experts

    monkeypatch.setitem(experts.EXPERTS, "mixtral", experts.ExpertsShape(4, 2, 128, 64))
    assert main(["bench", "--device=cpu", "--shapes", "mixtral", "--tokens", "1", "5"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-3:] if line.strip()]
    times = {row[0]: [float(time) for time in row[-2:]] for row in rows}
    assert min(times["torch"] + times["sprat"]) > 0
