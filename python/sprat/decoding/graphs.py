"""Runs a function of fixed tensors from a CUDA graph, once it is seen not to wait for the GPU."""

import warnings
from collections.abc import Callable
from typing import Any

import torch


class Recorder:
    """Its graphs take turns with one pool of memory, so only the latest may be replayed."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._stream = device, torch.cuda.Stream(device)
        self._latest: torch.cuda.CUDAGraph | None = None

    def try_out(self, function: Callable[[], Any]) -> tuple[Any, bool]:
        """Its result, and whether a graph can hold it. A failed capture would harm torch."""
        previous = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode(previous or "warn")
            try:
                result = function()
            finally:
                torch.cuda.set_sync_debug_mode(previous)
        return result, not any("called a synchronizing" in str(w.message) for w in caught)

    def record(self, function: Callable[[], Any]) -> Callable[[], Any]:
        """Not by `torch.cuda.graph`, which first collects garbage and empties the cache."""
        graph, pool = torch.cuda.CUDAGraph(), self._latest.pool() if self._latest else None
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                result = function()
            finally:
                graph.capture_end()
        self._latest = graph

        def replay() -> Any:
            graph.replay()
            return result

        return replay
