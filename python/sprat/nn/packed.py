"""A module that holds one quantized weight."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any, NoReturn, Self

import torch
from torch import nn

from sprat.formats.elements import FLOAT_ELEMENTS, SCALE_DTYPES
from sprat.formats.rotation import matrix_of
from sprat.formats.spec import (
    ELEMENT,
    INPUT_KEYS,
    INPUT_ORDER,
    INPUT_ROTATION,
    INPUT_SCALE,
    KEYS,
    POSITIONS,
)
from sprat.formats.weight import QuantizedWeight
from sprat.nn.watched import WatchedTensor
from sprat.runtime import operators
from sprat.runtime.packing import pack, unpack
from sprat.runtime.selection import (
    GroupedSpec,
    direct_routes,
    home_backend,
)

BUFFERS = ("_packed", "_rotation", *INPUT_KEYS)
_SHARED = ("_spec", "_fields", "_home", "_routes", "_bad_writes", "_sharers")


class PackedLayer(nn.Module):
    """A frozen weight, held once in the layout of the back end for its device, and a bias.

    `state_dict()` gives the portable form, and `.to()` repacks.
    """

    bias: nn.Parameter | None
    _packed: torch.Tensor

    def __init__(
        self, weight: QuantizedWeight, bias: torch.Tensor | None, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self._shape, self._experts = weight.shape, weight.experts
        self.out_features, self.in_features = weight.shape[-2:]
        if bias is not None and bias.shape != self._shape[:-1]:
            raise ValueError(f"the bias must be {list(self._shape[:-1])}, not {list(bias.shape)}")
        operators.check_float(dtype, "dtype")
        self._dtype = dtype
        self._bad_writes: dict[str, str] = {}
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", bias)
        self._sharers = weakref.WeakSet([self])  # Of its weight, as a head shares an embedding's.
        self._hold(weight)

    def quantized_weight(self) -> QuantizedWeight:
        """A copy of the weight, in its portable form."""
        weight = self._unpacked()
        weight.tensors.update({name: t.clone() for name, t in self._input_parts().items()})
        return weight

    def extra_repr(self) -> str:
        sizes = {"in_features": self.in_features, "out_features": self.out_features}
        settings = {**sizes, "bias": self.bias is not None, **self._options()}
        return ", ".join(f"{name}={value}" for name, value in settings.items())

    @property
    def _input_order(self) -> torch.Tensor | None:
        """Only for checkpoints whose groups are not runs of inputs, as with GPTQ's `desc_act`."""
        return self._buffers[INPUT_ORDER]

    def _unpacked(self) -> QuantizedWeight:
        return unpack(self._packed, self._spec, self._home, self._experts)

    def _input_parts(self) -> dict[str, torch.Tensor]:
        return {name: t for name in INPUT_KEYS if (t := self._buffers[name]) is not None}

    def _options(self) -> dict[str, Any]:
        return self._spec.scheme.options()

    def _refuse_call(self) -> NoReturn:
        causes = "; ".join(self._bad_writes.values())
        raise RuntimeError(f"sprat: a write to the layer's state dict was refused: {causes}")

    def _hold(self, weight: QuantizedWeight) -> None:
        spec, device = weight.spec, weight.device
        asked = GroupedSpec.of_stack(spec) if weight.experts else spec
        home = home_backend(asked, device)
        self.register_buffer("_packed", pack(weight, home), persistent=False)
        for name in INPUT_KEYS:
            self.register_buffer(
                name, weight.tensors[name].clone() if name in weight.tensors else None
            )
        signs = weight.tensors.get(INPUT_ROTATION)
        matrix = None if signs is None or weight.experts else matrix_of(signs).to(self._dtype)
        self.register_buffer("_rotation", matrix, persistent=False)
        self._spec, self._fields, self._home = spec, spec.fields(weight.experts or 1), home
        self._routes = direct_routes(asked, device, home)
        self._share()

    def _tie_to(self, other: PackedLayer) -> None:
        self._sharers = other._sharers
        self._sharers.add(self)
        other._share()

    def _share(self) -> None:
        for layer in set(self._sharers) - {self}:
            layer._buffers.update({name: self._buffers[name] for name in BUFFERS})
            vars(layer).update({name: vars(self)[name] for name in _SHARED})

    def _overwrite(self, weight: QuantizedWeight) -> None:
        """In place, as for a parameter: a captured CUDA graph holds the addresses."""
        previous = {name: self._buffers[name] for name in BUFFERS}
        self._hold(weight.to(self._packed.device))
        for name, old in previous.items():
            if old is not None and (new := self._buffers[name]) is not None:
                with torch.inference_mode(old.is_inference()):
                    self._buffers[name] = old.copy_(new)
        self._share()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Behind `.to()`, `.half()` and the rest. Casts never reach the quantized weight."""
        packed = self._packed
        probe = fn(packed.new_empty(0, dtype=self._dtype))
        if probe.dtype not in FLOAT_ELEMENTS:
            raise TypeError(f"sprat's layers take float16, bfloat16 or float32, not {probe.dtype}")
        if probe.device != packed.device:
            # Only to_empty gets here from the meta device, since the probe cannot be copied.
            weight = self.quantized_weight()
            weight = _blank(weight, probe.device) if packed.is_meta else weight
            self._hold(weight.to(probe.device))
        self._dtype = probe.dtype
        uncast = {name: self._buffers[name] for name in ("_packed", INPUT_SCALE)}
        self._buffers.update(dict.fromkeys(uncast))
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers.update(uncast)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        layer = weakref.ref(self)

        def write_back(name: str, tensor: torch.Tensor) -> None:
            if (alive := layer()) is not None:
                alive._write_part(name, tensor)

        with torch.inference_mode(False):  # Or no write to these tensors would be counted.
            tensors = self._unpacked().tensors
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
            options = self._spec.scheme.options()
            try:
                self._check_element(label)
                weight = QuantizedWeight.from_tensors(tensors, self._shape, **options)
            except (TypeError, ValueError) as error:
                error_msgs.append(f"{prefix}{error}")
            else:
                assign = local_metadata.get("assign_to_params_buffers", False)
                (self._hold if assign else self._overwrite)(weight)
            # Done already, and so not missing.
            rest |= {prefix + name: tensor for name, tensor in self._input_parts().items()}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles hold the portable form, since they may open on another device."""
        weight = self.quantized_weight()
        if launch := get_spawning_popen():  # The child is sent handles, which die with the tensors.
            vars(launch).setdefault("sprat_weights", []).append(weight)
        portable = {"_buffers": {**self._buffers, "_packed": weight}, "_sharers": [*self._sharers]}
        return {**super().__getstate__(), **portable}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # The last of them to be restored finds all of the others.
        self._sharers = weakref.WeakSet([self, *filter(vars, state["_sharers"])])
        self._hold(state["_buffers"]["_packed"])


def _blank(like: QuantizedWeight, device: torch.device) -> QuantizedWeight:
    """A valid weight, so that a loader can fill it a part at a time."""
    tensors = {name: torch.zeros_like(t, device=device) for name, t in like.tensors.items()}
    if POSITIONS in tensors:
        tensors[POSITIONS].fill_(0b0100_0100)
    if INPUT_ORDER in tensors:
        tensors[INPUT_ORDER] += torch.arange(like.shape[-1], dtype=torch.int32, device=device)
    for name in tensors.keys() & {INPUT_SCALE, INPUT_ROTATION}:
        tensors[name].fill_(1)
    return QuantizedWeight(like.spec, tensors, like.experts)
