"""Rounding, range and repeatability."""

import itertools

import pytest
import torch

import sprat
from sprat.formats.elements import FP8
from sprat.formats.reference import reference_linear
from sprat.formats.scheme import Scheme
from sprat.formats.spec import SCALES, WeightSpec
from sprat.formats.weight import quantize_weight
from sprat.runtime.backends import NATIVE_BACKENDS
from support import (
    Case,
    float_layer,
    make_case,
    normal_input,
    options_of,
    rows_of,
    run_python,
    schemes_of,
)

# How far Hopper's FP8 sums may fall short when no terms cancel.
FP8_ONE_SIGN = 0.0025


def test_errors_are_those_of_rounding(target, format):
    for m in (1, 20, 130):
        for scale_dtype in (torch.float16, torch.bfloat16):
            n, k = target.size((72 if target.backend == "cpu" else 264, 4096), emulated=(40, 128))
            make_case(target, format, n, k, scale_dtype=scale_dtype).check_close(
                normal_input(target, m, k)
            )


@pytest.mark.formats("w4a16", "w8a16", "w4a16-2:4")
@pytest.mark.dtypes(torch.bfloat16, torch.float32)
def test_the_whole_range_of_bfloat16_scales(target, format):
    for zero_point in (False, True):
        for exponent in (-80, -20, 0, 25):
            stored = make_case(target, Scheme.of(format, zero_point=zero_point), 256, 128).stored
            stored.tensors[SCALES].uniform_(1, 1.99).mul_(2.0**exponent)
            case = Case.of(stored, target.dtype)
            identity = torch.eye(128, device=target.device, dtype=target.dtype)
            for rows in (identity, identity[:5]):
                case.check_exact(rows)


def test_a_sum_that_would_overflow_float16_before_scaling(backend, scheme):
    weight = torch.full((16, 4096), 0.006, device=backend.device, dtype=torch.float16)
    if scheme.is_sparse:
        weight = weight * 2 * (torch.arange(4096, device=backend.device) % 4 < 2)
    layer = sprat.Linear.from_linear(float_layer(weight), **scheme.options())
    x = torch.full((backend.size(70, emulated=1), 4096), 1000.0, device=backend.device).half()
    y = torch.cat([layer(x[:1]), layer(x)[1:]])
    if scheme.block_scale:  # These scales are too coarse to keep 0.006 or 1000 as they are.
        expected = reference_linear(x, layer.quantized_weight(), None)
        assert (expected / 24576 - 1).abs().max() < 0.3
        return torch.testing.assert_close(y, expected.half())
    short_sums = scheme.element in FP8 and backend.backend == "sm90a"
    torch.testing.assert_close(
        y, torch.full_like(y, 24576), rtol=FP8_ONE_SIGN if short_sums else 2e-3, atol=0
    )


def test_zero_groups_rows_and_tokens_give_zeros(target, scheme):
    weight = normal_input(target, 8, 256)
    weight[2] = weight[5, :128] = 0
    x = normal_input(target, 3, 256)
    x[0] = x[1, 128:] = 0
    y = sprat.Linear.from_linear(float_layer(weight), **options_of(scheme))(x)
    zero = torch.zeros_like(y, dtype=torch.bool)
    zero[0] = zero[:, 2] = zero[1, 5] = True
    assert y.isfinite().all() and not y[zero].any() and y[~zero].count_nonzero() >= 10


def test_a_bad_token_spoils_only_itself(target, format):
    for bad in (torch.nan, torch.inf):
        layer = make_case(target, format, 70, 300).layer
        x = normal_input(target, 9, 300)
        clean = layer(x)
        x[4, 299] = bad
        y, others = layer(x), [0, 1, 2, 3, 5, 6, 7, 8]
        # Sparse tensor cores never read an input that was pruned.
        spoilt = y[4][layer.dequantize()[:, 299] != 0] if Scheme.of(format).is_sparse else y[4]
        assert not spoilt.isfinite().any() and torch.equal(y[others], clean[others])


