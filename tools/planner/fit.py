"""Fits each planner's constants to timings.jsonl, and writes them to its costs.h.

The search is for the constants whose chosen plans take the least time. It starts from those in
costs.h, and keeps them unless it gains enough on layers that it has not seen: another plan adds
in another order, and so changes the last bits of users' results.
"""

import argparse
import math
import random
import re
from pathlib import Path

import numpy as np

from planner import timings
from planner.candidates import KERNELS, candidates, label_of

HEADERS = {"sm90a": KERNELS / "cuda/sm90a/costs.h", "cuda": KERNELS / "cuda/mma/costs.h"}
LEAST_GAIN = 0.01
_CONSTANT = re.compile(r"(?<= = )[^;]+")
_UNTIMED = 1.25  # Times the slowest that was timed.


class Sample:
    def __init__(self, problems: list[timings.Problem]) -> None:
        self._problems = []
        for problem in problems:
            known, where = problem.microseconds, (problem.backend, problem.spec, problem.m)
            worst = _UNTIMED * max(known.values())
            times = np.array([known.get(label_of(plan), worst) for plan in candidates(*where)])
            self._problems.append((where, times / times.min() - 1))

    def regret(self, costs: list[float]) -> float:
        """How much longer the chosen plan takes than the best one, on average."""
        lost = [
            losses[candidates(*where, costs)["estimate"].argmin()]
            for where, losses in self._problems
        ]
        return float(np.mean(lost))


def search(sample: Sample, costs: list[float], steps: int) -> list[float]:
    """Scales a few constants at a time, by less and less, and keeps what loses no more."""
    draw, regret = random.Random(0), sample.regret(costs)
    for step in range(steps):
        tried = list(costs)
        for index in draw.sample(range(len(costs)), draw.randint(1, 3)):
            factor = math.exp(draw.gauss(0, 0.7 * 0.1 ** (step / steps)))
            tried[index] = float(f"{costs[index] * factor:.3g}")
        if (its_regret := sample.regret(tried)) < regret:
            costs, regret = tried, its_regret
    return costs


def costs_in(header: Path) -> list[float]:
    return [*map(float, _CONSTANT.findall(header.read_text()))]


def samples_of(backend: str) -> tuple[Sample, Sample]:
    """To fit to, and to judge by: every third shape is held out."""
    problems = [problem for problem in timings.read() if problem.backend == backend]
    held_out = [*dict.fromkeys((problem.n, problem.k) for problem in problems)][2::3]
    fitted, judged = (
        [p for p in problems if ((p.n, p.k) in held_out) == is_held] for is_held in (0, 1)
    )
    return Sample(fitted), Sample(judged)


def fit(backend: str, steps: int, afresh: bool) -> None:
    header, (fitted, judged) = HEADERS[backend], samples_of(backend)
    costs = costs_in(header)
    found = search(
        fitted, [10.0 ** round(math.log10(c)) for c in costs] if afresh else costs, steps
    )
    for name, values in (("costs.h", costs), ("search", found)):
        regrets = f"{fitted.regret(values):.2%} fitted, {judged.regret(values):.2%} held out"
        print(f"{backend}, {name}: slower than the best plans by {regrets}")
    if judged.regret(costs) - judged.regret(found) >= LEAST_GAIN:
        values_left = iter(found)
        header.write_text(_CONSTANT.sub(lambda _: f"{next(values_left):.3g}", header.read_text()))
        print(f"Wrote {header}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument(
        "--afresh", action="store_true", help="start from the nearest powers of ten"
    )
    options = parser.parse_args()
    for name in HEADERS:
        fit(name, options.steps, options.afresh)
