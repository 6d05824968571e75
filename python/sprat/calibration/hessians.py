"""What a stage's layers are given."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sprat.calibration.stages import Stage, layer_input
from sprat.nn.float_experts import FloatExperts


@dataclass
class Hessian:
    """X^T X in fp32, over all of a layer's inputs."""

    matrix: torch.Tensor
    tokens: int = 0


def samples_of(model: nn.Module, stage: Stage) -> dict[str, Any]:
    """A linear layer's Hessian, or the arguments of experts' calls. One with none is left out."""
    samples: dict[str, Any] = {}

    def keep(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        samples.setdefault(name, []).append([t.clone() for t in (*args, *kwargs.values())[:2]])

    def add(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = layer_input(args, kwargs)
        x = x.reshape(-1, x.shape[-1]).float()
        if len(x) == 0:
            return
        if name not in samples:
            samples[name] = Hessian(x.new_zeros(x.shape[1], x.shape[1]))
        samples[name].matrix.addmm_(x.T, x)
        samples[name].tokens += len(x)

    with contextlib.ExitStack() as hooks:
        for name in stage.layers:
            layer = model.get_submodule(name)
            hook = functools.partial(keep if FloatExperts.of(layer) else add, name)
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        stage.run()
    return samples
