import copy

import pytest
import torch
from torch import nn

import sprat
from support import tiny_llama


def quantized_names(model):
    return {name for name, module in model.named_modules() if isinstance(module, sprat.Linear)}


def test_the_output_head_is_skipped_by_default():
    model = tiny_llama(tie_word_embeddings=True)
    assert sprat.quantize(model) is model
    assert len(quantized_names(model)) == 14
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_skip_matches_whole_parts_of_a_name():
    model = tiny_llama(num_hidden_layers=11)
    names = quantized_names(sprat.quantize(model, skip=["layers.1", "layers.*.mlp", "o_proj"]))
    kept = [index for index in range(11) if index != 1]
    assert names == {"lm_head"} | {
        f"model.layers.{i}.self_attn.{p}_proj" for i in kept for p in "qkv"
    }


def test_a_skip_that_matches_nothing_is_reported():
    with pytest.warns(UserWarning, match="'lm_haed', which is not in the model"):
        sprat.quantize(tiny_llama(), skip="lm_haed")


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_weight_is_named_and_nothing_is_replaced(bad):
    model = tiny_llama()
    model.model.layers[1].mlp.up_proj.weight.data[3, 4] = bad
    with pytest.raises(
        ValueError, match=r"model.layers.1.mlp.up_proj: the weight holds NaN or inf"
    ):
        sprat.quantize(model)
    assert not quantized_names(model)


def test_a_shared_layer_stays_shared():
    shared = nn.Linear(8, 8)
    model = sprat.quantize(nn.Sequential(shared, nn.ReLU(), shared))
    assert isinstance(model[0], sprat.Linear) and model[0] is model[2]


def test_subclasses_of_linear_are_left_alone():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    assert quantized_names(sprat.quantize(nn.Sequential(Doubling(8, 8), nn.Linear(8, 8)))) == {"1"}


def test_a_parent_that_multiplies_by_the_weight_itself_gets_the_right_one():
    block = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    x = torch.randn(2, 5, 32)
    plain = copy.deepcopy(block)
    sprat.quantize(block)
    for name in quantized_names(block):
        plain.get_submodule(name).weight.data = block.get_submodule(name).dequantize()
    with torch.no_grad():
        torch.testing.assert_close(block(x), plain(x))


def test_nothing_to_quantize_is_an_error():
    with pytest.raises(TypeError, match="use sprat.Linear.from_linear"):
        sprat.quantize(nn.Linear(8, 8))
    with pytest.raises(ValueError, match="no float linear layer"):
        sprat.quantize(sprat.quantize(tiny_llama()))
