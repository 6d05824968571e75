"""What a stage's layers are given."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from sprat.calibration.stages import Stage, layer_input
from sprat.nn.float_experts import FloatExperts

_MOST_ROWS = 384


@dataclass
class Hessian:
    """X^T X in fp32, over all of a layer's inputs."""

    matrix: torch.Tensor
    tokens: int = 0
    rows: list[torch.Tensor] = field(default_factory=list)  # An even sample of X.
    _stride: int = 1

    def add(self, x: torch.Tensor) -> None:
        self.matrix.addmm_(x.T, x)
        self.rows.append(x[(self._stride - 1 - self.tokens) % self._stride :: self._stride].clone())
        self.tokens += len(x)
        while sum(map(len, self.rows)) > _MOST_ROWS:
            self.rows, self._stride = [torch.cat(self.rows)[1::2].clone()], 2 * self._stride

    def divide_inputs(self, scales: torch.Tensor) -> None:
        self.matrix.div_(scales).div_(scales[:, None])
        self.rows = [rows / scales for rows in self.rows]


def samples_of(model: nn.Module, stage: Stage, followers: Mapping[str, str]) -> dict[str, Any]:
    """A linear layer's Hessian, or the arguments of experts' calls. One with none is left out.

    Each of the `followers` has the inputs of another layer, and shares its Hessian.
    """
    samples: dict[str, Any] = {}

    def keep(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        samples.setdefault(name, []).append([t.clone() for t in (*args, *kwargs.values())[:2]])

    def add(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = layer_input(args, kwargs)
        if x.numel() == 0:
            return
        if name not in samples:
            samples[name] = Hessian(x.new_zeros(x.shape[-1], x.shape[-1], dtype=torch.float32))
        samples[name].add(x.reshape(-1, x.shape[-1]).float())

    with contextlib.ExitStack() as hooks:
        for name in stage.layers:
            if name in followers:
                continue
            layer = model.get_submodule(name)
            hook = functools.partial(keep if FloatExperts.of(layer) else add, name)
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        stage.run()
    samples |= {name: samples[first] for name, first in followers.items() if first in samples}
    return {name: samples[name] for name in stage.layers if name in samples}
