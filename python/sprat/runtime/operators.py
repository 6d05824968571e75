"""Operators written in Python, for calls whose back end is chosen as they run.

They are operators so that torch.compile does not trace into them.
"""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from sprat.formats.by_token import quantize_activations
from sprat.formats.elements import FLOAT_DTYPES, FLOAT_ELEMENTS, Element
from sprat.formats.gating import apply_gating
from sprat.formats.reference import reference_linear
from sprat.formats.scheme import Scheme
from sprat.formats.spec import INPUT_SCALE, WeightSpec
from sprat.runtime import native, shapes, slabs
from sprat.runtime.backends import REFERENCE, load_backend
from sprat.runtime.invariance import token_by_token
from sprat.runtime.packing import dequantize, look_up, pack, unpack
from sprat.runtime.selection import chosen_backend, refusals_on_device, same_layout

_warned: set[str] = set()
# A back end that takes this weight can quantize activations.
_QUANTIZING_SPEC = WeightSpec.of(Scheme.of("w8a8"), 1, 1)


def _routed_linear(
    x: torch.Tensor,
    packed: torch.Tensor,
    bias: torch.Tensor | None,
    home: str,
    fields: list[int],
    activation: int,
    token_scales: torch.Tensor | None,
    output: int,
    fixed_scale: torch.Tensor | None,
    plan: int,
    gate: list[float],
    forced: str,
) -> torch.Tensor:
    spec = WeightSpec.from_fields(fields)
    dtype = x.dtype if token_scales is None else FLOAT_DTYPES[Element(output)]
    check_float(dtype)
    shapes.check_devices(x, packed)
    _check_width(x, spec)
    backend = backend_for(spec, x.device, dtype, forced)
    require_home(home)
    if backend == REFERENCE:
        weight = unpack(packed, spec, home)
        if fixed_scale is not None:
            weight.tensors[INPUT_SCALE] = fixed_scale

        def of_tokens(x: torch.Tensor, *scales: torch.Tensor) -> torch.Tensor:
            y = reference_linear(x, weight, bias, None, *scales)
            return apply_gating(y, activation, gate).to(dtype).contiguous()

        inputs = [x] if token_scales is None else [x, token_scales]
        return token_by_token(of_tokens, *inputs) if plan else of_tokens(*inputs)
    # A plain activation is promised the unrounded sum, and a wider bias its own precision.
    is_plain = not plan and (gate or not activation) and (bias is None or bias.dtype == dtype)
    if is_plain and slabs.may_take_slabs(backend, x) and slabs.suits_slabs(spec):
        return apply_gating(slabs.linear_in_slabs(x, packed, bias, spec, home), activation, gate)
    if not same_layout(home, backend):
        packed = pack(unpack(packed, spec, home), backend)
    settings = (fields, activation, token_scales, output, fixed_scale, plan, gate)
    result: torch.Tensor = native.call(torch.ops.sprat.linear, x, packed, bias, backend, *settings)
    return result


def _routed_quantize_activations(
    x: torch.Tensor, forced: str, element: int
) -> tuple[torch.Tensor, torch.Tensor]:
    backend = backend_for(_QUANTIZING_SPEC, x.device, x.dtype, forced)
    if backend == REFERENCE:
        return quantize_activations(x, Element(element))
    values, scales = native.call(torch.ops.sprat.quantize_activations.default, x, backend, element)
    return values, scales


def backend_for(spec: WeightSpec, device: torch.device, dtype: torch.dtype, forced: str) -> str:
    backend = chosen_backend(spec, device, dtype, forced)
    if backend == REFERENCE and not forced:
        _report_fallback(refusals_on_device(spec, device, dtype))
    return backend


def check_float(dtype: torch.dtype, name: str = "the input") -> None:
    if dtype not in FLOAT_ELEMENTS:
        raise TypeError(f"sprat: {name} must be float16, bfloat16 or float32, not {dtype}")


def require_home(home: str) -> None:
    """An exported program brings its weights into a process that has packed none."""
    if home != REFERENCE and (cause := load_backend(home)):
        raise RuntimeError(f"sprat: the weight was packed by the {home} back end, and {cause}")


def _check_width(x: torch.Tensor, spec: WeightSpec) -> None:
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


def _routed_dequantize(
    packed: torch.Tensor, home: str, fields: list[int], dtype: torch.dtype
) -> torch.Tensor:
    require_home(home)
    return dequantize(packed, WeightSpec.from_fields(fields), home, dtype)


def _times_weight(
    x: torch.Tensor, packed: torch.Tensor, home: str, fields: list[int], is_transposed: bool
) -> torch.Tensor:
    require_home(home)
    if is_transposed:
        return slabs.linear_in_slabs(x, packed, None, WeightSpec.from_fields(fields), home)
    return slabs.transposed_in_slabs(x, packed, fields, home)


def _routed_look_up(
    ids: torch.Tensor, packed: torch.Tensor, home: str, fields: list[int], dtype: torch.dtype
) -> torch.Tensor:
    require_home(home)
    shapes.check_devices(ids, packed)
    if ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"sprat: the ids must be int32 or int64, not {ids.dtype}")
    spec, vector = WeightSpec.from_fields(fields), ids.flatten().long().contiguous()
    # A GPU would have to be waited for.
    if ids.is_cpu and len(bad := vector[(vector < 0) | (vector >= spec.out_features)]):
        raise IndexError(f"sprat: the id {bad[0]} is not from 0 to {spec.out_features - 1}")
    return look_up(vector, packed, spec, home, dtype).view(*ids.shape, spec.in_features)


def define(name: str, schema: str, function: Callable[..., Any], output: Callable[..., Any]) -> Any:
    """Not `torch.library.custom_op`, which is slower to call and imports the compiler."""
    torch.library.define(f"sprat::{name}", schema)
    torch.library.impl(f"sprat::{name}", "default", function)
    torch.library.impl(f"sprat::{name}", "Meta", output)
    return getattr(torch.ops.sprat, name).default


routed_linear = define(
    "routed_linear",
    "(Tensor x, Tensor packed, Tensor? bias, str home, int[] spec, int activation, "
    "Tensor? token_scales, int output, Tensor? fixed_scale, int plan, float[] gate, "
    "str forced) -> Tensor",
    _routed_linear,
    shapes.linear_output,
)
routed_quantize_activations = define(
    "routed_quantize_activations",
    "(Tensor x, str forced, int element) -> (Tensor, Tensor)",
    _routed_quantize_activations,
    shapes.quantized_output,
)
routed_look_up = define(
    "routed_look_up",
    "(Tensor ids, Tensor packed, str home, int[] spec, ScalarType dtype) -> Tensor",
    _routed_look_up,
    shapes.looked_up_output,
)
routed_dequantize = define(
    "routed_dequantize",
    "(Tensor packed, str home, int[] spec, ScalarType dtype) -> Tensor",
    _routed_dequantize,
    shapes.dequantized_output,
)
times_weight = define(
    "times_weight",
    "(Tensor x, Tensor packed, str home, int[] spec, bool is_transposed) -> Tensor",
    _times_weight,
    shapes.product_output,
)
