"""Every GPU kernel, under every way of dividing its work. This is the file to run sanitizers on."""

import pytest
import torch

import sprat
from plans import schedule_problems
from support import integer_input, make_case, rows_of, run_poisoned


def test_every_tile_and_schedule(target, scheme):
    if target.backend not in ("cuda", "sm90a"):
        pytest.skip("the problems are chosen for the planners of cuda and sm90a")
    for m, n, k in schedule_problems(scheme):
        # The channels repeat, out of step with every tile, to keep the reference small.
        part = make_case(target, scheme, 251, k, exact=True)
        channels = torch.arange(n, device=target.device) % 251
        layer = sprat.Linear(
            rows_of(part.stored, channels), part.layer.bias[channels], target.dtype
        )
        x = integer_input(target, m, k)
        assert torch.equal(run_poisoned(layer, x), part.expected(x)[:, channels]), (m, n, k)
