"""What the CUDA back ends' planners would choose on an H100."""

import functools
import itertools
from types import SimpleNamespace

from planner.candidates import candidates
from sprat.formats.spec import WeightSpec


def plan_for(backend, scheme, m, n, k):
    plans = candidates(
        backend, WeightSpec(scheme, n, k, WeightSpec.of(scheme, 1, 1).scale_dtype), m
    )
    chosen = plans[plans["estimate"].argmin()]
    return SimpleNamespace(**dict(zip(plans.dtype.names, chosen.item(), strict=True)))


def plans_for(scheme, problems):
    """`sm90a`'s for each (M, N, K), with `cuda`'s as its `core`."""
    return [
        SimpleNamespace(
            **vars(plan_for("sm90a", scheme, *mnk)), core=plan_for("cuda", scheme, *mnk)
        )
        for mnk in problems
    ]


def paths_of(plan):
    """The ways through the kernels that a plan takes."""
    way = "stream-K" if plan.stream_k_tiles else "split-K" if plan.split_k > 1 else "whole"
    paths = {("sm90a", plan.tokens, way), ("cuda", plan.core.tokens, plan.core.split_k > 1)}
    paths.add(("split-K", plan.split_k))
    special = {
        "a tile in many parts": 0 < plan.stream_k_tiles < plan.clusters,
        "whole and stream-K tiles": 0 < plan.stream_k_tiles < plan.tiles,
        "several whole tiles": plan.clusters < plan.tiles and not plan.stream_k_tiles,
        f"multicast, {way}": plan.multicast > 1,
    }
    return paths | {name for name, taken in special.items() if taken}


@functools.cache
def schedule_problems(scheme):
    """The smallest of many ragged problems that take each path."""
    tokens = (5, 13, 30, 45, 61, 93, 125, 157, 189, 253, 509, 1021, 2045)
    panels = (2, 9, 30, 40, 44, 50, 60, 70, 80, 90, 100, 134, 150, 200, 270, 300, 530)
    k_tiles = (3, 6, 9, 13, 17, 24, 32, 48, 64, 96, 128)
    grid = itertools.product(tokens, panels, k_tiles)
    problems = [(m, 128 * n - 24, 128 * k - 16) for m, n, k in grid if n * k <= 8192]
    problems.sort(key=lambda problem: (problem[0] + 100) * problem[1] * problem[2])
    chosen, taken = [], set()
    for problem, plan in zip(problems, plans_for(scheme, problems), strict=True):
        if not paths_of(plan) <= taken:
            chosen.append(problem)
            taken |= paths_of(plan)
    return chosen


# CTAs of a small tile that each take two, and one that takes one.
EVEN_WAVES = (13, 128 * 401 - 24, 128 * 40 - 16)