def test_bias_of_any_float_type(target, format):
    for bias_dtype in (torch.float16, torch.bfloat16, torch.float32):
        case = make_case(target, format, 37, 640)
        case.layer.bias.data = torch.randn(74, device=target.device).to(bias_dtype)[::2]
        case.check_close(normal_input(target, 5, 640))


@pytest.mark.formats("w4a8", "w4a4", "w8a8", "w8a8-2:4")
def test_integer_sums_stay_exact_far_past_2_to_the_24(target, format):
    """Each half of K sums to nearly 2^30, and they cancel but for a few units."""
    k = 2**17 - 128
    sizes = target.size((1, 7 if target.backend == "cpu" else 70), emulated=(1,))
    for scheme, m in itertools.product(schemes_of(format, (128, None)), sizes):
        weight = 1 + torch.rand(8, k // 2, device=target.device)
        x = (1 + torch.rand(m, k // 2, device=target.device)).to(target.dtype)
        x = torch.cat([x, -x], 1)
        x[:, 5] /= 2
        stored = quantize_weight(weight.repeat(1, 2), WeightSpec.of(scheme, 8, k))
        Case.of(stored, target.dtype).check_exact(x)


@pytest.mark.native
@pytest.mark.parametrize("one_sign", [False, True], ids=["both signs", "one sign"])
@pytest.mark.formats("fp8", "fp8-2:4", "fp8-block", "w4afp8")
def test_long_fp8_sums(target, format, one_sign):
    """Hopper's FP8 sums lose their small terms, worst when none cancel, unless kept short."""
    # On a GPU, so wide that K is not split.
    k, (repeats, sizes) = (
        28672,
        (1, (1, 8)) if target.backend == "cpu" else (132, (1, 64, 128, 384)),
    )
    weight, x = normal_input(target, 128, k) / 128, normal_input(target, max(sizes), k)
    if one_sign:
        weight, x = weight.abs(), x.abs()
    part = Case.of(quantize_weight(weight, WeightSpec.of(Scheme.of(format), 128, k)), target.dtype)
    layer = sprat.Linear(
        rows_of(part.stored, torch.arange(128).repeat(repeats)), None, target.dtype
    )
    for m in sizes:
        exact = part.expected(x[:m].float())
        outputs = (layer(x[:m])[:, :128], exact.to(x.dtype))
        found, unavoidable = ((y - exact).square().sum() for y in outputs)
        error = ((found - unavoidable).clamp(min=0) / exact.square().sum()).sqrt()
        assert error < (2.0**-9 if not one_sign else FP8_ONE_SIGN)


@pytest.mark.native
@pytest.mark.backends("cuda", "sm90a", "rocm")  # The others never split K.
def test_200_calls_with_a_split_k_give_the_same_bits(target, format):
    for m in (1, 40):
        layer, x = make_case(target, format, 128, 8192).layer, normal_input(target, m, 8192)
        outputs = torch.stack([layer(x) for _ in range(200)])
        assert (outputs == outputs[0]).all()


REPEAT = """
import sys, torch, sprat
backend, path = sys.argv[1:]
layers, x, outputs = torch.load(path, weights_only=False)
torch.set_num_threads(1)
with sprat.use_backend(backend):
    assert all(torch.equal(layer(x), y) for layer, y in zip(layers, outputs))
"""


@pytest.mark.native
@pytest.mark.subprocess
@pytest.mark.backends(*NATIVE_BACKENDS)
@pytest.mark.formats("mxfp8")
def test_another_process_gives_the_same_bits(backend, tmp_path):
    schemes = filter(backend.runs, map(Scheme.of, sprat.formats()))
    layers = [make_case(backend, scheme, 128, 8192).layer for scheme in schemes]
    x = normal_input(backend, 5, 8192)
    torch.save((layers, x, [layer(x) for layer in layers]), tmp_path / "call.pt")
    run_python("-c", REPEAT, backend.backend, tmp_path / "call.pt")
