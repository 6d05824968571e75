import copy

import accelerate
import pytest
import torch
import torch.nn.utils.prune
from torch import nn

import sprat
from support import relative_error, tiny_llama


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
    assert names == {f"model.layers.{i}.self_attn.{p}_proj" for i in kept for p in "qkv"}


def test_an_empty_skip_quantizes_the_head_and_unties_it_alone():
    model = sprat.quantize(tiny_llama(tie_word_embeddings=True), skip=[])
    model.tie_weights()
    assert "lm_head" in quantized_names(model) and model.config.tie_word_embeddings


@pytest.mark.parametrize("skip", ["lm_haed", ["mlp", "layers.2"], [3]])
def test_a_skip_that_matches_nothing_is_refused(skip):
    model = tiny_llama()
    with pytest.raises(ValueError, match="skip names .*, which is not in the model"):
        sprat.quantize(model, skip=skip)
    assert not quantized_names(model)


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


def two_layers():
    return nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 8))


def test_a_subclass_that_only_initializes_otherwise_is_quantized():
    class Small(nn.Linear):
        def reset_parameters(self):
            nn.init.normal_(self.weight, std=0.01)

    assert quantized_names(sprat.quantize(nn.Sequential(Small(8, 8, bias=False)))) == {"0"}


def test_hooks_attributes_and_buffers_are_carried_over():
    model, x, seen = two_layers(), torch.randn(3, 32, requires_grad=True), []
    model[0].register_buffer("gain", torch.tensor(3.0))
    model[0].label = "first"
    model[0].register_forward_pre_hook(
        lambda layer, args, kw: ((args[0] + 1,), kw), with_kwargs=True
    )
    handle = model[0].register_forward_hook(lambda layer, args, y: y * layer.gain)
    model[0].register_full_backward_hook(lambda layer, *_: seen.append(layer.label))
    expected = model(x)
    y = sprat.quantize(model, "w8a16")(x)
    y.sum().backward()
    assert relative_error(y.detach(), expected.detach()) < 0.02 and seen == ["first"]
    assert "0.gain" in model.state_dict()
    with_hook = model[0](x)
    handle.remove()
    assert torch.equal(with_hook, 3 * model[0](x))


def test_a_bias_goes_on_training_under_the_optimizer_that_it_had():
    model = two_layers()
    model[1].bias.requires_grad_(False)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model[0].bias.detach().clone()
    sprat.quantize(model)(torch.randn(3, 32)).sum().backward()
    optimizer.step()
    assert not torch.equal(model[0].bias, before) and not model[1].bias.requires_grad
    assert sprat.Linear.from_linear(nn.Linear(8, 8)).bias.requires_grad


def offload(model):
    accelerate.cpu_offload(model, torch.device("cpu"))


OBSTACLES = {
    "pruning": (lambda m: nn.utils.prune.l1_unstructured(m[1], "weight", 0.5), "prune.remove"),
    "spectral norm": (lambda m: nn.utils.spectral_norm(m[1]), "a hook works out its weight"),
    "offloading": (offload, "it is offloaded"),
    "a new forward": (lambda m: setattr(m[1], "forward", torch.sin), "forward has been replaced"),
    "state hooks": (lambda m: m[1].register_state_dict_pre_hook(print), "hooks on its state dict"),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_what_cannot_be_carried_over_is_refused_before_anything_changes(obstacle):
    model, x = two_layers().eval(), torch.randn(3, 32)
    attach, words = OBSTACLES[obstacle]
    attach(model)
    expected = model(x)
    with pytest.raises(ValueError, match=f"cannot quantize [01]: .*{words}"):
        sprat.quantize(model)
    assert not quantized_names(model) and torch.equal(model(x), expected)


def test_a_hook_that_moves_inputs_is_bound_to_the_new_layer():
    model, x = two_layers(), torch.randn(3, 32)
    accelerate.hooks.add_hook_to_module(model[0], accelerate.hooks.AlignDevicesHook("cpu"))
    layer = sprat.quantize(model)[0]
    assert layer._old_forward.__self__ is layer
    torch.testing.assert_close(layer(x), nn.functional.linear(x, layer.dequantize(), layer.bias))


@pytest.mark.parametrize("skip", [None, []])
def test_adapters_stay_as_they_are(skip):
    class Tuner(nn.Module):
        adapter_layer_names = ("modules_to_save",)

    tuner = Tuner()
    tuner.base_layer = nn.Linear(8, 8)
    for name in ("lora_A", "lora_B", "modules_to_save"):
        tuner.add_module(name, nn.ModuleDict({"default": nn.Linear(8, 8)}))
    assert quantized_names(sprat.quantize(tuner, skip=skip)) == {"base_layer"}
