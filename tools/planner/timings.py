"""timings.jsonl: a line for each problem, with the microseconds of its likely plans on an H100."""

import json
from typing import Any, NamedTuple

from planner.candidates import HERE
from sprat.formats.scheme import Scheme
from sprat.formats.spec import WeightSpec

PATH = HERE / "timings.jsonl"


class Problem(NamedTuple):
    backend: str
    options: dict[str, Any]  # Of its format.
    m: int
    n: int
    k: int
    microseconds: dict[str, float]  # By the plan's label.

    @property
    def spec(self) -> WeightSpec:
        return WeightSpec.of(Scheme.of(**self.options), self.n, self.k)


def read() -> list[Problem]:
    return [Problem(*json.loads(line)) for line in PATH.read_text().splitlines()]


def write(problems: list[Problem]) -> None:
    PATH.write_text("".join(json.dumps(p, separators=(",", ":")) + "\n" for p in problems))
