"""A save describes the model as it is then, and one that would not reopen is refused."""

import copy
import json

import pytest
import torch
import transformers

import sprat
from checkpoint_edits import edit_tensors
from support import logits_of, tiny_llama
from tiny_models import output_of, tiny_model

SAVERS = (sprat.save, lambda model, folder: model.save_pretrained(folder))


def assert_reopens(model, folder, output=logits_of):
    for save in SAVERS:
        save(model, folder)
        for load in (sprat.load, type(model).from_pretrained):
            loaded = load(folder)
            assert type(loaded) is type(model)
            torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
            for parameter in loaded.parameters():  # BLAS sums an unaligned weight in another order.
                parameter.data = parameter.data.clone()
            assert torch.equal(output(loaded), output(model))
    return loaded


def with_a_layer_replaced():
    model = sprat.quantize(tiny_llama(), "fp6")
    mlp, floats = model.model.layers[0].mlp, tiny_llama().model.layers[0].mlp
    mlp.up_proj = sprat.Linear.from_linear(floats.up_proj, "fp6", element="e2m3")
    mlp.down_proj = floats.down_proj
    return model


def with_a_part_quantized():
    model = tiny_llama()
    sprat.quantize(model.model.layers[1])
    return model


def with_a_shared_config():
    model = tiny_llama()
    other = transformers.LlamaForCausalLM(model.config)
    sprat.quantize(model, skip=["mlp"])
    sprat.quantize(other, "fp8")
    return model


def with_calibration_interrupted():
    def interrupt(*_):
        if "format=" in str(model):
            raise KeyboardInterrupt

    model = tiny_llama(torch.float32)
    with (
        model.model.layers[1].register_forward_pre_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        sprat.quantize(model, calibration=[torch.randint(64, (4, 64))])
    assert 0 < str(model).count("format=") < 14
    return model


def with_a_head_tied_by_hand():
    model = tiny_llama()
    model.lm_head.weight = model.model.embed_tokens.weight
    return sprat.quantize(model)


def with_a_head_untied_by_hand():
    model = tiny_llama(tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    return sprat.quantize(model)


def with_a_block_used_twice():
    model = tiny_llama()
    model.model.layers[1].mlp = model.model.layers[0].mlp
    return sprat.quantize(model)


def with_more_tokens():
    model = sprat.quantize(tiny_llama(tie_word_embeddings=True))
    model.resize_token_embeddings(72, mean_resizing=False)
    return model


@pytest.mark.parametrize(
    "make",
    [
        with_a_layer_replaced,
        with_a_part_quantized,
        with_a_shared_config,
        with_calibration_interrupted,
        with_a_head_tied_by_hand,
        with_a_head_untied_by_hand,
        with_a_block_used_twice,
        with_more_tokens,
    ],
)
def test_a_changed_model_reopens_as_it_is(make, tmp_path):
    assert_reopens(make(), tmp_path)


def test_a_float_model_with_a_quantized_ones_config_is_saved_in_float(tmp_path):
    sprat.save(sprat.quantize(tiny_llama()), tmp_path / "quantized")
    config = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "quantized").config
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "floats")
    assert "quantization_config" not in json.loads((tmp_path / "floats/config.json").read_text())


@pytest.mark.parametrize("kind", ["bart", "mbart", "m2m_100"])
def test_a_quantized_head_leaves_the_other_ties(kind, tmp_path):
    model = sprat.quantize(tiny_model("seq2seq", kind), skip=[])
    loaded = assert_reopens(model, tmp_path, output_of).model
    assert loaded.encoder.embed_tokens.weight is loaded.shared.weight


def test_fp16_t5_keeps_its_fp32_layers(tmp_path):
    tiny_model("seq2seq", "t5").save_pretrained(tmp_path / "floats")
    kind = transformers.T5ForConditionalGeneration
    model = sprat.quantize(kind.from_pretrained(tmp_path / "floats", dtype=torch.float16))
    loaded = assert_reopens(model, tmp_path / "quantized", output_of)
    assert loaded.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32


def test_a_users_subclass_reopens_as_itself(tmp_path):
    class TemperedLlama(transformers.LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            result = super().forward(*args, **kwargs)
            result.logits = result.logits / 2
            return result

    assert_reopens(sprat.quantize(TemperedLlama(tiny_llama().config).eval()), tmp_path)


def wrap(model):
    model.model.layers[0].mlp.up_proj = torch.nn.Sequential(model.model.layers[0].mlp.up_proj)


def add_head(model):
    model.value_head = torch.nn.Linear(48, 1)


def drop_block(model):
    del model.model.layers[1]


@pytest.mark.parametrize("save", SAVERS)
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (wrap, "up_proj.0: the model's config has no such linear layer"),
        (add_head, "value_head.bias"),
        (drop_block, "model.layers.1.input_layernorm.weight"),
        (lambda model: model.model.norm.to("meta"), "norm.weight: it is on the meta device"),
    ],
)
def test_what_would_not_reopen_is_refused(save, change, words, tmp_path):
    model = sprat.quantize(tiny_llama())
    save(model, tmp_path)
    changed = copy.deepcopy(model)
    change(changed)
    with pytest.raises(ValueError, match=f"cannot save .*{words}"):
        save(changed, tmp_path)
    assert torch.equal(logits_of(sprat.load(tmp_path)), logits_of(model))


@pytest.mark.parametrize(
    "name", ["model.norm.weight", "model.embed_tokens.weight", "lm_head.weight"]
)
@pytest.mark.parametrize("load", [sprat.load, transformers.AutoModelForCausalLM.from_pretrained])
def test_no_loader_makes_up_a_missing_tensor(load, name, tmp_path):
    sprat.save(sprat.quantize(tiny_llama()), tmp_path)
    edit_tensors(lambda tensors: tensors.pop(name))(tmp_path)
    with pytest.raises(ValueError, match=f"lacks tensor {name}"):
        load(tmp_path)
