"""Every GPU kernel, under every way of dividing its work. This is the file to run sanitizers on."""

import pytest

from support import SCHEDULE_PROBLEMS, integer_input, make_case


@pytest.mark.parametrize("group_size", [32, 128], ids="groups_of_{}".format)
@pytest.mark.parametrize("zero_point", [False, True], ids=["symmetric", "zero_points"])
def test_every_tile_and_schedule(target, format, group_size, zero_point):
    if target.backend == "cpu":
        pytest.skip("the CPU has one schedule")
    for m, n, k in SCHEDULE_PROBLEMS:
        case = make_case(
            target, format, n, k, group_size=group_size, zero_point=zero_point, exact=True
        )
        case.check_exact(integer_input(target, m, k))
