"""Block scales over their whole range, and inputs that are rounded to MX."""

import pytest
import torch

import sprat
from sprat.formats.reference import reference_linear
from sprat.formats.scheme import Scheme
from sprat.formats.spec import SCALES, WeightSpec
from sprat.formats.weight import quantize_weight
from support import Case, make_case, normal_input


def check_weights(target, stored, size=1.0):
    case = Case.of(stored, target.dtype)
    identity = size * torch.eye(stored.spec.in_features, device=target.device, dtype=target.dtype)
    for rows in (identity, identity[::13]):
        case.check_exact(rows)
    assert torch.equal(case.layer.state_dict()[SCALES], stored.tensors[SCALES])


@pytest.mark.formats("nvfp4a16")
def test_every_e4m3_scale_in_every_place(target):
    stored = make_case(target, "nvfp4a16", 16 * 127, 128).stored
    channel, group = torch.arange(16 * 127)[:, None], torch.arange(8)
    stored.tensors[SCALES][:] = (channel // 16 + 5 * channel % 16 + 17 * group) % 127
    check_weights(target, stored)


@pytest.mark.formats(*(name for name in sprat.formats() if name.startswith("mx")))
def test_every_e8m0_scale(target, format):
    """Those of a channel span 12 powers of two. The inputs keep the outputs normal numbers."""
    for bytes, size in [(range(0, 90), 2.0**60), (range(90, 153), 1)]:
        stored = make_case(target, format, 2 * len(bytes), 256).stored
        lowest = torch.tensor(bytes).repeat_interleave(2)[:, None]
        stored.tensors[SCALES][:] = (lowest - torch.randint(13, (len(lowest), 8))).clamp(min=0)
        check_weights(target, stored, min(size, 2.0**15) if target.dtype == torch.float16 else size)


@pytest.mark.formats("mxfp8", "mxfp4")
def test_inputs_are_quantized_as_the_reference_does_it(target, format):
    """Every 16-bit number, under many scales: all the ties, saturation, and blocks of zeros."""
    dtype = torch.bfloat16 if target.dtype == torch.float32 else target.dtype
    sizes = torch.arange(1 << 15, device=target.device).short().view(dtype).to(target.dtype)
    every = torch.stack([sizes, -sizes], 1).flatten()
    # Multipliers differ in what they make of values near fp32's ends.
    every = every[every.abs().float().log2().abs() < 90]
    if target.flushes_subnormals:
        every = every[every.abs() >= torch.finfo(dtype).smallest_normal]
    rows = [every[: len(every) // 64 * 64].view(-1, 64), torch.zeros_like(every[None, :64])]
    for largest in (1, 3, 500, 2.0**-12):
        below = every[(every.abs() <= largest) & (every.abs().float() > largest * 2.0**-21)]
        rows.append(below[: len(below) // 64 * 64].view(-1, 64).clone())
        rows[-1][:, ::32] = largest
    rows.append(normal_input(target, 50, 64).float().mul(1 + 2.0**-20).to(target.dtype))
    spec = WeightSpec.of(Scheme.of(format), 64, 64)
    identity = quantize_weight(torch.eye(64, device=target.device), spec)
    Case.of(identity, target.dtype).check_exact(torch.cat(rows))


@pytest.mark.formats("mxfp8", "mxfp4")
def test_inputs_under_the_smallest_scale(gpu_backend, format):
    """A CPU's bf16 instructions take subnormals as zero."""
    if gpu_backend.flushes_subnormals:
        pytest.skip("so do this GPU's")
    x = (torch.randn(70, 64) * 2.0 ** torch.randint(-133, -115, (70, 1))).bfloat16()
    stored = quantize_weight(2.0**20 * torch.eye(64), WeightSpec.of(Scheme.of(format), 64, 64))
    y = Case.of(stored.to(gpu_backend.device), x.dtype).layer(x.to(gpu_backend.device))
    assert (
        torch.equal(y.cpu(), reference_linear(x, stored, None).bfloat16())
        and y.count_nonzero() > 2000
    )
