import json

import vllm

from engines import DEVICE, OPTIONS, llama
from sprat.cli.main import main


def test_doctor_reports_on_vllm(capsys, monkeypatch):
    assert main(["doctor"]) == 0
    assert f"vLLM: {vllm.__version__}, which takes --quantization" in capsys.readouterr().out
    monkeypatch.setenv("VLLM_PLUGINS", "another")
    monkeypatch.setattr("sprat.vllm.compat.installed_version", lambda: "1.2.0")
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "VLLM_PLUGINS leaves sprat out" in output and "is 1.2.0; upgrade sprat" in output


def test_bench_times_a_model_beside_vllms_own_kernels(tmp_path):
    llama().save_pretrained(tmp_path)
    arguments = ["--model", tmp_path, "--vllm", json.dumps(OPTIONS | {"enforce_eager": True})]
    arguments += ["--tokens", 1, 3, "--device", DEVICE, "--json", tmp_path / "times.json"]
    assert main(["bench", *map(str, arguments)]) == 0
    ours, theirs = json.loads((tmp_path / "times.json").read_text())["models"]
    assert (ours["kernel"], theirs["kernel"]) == ("sprat", "vLLM's own")
    assert ours["megabytes"] < theirs["megabytes"]
    assert [*ours["milliseconds"]] == ["decode 1", "decode 3", "prefill of 63"]
