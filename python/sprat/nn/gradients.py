"""The backward pass of a quantized layer."""

from typing import Any

import torch

from sprat.formats.activations import activation_number, through_activation


class WithGradients(torch.autograd.Function):
    """Gradients for the input and the bias. The weight is frozen, and rounding is ignored."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, bias: torch.Tensor | None, layer: Any) -> torch.Tensor:
        ctx.layer = layer
        if layer._activation:
            ctx.save_for_backward(x, bias)
        y: torch.Tensor = layer._multiply(x, bias, layer._activation_number)
        return y

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        for_x, for_bias, _ = ctx.needs_input_grad
        if activation := ctx.layer._activation:
            before = ctx.layer._multiply(*ctx.saved_tensors, activation_number(None))
            grad = through_activation(activation, before, grad)
        return (
            grad @ ctx.layer.dequantize(grad.dtype) if for_x else None,
            grad.reshape(-1, grad.shape[-1]).sum(0) if for_bias else None,
            None,
        )
