"""How a layer is timed; docs/performance.md gives the reasons."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

Layer = Callable[[Any], torch.Tensor]

# Several times the largest cache, so that no weight is read from one.
ROTATION_BYTES = 256 << 20
_REPEATS = 7
_MOST_IDLE_BYTES = 2 << 30


def time_layer(
    copies: Sequence[Layer],
    x: torch.Tensor,
    prepare: Callable[[torch.Tensor], Any],
    is_interleaved: bool = False,
) -> float:
    """Microseconds a call on `prepare(x)`, taking the copies of a layer in turn.

    If they are interleaved, each call comes after a small kernel of torch's, whose time counts.
    """
    inputs = prepare(x)
    if not x.is_cuda:
        turns = itertools.cycle(copies)
        return time_eagerly(lambda: next(turns)(inputs), x.device)
    # With many tokens, reading the weight is a small part, and a long run only heats the chip.
    calls = max(16, len(copies)) if len(x) <= 512 else max(2, 8192 // len(x))

    def work() -> None:
        for call in range(calls):
            if is_interleaved:
                x.neg_()
            copies[call % len(copies)](inputs)

    return time_graph(work) / calls


def time_graph(work: Callable[[], object]) -> float:
    """The median microseconds of replaying `work` from a CUDA graph."""
    # Earlier graphs' memory stays cached, and cannot be given back during a capture.
    if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _MOST_IDLE_BYTES:
        torch.cuda.empty_cache()
    work()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()  # Libraries set up their workspace on a stream's first call.
        stream.synchronize()
        graph.capture_begin()
        work()
        graph.capture_end()
    # The replays are queued behind a first one, so that no launch gap falls between two marks.
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    # A rest, or the next kernel would start with the clocks that this one's heat has left.
    time.sleep(min(2e-3 * marks[0].elapsed_time(marks[-1]), 0.25))
    return 1e3 * float(statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks)))


def time_eagerly(work: Callable[[], object], device: torch.device) -> float:
    """The median microseconds of `work` on the wall clock."""
    seconds = []
    for _ in range(_REPEATS + 1):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return 1e6 * statistics.median(seconds[1:])
