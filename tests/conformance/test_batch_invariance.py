"""With batch invariance on, a token's output has the same bits wherever it stands."""

import pytest
import torch

import sprat
from expert_cases import random_ids, routing_weights
from sprat.formats.rotation import default_signs, matrix_of, times_blocks, times_blocks_in_order
from sprat.formats.weight import quantize_weight
from support import float_layer, make_case, normal_input, options_of, run_python
from targets import EMULATED

has_experts = pytest.mark.backends("cpu", "cuda", "sm90a", "rocm", *EMULATED)


def batch_sizes(target):
    if target.device.type == "cuda":
        return [*range(1, 301), 1024, 4096]
    return target.size([1, 2, 5, 7, 17, 70, 300], emulated=[1, 35])


def differing_sizes(layer, sizes, *inputs):
    """Each batch is the last tokens of the largest, so that every token moves."""
    whole = layer(*inputs)
    assert whole.isfinite().all()
    differ = [(layer(*(t[-m:] for t in inputs)) != whole[-m:]).any() for m in sizes]
    return [m for m, differs in zip(sizes, torch.stack(differ).tolist(), strict=True) if differs]


def test_dense_layers(target, format):
    n, k = (1000, 4000) if target.device.type == "cuda" else (70, 600)
    case, sizes = make_case(target, format, n, k), batch_sizes(target)
    x = normal_input(target, max(sizes) + 1, k)
    with sprat.batch_invariant():
        assert differing_sizes(case.layer, sizes, x) == []
        case.check_close(x[:33])


@has_experts
def test_experts(target, format):
    hidden, inner = (1024, 512) if target.device.type == "cuda" else (136, 72)
    up, down = normal_input(target, 4, 2 * inner, hidden), normal_input(target, 4, hidden, inner)
    layer = sprat.Experts.from_weights(up / 32, down / 32, **options_of(format))
    sizes = batch_sizes(target)
    x, ids = normal_input(target, max(sizes) + 1, hidden), random_ids(target, max(sizes) + 1, 4, 2)
    with sprat.batch_invariant():
        assert differing_sizes(layer, sizes, x, ids, routing_weights(ids)) == []


@pytest.mark.backends("cuda", "sm90a")
def test_without_it_a_gpus_bits_do_depend_on_the_batch(backend):
    layer = make_case(backend, "w4a16", 1000, 4000).layer
    assert differing_sizes(layer, [1, 40], normal_input(backend, 500, 4000))


@pytest.mark.native
@pytest.mark.formats("w4a4")
@pytest.mark.parametrize("k", [512, 200])
def test_rotated_inputs(backend, k):
    weight, x = normal_input(backend, 40, k), normal_input(backend, 301, k)
    signs = default_signs(k, backend.device)
    turned = [turn(x.float(), matrix_of(signs)) for turn in (times_blocks, times_blocks_in_order)]
    torch.testing.assert_close(*turned)
    spec = sprat.QuantizedWeight.from_float(weight, "w4a4").spec
    layer = sprat.Linear(quantize_weight(weight, spec, signs), None, backend.dtype)
    with sprat.batch_invariant():
        assert differing_sizes(layer, [1, 2, 70, 300], x) == []


def test_the_reference():
    layer, x = sprat.Linear.from_linear(float_layer(torch.randn(70, 900))), torch.randn(40, 900)
    experts = sprat.Experts.from_weights(torch.randn(3, 64, 900), torch.randn(3, 900, 32))
    ids = torch.randint(3, (40, 2))
    with sprat.use_backend("reference"):
        expected = layer(x)
        with sprat.batch_invariant():
            torch.testing.assert_close(layer(x), expected, rtol=1e-4, atol=1e-4)
            assert differing_sizes(layer, [1, 3, 17], x) == []
            assert differing_sizes(experts, [1, 3, 17], x, ids, routing_weights(ids)) == []


IN_EVERY_THREAD = """
from concurrent.futures import ThreadPoolExecutor
from sprat.runtime.invariance import invariance
assert invariance.plan == ThreadPoolExecutor().submit(lambda: invariance.plan).result() == -1
"""


@pytest.mark.subprocess
def test_the_variable_turns_it_on_in_every_thread():
    run_python("-c", IN_EVERY_THREAD, SPRAT_BATCH_INVARIANT="1")
