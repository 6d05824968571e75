"""Operators written in Python, for calls that no kernel can take as the weight lies.

They are operators so that torch.compile does not trace into them.
"""

import os
import warnings

import torch

from sprat.formats.elements import FLOAT_ELEMENTS
from sprat.formats.integer import dequantize_weight
from sprat.formats.reference import reference_linear
from sprat.formats.stored import WeightSpec
from sprat.runtime.backends import REFERENCE
from sprat.runtime.libraries import linear_output
from sprat.runtime.packing import pack, unpack
from sprat.runtime.selection import chosen_backend, refusals_on_device

_warned: set[str] = set()


def _routed_linear(
    x: torch.Tensor,
    packed: torch.Tensor,
    bias: torch.Tensor | None,
    home: str,
    fields: list[int],
    forced: str,
) -> torch.Tensor:
    spec = WeightSpec.from_fields(fields)
    _check_input(x, spec, packed.device)
    backend = chosen_backend(spec, x.device, x.dtype, forced)
    stored = unpack(packed, spec, home)
    if backend != REFERENCE:
        y: torch.Tensor = torch.ops.sprat.linear(x, pack(stored, backend), bias, backend, fields)
        return y
    if not forced:
        _report_fallback(refusals_on_device(spec, x.device, x.dtype))
    return reference_linear(x, stored, bias).contiguous()


def _check_input(x: torch.Tensor, spec: WeightSpec, device: torch.device) -> None:
    if x.dtype not in FLOAT_ELEMENTS:
        raise TypeError(f"sprat: the input must be float16, bfloat16 or float32, not {x.dtype}")
    if x.device != device:
        raise RuntimeError("sprat: the weight and the input are on different devices")
    if x.shape[-1:] != (spec.in_features,):
        raise RuntimeError(
            f"sprat: the input's last dimension must be {spec.in_features}, "
            f"not {x.shape[-1] if x.dim() else 0}"
        )


def _report_fallback(cause: str) -> None:
    if os.environ.get("SPRAT_STRICT", "") not in ("", "0"):
        raise RuntimeError(
            f"sprat: no kernel can run this layer, and SPRAT_STRICT is set ({cause})"
        )
    if cause not in _warned:
        _warned.add(cause)
        message = f"sprat: no kernel can run this layer, so the slow reference does ({cause})"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _dequantize(
    packed: torch.Tensor, home: str, fields: list[int], dtype: torch.dtype
) -> torch.Tensor:
    stored = unpack(packed, WeightSpec.from_fields(fields), home)
    return dequantize_weight(stored).to(dtype).contiguous()


def _dequantize_output(
    packed: torch.Tensor, home: str, fields: list[int], dtype: torch.dtype
) -> torch.Tensor:
    return packed.new_empty(fields[:2], dtype=dtype)


torch.library.define(
    "sprat::routed_linear",
    "(Tensor x, Tensor packed, Tensor? bias, str home, int[] spec, str forced) -> Tensor",
)
torch.library.impl("sprat::routed_linear", "default", _routed_linear)
torch.library.impl("sprat::routed_linear", "Meta", linear_output)
routed_linear = torch.ops.sprat.routed_linear.default

torch.library.define(
    "sprat::dequantize", "(Tensor packed, str home, int[] spec, ScalarType dtype) -> Tensor"
)
torch.library.impl("sprat::dequantize", "default", _dequantize)
torch.library.impl("sprat::dequantize", "Meta", _dequantize_output)
dequantize = torch.ops.sprat.dequantize.default
