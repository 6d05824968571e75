"""Every code of every decoder, in every place that a layout has for it."""

import pytest
import torch

import sprat
from sprat.formats.elements import FLOAT_DTYPES, FP8, TOKEN_DTYPES
from sprat.formats.spec import SCALES, ZEROS, WeightSpec
from sprat.formats.weight import quantize_weight
from support import Case, finite_codes, stored_weight


def test_every_weight_code_with_every_zero_point_and_group_scale(target, scheme):
    codes = finite_codes(scheme.element).to(target.device)
    if (
        scheme.element.bits == 16
    ):  # Too many for every place. Those that x's type holds as normal numbers.
        sizes = codes.view(FLOAT_DTYPES[scheme.element]).to(target.dtype).abs()
        codes = codes[sizes.isfinite() & (sizes >= torch.finfo(target.dtype).smallest_normal)]
    widest = target.size(256, emulated=64 if scheme.is_sparse else 128)
    if target.backend == "cpu" and len(codes) <= 256 and not scheme.zero_point:
        widest = 32  # Its layout repeats after 8 inputs.
    n, width = 16 * min(max(len(codes), 32), 256), min(max(len(codes), 64), widest)
    stride = width if len(codes) > 256 else 1
    k = 2 * width if scheme.is_sparse else width
    scale_dtype = torch.float16 if target.dtype == torch.float16 else torch.bfloat16
    with target.device:
        # Each place among 16 channels and 64 inputs gets every code, and so does each channel.
        channel = torch.arange(n)[:, None]
        chosen = codes[
            (channel // 16 * stride + channel % 16 * 3 + torch.arange(width)) % len(codes)
        ]
        # A GPU rounds a table's values before it scales them, so only powers of two are exact.
        spec, is_exact = WeightSpec.of(scheme, n, k, scale_dtype), scheme.element.has_value_table
        stored = stored_weight(spec, chosen, is_exact)
        if scheme.zero_point:
            stored.tensors[ZEROS][:] = channel // 2 % len(codes)
        if scheme.is_two_level:
            stored.tensors[SCALES][:] = channel // 2 % 255 - 127
        if scheme.has_half_scales:
            stored.tensors[SCALES].mul_(2.0 ** torch.randint(-12, 12, (n, 1)))
        identity = torch.eye(k, dtype=target.dtype)
    case = Case.of(stored, target.dtype)
    assert torch.equal(case.layer.dequantize(), stored.dequantize(target.dtype))
    expected = case.expected(identity)
    for tokens in target.size((k, 32, 2), emulated=(k,)):
        found = torch.cat([case.layer(rows) for rows in identity.split(tokens)])
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.formats("w4a4", "w8a8", "fp8")
def test_every_activation_code(target, scheme):
    element = scheme.input_element
    codes = finite_codes(element)
    codes = codes if element in FP8 else codes - (1 << element.bits - 1)
    rows = codes[(torch.arange(len(codes))[:, None] + torch.arange(64)) % len(codes)]
    values = rows.to(target.device).view(TOKEN_DTYPES[element])
    stored = quantize_weight(torch.eye(64, device=target.device), WeightSpec.of(scheme, 64, 64))
    layer = sprat.Linear(stored, None, target.dtype)
    scales = torch.full((len(values), 1), 0.5, device=target.device)
    for tokens in (len(values), target.size(2, emulated=16)):
        parts = zip(values.split(tokens), scales.split(tokens), strict=True)
        inputs = (sprat.ops.QuantizedActivations(*part, element.label) for part in parts)
        found = torch.cat([sprat.ops.linear(x, layer) for x in inputs])
        torch.testing.assert_close(found, (values.float() / 2).to(target.dtype), rtol=2e-7, atol=0)
