"""The quantized layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import torch
from torch import nn

from sprat.formats.activations import activation_number
from sprat.formats.elements import FLOAT_ELEMENTS
from sprat.formats.scheme import GroupSize
from sprat.formats.stored import (
    CHANNEL_SCALES,
    INPUT_ORDER,
    POSITIONS,
    SCALES,
    ZEROS,
    StoredWeight,
    check_input_order,
)
from sprat.formats.weights import quantize_weight
from sprat.nn.float_layers import check_pruning, checked_weight
from sprat.nn.gradients import WithGradients
from sprat.nn.weight_view import WeightView
from sprat.runtime import native, operators
from sprat.runtime.backends import forcing
from sprat.runtime.packing import pack, unpack
from sprat.runtime.selection import Explanation, direct_routes, explain_choice, home_backend


class Linear(nn.Module):
    """`y = activation(x W^T + bias)` with a quantized, frozen weight. See `from_linear`.

    The weight is held once, in the layout of the back end for its device. `state_dict()` gives the
    portable form, and `.to()` repacks.
    """

    bias: nn.Parameter | None
    _packed: torch.Tensor

    def __init__(
        self,
        stored: StoredWeight,
        bias: torch.Tensor | None,
        dtype: torch.dtype,
        activation: str | None = None,
        input_order: torch.Tensor | None = None,
    ) -> None:
        """Not public: the arguments may change."""
        super().__init__()
        self.in_features = stored.spec.in_features
        self.out_features = stored.spec.out_features
        self._dtype = dtype
        self._activation, self._activation_number = activation, activation_number(activation)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias, False))
        self.register_buffer(INPUT_ORDER, input_order)
        self._hold(stored)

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
        weight, spec = checked_weight(linear, format, options)
        check_pruning(weight, spec.scheme, prune)
        return cls._holding(quantize_weight(weight, spec), linear, activation)

    @classmethod
    def _holding(
        cls, stored: StoredWeight, linear: nn.Module, activation: str | None = None
    ) -> Self:
        """With a float layer's bias, dtype and mode."""
        bias = linear.bias.detach().clone() if isinstance(linear.bias, torch.Tensor) else None
        dtype = linear.weight.dtype
        assert isinstance(dtype, torch.dtype)
        return cls(stored, bias, dtype, activation).train(linear.training)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = input  # Named as nn.Linear names it, for models that pass it by keyword.
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        # The dictionaries save two trips through nn.Module.__getattr__, a microsecond a call.
        bias = self._parameters["bias"]
        if torch.is_grad_enabled() and (
            x.requires_grad or (bias is not None and bias.requires_grad)
        ):
            y: torch.Tensor = WithGradients.apply(x, bias, self)
            return y
        return self._multiply(x, bias, self._activation_number)

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The [out_features, in_features] weight, by default in the layer's dtype."""
        weight: torch.Tensor = operators.dequantize(
            self._packed, self._home, self._fields, dtype or self._dtype
        )
        order = self._input_order
        return weight if order is None else weight.index_select(1, order.argsort())

    @property
    def weight(self) -> torch.Tensor:
        """A read-only view of `dequantize()`. Its shape, dtype and device are free to read."""
        if torch.compiler.is_compiling():
            return self.dequantize()
        shape = (self.out_features, self.in_features)
        return WeightView(self.dequantize, shape, self._dtype, self._packed.device)

    def extra_repr(self) -> str:
        sizes = {"in_features": self.in_features, "out_features": self.out_features}
        settings = {**sizes, "bias": self.bias is not None, **self._options()}
        return ", ".join(f"{name}={value}" for name, value in settings.items())

    @property
    def _input_order(self) -> torch.Tensor | None:
        """Only for checkpoints whose groups are not runs of inputs, as with GPTQ's `desc_act`."""
        return self._buffers[INPUT_ORDER]

    def _options(self) -> dict[str, Any]:
        """The arguments of `from_linear` that make a layer of this kind."""
        options = self._spec.scheme.options()
        return options | {"activation": self._activation} if self._activation else options

    def _multiply(
        self,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        activation: int,
        token_scales: torch.Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> torch.Tensor:
        """With `token_scales`, x is rounded already, and the result is of `dtype`."""
        packed, forced = self._buffers["_packed"], forcing.backend
        order = self._buffers[INPUT_ORDER]
        if order is not None and x.shape[-1:] == order.shape:  # The operator refuses other shapes.
            x = x.index_select(-1, order)
        backend = self._routes.get((forced, dtype or x.dtype))
        rest = (self._fields, activation, token_scales, int(FLOAT_ELEMENTS[dtype]) if dtype else 0)
        y: torch.Tensor
        if backend is None:
            y = operators.routed_linear(x, packed, bias, self._home, *rest, forced)
        else:
            y = native.call(torch.ops.sprat.linear.default, x, packed, bias, backend, *rest)
        return y

    def _hold(self, stored: StoredWeight) -> None:
        spec, device = stored.spec, stored.device
        home = home_backend(spec, device)
        self.register_buffer("_packed", pack(stored, home), persistent=False)
        self._spec, self._fields, self._home = spec, spec.fields(), home
        self._routes = direct_routes(spec, device, home)

    def _stored(self) -> StoredWeight:
        return unpack(self._packed, self._spec, self._home)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Behind `.to()`, `.half()` and the rest. Casts never reach the packed bytes."""
        packed = self._packed
        probe = fn(packed.new_empty(0, dtype=self._dtype))
        if probe.dtype not in FLOAT_ELEMENTS:
            raise TypeError(f"sprat.Linear runs in float16, bfloat16 or float32, not {probe.dtype}")
        if probe.device != packed.device:
            # Only to_empty gets here from the meta device, since the probe cannot be copied.
            stored = self._stored()
            moved = StoredWeight.empty(stored.spec, probe.device) if packed.is_meta else stored
            self._hold(moved.to(probe.device))
        self._dtype = probe.dtype
        packed, self._buffers["_packed"] = self._packed, None
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers["_packed"] = packed
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination.update({prefix + name: t for name, t in self._stored().tensors.items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest = dict(state_dict)
        parts = self._spec.parts()
        tensors = {name: rest.pop(prefix + name) for name in parts if prefix + name in rest}
        absent = [prefix + name for name in parts if name not in tensors]
        missing_keys += absent
        foreign = [
            prefix + name
            for name in (SCALES, ZEROS, CHANNEL_SCALES, POSITIONS)
            if prefix + name in rest
        ]
        if tensors and absent:
            error_msgs.append(f"a quantized weight cannot be loaded without {', '.join(absent)}")
        elif foreign:  # Not just unexpected: without them the codes mean otherwise.
            error_msgs.append(
                f"{foreign[0]} was given, but the layer has none: {self.extra_repr()}"
            )
        elif tensors:
            assign = local_metadata.get("assign_to_params_buffers", False)
            try:
                self._replace_weight(tensors, rest.get(prefix + INPUT_ORDER), assign)
            except ValueError as error:
                error_msgs.append(f"{prefix}{error}")
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _replace_weight(
        self, tensors: dict[str, torch.Tensor], order: torch.Tensor | None, assign: bool
    ) -> None:
        stored = StoredWeight(self._spec, tensors).with_own_scale_dtype()
        stored.validate()
        if order is not None:
            check_input_order(order, stored.spec)
        previous = self._packed
        self._hold(stored.to(stored.device if assign else previous.device))
        if not assign:  # In place, as for a parameter: a captured CUDA graph holds the address.
            with torch.inference_mode(previous.is_inference()):
                self._packed = previous.copy_(self._packed)
        if order is None or self._input_order is None:  # Or it is loaded as any buffer is.
            self._buffers[INPUT_ORDER] = (
                order if order is None else order.to(self._packed.device, copy=True)
            )

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles hold the portable form, since they may open on another device."""
        return {**self.__dict__, "_buffers": {**self._buffers, "_packed": self._stored()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(state["_buffers"]["_packed"])


def explain(layer: Linear) -> Explanation:
    """Which back end and kernel run this layer, at its device and dtype, and why no other does."""
    if not isinstance(layer, Linear):
        raise TypeError(f"expected a sprat.Linear, got {type(layer).__name__}")
    return explain_choice(layer._spec, layer._packed.device, layer._dtype, forcing.backend)
