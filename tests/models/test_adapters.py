"""QLoRA with PEFT and Trainer as they come, and getting float layers back."""

import copy

import peft
import pytest
import torch
import transformers

import sprat
from sprat.formats.merging import moved_toward
from support import logits_of, options_of, relative_error, run_python, tiny_gpt2, tiny_llama
from tiny_models import output_of, tiny_mixture, tiny_model

SIZES = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.08}


def llama(dtype=torch.float32, **options):
    return sprat.quantize(tiny_llama(dtype, **SIZES), **options)


def adapted(model, size=0.02, **settings):
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=size)
    return model.eval()


@pytest.mark.parametrize("loader", ["sprat.load", "from_pretrained"])
def test_trainer_lowers_the_loss_and_the_adapter_reloads(loader, tmp_path):
    sprat.save(llama(torch.bfloat16), tmp_path / "base")
    load = sprat.load if loader == "sprat.load" else transformers.LlamaForCausalLM.from_pretrained
    model = peft.prepare_model_for_kbit_training(load(tmp_path / "base"))
    assert model.is_gradient_checkpointing and model.dtype == torch.bfloat16
    model, ids = adapted(model, size=0), torch.arange(16)
    assert sum("lora_A" in name for name, _ in model.named_parameters()) == 14
    before = model(ids[None], labels=ids[None]).loss
    how = {"max_steps": 6, "learning_rate": 0.02, "use_cpu": True, "report_to": [], "save_steps": 6}
    arguments = transformers.TrainingArguments(tmp_path / "run", **how)
    transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}]
    ).train()
    assert model.eval()(ids[None], labels=ids[None]).loss < 0.9 * before
    again = peft.PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "run/checkpoint-6")
    assert torch.equal(logits_of(again), logits_of(model))


def test_peft_does_not_warn_of_the_layers(recwarn):
    adapted(llama())
    assert not [str(warning.message) for warning in recwarn if "layer" in str(warning.message)]


@pytest.mark.parametrize(
    "settings", [{}, {"use_dora": True}, {"target_modules": ["q_proj"]}], ids=str
)
def test_gradients_are_those_of_the_dequantized_model(settings):
    model = adapted(llama(), **settings)
    floats, ids = copy.deepcopy(model), torch.arange(16)[None]
    floats.dequantize()
    for each in (model, floats):
        each.gradient_checkpointing_enable()
        each.train()(ids, labels=ids).loss.backward()
    grads = [{n: p.grad for n, p in m.named_parameters() if "lora" in n} for m in (model, floats)]
    torch.testing.assert_close(*grads)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe"])
def test_merging_keeps_the_adapter_and_can_be_undone(kind, tmp_path):
    floats = tiny_gpt2() if kind == "gpt2" else tiny_model("causal", kind)
    model = sprat.quantize(copy.deepcopy(floats), "w8a16")
    plain = output_of(model)
    model = adapted(model, target_modules=["c_attn", "c_fc", "q_proj", "v_proj", "o_proj"])
    wanted, exact = output_of(model), copy.deepcopy(model)
    model.merge_adapter()
    model.unmerge_adapter()
    assert torch.equal(output_of(model), wanted)
    sprat.save(model.merge_and_unload(), tmp_path)
    error = relative_error(output_of(sprat.load(tmp_path)), wanted)
    assert error < 2 * relative_error(plain, output_of(floats)) < relative_error(plain, wanted) / 2
    exact.dequantize()
    assert relative_error(output_of(exact.merge_and_unload()), wanted) < 1e-5


def test_a_change_far_under_a_step_survives_on_average(format):
    old = sprat.QuantizedWeight.from_float(torch.randn(256, 512), **options_of(format))
    values = old.dequantize()
    assert torch.equal(moved_toward(old, values).dequantize(), values)
    change = 0.03 * torch.randn(256, 1).sign() * torch.randn(1, 512).sign()
    moved = moved_toward(old, values + change).check().dequantize() - values
    # Weights on the outermost levels cannot move further out.
    assert 0.75 < (moved * change).sum() / change.square().sum() < 1.1


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {}),
        ("gemma", {"embeddings": True}),
        ("falcon", {"skip": []}),
        ("gpt_oss", {}),
        ("mixtral", {"format": "nf4"}),
    ],
)
def test_a_dequantized_model_is_a_plain_one(kind, options, tmp_path):
    floats, calls = tiny_mixture(kind), []
    model = sprat.quantize(copy.deepcopy(floats), **options)
    expected = output_of(model)
    layer = next(module for module in model.modules() if isinstance(module, sprat.Linear))
    layer.register_forward_hook(lambda *_: calls.append(1))
    assert model.dequantize() is model and str(model) == str(floats)
    assert relative_error(output_of(model), expected) < 1e-5 and calls
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert relative_error(output_of(type(model).from_pretrained(tmp_path)), expected) < 1e-5


def test_a_layer_with_an_activation_is_not_dequantized():
    model = tiny_llama()
    mlp = model.model.layers[1].mlp
    mlp.up_proj = sprat.Linear.from_linear(mlp.up_proj, activation="relu")
    before = str(sprat.quantize(model))
    with pytest.raises(ValueError, match="cannot dequantize model.layers.1.mlp.up_proj"):
        model.dequantize()
    assert str(model) == before


@pytest.mark.subprocess
def test_peft_may_be_imported_first():
    program = """from peft import LoraConfig, get_peft_model
import sprat, support
print(get_peft_model(sprat.quantize(support.tiny_llama()), LoraConfig()))"""
    assert "lora_A" in run_python("-c", program).stdout
