import random

import pytest
import torch

import sprat
from sprat.formats import codes, integer
from sprat.formats.elements import FLOAT_FIELDS, Element
from sprat.formats.grid import grouped
from sprat.formats.scheme import Scheme
from sprat.formats.spec import CODES, SCALES, ZEROS, WeightSpec
from sprat.formats.weight import QuantizedWeight
from support import float_layer, options_of


def quantized(weight, **options):
    return sprat.Linear.from_linear(float_layer(weight), **options)


def test_the_stored_form_means_what_the_docs_say():
    tensors = {
        CODES: torch.tensor([[0xF0, 0x38, 0x01]], dtype=torch.uint8),
        SCALES: torch.tensor([[-0.5]], dtype=torch.float16),
        ZEROS: torch.tensor([[3]], dtype=torch.uint8),
    }
    for zero_point, expected in [(True, [1.5, -6, -2.5, 0, 1]), (False, [4, -3.5, 0, 2.5, 3.5])]:
        spec = WeightSpec.of(Scheme.of("w4a16", zero_point=zero_point), 1, 5, torch.float16)
        assert QuantizedWeight(spec, tensors).dequantize().tolist() == [expected]


@pytest.mark.parametrize("seed", range(30))
def test_each_weight_gets_the_nearest_level_of_a_grid_no_worse_than_the_plain_one(seed):
    draw = random.Random(seed)
    n, k, group = draw.randint(1, 20), draw.randint(1, 700), draw.choice([32, 64, 128, 256, None])
    zero_point, dtype = (
        draw.random() < 0.5,
        draw.choice([torch.float16, torch.bfloat16, torch.float32]),
    )
    weight = ((torch.randn(n, k) + draw.uniform(-2, 2)) * 10 ** draw.uniform(-1, 2)).to(dtype)
    layer = quantized(weight, group_size=group, zero_point=zero_point)
    state, result = layer.state_dict(), layer.dequantize(torch.float32)
    for index, columns in enumerate(torch.arange(k).split(group or k)):
        part, scale = weight[:, columns].float(), state[SCALES][:, index, None].float()
        zero = state[ZEROS][:, index, None] if zero_point else 8
        levels = scale * (torch.arange(16) - zero)
        nearest = (part[:, :, None] - levels[:, None]).abs().amin(-1)
        assert ((part - result[:, columns]).abs() <= nearest + 1e-5 * scale.abs()).all()
        low, high = part.amin(1, True).clamp(max=0), part.amax(1, True).clamp(min=0)
        step = (high - low) / 15 if zero_point else torch.where(high > -low, high, low) / -8
        step = step.to(state[SCALES].dtype).float()
        offset = (7.5 - (high + low) / 2 / step).round().clamp(0, 15) if zero_point else 8
        plain = step * (((part / step).round() + offset).clamp(0, 15) - offset)
        ours, theirs = (((w - part) / step).pow(4).sum(1) for w in (result[:, columns], plain))
        assert (ours <= theirs * 1.0001 + 1e-12).all()


@pytest.mark.parametrize("zero_point", [False, True])
def test_the_search_over_scales_lowers_the_error(zero_point, monkeypatch):
    weight = torch.randn(64, 1024)
    searched = quantized(weight, zero_point=zero_point).dequantize()
    monkeypatch.setattr(integer, "_STRETCHES", (1.0,))
    plain = quantized(weight, zero_point=zero_point).dequantize()
    assert (searched - weight).square().sum() < 0.97 * (plain - weight).square().sum()


