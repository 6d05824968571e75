"""Rescaling channels, where the layer before can undo it."""

import copy
import os

import peft
import pytest
import torch
import transformers

import sprat
from sprat.calibration.batches import calls_of
from sprat.calibration.stages import Survey
from sprat.cli.main import main
from sprat.nn.recipe import Recipe
from sprat.quantization import Job
from support import logits_of, relative_error, tiny_llama
from tiny_models import inputs_for, output_of, tiny_model


@torch.no_grad()
def smoothed(model, **options):
    """Does nothing else to it. Returns the last two words of what has changed."""
    before = copy.deepcopy(model.state_dict())
    job = Job(model, Recipe("w4a16", {}, **options))
    survey = Survey(model, list(job.layers), calls_of(model, [inputs_for(model)]), False)
    for stage in survey.stages():
        job.smooth(stage)
    changed = [key for key, t in model.state_dict().items() if not torch.equal(t, before[key])]
    return {key.split(".")[-2] for key in changed}


ATTENTION = {"input_layernorm", "q_proj", "k_proj", "v_proj", "o_proj"}
MLP = {"post_attention_layernorm", "gate_proj", "up_proj", "down_proj"}


@pytest.mark.parametrize(
    ("kind", "changes", "expected"),
    [
        ("llama", {"num_key_value_heads": 2, "attention_bias": True}, ATTENTION | MLP),
        ("gemma", {}, ATTENTION | MLP),  # Its norms add 1 to their weights.
        ("mixtral", {}, ATTENTION),
        ("gpt2", {}, {"ln_1", "c_attn", "c_proj", "ln_2", "c_fc"}),
        ("olmo2", {}, {"v_proj", "o_proj", "up_proj", "down_proj"}),  # Its norms come last.
    ],
)
def test_it_changes_no_output(kind, changes, expected):
    model = tiny_model("causal", kind, num_hidden_layers=2, **changes)
    before = output_of(model)
    assert smoothed(model) == expected
    assert relative_error(output_of(model), before) < 1e-5


@pytest.mark.parametrize("gain", [0, 1e-6])
def test_a_branch_that_is_faint_in_the_first_block_gets_no_fold_through_its_activation(gain):
    model = tiny_model("causal", "gpt2", num_hidden_layers=2)
    model.transformer.h[0].mlp.c_proj.weight.data *= gain
    before = output_of(model)
    assert "ln_2" in smoothed(model)
    assert relative_error(output_of(model), before) < 1e-5


def test_fp16_subnormals_hide_no_fold():
    sizes = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 8}
    assert smoothed(tiny_llama(torch.float16, **sizes, initializer_range=0.01)) == ATTENTION | MLP


def test_what_is_skipped_shared_or_adapted_is_left():
    assert smoothed(tiny_llama(torch.float32), skip=["k_proj", "mlp"]) == {"v_proj", "o_proj"}
    first, second = (model := tiny_llama(torch.float32)).model.layers
    second.post_attention_layernorm.weight = first.post_attention_layernorm.weight
    assert smoothed(model) == ATTENTION | {"up_proj", "down_proj"}
    model = tiny_llama(torch.float32)
    peft.inject_adapter_in_model(peft.LoraConfig(init_lora_weights=False), model)
    assert smoothed(model) == MLP


def with_outliers():
    model = tiny_llama(torch.float32, hidden_size=64, initializer_range=0.1)
    for block in model.model.layers:
        block.post_attention_layernorm.weight.data[::16] *= 100
        for layer in (block.mlp.gate_proj, block.mlp.up_proj):
            layer.weight.data[:, ::16] /= 100
    return model


@pytest.mark.formats("w8a8", "w4a4", "mxfp4", "w4a16")
def test_it_lowers_the_error_by_default(format):
    model, batches = with_outliers(), [torch.randint(64, (16, 32))]
    smooth, rough = (
        logits_of(sprat.quantize(copy.deepcopy(model), format, calibration=batches, smooth=option))
        for option in (None, False)
    )
    assert relative_error(smooth, logits_of(model)) < 0.8 * relative_error(rough, logits_of(model))


@pytest.mark.formats("w4a4", "w2a16")
def test_a_format_that_needs_calibration_asks_for_it(format, tmp_path, capsys):
    (model := tiny_llama()).save_pretrained(tmp_path / "floats")
    with pytest.raises(ValueError, match=f"{format} ruins most models.*calibration=False"):
        sprat.quantize(model, {"*": "w4a16", "up_proj": format})
    with pytest.raises(ValueError, match=f"{format} ruins most models"):
        sprat.SpratConfig(format)
    command = ["quantize", str(tmp_path / "floats"), str(tmp_path / "out"), "--format", format]
    command += ["--device", "cpu"]  # A GPU may break a tie between two scales the other way.
    assert main(command) == 1 and "--no-calibration" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["floats"] and main([*command, "--no-calibration"]) == 0
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "floats", quantization_config=sprat.SpratConfig(format, calibration=False)
    )
    expected = logits_of(sprat.quantize(model, format, calibration=False))
    assert torch.equal(logits_of(loaded), expected)
    assert torch.equal(logits_of(sprat.load(tmp_path / "out")), expected)


def test_it_cannot_be_had_without_calibration():
    with pytest.raises(ValueError, match="smoothing needs calibration"):
        sprat.quantize(tiny_llama(), smooth=True)
