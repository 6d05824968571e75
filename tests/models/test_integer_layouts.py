"""Single layers in other tools' integer layouts."""

import copy
import random

import pytest
import torch

import sprat
from sprat.checkpoints.schemes.base import SavedLayer
from sprat.checkpoints.schemes.methods import scheme_of
from writers import Weight, words

TRUSTED = {"quantizer": ["gptqmodel:7.0.0"]}


def read(weight, method, tensors, settings):
    scheme = scheme_of([settings | {"quant_method": method}])
    layer, before = SavedLayer(tensors, (weight.n, weight.k), ["a"]), copy.deepcopy(tensors)
    decoded = scheme.decode(layer)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0)
    return sprat.Linear(decoded.weight, dtype=torch.float32)


def test_random_layers_decode_exactly():
    choose = random.Random(0).choice
    for _ in range(60):
        shape = choose([1, 8, 32, 63]), choose([32, 104, 128, 576, 1031])
        bits, shuffled = choose([2, 3, 4, 8]), choose([False, True])
        weight = Weight(*shape, bits, choose([-1, 32, 64, 96, 128, 512]), shuffled)
        files = [weight.gptq(1, meta=TRUSTED), weight.gptq(2)]
        files += [weight.compressed(), weight.compressed(packed_zeros=False)]
        files += [weight.compressed(words=words)] * (bits == 3)
        for file in files + [weight.awq()] * (bits == 4 and not shuffled):
            assert torch.equal(read(weight, *file).dequantize(), weight.values())


def test_packed_zero_points_of_twelve_channels():
    weight = Weight(12, 128, group_size=64)
    for file in (weight.gptq(2), weight.awq(), weight.compressed()):
        assert torch.equal(read(weight, *file).dequantize(), weight.values())


def test_code_8_is_zero_in_both_versions_and_a_mislabelled_file_is_refused():
    weight = Weight(8, 64)
    weight.codes[:] = weight.zeros[:] = 8
    for version, word in [(1, 0x77777777), (2, 0x88888888 - (1 << 32))]:
        method, tensors, settings = weight.gptq(version, sym=True)
        assert tensors["qzeros"].item() == word
        assert not read(weight, method, tensors, settings).dequantize().any()
        with pytest.raises(ValueError, match="claims symmetric GPTQ"):
            read(weight, method, tensors, weight.gptq(3 - version, sym=True)[2])


def test_a_zero_point_of_0_in_version_1_depends_on_the_writer():
    weight = Weight(8, 64)
    weight.zeros[:, 0] = torch.tensor([8, 0, 8, 8, 8, 8, 8, 8])
    method, tensors, settings = weight.gptq(1)
    assert tensors["qzeros"].item() == 0x777776F7
    for meta in (TRUSTED, {"quantizer": "gptqmodel:0.9.1"}):
        layer = read(weight, method, tensors, settings | {"meta": meta})
        assert torch.equal(layer.dequantize(), weight.values())
    tensors["qzeros"][:] = 0xFFFFFFF7 - (1 << 32)  # As AutoGPTQ leaves it.
    with pytest.raises(ValueError, match="has overwritten its neighbours"):
        read(weight, method, tensors, settings)


def test_three_bit_zero_points_as_gptqmodel_saved_them_before_7():
    weight = Weight(64, 64, bits=3)
    method, tensors, settings = weight.gptq(2)
    tensors["qzeros"] -= torch.tensor([0x24924924, 0x92492492, 0x49249249] * 2).int()
    settings |= {"checkpoint_format": "gptq", "meta": {"quantizer": ["gptqmodel:6.0.3"]}}
    assert torch.equal(read(weight, method, tensors, settings).dequantize(), weight.values())


def test_three_bit_layouts_that_look_alike_are_refused():
    weight = Weight(8, 100, bits=3)
    with pytest.raises(ValueError, match="two layouts of weight_packed look alike"):
        read(weight, *weight.compressed())


def test_groups_of_16_are_refused():
    weight = Weight(8, 64, group_size=16)
    with pytest.raises(ValueError, match="groups of 16 do not fit w4a16"):
        read(weight, *weight.gptq(2))


def test_a_shuffled_layer_is_right_in_every_way_of_using_it(backend):
    weight = Weight(24, 200, shuffled=True)
    weight.scales = 2.0 ** torch.randint(-2, 0, weight.scales.shape).half()
    layer = copy.deepcopy(read(weight, *weight.gptq(2))).to(backend.device, backend.dtype)
    x = torch.randint(-1, 2, (2, 3, 200)).to(backend.device, backend.dtype).requires_grad_()
    values = weight.values().to(backend.device)
    y = layer(x)
    assert torch.equal(y, (x.float() @ values.T).to(x.dtype))
    y.sum().backward()
    assert torch.equal(x.grad[0, 0], values.sum(0).to(x.dtype))
    with pytest.raises(RuntimeError, match="last dimension must be 200"):
        layer(x.new_zeros(1, 208))


def test_an_input_order_comes_and_goes_with_the_state_dict():
    weights = [Weight(8, 128, shuffled=shuffled) for shuffled in (False, True, True, False)]
    layer, *others = (read(weight, *weight.gptq(2)) for weight in weights)
    for other in others:
        layer.load_state_dict(other.state_dict())
        assert torch.equal(layer.dequantize(), other.dequantize())
    with pytest.raises(RuntimeError, match="hold each of 0 to 127 once"):
        layer.load_state_dict(
            others[0].state_dict() | {"weight_input_order": torch.ones(128).int()}
        )
    assert torch.equal(layer.dequantize(), weights[-1].values())
