"""The quantizers, references and stored forms of MX and NVFP4."""

import math

import pytest
import torch

import sprat
from sprat.formats import narrow
from sprat.formats.by_block import quantize_to_mx
from sprat.formats.elements import Element
from sprat.formats.scheme import Scheme
from sprat.formats.spec import CHANNEL_SCALES, CODES, SCALES, WeightSpec
from sprat.formats.weight import QuantizedWeight, quantize_weight
from support import float_layer


def spec_of(name, n, k):
    return WeightSpec.of(Scheme.of(name), n, k)


def quantized(name, *rows):
    weight = torch.tensor(rows, dtype=torch.float32)
    return quantize_weight(weight, spec_of(name, *weight.shape))


def stored_of(name, k, codes, scales):
    tensors = {CODES: torch.tensor([codes]).byte(), SCALES: torch.tensor([scales]).byte()}
    return QuantizedWeight(
        spec_of(name, 1, k),
        tensors | {CHANNEL_SCALES: torch.tensor([[0.25]])} if name == "nvfp4a16" else tensors,
    )


@pytest.mark.parametrize(
    ("element", "name"),
    [
        (Element.E2M1, "float4_e2m1fn"),
        (Element.E2M3, "float6_e2m3fn"),
        (Element.E3M2, "float6_e3m2fn"),
        (Element.E4M3, "float8_e4m3fn"),
        (Element.E5M2, "float8_e5m2"),
    ],
)
def test_element_casts_agree_with_ml_dtypes(element, name):
    dtype = getattr(pytest.importorskip("ml_dtypes"), name)
    halves = torch.arange(1 << 16).short().view(torch.float16).float()
    values = halves[halves.isfinite()]
    values = torch.cat([values, values.nextafter(2 * values), values.nextafter(0 * values)])
    theirs = values.clamp(-element.largest, element.largest).numpy().astype(dtype)
    codes = narrow.encode(values, element)
    assert torch.equal(codes, torch.from_numpy(theirs.view("uint8")))
    assert torch.equal(narrow.decode(codes, element), torch.from_numpy(theirs.astype("float32")))


def test_e8m0_agrees_with_ml_dtypes():
    every = torch.arange(256).byte()
    theirs = every.numpy().view(pytest.importorskip("ml_dtypes").float8_e8m0fnu).astype("float32")
    ours = narrow.decode_e8m0(every)
    torch.testing.assert_close(ours, torch.from_numpy(theirs), rtol=0, atol=0, equal_nan=True)


def test_the_floor_rule_with_ties_to_even_and_saturation():
    stored = quantized("mxfp4", [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7, -7.99])
    assert stored.tensors[SCALES].tolist() == [[127]]
    assert stored.dequantize().tolist() == [[0, 1, 1, 2, 2, 4, 4, 6, -6]]
    stored = quantized("mxfp8", [511, -500, 17, 19, 2**-10, 3 * 2**-10])
    assert stored.tensors[SCALES].tolist() == [[127]]
    assert stored.dequantize().tolist() == [[448, -448, 16, 20, 0, 2**-8]]


@pytest.mark.parametrize(("name", "top"), [("mxfp4", 2), ("mxfp8", 8)])
def test_the_scale_of_every_binade(name, top):
    sizes = [size * 2.0**power for power in range(-140, 128) for size in (1, 1.99)]
    scales = quantized(name, *([size] for size in sizes)).tensors[SCALES].flatten().tolist()
    assert scales == [max(math.floor(math.log2(size)) - top + 127, 0) for size in sizes]


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8"])
def test_blocks_of_zeros_tiny_values_and_values_that_are_not_finite(name):
    blocks = [[0.0] * 32, [3 * 2.0**-127] * 32, [1] * 31 + [math.inf], [math.nan, 1]]
    row = [value for block in blocks for value in block]
    stored = quantized(name, row)
    assert stored.tensors[SCALES].tolist() == [[0, 0, 255, 255]]
    codes = stored.tensors[CODES].flatten()
    assert codes.count_nonzero() == 4 * stored.spec.scheme.element.bits
    for values in (stored.dequantize()[0], quantize_to_mx(torch.tensor(row), stored.spec)):
        assert values[:64].tolist() == row[:64] and values[64:].isnan().all()


def test_the_stored_forms_mean_what_the_docs_say():
    assert stored_of("mxfp4", 3, [0xF1, 0x05], [128]).dequantize().tolist() == [[1, -12, 6]]
    assert stored_of("mxfp4", 1, [0x02], [0]).dequantize().item() == 2.0**-127
    assert stored_of("mxfp8", 2, [[0x7E], [0x81]], [126]).dequantize().tolist() == [
        [224, -(2**-10)]
    ]
    stored = stored_of("nvfp4a16", 17, [0x72] + [0] * 7 + [0x0B], [0x3C, 0x7E])
    assert stored.dequantize().tolist() == [[0.375, 2.25, *[0] * 14, -168]]


def test_nvfp4_has_one_scale_for_the_whole_weight():
    weight = torch.randn(9, 48) * torch.logspace(-2, 0, 9)[:, None]
    tensors = quantize_weight(weight, spec_of("nvfp4a16", 9, 48)).tensors
    overall = weight.abs().max() / (448 * 6)
    assert (tensors[CHANNEL_SCALES] == overall).all()
    wanted = weight.view(9, 3, 16).abs().amax(-1) / 6 / overall
    assert torch.equal(tensors[SCALES], wanted.to(torch.float8_e4m3fn).view(torch.uint8))


@pytest.mark.parametrize(
    ("name", "byte", "words"),
    [
        ("mxfp4", 255, "weight_scale holds NaN"),
        ("mxfp8a16", 153, r"weight_scale holds .* the limit is 2\^26"),
        ("nvfp4a16", 0x7F, "negative or NaN"),
        ("nvfp4a16", 0x80, "negative or NaN"),
    ],
)
def test_bad_scales_are_refused(name, byte, words):
    layer = sprat.Linear.from_linear(float_layer(torch.ones(2, 64)), name)
    state = layer.state_dict()
    state[SCALES][1, 1] = byte
    with pytest.raises(RuntimeError, match=words):
        layer.load_state_dict(state)
    assert (layer.dequantize() == 1).all()


def test_loading_keeps_scales_that_another_rule_chose():
    layer = sprat.Linear.from_linear(float_layer(torch.ones(1, 2)), "mxfp4a16")
    tensors = stored_of("mxfp4a16", 2, [0x26], [128]).tensors  # As if 7 had been rounded up.
    layer.load_state_dict(tensors)
    assert layer.dequantize().tolist() == [[8, 2]] and layer.state_dict()[SCALES].item() == 128
