from pydoc_data.topics import topics

import pytest
import transformers

import sprat
from sprat.cli.main import main
from support import TESTS, tiny_llama


@pytest.fixture
def floats(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "floats")
    return tmp_path / "floats"


def quantize(*arguments):
    return main(["quantize", *map(str, arguments), "--device=cpu"])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_calibrated_model_is_saved_with_its_tokenizer_and_a_report(
    real_model_folder, tmp_path, capsys
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model_folder)
    tiny_llama(vocab_size=len(tokenizer), max_position_embeddings=64).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    text, out = tmp_path / "text.txt", tmp_path / "new" / "out"
    text.write_text("Too short.")
    assert quantize(tmp_path, out, "--format=w4a16-2:4", "--calibration", text) == 1
    assert "3 tokens, and at least 64 are needed" in capsys.readouterr().err
    text.write_text(topics["assignment"], encoding="utf-8-sig")
    assert quantize(tmp_path, out, "--format=w4a16-2:4", "--calibration", text) == 0
    output = capsys.readouterr()
    assert "14/14" in output.err and "size (MB)" in output.out and "\nperplexity" in output.out
    assert "format=w4a16-2:4" in str(sprat.load(out))
    assert transformers.AutoTokenizer.from_pretrained(out)("sky") == tokenizer("sky")


def test_options_reach_the_layers_and_nothing_is_overwritten_unasked(floats, tmp_path, capsys):
    out = tmp_path / "out"
    assert quantize(floats, out, "--group-size=32", "--no-zero-point", "--skip=mlp") == 0
    assert "that have a tokenizer" in capsys.readouterr().out
    model, before = sprat.load(out), contents(out)
    assert "group_size=32, zero_point=False" in str(model.model.layers[0].self_attn.q_proj)
    assert "format=" not in str(model.model.layers[0].mlp) + str(model.lm_head)
    assert quantize(floats, out, "--format=fp8") == 1
    assert "give --overwrite" in capsys.readouterr().err and contents(out) == before
    assert quantize(floats, out, "--format=fp8", "--overwrite") == 0
    assert "format=fp8" in str(sprat.load(out)) and contents(out).keys() == before.keys()
    assert quantize(out, tmp_path / "again") == 1
    assert "quantized already" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["./nowhere", "out"], "no folder ./nowhere"),
        (["floats", "floats", "--overwrite"], "float weights would be lost"),
        (["floats", "floats/config.json/out"], "is a file, not a folder"),
        (["floats", "out", "--format=fp8-2:4"], "not 2:4"),
        (["floats", "out", "--calibration=absent.txt"], "absent.txt"),
        (["floats", "out", "--calibration=floats/model.safetensors"], "not UTF-8 text"),
        (["floats", "out", f"--calibration={TESTS.parent}/LICENSE"], "has no tokenizer"),
        (["floats", "out", "--calibration=floats/config.json"], 'must have "text" or "messages"'),
        (["floats", "out", "--skip=lm_haed"], "'lm_haed', which is not in the model"),
        (["floats", ".", "--overwrite"], "float weights would be lost"),
    ],
)
def test_a_refusal_leaves_nothing_behind(floats, arguments, words, monkeypatch, capsys):
    monkeypatch.chdir(floats.parent)
    before = contents(floats)
    assert quantize(*arguments) == 1
    assert words in capsys.readouterr().err
    assert list(floats.parent.iterdir()) == [floats] and contents(floats) == before
