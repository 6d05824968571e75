"""Divides a model into stages that can be run and calibrated one after another.

Where blocks feed each other in a chain, as a transformer's do, each is a stage and runs alone on
the outputs of the last. Any other layers are reached by running the whole model.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from sprat.calibration.batches import Call


@dataclass(frozen=True)
class Stage:
    layers: list[str]
    # Passes every batch through those layers. Given a count, it takes the first few, and returns
    # their outputs.
    run: Callable[..., Any]
    block: str = ""  # That holds the layers, and that `run` calls. Empty if it runs the model.


class Survey:
    """One run of the untouched model. It finds any fault in the batches before a weight is lost."""

    def __init__(
        self, model: nn.Module, layers: list[str], calls: list[Call], progress: bool
    ) -> None:
        self._model, self._layers, self._calls = model, layers, calls
        self._chain = _likely_chain(model, layers)
        self.reached: set[str] = set()
        # For each batch: the first block's input, and each block's other arguments.
        self._inputs: list[Any] = []
        self._block_calls: list[list[Call]] = []
        with contextlib.ExitStack() as hooks:
            for name in layers:
                note = functools.partial(self._note_layer, name)
                hooks.enter_context(
                    model.get_submodule(name).register_forward_pre_hook(note, with_kwargs=True)
                )
            for index, name in enumerate(self._chain):
                note = functools.partial(self._note_block, index)
                hooks.enter_context(
                    model.get_submodule(name).register_forward_hook(note, with_kwargs=True)
                )
            for call in tqdm(calls, "Checking the batches", unit="batch", disable=not progress):
                self._block_calls.append([])
                self._last_output = None
                call.on(model)
                if len(self._block_calls[-1]) != len(self._chain):
                    self._chain = []

    def stages(self) -> Iterator[Stage]:
        """The caller replaces a stage's layers before it asks for the next."""
        left = [name for name in self._layers if name in self.reached]
        for index, block in enumerate(self._chain):
            within = [name for name in left if _is_within(name, block)]
            left = [name for name in left if name not in within]
            if within:
                yield Stage(within, functools.partial(self._run_block, index, False), block)
            if any(_is_within(name, later) for name in left for later in self._chain[index + 1 :]):
                self._run_block(index, advance=True)
        by_parent: dict[str, list[str]] = {}
        for name in left:
            by_parent.setdefault(name.rpartition(".")[0], []).append(name)
        for siblings in by_parent.values():
            yield Stage(siblings, self._run_model)

    def _note_layer(
        self, name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        x = layer_input(args, kwargs)
        if not x.isfinite().all():
            raise ValueError(f"a calibration batch gives {name} an input with NaN or infinity")
        if x.numel():
            self.reached.add(name)

    def _note_block(
        self, index: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        calls = self._block_calls[-1]
        if index != len(calls) or not args or (index > 0 and args[0] is not self._last_output):
            self._chain = []
            return
        if index == 0:
            self._inputs.append(args[0])
        calls.append(Call(args[1:], kwargs))
        self._last_output = _hidden_states(output)

    def _run_block(self, index: int, advance: bool, count: int | None = None) -> list[Any]:
        block, outputs = self._model.get_submodule(self._chain[index]), []
        for batch, calls in enumerate(self._block_calls[:count]):
            x = self._inputs[batch]
            # A copy, in case the block works in place.
            x = x.clone() if isinstance(x, torch.Tensor) else x
            output = block(x, *calls[index].args, **calls[index].kwargs)
            outputs += [output] * bool(count)
            if advance:
                self._inputs[batch] = _hidden_states(output)
        return outputs

    def _run_model(self) -> None:
        for call in self._calls:
            call.on(self._model)


def layer_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    x: torch.Tensor = (*args, *kwargs.values())[0]
    return x


def _hidden_states(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output


def _is_within(name: str, module: str) -> bool:
    return f"{name}.".startswith(f"{module}.")


def _likely_chain(model: nn.Module, layers: list[str]) -> list[str]:
    """The children of the list that holds most of the layers."""
    lists = [
        [f"{name}.{child}".lstrip(".") for child in module._modules]
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 1
    ]
    return max(
        lists,
        key=lambda blocks: sum(_is_within(name, block) for name in layers for block in blocks),
        default=[],
    )
