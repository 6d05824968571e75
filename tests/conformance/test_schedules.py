"""Every GPU kernel, under every way of dividing its work. This is the file to run sanitizers on."""

import pytest
import torch

import sprat
from plans import EVEN_WAVES, schedule_problems
from sprat.formats.gating import Gating
from sprat.formats.scheme import Scheme
from support import integer_input, make_case, rows_of, run_poisoned
from targets import EMULATED


def repeating_layer(target, scheme, n, k):
    """Its channels repeat, out of step with every tile, to keep the reference small."""
    part = make_case(target, scheme, 251, k, exact=True)
    channels = torch.arange(n, device=target.device) % 251
    layer = sprat.Linear(rows_of(part.stored, channels), part.layer.bias[channels], target.dtype)
    return layer, lambda x: part.expected(x)[:, channels]


@pytest.mark.backends("cuda", "sm90a", "rocm", *EMULATED)  # The others have one schedule.
def test_every_tile_and_schedule(target, scheme):
    if target.backend.startswith("rocm"):
        # Both tiles, and several of each; K whole, and split unevenly into odd and even lengths.
        problems = [(3, 100, 368), (17, 130, 880), (33, 100, 1136), (65, 120, 240)]
    else:
        problems = schedule_problems(scheme) + [EVEN_WAVES] * (target.backend == "sm90a")
    for m, n, k in problems:
        layer, expected = repeating_layer(target, scheme, n, k)
        x = integer_input(target, m, k)
        assert torch.equal(run_poisoned(layer, x), expected(x)), (m, n, k)


@pytest.mark.backends("cuda", "sm90a")
def test_swiglu_gives_the_bits_of_a_gate_whose_limit_is_out_of_reach(target, format):
    for m, n, k in schedule_problems(Scheme.of(format)):
        layer, _ = repeating_layer(target, format, n, k)
        x, outputs = integer_input(target, m, k), []
        for gating in (Gating("silu"), Gating("silu", limit=1e38)):
            activation, gate = gating.numbers()
            x.new_full((m, n // 2), torch.nan)  # As in run_poisoned.
            outputs.append(layer._multiply(x, None, activation, gate=gate))
        assert torch.equal(*outputs), (m, n, k)


@pytest.mark.backends("cuda", "sm90a")
@pytest.mark.formats("w4a16", "w8a8")
def test_any_candidate_can_be_forced_and_no_other_plan(backend, format):
    case = make_case(backend, format, 4096, 2048, bias=False, exact=True)
    layer, x = case.layer, integer_input(backend, 200, 2048)
    arguments, expected = (
        (x, layer._packed, None, backend.backend, layer._fields, 0),
        case.expected(x),
    )
    with pytest.raises(RuntimeError, match="no plan of that number"):
        for plan in range(1, 1000):
            assert torch.equal(torch.ops.sprat.linear(*arguments, plan=plan), expected), plan
    assert plan > 4
