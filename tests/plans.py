"""What the CUDA back ends' planners would choose on an H100. They are plain C++."""

import functools
import itertools
import json
import subprocess
import tempfile
from types import SimpleNamespace

from native import compile_cpp
from sprat.formats.spec import WeightSpec


@functools.cache
def _build_folder():
    folder = tempfile.TemporaryDirectory()
    compile_cpp("print_plans.cpp", f"{folder.name}/print_plans")
    return folder


def plans_for(scheme, problems):
    """For each (M, N, K)."""
    kind = WeightSpec.of(scheme, 1, 1).fields()[2:]
    lines = "\n".join(" ".join(map(str, (*problem, *kind))) for problem in problems)
    output = subprocess.check_output(f"{_build_folder().name}/print_plans", input=lines, text=True)
    return [SimpleNamespace(**json.loads(line)) for line in output.splitlines()]


def paths_of(plan):
    """The ways through the kernels that a plan takes."""
    way = "shared" if plan.shared_tiles else "cluster" if plan.splits > 1 else "whole"
    paths = {("sm90a", plan.tokens, way), ("cuda", plan.core_tokens, plan.core_splits > 1)}
    paths.add(("splits", plan.splits))
    special = {
        "a tile in many parts": 0 < plan.shared_tiles < plan.clusters,
        "whole and shared tiles": 0 < plan.shared_tiles < plan.tiles,
        "several whole tiles": plan.clusters < plan.tiles and not plan.shared_tiles,
        f"pairs, {way}": plan.panels > 1,
    }
    return paths | {name for name, taken in special.items() if taken}


@functools.cache
def schedule_problems(scheme):
    """The smallest of many ragged problems that take each path."""
    tokens = (5, 13, 30, 45, 61, 93, 125, 157, 189, 253, 509, 1021, 2045)
    panels = (2, 9, 30, 40, 44, 50, 60, 70, 80, 90, 100, 134, 150, 200, 270, 300, 530)
    blocks = (3, 6, 9, 13, 17, 24, 32, 48, 64, 96, 128)
    grid = itertools.product(tokens, panels, blocks)
    problems = [(m, 128 * n - 24, 128 * k - 16) for m, n, k in grid if n * k <= 8192]
    problems.sort(key=lambda problem: (problem[0] + 100) * problem[1] * problem[2])
    chosen, taken = [], set()
    for problem, plan in zip(problems, plans_for(scheme, problems), strict=True):
        if not paths_of(plan) <= taken:
            chosen.append(problem)
            taken |= paths_of(plan)
    return chosen


# Blocks of a small tile that each take two, and one that takes one.
EVEN_TURNS = (13, 128 * 401 - 24, 128 * 32 - 16)
