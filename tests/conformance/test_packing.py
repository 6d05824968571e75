"""Packing, unpacking, dequantizing and looking up, with an axis of experts and without."""

import itertools

import pytest
import torch

from sprat.formats.weight import QuantizedWeight
from sprat.runtime.packing import dequantize, look_up, pack, unpack
from support import make_case, schemes_of
from targets import EMULATED


def check_packing(target, weight):
    packed, where = pack(weight, target.backend), (weight.spec, target.backend)
    unpacked = unpack(packed, *where, weight.experts)
    torch.testing.assert_close(unpacked.tensors, weight.tensors, rtol=0, atol=0)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        values = dequantize(packed, *where, dtype, weight.experts)
        torch.testing.assert_close(values, weight.dequantize(dtype), rtol=0, atol=0)
    if not weight.experts:
        n = len(values)
        ids = torch.tensor([-1, n, 2**40, 0, n - 1, n // 2, n // 3, n - 1], device=target.device)
        rows = look_up(ids, packed, *where, dtype)
        assert rows[:3].isnan().all() and torch.equal(rows[3:], values[ids[3:]])


def test_nothing_is_lost_and_the_values_are_the_references(backend, format):
    sizes = [(1, 1), (12, 128), backend.size((131, 577), emulated=(131, 301))]
    for (n, k), scheme in itertools.product(sizes, schemes_of(format)):
        check_packing(backend, make_case(backend, scheme, n, k).stored)


@pytest.mark.backends("cpu", "cuda", "sm90a", "rocm", *EMULATED)
def test_experts(backend, format):
    for n, k in [(3, 13), (70, 136)]:
        experts = [make_case(backend, format, n, k).stored for _ in range(3)]
        check_packing(backend, QuantizedWeight.stack(experts))


def test_looking_up_rows_longer_than_a_cta_takes(backend):
    layer = make_case(backend, "w4a16", 3, 8200).layer
    ids = torch.tensor([2, 0, 2], device=backend.device)
    assert torch.equal(layer._look_up(ids), layer.dequantize()[ids])
