"""Layers whose inputs and weights are turned by a block Hadamard matrix."""

import copy
import pickle

import pytest
import torch
from torch import nn

import sprat
from sprat.formats.merging import moved_toward
from sprat.formats.rotation import default_signs, matrix_of
from sprat.nn.plans import check_degree, splits_of
from support import float_layer, logits_of, relative_error, tiny_llama

KEY = "weight_input_rotation"


def layer_of(weight, format="w8a16", rotate=True):
    model = nn.Sequential(float_layer(weight))
    return sprat.quantize(model, format, rotate=rotate, calibration=False)[0]


@pytest.mark.parametrize("k", [16, 64])
def test_the_matrix_is_sylvesters_with_signs(k):
    signs, sylvester = default_signs(k, torch.device("cpu")), torch.ones(1, 1)
    while len(sylvester) < k:
        sylvester = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), sylvester)
    assert torch.equal(matrix_of(signs) * k**0.5, signs[:, None] * sylvester)
    assert matrix_of(signs).sum(0).abs().max() < k**0.5 / 1.5  # A shared mean is spread too.


@pytest.mark.parametrize("k", [5, 48, 70, 192])
def test_it_is_the_same_layer_from_outside(k):
    weight, x = torch.randn(24, k), torch.randn(2, 3, k, requires_grad=True)
    layer = layer_of(weight)
    values = layer.dequantize()
    assert KEY in layer.state_dict() and relative_error(values, weight) < 0.01
    torch.testing.assert_close(layer.quantized_weight().dequantize(), values)
    torch.testing.assert_close(y := layer(x), x @ values.T, rtol=0, atol=5e-5)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], values.sum(0).expand_as(x))
    with torch.autocast("cpu"):
        assert torch.equal(layer(x), layer(x.bfloat16()))


def test_the_back_end_multiplies_what_the_reference_does(target):
    weight = torch.randn(64, 128, device=target.device).to(target.dtype)
    layer, x = layer_of(weight, "w4a16"), weight[:5] / 8
    assert relative_error(layer(x), x.float() @ layer.dequantize(torch.float32).T) < 0.01


@pytest.mark.formats("w4a4", "mxfp4")
def test_by_default_an_outlier_no_longer_takes_all_the_levels(format):
    weight, x = torch.randn(64, 128), torch.randn(32, 128)
    x[:, ::64] *= 30
    turned, plain = (layer_of(weight, format, rotate)(x) for rotate in (None, False))
    assert relative_error(turned, x @ weight.T) < 0.9 * relative_error(plain, x @ weight.T)


def test_it_goes_with_the_weight_through_copies_and_state_dicts():
    weight, x = torch.randn(8, 64), torch.randn(3, 64)
    turned, plain = layer_of(weight), layer_of(weight, rotate=False)
    expected, states = (
        [turned(x), plain(x)],
        [copy.deepcopy(m.state_dict()) for m in (turned, plain)],
    )
    assert torch.equal(pickle.loads(pickle.dumps(turned)).half().float()(x), expected[0])
    plain.load_state_dict(states[0])
    turned.load_state_dict(states[1])
    torch.testing.assert_close([plain(x), turned(x)], expected, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=f"{KEY} must hold only 1 and -1"):
        plain.load_state_dict(states[0] | {KEY: torch.zeros(64, dtype=torch.int8)})


@pytest.mark.compile
@pytest.mark.formats("w8a16", "w4a4", "mxfp4")
def test_it_compiles_whole(format):
    layer, x = layer_of(torch.randn(8, 70), format), torch.randn(3, 70)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_it_is_cut_only_between_blocks():
    layer = layer_of(torch.randn(8, 192))
    whole, model = layer.quantized_weight(), nn.Sequential(layer)
    torch.testing.assert_close(whole.narrow(1, 64, 64).dequantize(), whole.dequantize()[:, 64:128])
    with pytest.raises(ValueError, match="would cut a block of 64"):
        whole.narrow(1, 0, 96)
    with pytest.raises(ValueError, match="degrees that work are 1, 3$"):
        check_degree(model, splits_of(model, {"0": "row"}), 2)


def test_an_adapter_is_merged_in_the_turned_basis():
    old = layer_of(torch.randn(64, 128)).quantized_weight()
    wanted = 0.9 * old.dequantize() + 0.1 * torch.randn(64, 128)
    assert relative_error(moved_toward(old, wanted).dequantize(), wanted) < 0.02


def test_a_model_is_saved_with_it(tmp_path):
    model = sprat.quantize(tiny_llama(torch.float32), "mxfp4")
    sprat.save(model, tmp_path)
    assert torch.equal(logits_of(sprat.load(tmp_path)), logits_of(model))


def experts_of(format, inner=192, **options):
    torch.manual_seed(0)
    up, down = torch.randn(3, 2 * inner, 128) / 11, torch.randn(3, 128, inner) / 14
    return sprat.Experts.from_weights(up, down, format, **options)


def routed_tokens():
    return torch.randn(40, 128), torch.randint(3, (40, 2)), torch.rand(40, 2)


@pytest.mark.formats("w4a4", "mxfp4")
def test_experts_are_rotated_by_default_too(format):
    x, *routing = routed_tokens()
    x[:, ::64] *= 30
    exact = experts_of("w8a16")(x, *routing)
    turned, plain = (experts_of(format, rotate=r)(x, *routing) for r in (None, False))
    assert relative_error(turned, exact) < 0.9 * relative_error(plain, exact)


def test_experts_are_cut_only_between_blocks():
    layer, call = experts_of("mxfp4"), routed_tokens()
    shards = [layer._weights().inner_shard(index, 2) for index in range(2)]
    assert [shard.down.shape[2] for shard in shards] == [64, 128]
    parts = [sprat.Experts(shard, layer._gating, torch.float32)(*call) for shard in shards]
    torch.testing.assert_close(sum(parts), layer(*call), rtol=1e-4, atol=1e-4)


def test_experts_share_one_rotation_and_only_where_inputs_are_quantized():
    layer = experts_of("mxfp4")
    state = copy.deepcopy(layer.state_dict())
    state[f"down_proj.{KEY}"][1, 0] *= -1
    with pytest.raises(RuntimeError, match=f"all experts must have the same {KEY}"):
        layer.load_state_dict(state)
    assert not any(KEY in name for name in experts_of("w4a16", rotate=True).state_dict())
    weight = layer_of(torch.randn(8, 64)).quantized_weight()
    with pytest.raises(ValueError, match=f"experts in w8a16 take no {KEY}"):
        sprat.QuantizedWeight.stack([weight, weight])


def test_a_sparse_format_is_refused():
    with pytest.raises(ValueError, match="2:4 weight cannot be rotated"):
        layer_of(torch.randn(8, 64), "w8a8-2:4")


@pytest.mark.formats("mxfp4")
def test_every_back_end_rotates_or_is_given_rotated_inputs(target, format):
    weight = torch.randn(64, 128, device=target.device).to(target.dtype)
    layer, x = layer_of(weight, format), weight[:5] / 8
    assert relative_error(layer(x), x.float() @ weight.float().T) < 0.25
