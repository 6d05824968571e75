"""The quantized layer."""

from __future__ import annotations

from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

from sprat.formats.activations import ACTIVATIONS, activation_number
from sprat.formats.elements import FLOAT_ELEMENTS
from sprat.formats.rotation import quantizer_rotates, times_blocks, times_blocks_in_order
from sprat.formats.scheme import GroupSize
from sprat.formats.spec import INPUT_ORDER, INPUT_ROTATION, INPUT_SCALE
from sprat.formats.weight import QuantizedWeight
from sprat.nn.float_layers import float_weight
from sprat.nn.matrix import MatrixLayer
from sprat.runtime import native, operators
from sprat.runtime.backends import forcing
from sprat.runtime.gradients import WithGradients, needs_gradients
from sprat.runtime.invariance import invariance
from sprat.runtime.slabs import may_take_slabs


class Linear(MatrixLayer):
    """`y = activation(x W^T + bias)` with a quantized, frozen weight.

    The weight is held once, in the layout of the back end for its device. `state_dict()` gives the
    portable form, and `.to()` repacks.
    """

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: torch.Tensor | None = None,
        dtype: torch.dtype = torch.bfloat16,
        activation: str | None = None,
    ) -> None:
        """A bias that is no `nn.Parameter` is frozen. `dtype` is that of `layer.weight`."""
        super().__init__(weight, bias, dtype)
        self._activation, self._activation_number = activation, activation_number(activation)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Module,
        format: str = "w4a16",
        *,
        group_size: GroupSize = "auto",
        zero_point: bool | None = None,
        element: str | None = None,
        input_element: str | None = None,
        prune: Literal["magnitude"] | None = None,
        activation: str | None = None,
    ) -> Self:
        """Quantizes an `nn.Linear` or a transformers `Conv1D`, which is left as it is.

        The format's options are those of `sprat.quantize`. `activation` is "relu", "relu2", "gelu"
        or "silu", and is applied before the output is rounded.
        """
        options = {
            "group_size": group_size,
            "zero_point": zero_point,
            "element": element,
            "input_element": input_element,
        }
        weight = float_weight(linear)
        quantized = QuantizedWeight.from_float(weight, format, prune=prune, **options)
        bias = linear.bias if isinstance(linear.bias, torch.Tensor) else None
        if bias is not None:
            bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return cls(quantized, bias, weight.dtype, activation).train(linear.training)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = input  # Named as nn.Linear names it, for models that pass it by keyword.
        if self._bad_writes:
            self._refuse_call()
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        # The dictionaries save two trips through nn.Module.__getattr__, a microsecond a call.
        bias = self._parameters["bias"]
        if forward_ad._current_level >= 0 or (
            torch.is_grad_enabled() and torch._C._are_functorch_transforms_active()
        ):
            return self._differentiable_anyhow(x, bias)
        return self._multiply(x, bias, self._activation_number)

    def _options(self) -> dict[str, Any]:
        """The arguments of `from_linear` that make a layer of this kind."""
        options = super()._options()
        return options | {"activation": self._activation} if self._activation else options

    def _multiply(
        self,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        activation: int,
        token_scales: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
        gate: tuple[float, ...] = (),
    ) -> torch.Tensor:
        """With `token_scales`, x is quantized already, and the result is of `dtype`.

        With a `gate`, gates and ups alternate, and there is no gradient.
        """
        packed, forced, plan = self._buffers["_packed"], forcing.backend, invariance.plan
        order = self._buffers[INPUT_ORDER]
        if order is not None and x.shape[-1:] == order.shape:  # The operator refuses other shapes.
            x = x.index_select(-1, order)
        backend = self._routes.get((forced, dtype or x.dtype))
        output = int(FLOAT_ELEMENTS[dtype]) if dtype else 0
        fixed_scale = self._buffers[INPUT_SCALE]
        rest = (self._fields, activation, token_scales, output, fixed_scale, plan, gate)
        # An export may run elsewhere. Compiled by torch 2.11, is_exporting() is always true.
        if torch.compiler._is_exporting_flag:
            backend = None
        is_tracked = needs_gradients(x, bias)
        y: torch.Tensor
        if (rotation := self._buffers["_rotation"]) is not None and x.dim():
            if backend and not is_tracked and quantizer_rotates(self._spec.scheme):
                more = (False, self._buffers[INPUT_ROTATION])
                y = native.call(
                    torch.ops.sprat.linear.default, x, packed, bias, backend, *rest, *more
                )
                return y
            x = (times_blocks_in_order if plan else times_blocks)(x, rotation)
        if backend is None or may_take_slabs(backend, x):
            y = operators.routed_linear(x, packed, bias, self._home, *rest, forced)
        elif is_tracked:
            y = WithGradients.apply(x, packed, bias, (backend, *rest, forced))
        else:
            y = native.call(torch.ops.sprat.linear.default, x, packed, bias, backend, *rest)
        return y

    def _differentiable_anyhow(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """For torch.func and forward mode: the kernel's values, and a float layer's derivatives."""
        y = self._multiply(x.detach(), bias if bias is None else bias.detach(), 0)
        zero = bias if bias is None else (bias - bias.detach()).to(x.dtype)
        y = y + F.linear(x - x.detach(), self.dequantize(x.dtype), zero)
        return ACTIVATIONS[self._activation](y)
