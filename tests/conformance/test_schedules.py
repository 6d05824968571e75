"""Every GPU kernel, under every way of dividing its work. This is the file to run sanitizers on."""

import pytest
import torch

import sprat
from plans import EVEN_TURNS, schedule_problems
from support import integer_input, make_case, rows_of, run_poisoned


def test_every_tile_and_schedule(target, scheme):
    if target.backend.startswith("rocm"):
        # Both tiles, and several of each; K whole, and split unevenly into odd and even lengths.
        problems = [(3, 100, 368), (17, 130, 880), (33, 100, 1136), (65, 120, 240)]
    elif target.backend in ("cuda", "sm90a"):
        problems = schedule_problems(scheme) + [EVEN_TURNS] * (target.backend == "sm90a")
    else:
        pytest.skip("it has one schedule")
    for m, n, k in problems:
        # The channels repeat, out of step with every tile, to keep the reference small.
        part = make_case(target, scheme, 251, k, exact=True)
        channels = torch.arange(n, device=target.device) % 251
        layer = sprat.Linear(
            rows_of(part.stored, channels), part.layer.bias[channels], target.dtype
        )
        x = integer_input(target, m, k)
        assert torch.equal(run_poisoned(layer, x), part.expected(x)[:, channels]), (m, n, k)
