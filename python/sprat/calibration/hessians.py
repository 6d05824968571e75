"""What a stage's layers are given."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sprat.calibration.stages import Stage, layer_input


@dataclass
class Hessian:
    """X^T X in fp32, over all of a layer's inputs."""

    matrix: torch.Tensor
    tokens: int = 0


def hessians_of(model: nn.Module, stage: Stage) -> dict[str, Hessian]:
    """A layer that gets no input is left out."""
    hessians: dict[str, Hessian] = {}

    def add(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = layer_input(args, kwargs)
        x = x.reshape(-1, x.shape[-1]).float()
        if name not in hessians:
            hessians[name] = Hessian(x.new_zeros(x.shape[1], x.shape[1]))
        hessians[name].matrix.addmm_(x.T, x)
        hessians[name].tokens += len(x)

    with contextlib.ExitStack() as hooks:
        for name in stage.layers:
            hook = functools.partial(add, name)
            hooks.enter_context(
                model.get_submodule(name).register_forward_pre_hook(hook, with_kwargs=True)
            )
        stage.run()
    return hessians
