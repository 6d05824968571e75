import random

from plans import EVEN_TURNS, paths_of, plans_for, schedule_problems
from sprat.formats.scheme import Scheme


def test_every_plan_is_one_that_the_kernels_can_run(scheme):
    draw = random.Random(0)
    problems = [[int(2 ** draw.uniform(0, bits)) for bits in (14, 18, 21)] for _ in range(3000)]
    for (_, n, k), plan in zip(problems, plans_for(scheme, problems), strict=True):
        blocks = -(-k // 128)
        assert max(plan.workspace, plan.core_workspace) <= 32 << 20
        assert plan.stages >= 2 and plan.shared_bytes <= 227 << 10
        assert plan.splits <= blocks and plan.core_splits <= 2 * blocks
        assert -(-n // 128) % plan.panels == 0
        if plan.splits > 1:
            assert plan.clusters == plan.tiles and plan.shared_tiles == 0 and plan.panels == 1
        elif plan.shared_tiles:
            # A block with nothing to do would never hand over, and its neighbour would hang.
            assert plan.clusters <= plan.shared_tiles * blocks < 2**32 / plan.clusters
            assert (plan.tiles - plan.shared_tiles) % plan.clusters == 0
        else:
            assert 1 <= plan.clusters <= plan.tiles


def test_the_schedule_tests_reach_every_tile_and_every_way_to_divide_the_work(scheme):
    plans = plans_for(scheme, schedule_problems(scheme))
    paths = set().union(*map(paths_of, plans))
    assert len({plan.tokens for plan in plans}) == plans[0].tile_kinds
    assert len([path for path in paths if path[0] == "cuda"]) == 8
    assert len([path for path in paths if isinstance(path, str)]) == 5
    assert len({plan.splits for plan in plans}) >= 6


def test_very_many_small_tiles_are_dealt_in_even_turns():
    [plan] = plans_for(Scheme.of("w4a16"), [EVEN_TURNS])
    assert (plan.tokens, plan.tiles, plan.clusters, plan.shared_tiles) == (16, 401, 201, 0)


def test_rings_are_shorter_than_they_could_be_where_two_blocks_fit():
    lone, in_twos = plans_for(Scheme.of("w4a16"), [(1, 3584, 18944), (16, 28672, 4096)])
    assert (lone.clusters * lone.splits, lone.stages) == (112, 8)
    assert (in_twos.clusters, in_twos.stages) == (224, 7)
    for plan in (lone, in_twos):
        assert (228 << 10) / 3 < plan.shared_bytes < 96 << 10
