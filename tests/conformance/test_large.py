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


def need_room(target, gigabytes):
    if target.backend == "cpu":
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
    else:
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
    if free < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB")


def check_far_activations(target, format, n, k):
    need_room(target, 6)
    case = make_case(target, format, n, k, exact=True)
    x = torch.zeros(66000, k, device=target.device, dtype=target.dtype)
    rows = [0, 65535, 65536, 65999]
    x[rows] = integer_input(target, len(rows), k)
    assert torch.equal(case.layer(x)[rows], case.expected(x[rows]))


def check_far_weights(target, format):
    need_room(target, 8)
    repeats, n, k = 4120 // Scheme.of(format).element.bits, 127, 33024
    part = make_case(target, format, n, k, bias=False, exact=True)
    whole = rows_of(part.stored, torch.arange(n).repeat(repeats))
    layer = sprat.Linear(whole, None, target.dtype)
    x = integer_input(target, 2, k)
    assert torch.equal(layer(x), part.expected(x).repeat(1, repeats))
    unpacked = layer.quantized_weight().tensors
    assert all(torch.equal(unpacked[name], tensor) for name, tensor in whole.tensors.items())


def test_past_2_to_the_31_outputs_inputs_and_bytes_of_weights(gpu_backend, format):
    check_far_activations(gpu_backend, format, 32768, 8)
    check_far_activations(gpu_backend, format, 8, 32768)
    check_far_weights(gpu_backend, format)


# These are slow on a CPU, where all formats index alike but for their quantizer and positions.


@pytest.fixture
def when_asked(request):
    if not request.config.getoption("backend"):
        pytest.skip("runs with --backend cpu")


@pytest.mark.backends("cpu")
def test_past_2_to_the_31_outputs_on_the_cpu(backend, when_asked):
    check_far_activations(backend, "w4a16", 32768, 8)


@pytest.mark.backends("cpu")
@pytest.mark.formats("w4a16", "w8a8")
def test_past_2_to_the_31_inputs_on_the_cpu(backend, format, when_asked):
    check_far_activations(backend, format, 8, 32768)


@pytest.mark.backends("cpu")
@pytest.mark.formats("w8a8-2:4")
def test_past_2_to_the_31_bytes_of_weights_on_the_cpu(backend, format, when_asked):
    check_far_weights(backend, format)
