"""A write to a layer's weight takes effect, or raises."""

import copy
import io
import itertools

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import sprat
from sprat.formats.scheme import Scheme
from support import options_of


def layer_of(scheme="w4a16"):
    return sprat.Linear.from_linear(nn.Linear(64, 16), **options_of(scheme))


WRITES = {
    "data": lambda w: setattr(w, "data", w.data + 1),
    "a slice": lambda w: w[:8].zero_(),
    "an item of a view": lambda w: w.T.flatten(0, 0).__setitem__(3, 1),
    "a chunk": lambda w: w.chunk(2)[1].mul_(2),
    "a slice's data": lambda w: w[0].data.add_(1),
    "out": lambda w: torch.add(torch.ones(16, 64), 1, out=w),
    "foreach": lambda w: torch._foreach_zero_([w]),
    "init": lambda w: nn.init.eye_(w),
    "numpy": lambda w: w.numpy().fill(0),
    "training": lambda w: w.requires_grad_(),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_the_weight_refuses_every_write(write, mode):
    layer = layer_of()
    before = layer.dequantize()
    with mode(), pytest.raises((RuntimeError, ValueError), match="read-only"):
        WRITES[write](layer.weight)
    assert torch.equal(layer.dequantize(), before)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_weight_can_be_read_and_its_copies_are_the_users_own(mode):
    layer, x = layer_of(), torch.randn(3, 64)
    outside = layer.weight
    with mode():
        for weight in (outside, layer.weight):
            torch.testing.assert_close(nn.functional.linear(x, weight, layer.bias), layer(x))
            assert (weight.numpy()[3] == weight.data[3].numpy()).all()
            for result in (weight.clone(), weight[:8].clone(), weight.T + 0, weight.T.half()):
                assert type(result) is torch.Tensor and not result.zero_().any()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("start", ["filled", "meta"])
def test_a_distributed_checkpoint_loads_in_place(format, start, tmp_path):
    source, layer, x = layer_of(format), layer_of(format), torch.randn(3, 64)
    layer = layer if start == "filled" else layer.to("meta").to_empty(device="cpu")
    dcp.save(source.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    dcp.load(layer.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    assert torch.equal(layer(x), source(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_the_state_dict_reaches_the_layer_in_place(mode):
    with mode():
        layer = layer_of()
        expected, address = layer.dequantize(), layer._packed.data_ptr()
        layer.state_dict()["weight_scale"][:4].mul_(2)
        expected[:4] *= 2
    assert torch.equal(layer.dequantize(), expected) and layer._packed.data_ptr() == address


def test_a_bad_write_stops_the_layer_until_it_is_mended():
    layer, x = layer_of(), torch.randn(3, 64)
    expected, zeros = layer(x), layer.state_dict()["weight_zero_point"]
    zeros += 16
    with pytest.raises(RuntimeError, match="was refused: weight_zero_point holds values"):
        layer(x)
    zeros %= 16
    assert torch.equal(layer(x), expected)


def test_a_state_dict_is_saved_and_copied_as_plain_tensors():
    layer, file = layer_of("fp6"), io.BytesIO()
    state, before = layer.state_dict(), layer.dequantize()
    torch.save(state, file)
    opened = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for other in (
        opened,
        copy.deepcopy(state),
        safetensors.torch.load(safetensors.torch.save(state)),
    ):
        torch.testing.assert_close(dict(other), dict(state), rtol=0, atol=0)
        assert type(other["weight"].zero_()) is torch.Tensor
    assert torch.equal(layer.dequantize(), before)


def test_no_state_loads_into_a_layer_that_would_read_it_otherwise():
    layers = [layer_of(scheme) for format in sprat.formats() for scheme in Scheme.every(format)]
    states = [(copy.deepcopy(layer.state_dict()), layer.dequantize()) for layer in layers]
    taken = 0
    for layer, (state, values) in itertools.product(layers, states):
        try:
            layer.load_state_dict(state)
        except RuntimeError:
            continue
        taken += 1
        assert torch.equal(layer.dequantize(), values)
    assert taken >= len(layers)


def test_a_state_dict_that_does_not_name_its_element_still_loads():
    source, layer = layer_of("fp6"), layer_of("fp6")
    layer.load_state_dict({k: t for k, t in source.state_dict().items() if k != "weight_element"})
    assert torch.equal(layer.dequantize(), source.dequantize())


def test_a_layer_with_no_values_refuses_real_inputs():
    layer, x = layer_of(), torch.randn(3, 64)
    with pytest.raises(RuntimeError, match="different devices, meta and cpu"):
        copy.deepcopy(layer).to("meta")(x)
    layer.bias = nn.Parameter(layer.bias.to("meta"))
    with pytest.raises(RuntimeError, match="different devices, meta and cpu"):
        layer(x)
