"""The quantized layer."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

from sprat.formats.activations import ACTIVATIONS, activation_number
from sprat.formats.elements import FLOAT_ELEMENTS, SCALE_DTYPES
from sprat.formats.scheme import GroupSize
from sprat.formats.spec import ELEMENT, INPUT_ORDER, KEYS, POSITIONS
from sprat.formats.weight import QuantizedWeight
from sprat.nn.float_layers import float_weight
from sprat.nn.watched import WatchedTensor
from sprat.nn.weight_view import WeightView
from sprat.runtime import native, operators
from sprat.runtime.backends import forcing
from sprat.runtime.gradients import WithGradients
from sprat.runtime.packing import pack, unpack
from sprat.runtime.selection import Explanation, direct_routes, explain_choice, home_backend


class Linear(nn.Module):
    """`y = activation(x W^T + bias)` with a quantized, frozen weight.

    The weight is held once, in the layout of the back end for its device. `state_dict()` gives the
    portable form, and `.to()` repacks.
    """

    bias: nn.Parameter | None
    _packed: torch.Tensor

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: torch.Tensor | None = None,
        dtype: torch.dtype = torch.bfloat16,
        activation: str | None = None,
    ) -> None:
        """A bias that is no `nn.Parameter` is frozen. `dtype` is that of `layer.weight`."""
        super().__init__()
        if not isinstance(weight, QuantizedWeight) or weight.experts:
            raise TypeError(f"expected a QuantizedWeight of shape [N, K], got {weight!r:.80}")
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"the bias must be [{self.out_features}], not {list(bias.shape)}")
        operators.check_float(dtype, "dtype")
        self._dtype = dtype
        self._bad_writes: dict[str, str] = {}
        self._activation, self._activation_number = activation, activation_number(activation)
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", bias)
        self._hold(weight)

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
            causes = "; ".join(self._bad_writes.values())
            raise RuntimeError(f"sprat: a write to the layer's state dict was refused: {causes}")
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        # The dictionaries save two trips through nn.Module.__getattr__, a microsecond a call.
        bias = self._parameters["bias"]
        if forward_ad._current_level >= 0 or (
            torch.is_grad_enabled() and torch._C._are_functorch_transforms_active()
        ):
            return self._differentiable_anyhow(x, bias)
        return self._multiply(x, bias, self._activation_number)

    def quantized_weight(self) -> QuantizedWeight:
        """A copy of the weight, in its portable form."""
        weight, order = unpack(self._packed, self._spec, self._home), self._input_order
        if order is not None:
            weight.tensors[INPUT_ORDER] = order.clone()
        return weight

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The [out_features, in_features] weight, by default in the layer's dtype."""
        weight: torch.Tensor = operators.routed_dequantize(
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
        """With `token_scales`, x is quantized already, and the result is of `dtype`."""
        packed, forced = self._buffers["_packed"], forcing.backend
        order = self._buffers[INPUT_ORDER]
        if order is not None and x.shape[-1:] == order.shape:  # The operator refuses other shapes.
            x = x.index_select(-1, order)
        backend = self._routes.get((forced, dtype or x.dtype))
        rest = (self._fields, activation, token_scales, int(FLOAT_ELEMENTS[dtype]) if dtype else 0)
        y: torch.Tensor
        # An export may run elsewhere. Compiled by torch 2.11, is_exporting() is always true.
        if backend is None or torch.compiler._is_exporting_flag:
            y = operators.routed_linear(x, packed, bias, self._home, *rest, forced)
        elif torch.is_grad_enabled() and (
            x.requires_grad or (bias is not None and bias.requires_grad)
        ):
            y = WithGradients.apply(x, packed, bias, backend, *rest, forced)
        else:
            y = native.call(torch.ops.sprat.linear.default, x, packed, bias, backend, *rest)
        return y

    def _differentiable_anyhow(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """For torch.func and forward mode: the kernel's values, and a float layer's derivatives."""
        y = self._multiply(x.detach(), bias if bias is None else bias.detach(), 0)
        zero = bias if bias is None else (bias - bias.detach()).to(x.dtype)
        y = y + F.linear(x - x.detach(), self.dequantize(x.dtype), zero)
        return ACTIVATIONS[self._activation](y)

    def _hold(self, weight: QuantizedWeight) -> None:
        spec, device, order = weight.spec, weight.device, weight.tensors.get(INPUT_ORDER)
        home = home_backend(spec, device)
        self.register_buffer("_packed", pack(weight, home), persistent=False)
        self.register_buffer(INPUT_ORDER, order if order is None else order.clone())
        self._spec, self._fields, self._home = spec, spec.fields(), home
        self._routes = direct_routes(spec, device, home)

    def _overwrite(self, weight: QuantizedWeight) -> None:
        """In place, as for a parameter: a captured CUDA graph holds the addresses."""
        previous = {name: self._buffers[name] for name in ("_packed", INPUT_ORDER)}
        self._hold(weight.to(self._packed.device))
        for name, old in previous.items():
            if old is not None and (new := self._buffers[name]) is not None:
                with torch.inference_mode(old.is_inference()):
                    self._buffers[name] = old.copy_(new)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Behind `.to()`, `.half()` and the rest. Casts never reach the packed bytes."""
        packed = self._packed
        probe = fn(packed.new_empty(0, dtype=self._dtype))
        if probe.dtype not in FLOAT_ELEMENTS:
            raise TypeError(f"sprat.Linear runs in float16, bfloat16 or float32, not {probe.dtype}")
        if probe.device != packed.device:
            # Only to_empty gets here from the meta device, since the probe cannot be copied.
            weight = self.quantized_weight()
            weight = _blank(weight, probe.device) if packed.is_meta else weight
            self._hold(weight.to(probe.device))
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
        layer = weakref.ref(self)

        def write_back(name: str, tensor: torch.Tensor) -> None:
            if (alive := layer()) is not None:
                alive._write_part(name, tensor)

        with torch.inference_mode(False):  # Or no write to these tensors would be counted.
            tensors = unpack(self._packed, self._spec, self._home).tensors
            if self._spec.scale_dtype not in SCALE_DTYPES:  # Nothing else tells E3M2 from E2M3.
                label = self._spec.scheme.element.label.encode()
                tensors[ELEMENT] = torch.tensor(list(label), dtype=torch.uint8, device="cpu")
            for name, tensor in tensors.items():
                on_write = functools.partial(write_back, name, tensor)
                destination[prefix + name] = WatchedTensor.over(tensor, on_write)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _write_part(self, name: str, tensor: torch.Tensor) -> None:
        """A bad value is refused at the next call, since a later write may yet mend it."""
        if name == ELEMENT:
            return self._check_element(tensor)
        weight = self.quantized_weight()
        weight.tensors[name].copy_(tensor)
        self._bad_writes.pop(name, None)
        try:
            self._overwrite(weight.check())
        except ValueError as error:
            self._bad_writes[name] = str(error)

    def _check_element(self, label: torch.Tensor | None) -> None:
        if label is not None and not label.is_meta:
            given = "".join(map(chr, label.flatten().byte().tolist()))
            if given != self._spec.scheme.element.label:
                raise ValueError(f"{ELEMENT} is {given!r}, but the layer is {self._spec.scheme}")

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
        tensors = {name: rest.pop(prefix + name) for name in KEYS if prefix + name in rest}
        label = rest.pop(prefix + ELEMENT, None)
        missing_keys += [prefix + name for name in self._spec.parts() if name not in tensors]
        if tensors:
            self._bad_writes.clear()
            shape, options = (self.out_features, self.in_features), self._spec.scheme.options()
            try:
                self._check_element(label)
                weight = QuantizedWeight.from_tensors(tensors, shape, **options)
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{prefix}{error}")
            else:
                assign = local_metadata.get("assign_to_params_buffers", False)
                (self._hold if assign else self._overwrite)(weight)
            if self._input_order is not None:  # Done already, and so not missing.
                rest[prefix + INPUT_ORDER] = self._input_order
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles hold the portable form, since they may open on another device."""
        weight = self.quantized_weight()
        if launch := get_spawning_popen():  # The child is sent handles, which die with the tensors.
            vars(launch).setdefault("sprat_weights", []).append(weight)
        return {**super().__getstate__(), "_buffers": {**self._buffers, "_packed": weight}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(state["_buffers"]["_packed"])


def _blank(like: QuantizedWeight, device: torch.device) -> QuantizedWeight:
    """A valid weight, so that a loader can fill it a part at a time."""
    tensors = {name: torch.zeros_like(t, device=device) for name, t in like.tensors.items()}
    if POSITIONS in tensors:
        tensors[POSITIONS].fill_(0b0100_0100)
    if INPUT_ORDER in tensors:
        torch.arange(like.shape[1], out=tensors[INPUT_ORDER])
    return QuantizedWeight(like.spec, tensors)


def explain(layer: Linear) -> Explanation:
    """Which back end and kernel run this layer, at its device and dtype, and why no other does."""
    if not isinstance(layer, Linear):
        raise TypeError(f"expected a sprat.Linear, got {type(layer).__name__}")
    return explain_choice(layer._spec, layer._packed.device, layer._dtype, forcing.backend)
