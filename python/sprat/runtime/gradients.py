"""Gradients for a layer's input and bias. The weight is frozen, and rounding is ignored."""

from typing import Any

import torch

from sprat.formats.activations import ACTIVATIONS, activation_number, through_activation
from sprat.runtime import native
from sprat.runtime.operators import routed_linear, times_weight
from sprat.runtime.slabs import transposed_in_slabs


def needs_gradients(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: object = None) -> None:
    """`inputs` are those of `routed_linear`, with no gate."""
    x, packed, bias, home, fields, activation, _, _, *rest = inputs
    ctx.call = packed, home, fields, activation, rest
    if activation:
        ctx.save_for_backward(x, bias)


def _gradients(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    packed, home, fields, activation, rest = ctx.call
    if activation:
        x, bias = ctx.saved_tensors
        sums = routed_linear(x, packed, bias, home, fields, activation_number(None), None, 0, *rest)
        grad = through_activation(list(ACTIVATIONS)[activation], sums, grad)
    for_x, _, for_bias, *others = ctx.needs_input_grad
    return (
        _times_weight(grad, packed, home, fields) if for_x else None,
        None,
        grad.reshape(-1, grad.shape[-1]).sum(0) if for_bias else None,
        *[None] * len(others),
    )


def _times_weight(
    grad: torch.Tensor, packed: torch.Tensor, home: str, fields: list[int]
) -> torch.Tensor:
    """The operator is for what records this product, and would double its time on the host."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or type(grad) is not torch.Tensor
        or needs_gradients(grad)
        or packed.is_meta
    ):
        return times_weight(grad, packed, home, fields, False)  # type: ignore[no-any-return]
    return transposed_in_slabs(grad, packed, fields, home)


def _remember_weight(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    _, *ctx.weight, ctx.is_transposed = inputs


def _product_gradients(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return times_weight(grad, *ctx.weight, not ctx.is_transposed), *[None] * 4


torch.library.register_autograd(routed_linear, _gradients, setup_context=_remember)
torch.library.register_autograd(times_weight, _product_gradients, setup_context=_remember_weight)


class WithGradients(torch.autograd.Function):
    """For a direct call of a kernel. A formula on its operator would slow every call."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, packed: torch.Tensor, bias: Any, settings: tuple[Any, ...]
    ) -> torch.Tensor:
        """As `routed_linear`, for a home that can run the call. Autograd skips over a tuple."""
        _remember(ctx, (x, packed, bias, *settings))
        y: torch.Tensor = native.call(
            torch.ops.sprat.linear.default, x, packed, bias, *settings[:-1]
        )
        return y

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _gradients(ctx, grad)
