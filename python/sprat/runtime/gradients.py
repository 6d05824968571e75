"""Gradients for a layer's input and bias. The weight is frozen, and rounding is ignored."""

from typing import Any

import torch

from sprat.formats.activations import ACTIVATIONS, activation_number, through_activation
from sprat.runtime import native
from sprat.runtime.operators import routed_linear, times_weight


def needs_gradients(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: object = None) -> None:
    """`inputs` are those of `routed_linear`, with no gate."""
    x, ctx.packed, bias, ctx.home, ctx.fields, ctx.activation, _, _, *ctx.rest = inputs
    if ctx.activation:
        ctx.save_for_backward(x, bias)


def _gradients(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    if activation := list(ACTIVATIONS)[ctx.activation]:
        x, bias = ctx.saved_tensors
        settings = (ctx.home, ctx.fields, activation_number(None), None, 0, *ctx.rest)
        grad = through_activation(activation, routed_linear(x, ctx.packed, bias, *settings), grad)
    for_x, _, for_bias = ctx.needs_input_grad[:3]
    return (
        times_weight(grad, ctx.packed, ctx.home, ctx.fields, False) if for_x else None,
        None,
        grad.reshape(-1, grad.shape[-1]).sum(0) if for_bias else None,
        *[None] * 9,
    )


def _remember_weight(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    _, *ctx.weight, ctx.is_transposed = inputs


def _product_gradients(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return times_weight(grad, *ctx.weight, not ctx.is_transposed), *[None] * 4


torch.library.register_autograd(routed_linear, _gradients, setup_context=_remember)
torch.library.register_autograd(times_weight, _product_gradients, setup_context=_remember_weight)


class WithGradients(torch.autograd.Function):
    """For a direct call of a kernel. A formula on its operator would slow every call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        """As `routed_linear`, for a home that can run the call."""
        _remember(ctx, inputs)
        y: torch.Tensor = native.call(torch.ops.sprat.linear.default, *inputs[:-1])
        return y

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _gradients(ctx, grad)
