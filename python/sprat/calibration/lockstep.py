"""Runs many calls of a model side by side, so that each block is needed only once.

Each call has a thread, which stops at every block until the caller's thread has run that block for
it. Only one thread runs at a time. Nothing need be known of how the blocks feed each other.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import Any

import torch
from torch import nn

from sprat.calibration.batches import Call


class _Abandoned(BaseException):
    """Unwinds a call that is no longer wanted."""


class _Task(threading.Thread):
    def __init__(self, function: Callable[[], Any], is_light: bool) -> None:
        super().__init__(daemon=True)
        self._function, self._is_light = function, is_light
        self._answers, self._stops = SimpleQueue[Any](), SimpleQueue[BaseException | None]()
        self.block: str | None = None  # That it waits for, with `call`.
        self.call, self.result = Call((), {}), None

    def run(self) -> None:
        try:
            if self._is_light:  # Or each would start a pool of its own.
                torch.set_num_threads(1)
            with torch.no_grad():
                self.result = self._function()
            self._stops.put(None)
        except BaseException as error:
            self._stops.put(error)

    def ask(self, block: str, call: Call) -> Any:
        self.block, self.call = block, call
        self._stops.put(None)
        if (answer := self._answers.get()) is _Abandoned:
            raise _Abandoned
        return answer

    def answer(self, output: Any) -> None:
        self.block, self.call = None, Call((), {})
        self._answers.put(output)
        self.wait()

    def wait(self) -> None:
        if (error := self._stops.get()) and not isinstance(error, _Abandoned):
            raise error


class Lockstep:
    def __init__(self, model: nn.Module, blocks: Sequence[str]) -> None:
        self._model, self._blocks, self._tasks = model, blocks, list[_Task]()

    @contextlib.contextmanager
    def running(
        self, functions: Sequence[Callable[[], Any]], are_light: bool = False
    ) -> Iterator[list[Any]]:
        """Yields a list that gets their results. Light ones do little outside the blocks."""
        self._tasks, threads = [_Task(f, are_light) for f in functions], torch.get_num_threads()
        results: list[Any] = []
        try:
            for block in self._blocks:
                self._intercept(block)
            for task in self._tasks:
                task.start()
                task.wait()
            torch.set_num_threads(threads)
            yield results
            results += [task.result for task in self._tasks]
        finally:
            torch.set_num_threads(threads)
            for task in self._tasks:
                if task.block is not None:
                    task.answer(_Abandoned)
            for block in self._blocks:
                vars(self._model.get_submodule(block)).pop("forward", None)

    def next_block(self) -> str | None:
        """The first that any call waits for."""
        wanted = {task.block for task in self._tasks}
        return next((block for block in self._blocks if block in wanted), None)

    def calls_at(self, block: str) -> list[Call]:
        return [task.call for task in self._tasks if task.block == block]

    def advance(self, block: str) -> None:
        self._intercept(block)  # It may have been replaced.
        for task in self._tasks:
            if task.block == block:
                task.answer(task.call.on(self._model.get_submodule(block)))

    def _intercept(self, name: str) -> None:
        block = self._model.get_submodule(name)
        vars(block)["forward"] = functools.partial(_forward, name, block)


def _forward(name: str, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(task := threading.current_thread(), _Task):
        return task.ask(name, Call(args, kwargs))
    return type(block).forward(block, *args, **kwargs)
