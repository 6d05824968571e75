"""Inputs that have a scale for each block of FP8 or NVFP4, or one fixed scale."""

import pytest
import torch

from sprat.formats.scheme import Scheme
from sprat.formats.spec import INPUT_SCALE, WeightSpec
from sprat.formats.weight import quantize_weight
from support import Case, normal_input


def identity_of(target, format, k):
    spec = WeightSpec.of(Scheme.of(format), k, k)
    return quantize_weight(torch.eye(k, device=target.device), spec)


def hard_inputs(target, k):
    """Ties, zeros, and blocks and tokens whose sizes are far apart."""
    sizes = 2.0 ** torch.randint(-9, 8, (24, -(-k // 16)), device=target.device)
    spread = normal_input(target, 24, k) * sizes.repeat_interleave(16, 1)[:, :k]
    spread[0], spread[1, 16:200] = 0, 0
    ties = torch.randint(-96, 97, (12, k), device=target.device) / 4
    ties[:, ::16] = torch.tensor([24, 28, 42]).repeat(4)[:, None]
    x = torch.cat([spread, ties]).to(target.dtype)
    return x.where(x.abs() >= 2**-12, 0)


@pytest.mark.formats("fp8-block", "nvfp4")
def test_blocks_are_quantized_as_the_reference_does_it(target, format):
    case, x = Case.of(identity_of(target, format, 280), target.dtype), hard_inputs(target, 280)
    for rows in (x, x[2:3]):
        case.check_exact(rows)


@pytest.mark.formats("w8a8", "w4a4", "fp8", "w4afp8", "nvfp4")
def test_a_fixed_scale_is_used_and_saturates(target, format):
    stored, x = identity_of(target, format, 136), hard_inputs(target, 136)
    for scale in (2.0**-6, 0.37):
        stored.tensors[INPUT_SCALE] = torch.tensor([scale], device=target.device)
        case = Case.of(stored, target.dtype)
        case.check_exact(x)
    stored.tensors[INPUT_SCALE].fill_(2.0**-10)
    layer, top = Case.of(stored, target.dtype).layer, {"w8a8": 127, "w4a4": 7, "nvfp4": 2688}
    x[0], x[1, 3] = 60000, torch.inf
    y = layer(x[:2])
    torch.testing.assert_close(y[0], torch.full_like(y[0], top.get(format, 448) * 2.0**-10))
    assert y[1].isnan().all()