def test_no_weight_is_off_by_more_than_its_formats_step(scheme):
    weight = torch.randn(16, 300) * torch.logspace(-3, 1, 16)[:, None]
    if scheme.is_sparse:
        weight *= torch.arange(300) % 2
    error = (quantized(weight, **scheme.options()).dequantize() - weight).abs()
    largest = weight.abs().amax(1, keepdim=True)
    if scheme.element.is_integral:
        # The side opposite the largest weight is a step short, and the search may clip a little.
        allowed = 1.5 * largest / 2 ** (scheme.element.bits - 1)
    elif scheme.element.has_value_table:
        allowed = largest / 6 * 1.001  # Half of the widest step, which is FP4's.
    elif scheme.block_scale:
        # Saturation takes up to a quarter off a block's largest value. Rounding takes no more.
        blocks = grouped(weight, WeightSpec.of(scheme, 16, 300)).abs()
        allowed = blocks.amax(-1, keepdim=True).expand_as(blocks).flatten(1)[:, :300]
        allowed = allowed * 2.0 ** -min(FLOAT_FIELDS[scheme.element][1] + 1, 3)
        allowed = allowed.clamp(min=weight.abs().max() * 2.0**-17)  # NVFP4's smallest scale.
    else:
        exponent, mantissa = FLOAT_FIELDS[scheme.element]
        scale = largest / scheme.element.largest if scheme.has_channel_scales else torch.ones(1)
        smallest_normal = 2.0 ** (2 - 2 ** (exponent - 1)) * scale
        allowed = weight.abs().clamp(min=smallest_normal) * 2.0 ** -(mantissa + 1) * 1.001
    assert (error <= allowed).all()


def test_two_level_groups_are_nearly_as_good_as_16_bit_scales():
    weight = (torch.randn(16, 8, 128) * torch.rand(16, 8, 1)).flatten(1)
    layers = (quantized(weight, format=name, zero_point=False) for name in ("w4a8", "w4a16"))
    two_level, plain = ((layer.dequantize() - weight).norm() for layer in layers)
    assert two_level < 1.03 * plain


def test_slabs_do_not_change_the_result(monkeypatch, format):
    weight = torch.randn(37, 200)
    whole = quantized(weight, **options_of(format)).state_dict()
    monkeypatch.setattr(codes, "_CPU_SLAB_WEIGHTS", 1000)
    torch.testing.assert_close(
        quantized(weight, **options_of(format)).state_dict(), whole, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float16, 6e4), (torch.float16, 1e-7), (torch.bfloat16, 6e7), (torch.float32, 1e-42)],
)
def test_extreme_weights_stay_finite(dtype, size, scheme):
    if scheme.element == Element.FP16:
        size = min(size, 6e4)
    weight = (torch.linspace(-1, 1, 64) * size).to(dtype)[None]
    assert quantized(weight, **options_of(scheme)).dequantize().isfinite().all()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"format": "int4"}, ValueError, "unknown format 'int4'; the formats are w4a16"),
        ({"group_size": 100}, ValueError, "group_size of w4a16 must be one of"),
        ({"group_size": -1}, ValueError, "None is one scale a channel"),
        ({"group_size": 128.0}, ValueError, "group_size"),
        ({"zero_point": "no"}, TypeError, "zero_point must be True or False"),
        (
            {"format": "fp8", "group_size": 128},
            ValueError,
            r"group_size of fp8 must be one of \[None\]",
        ),
        ({"format": "w4a8", "zero_point": True}, ValueError, "w4a8 has no zero points"),
        (
            {"format": "fp6", "element": "e4m3"},
            ValueError,
            "element of fp6 must be 'e3m2' or 'e2m3'",
        ),
        (
            {"format": "fp8", "input_element": "int8"},
            ValueError,
            "input_element of fp8 must be 'e4m3'",
        ),
        ({"input_element": "e4m3"}, ValueError, "w4a16 does not round its inputs"),
        ({"activation": "tanh"}, ValueError, "activation must be one of"),
    ],
)
def test_bad_options_are_named(options, error, words):
    with pytest.raises(error, match=words):
        sprat.Linear.from_linear(torch.nn.Linear(8, 8), **options)


def test_what_is_not_a_float_linear_is_refused():
    with pytest.raises(TypeError, match="got Conv2d"):
        sprat.Linear.from_linear(torch.nn.Conv2d(1, 1, 1))
    with pytest.raises(TypeError, match="not torch.float64"):
        quantized(torch.ones(2, 2).double())
    with pytest.raises(ValueError, match=r"holds 1e\+09, and the limit is 2\^26"):
        quantized(torch.full((2, 2), -1e9))
    with pytest.raises(ValueError, match="empty"):
        quantized(torch.ones(2, 0))
    with pytest.raises(ValueError, match=r"w8a8 sums in 32 bits, so it takes fewer than 2\^17"):
        quantized(torch.ones(1, 2**17), format="w8a8")
