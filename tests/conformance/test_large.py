"""Sizes that fill a GPU, and sizes past 32-bit indexing."""

import os

import pytest
import torch

import sprat
from sprat.formats.scheme import Scheme
from support import integer_input, make_case, rows_of

pytestmark = [pytest.mark.large, pytest.mark.native]


@pytest.mark.parametrize(("n", "k"), [(6144, 4096), (37888, 3584), (4096, 14336)])
def test_real_layer_sizes(gpu_backend, format, n, k):
    case = make_case(gpu_backend, format, n, k, exact=True)
    for m in (1, 13, 24, 40, 64, 90, 128, 170, 256, 333, 700, 1024, 4099):
        case.check_exact(integer_input(gpu_backend, m, k))


def need_room(target, format, gigabytes):
    if target.backend == "cpu":
        if format not in ("w4a16", "w8a8-2:4"):
            pytest.skip("slow on a CPU, where two formats between them reach all the indexing")
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
    else:
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
    if free < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB")


@pytest.mark.parametrize(("n", "k"), [(32768, 8), (8, 32768)], ids=["output", "input"])
def test_more_than_2_to_the_31_activations(backend, format, n, k):
    need_room(backend, format, 6)
    case = make_case(backend, format, n, k, exact=True)
    x = torch.zeros(66000, k, device=backend.device, dtype=backend.dtype)
    rows = [0, 65535, 65536, 65999]
    x[rows] = integer_input(backend, len(rows), k)
    assert torch.equal(case.layer(x)[rows], case.expected(x[rows]))


def test_more_than_2_to_the_31_bytes_of_weights(backend, format):
    bits = Scheme.of(format).element.bits
    need_room(backend, format, 8)
    repeats, n, k = 4120 // bits, 127, 33024
    part = make_case(backend, format, n, k, bias=False, exact=True)
    whole = rows_of(part.stored, torch.arange(n).repeat(repeats))
    layer = sprat.Linear(whole, None, backend.dtype)
    x = integer_input(backend, 2, k)
    assert torch.equal(layer(x), part.expected(x).repeat(1, repeats))
    unpacked = layer.quantized_weight().tensors
    assert all(torch.equal(unpacked[name], tensor) for name, tensor in whole.tensors.items())
