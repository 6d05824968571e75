"""The CUDA back ends' planners are plain C++, so they are tested here without a GPU."""

import json
import random
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from support import SCHEDULE_PROBLEMS, TESTS


@pytest.fixture(scope="module")
def plans_for(tmp_path_factory):
    kernels, program = TESTS.parent / "kernels", tmp_path_factory.mktemp("plans") / "print_plans"
    if not shutil.which("c++") or not kernels.is_dir():
        pytest.skip("needs a C++ compiler and the kernels' source")
    source = TESTS / "unit" / "print_plans.cpp"
    subprocess.run(["c++", "-std=c++20", "-O1", f"-I{kernels}", source, "-o", program], check=True)

    def plan(problems):
        lines = "\n".join(" ".join(map(str, problem)) for problem in problems)
        output = subprocess.check_output(program, input=lines, text=True).splitlines()
        return [SimpleNamespace(**json.loads(line)) for line in output]

    return plan


def test_every_plan_is_one_that_the_kernels_can_run(plans_for):
    draw = random.Random(0)
    problems = [
        (*(int(2 ** draw.uniform(0, bits)) for bits in (14, 18, 21)), group, zero_point)
        for group in (0, 32, 64, 128, 256)
        for zero_point in (0, 1)
        for _ in range(2000)
    ]
    for (_, _, k, *_), plan in zip(problems, plans_for(problems), strict=True):
        blocks = -(-k // 128)
        assert max(plan.workspace, plan.core_workspace) <= 32 << 20
        assert plan.stages >= 2 and plan.shared_bytes <= 227 << 10
        assert plan.splits <= blocks and plan.core_splits <= 2 * blocks
        if plan.splits > 1:
            assert plan.clusters == plan.tiles and plan.shared_tiles == 0
        elif plan.shared_tiles:
            # A block with nothing to do would never hand over, and its neighbour would hang.
            assert plan.clusters <= plan.shared_tiles * blocks < 2**32 / plan.clusters
            assert (plan.tiles - plan.shared_tiles) % plan.clusters == 0
        else:
            assert 1 <= plan.clusters <= plan.tiles


def test_the_schedule_tests_reach_every_tile_and_every_way_to_divide_k(plans_for):
    plans = plans_for([(*problem, 128, 0) for problem in SCHEDULE_PROBLEMS])
    ways = [(p.tokens, "shared" if p.shared_tiles else min(p.splits, 2)) for p in plans]
    assert len(set(ways)) == 3 * plans[0].tile_kinds
    assert any(0 < p.shared_tiles < p.clusters for p in plans)
    assert any(0 < p.shared_tiles < p.tiles for p in plans)
    assert any(p.clusters < p.tiles and not p.shared_tiles for p in plans)
    assert len({(p.core_tokens, p.core_splits > 1) for p in plans}) == 8
