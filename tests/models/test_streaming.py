"""Quantizing a block at a time gives what `quantize` does, resumes, and needs little memory."""

import os
import sys

import pytest
import torch

import sprat
from sprat.checkpoints import sharded
from sprat.cli.main import main
from sprat.cli.resuming import work_folder
from sprat.cli.sources import open_float_checkpoint
from sprat.integrations.paging import PagedModel
from sprat.nn.recipe import Recipe
from sprat.streaming import Streaming
from support import relative_error, run_python, tiny_llama
from tiny_models import inputs_for, output_of, tiny_model


def streamed(source, out, calibration, format="w4a16", **options):
    paged = PagedModel(open_float_checkpoint(source), torch.device("cpu"), None)
    streaming = Streaming(paged, Recipe(format, {}, **options))
    with work_folder(out, "the same", is_costly=True) as work:
        streaming.quantize(work, calibration)
        out.mkdir()
        streaming.write(out, {})
        return streaming.run([lambda: output_of(paged.model)], "Running")[0]


def assert_same(folder, model):
    torch.testing.assert_close(sprat.load(folder).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:sprat. no calibration batch reaches")
@pytest.mark.parametrize(
    ("task", "kind", "options"),
    [
        ("causal", "llama", {"skip": [], "format": "w4a8"}),
        ("causal", "gemma", {"embeddings": "w8a16"}),
        ("causal", "mixtral", {}),
        ("causal", "zamba2", {}),
        ("causal", "xlm", {}),
        ("seq2seq", "t5", {}),
        ("masked", "albert", {}),
        ("vision", "vit", {}),
    ],
)
def test_it_gives_what_quantize_does(task, kind, options, tmp_path, monkeypatch):
    monkeypatch.setattr(sharded, "_JOINED_BYTES", 30_000)
    (model := tiny_model(task, kind)).save_pretrained(tmp_path / "floats")
    output = streamed(tmp_path / "floats", tmp_path / "out", None, **options)
    assert_same(tmp_path / "out", sprat.quantize(model, **options))
    torch.testing.assert_close(output, output_of(model))
    streamed(tmp_path / "floats", tmp_path / "calibrated", [inputs_for(model)], **options)
    calibrated = output_of(sprat.load(tmp_path / "calibrated"))
    assert calibrated.isfinite().all() and not torch.equal(calibrated, output)


def test_rwkv_is_saved_without_its_rescaling(tmp_path):
    (model := tiny_model("causal", "rwkv", rescale_every=1)).save_pretrained(tmp_path / "floats")
    expected, batches = output_of(model), [inputs_for(model)]
    streamed(tmp_path / "floats", tmp_path / "streamed", batches, "w8a16")
    sprat.save(sprat.quantize(model, "w8a16", calibration=batches), tmp_path / "saved")
    assert torch.equal(output_of(sprat.load(tmp_path / "saved")), output_of(model))
    assert relative_error(output_of(model), expected) < 0.02
    assert relative_error(output_of(sprat.load(tmp_path / "streamed")), expected) < 0.02


@pytest.mark.formats("w4a16", "w4a4")
def test_an_interrupted_calibration_resumes_to_the_same_codes(
    format, tmp_path, monkeypatch, capsys
):
    model, batches = tiny_llama(torch.float32, num_hidden_layers=3), torch.randint(64, (3, 40))
    model.save_pretrained(tmp_path / "floats")
    finish, finished = sharded.finish_file, []

    def stop_at_the_third(unfinished, path):
        finished.append(path.name)
        if len(finished) == 3:
            raise KeyboardInterrupt
        finish(unfinished, path)

    monkeypatch.setattr(sharded, "finish_file", stop_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        streamed(tmp_path / "floats", tmp_path / "out", batches, format)
    streamed(tmp_path / "floats", tmp_path / "out", batches, format)
    assert finished[2:] == ["model.layers.2.safetensors"] * 2
    assert "Resuming after 2 blocks" in capsys.readouterr().out
    assert_same(tmp_path / "out", sprat.quantize(model, format, calibration=batches))
    assert sorted(os.listdir(tmp_path)) == ["floats", "out"]


def test_blocks_of_another_run_are_not_used_nor_shared(tmp_path):
    with pytest.raises(KeyboardInterrupt), work_folder(tmp_path / "out", "one", True) as work:
        (work / "block.safetensors").touch()
        with (
            pytest.raises(RuntimeError, match="another command"),
            work_folder(tmp_path / "out", "", True),
        ):
            pass
        raise KeyboardInterrupt
    assert (work / "block.safetensors").exists()
    with work_folder(tmp_path / "out", "another", True):
        assert not (work / "block.safetensors").exists()


PEAKS = """
import gc, resource, sys
from sprat.cli.main import main

gc.disable()  # It may not come to a cycle for many blocks.
for source in sys.argv[1:]:
    assert main(["quantize", source, source + "-out", "--device=cpu", "--format=fp8"]) == 0
    print("peak", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.subprocess
def test_memory_does_not_grow_with_depth(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048}
    for depth in (2, 14):
        tiny_llama(torch.float32, num_hidden_layers=depth, **sizes).save_pretrained(
            tmp_path / str(depth)
        )
    output = run_python("-c", PEAKS, tmp_path / "2", tmp_path / "14").stdout
    shallow, deep = (1024 * int(line.split()[1]) for line in output.splitlines() if "peak" in line)
    assert deep - shallow < (tmp_path / "14" / "model.safetensors").stat().st_size / 3


@pytest.mark.subprocess
def test_run_lets_a_program_that_never_imports_sprat_open_a_checkpoint(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "floats")
    assert (
        main(
            ["quantize", str(tmp_path / "floats"), str(tmp_path / "out"), "--format=down_proj=fp8"]
        )
        == 0
    )
    program = f"""import sys; assert "torch" not in sys.modules
from transformers import AutoModelForCausalLM
print(AutoModelForCausalLM.from_pretrained({str(tmp_path / "out")!r})); sys.exit(7)"""
    result = run_python("-m", "sprat", "run", "--", sys.executable, "-c", program, check=False)
    assert result.returncode == 7, result.stderr
    assert "format=fp8" in result.stdout and "format=w4a16" in result.stdout


@pytest.mark.parametrize(
    ("command", "words"), [([], "give a command"), (["./absent"], "cannot run")]
)
def test_run_names_what_it_cannot_run(command, words, capsys):
    assert main(["run", "--", *command]) == 1 and words in capsys.readouterr().err
