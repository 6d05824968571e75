"""Times the likely plans of many layers on an H100, and writes timings.jsonl."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

import sprat
from planner import timings
from planner.candidates import candidates, label_of
from planner.timings import Problem
from sprat.cli.bench.timing import ROTATION_BYTES
from sprat.formats.weight import quantize_weight
from sprat.runtime.packing import pack

# Whole layers of Llama 1B, 8B and 70B and of Qwen2.5-7B, and shards of them.
SHAPES = [
    *((3072, 2048), (2048, 8192), (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),
    *((4608, 3584), (3584, 18944), (10240, 8192), (8192, 28672), (1280, 8192), (14336, 4096)),
    *((8192, 8192), (37888, 3584), (57344, 8192)),
]
TOKENS = (1, 16, 32, 48, 64, 96, 128, 256, 1024)
FORMATS: list[dict[str, Any]] = [
    *({"format": name, "zero_point": False} for name in ("w4a16", "w3a16")),
    *({"format": name} for name in ("w4a16", "w8a16", "w4a8", "fp8", "w4a16-2:4", "w8a8-2:4")),
    *({"format": name} for name in ("fp8-block", "w4afp8")),
]
MOST_PLANS, REPLAYS = 10, 3


def likely_plans(problem: Problem) -> dict[str, int]:
    """The number of each, by its label."""
    plans = candidates(problem.backend, problem.spec, problem.m)
    numbers: dict[str, int] = {}
    for index in plans["estimate"].argsort(kind="stable"):
        if len(numbers) < MOST_PLANS and plans["estimate"][index] < 2 * plans["estimate"].min():
            numbers.setdefault(label_of(plans[index]), int(index) + 1)
    return numbers


def time_plan(problem: Problem, plan: int, x: torch.Tensor, copies: list[torch.Tensor]) -> float:
    """As `sprat bench` times a layer, with no rest. Every other call is interleaved."""
    fields, graph = problem.spec.fields(), torch.cuda.CUDAGraph()
    call = functools.partial(torch.ops.sprat.linear, x, plan=plan)
    count = max(12, len(copies)) if problem.m <= 256 else 4
    call(copies[0], None, problem.backend, fields, 0)
    graph.capture_begin()
    for turn, packed in enumerate(itertools.islice(itertools.cycle(copies), count)):
        if turn % 2:
            x.neg_()
        call(packed, None, problem.backend, fields, 0)
    graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times = sorted(first.elapsed_time(second) for first, second in itertools.pairwise(marks))
    return round(1e3 * float(times[REPLAYS // 2]) / count, 2)


def sweep() -> Iterator[Problem]:
    for (n, k), options in itertools.product(SHAPES, FORMATS):
        spec = Problem("", options, 0, n, k, {}).spec
        packed = pack(quantize_weight(torch.randn(n, k, device="cuda") / 50, spec), "sm90a")
        copies = [packed.clone() for _ in range(min(-(-ROTATION_BYTES // len(packed)), 64))]
        backends = ["sm90a", "cuda"] if options is FORMATS[0] else ["sm90a"]
        for backend, m in itertools.product(backends, TOKENS):
            problem = Problem(backend, options, m, n, k, {})
            x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
            for label, plan in likely_plans(problem).items():
                problem.microseconds[label] = time_plan(problem, plan, x, copies)
            yield problem
        torch.cuda.empty_cache()


if __name__ == "__main__":
    with (
        sprat.use_backend("cuda"),
        sprat.use_backend("sm90a"),
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        timings.write(list(sweep()))
