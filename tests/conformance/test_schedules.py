"""Every GPU kernel, under every way of dividing its work. This is the file to run sanitizers on."""

import pytest

from plans import schedule_problems
from support import integer_input, make_case


def test_every_tile_and_schedule(target, scheme):
    if target.backend == "cpu":
        pytest.skip("the CPU has one schedule")
    for m, n, k in schedule_problems(scheme):
        make_case(target, scheme, n, k, exact=True).check_exact(integer_input(target, m, k))
