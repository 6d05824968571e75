"""Writing compressed-tensors. tests/serving opens the results with that package itself."""

import json

import pytest
import safetensors.torch
import torch

import sprat
from sprat.cli.main import main
from support import logits_of, options_of, relative_error, tiny_gpt2, tiny_llama
from tiny_models import tiny_mixture, tiny_model

REFUSED = {"fp6": "no form of fp6", "mxfp6a16": "no form of", "nf4": "no form of", "nvfp4": "fixed"}


def llama(**changes):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    return tiny_llama(torch.float32, **sizes | changes)


def test_each_format_reopens_with_the_same_weights_or_is_refused(format, tmp_path):
    model = sprat.quantize(llama(), **options_of(format), calibration=False, rotate=False)
    if format in REFUSED:
        with pytest.raises(ValueError, match=f"cannot export .*q_proj: .*{REFUSED[format]}"):
            sprat.export(model, tmp_path / "out")
        assert not [*tmp_path.iterdir()]
        return
    sprat.export(model, tmp_path)
    again = (type(model).from_pretrained if format == "w16a16-2:4" else sprat.load)(tmp_path)
    ours, theirs = (m.model.layers[0].mlp.down_proj.weight for m in (model, again))
    torch.testing.assert_close(theirs + 0, ours + 0, rtol=2**-22, atol=0)
    assert relative_error(logits_of(again), logits_of(model)) < 1e-5


@pytest.mark.parametrize(
    "options",
    [
        {"format": {"*": "w4a16", "k_proj": "fp8"}, "skip": ["o_proj"]},
        {"skip": []},
        {"embeddings": True},
    ],
    ids=str,
)
def test_short_groups_mixed_formats_heads_and_tables(options, tmp_path):
    model = llama(intermediate_size=192, attention_bias=True, tie_word_embeddings=True)
    sprat.export(sprat.quantize(model, **options), tmp_path, max_shard_size="20KB")
    assert relative_error(logits_of(sprat.load(tmp_path)), logits_of(model)) < 1e-5


def test_experts_get_their_published_names_and_no_zero_points(tmp_path):
    model = sprat.quantize(tiny_mixture("mixtral"))
    with pytest.warns(UserWarning, match="folded into 8-bit"):
        sprat.export(model, tmp_path)
    keys = safetensors.torch.load_file(tmp_path / "model.safetensors").keys()
    assert "model.layers.0.block_sparse_moe.experts.1.w3.weight_packed" in keys
    assert not any("experts" in key and "zero_point" in key for key in keys)
    assert relative_error(logits_of(sprat.load(tmp_path)), logits_of(model)) < 1e-5


def test_a_layer_of_exactly_one_group_has_the_settings_of_wider_ones(tmp_path):
    model = tiny_mixture("qwen3_moe", hidden_size=128, moe_intermediate_size=64)
    sprat.export(sprat.quantize(model, group_size=64, zero_point=False), tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert [group["weights"]["group_size"] for group in settings["config_groups"].values()] == [64]
    assert relative_error(logits_of(sprat.load(tmp_path)), logits_of(model)) < 1e-5


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (llama, "no quantized layer"),
        (lambda: sprat.quantize(llama(), "mxfp4"), "q_proj: it rotates its inputs"),
        (lambda: sprat.quantize(tiny_gpt2()), "has no Conv1D"),
        (lambda: sprat.quantize(llama(intermediate_size=200)), "200 inputs make none"),
        (lambda: sprat.quantize(tiny_mixture("gpt_oss"), "fp8"), "no form with a module an expert"),
    ],
)
def test_what_it_cannot_hold_is_named(make, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        sprat.export(make(), tmp_path)


@pytest.mark.parametrize("skip", [None, ["q_proj", "k_proj"]])
def test_layers_that_are_published_as_one_do_not_overwrite_each_other(skip, tmp_path):
    model = sprat.quantize(tiny_model("masked", "nomic_bert"), skip=skip)
    with pytest.raises(ValueError, match=r"_proj: it is only a part of .*Wqkv"):
        sprat.export(model, tmp_path)


def test_the_command_brings_other_files_and_replaces_nothing_unasked(tmp_path, capsys):
    source, out = tmp_path / "ours", tmp_path / "theirs"
    sprat.save(model := sprat.quantize(llama()), source)
    (source / "LICENSE").write_text("Free")
    assert main(["export", str(source), str(out)]) == 0 and (out / "LICENSE").read_text() == "Free"
    settings = json.loads((out / "config.json").read_text())["quantization_config"]
    assert settings["quant_method"] == "compressed-tensors"
    assert main(["export", str(source), str(out)]) == 1 and "--overwrite" in capsys.readouterr().err
    with pytest.raises(FileExistsError, match="would be lost"):
        sprat.export(model, source)
