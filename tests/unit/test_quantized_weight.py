"""Whatever is done to a QuantizedWeight, its values follow as a float tensor's would."""

import copy
import itertools
import random

import pytest
import torch

import sprat
from sprat import QuantizedWeight
from sprat.formats import weight as weight_module
from support import options_of


def weight_of(scheme, *shape):
    return QuantizedWeight.from_float(torch.randn(shape), **options_of(scheme))


def shuffled(weight):
    order = torch.randperm(weight.shape[-1]).int().expand(*weight.shape[:-2], -1)
    tensors = weight.tensors | {"weight_input_order": order}
    return QuantizedWeight.from_tensors(tensors, weight.shape, weight.format, **weight.options)


def assert_holds(weight, values):
    assert weight.check().shape == values.shape and torch.equal(weight.dequantize(), values)


@pytest.mark.parametrize("experts", [(), (3,)], ids=["dense", "experts"])
def test_runs_and_joins_hold_exactly_the_weights_of_the_whole(scheme, experts):
    rng, step = random.Random(0), 32 if scheme.group_size else 4
    step = 128 if scheme.format == "fp8-block" else step
    whole = weight_of(scheme, *experts, 7, 9 * step)
    values = whole.dequantize()
    for _ in range(6):
        dim = rng.randrange(-values.dim(), values.dim())
        unit = step if dim % values.dim() == values.dim() - 1 else 1
        start, end = sorted(rng.sample(range(0, values.shape[dim] + 1, unit), 2))
        assert_holds(whole.narrow(dim, start, end - start), values.narrow(dim, start, end - start))
    other, rows = weight_of(scheme, *experts, 2, 9 * step), torch.tensor([5, 0, 5])
    assert_holds(QuantizedWeight.cat([whole, other]), torch.cat([values, other.dequantize()], -2))
    assert_holds(whole.select_outputs(rows), values[..., rows, :])
    again = QuantizedWeight.from_tensors(whole.tensors, whole.shape, whole.format, **whole.options)
    assert_holds(QuantizedWeight.stack(again.unbind()) if experts else again, values)


def test_an_input_order_follows_outputs_and_experts():
    parts = [shuffled(weight_of("w4a16", 6, 64)) for _ in range(2)]
    values = torch.stack([part.dequantize() for part in parts])
    assert_holds(QuantizedWeight.stack(parts).narrow(1, 2, 3), values[:, 2:5])
    assert_holds(QuantizedWeight.cat([parts[0], parts[0]]), values[0].repeat(2, 1))
    with pytest.raises(ValueError, match="differ in their input order"):
        QuantizedWeight.cat(parts)
    with pytest.raises(ValueError, match="input order cannot be cut"):
        parts[0].narrow(1, 0, 32)


def with_input_scale(weight, scale):
    tensors = weight.tensors | {"weight_input_scale": torch.tensor([scale])}
    return QuantizedWeight.from_tensors(tensors, weight.shape, weight.format, **weight.options)


def test_an_input_scale_outlives_cuts_casts_and_copies():
    weight, x = with_input_scale(weight_of("w8a8", 6, 64), 0.0123), 3 * torch.randn(5, 64)
    joined = QuantizedWeight.cat([weight.narrow(0, 0, 2), weight.narrow(0, 2, 4)])
    quantized = (x / 0.0123).round().clamp(-128, 127) * 0.0123
    layer = copy.deepcopy(sprat.Linear(joined).half()).float()
    torch.testing.assert_close(layer(x), quantized @ weight.dequantize().T)
    other = sprat.Linear(weight_of("w8a8", 6, 64))
    other.load_state_dict(layer.state_dict())
    with sprat.use_backend("reference"):
        assert torch.equal(other(x), layer(x))
    half = sprat.Linear(weight.narrow(1, 32, 32))
    torch.testing.assert_close(half(x[:, 32:]), quantized[:, 32:] @ half.dequantize(x.dtype).T)


def test_blocks_of_128_rows_share_their_scales():
    weight = torch.randn(2, 300, 200)
    scales = QuantizedWeight.from_float(weight, "fp8-block").tensors["weight_scale"]
    for expert, first, group in itertools.product(range(2), (0, 128, 256), range(2)):
        rows = slice(first, first + 128)
        largest = weight[expert, rows, 128 * group : 128 * group + 128].abs().max()
        assert (scales[expert, rows, group] == largest / 448).all()


def test_dequantizing_in_slabs_changes_nothing(format, monkeypatch):
    weight = weight_of(format, 11, 64)
    whole = weight.dequantize()
    monkeypatch.setattr(weight_module, "_SLAB_WEIGHTS", 200)
    assert torch.equal(weight.dequantize(), whole)


def test_a_layer_takes_one_and_gives_it_back(format):
    weight = weight_of(format, 8, 64)
    layer = sprat.Linear(weight, torch.ones(8), torch.float32)
    torch.testing.assert_close(layer.quantized_weight().tensors, weight.tensors, rtol=0, atol=0)
    assert torch.equal(layer.dequantize(), weight.dequantize())


def from_changed(**changes):
    tensors = weight_of("w4a16", 8, 64).tensors | changes
    return QuantizedWeight.from_tensors(tensors, (8, 64), "w4a16")


REFUSALS = {
    "differ in format": lambda: QuantizedWeight.cat([weight_of(f, 8, 64) for f in ("fp8", "w8a8")]),
    "differ in their input scale": lambda: QuantizedWeight.cat(
        [with_input_scale(weight_of("fp8", 8, 64), scale) for scale in (1.0, 2.0)]
    ),
    "experts scale each token": lambda: with_input_scale(weight_of("fp8", 2, 8, 64), 1.0),
    "weight_input_scale was given": lambda: with_input_scale(weight_of("w4a16", 8, 64), 1.0),
    "groups of 64 do not fit fp8-block": lambda: weight_of("fp8-block", 8, 128).narrow(1, 0, 64),
    "number of inputs": lambda: QuantizedWeight.cat([weight_of("fp8", 8, k) for k in (32, 64)]),
    "all be of one shape": lambda: QuantizedWeight.stack([weight_of("fp8", n, 8) for n in (1, 2)]),
    "one or more": lambda: QuantizedWeight.cat([]),
    "no axis of experts": lambda: weight_of("fp8", 8, 64).unbind(),
    "no run of 5 from 4": lambda: weight_of("fp8", 8, 64).narrow(0, 4, 5),
    "groups of 16 do not fit": lambda: weight_of("w4a16", 8, 64).narrow(1, 16, 32),
    "groups of four": lambda: weight_of("fp8-2:4", 8, 64).narrow(1, 2, 4),
    "must be .N, K. or": lambda: QuantizedWeight.from_float(torch.ones(8)),
    "holds NaN": lambda: QuantizedWeight.from_float(torch.full((2, 8), torch.nan)),
    "extra was given": lambda: from_changed(extra=torch.ones(1)),
    "must be a tensor": lambda: from_changed(weight=[1]),
    "of shape .N, K.": lambda: sprat.Linear(weight_of("fp8", 2, 8, 8)),
    "bias must be .8.": lambda: sprat.Linear(weight_of("fp8", 8, 8), torch.ones(7)),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_cannot_be_done_is_named(words):
    with pytest.raises((IndexError, TypeError, ValueError), match=words):
        REFUSALS[words]()
