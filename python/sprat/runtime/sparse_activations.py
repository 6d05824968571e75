"""Operators for activations that are sparsified to 2:4.

Only a kernel's weight can be sparse. So the activations are packed as an `fp8-2:4` weight with a
channel for each token, the dense weight takes the input's place, and the product is transposed.
"""

import torch
import torch.nn.functional as F

from sprat.formats.activations import ACTIVATIONS
from sprat.formats.by_token import sparsify_activations
from sprat.formats.elements import FLOAT_ELEMENTS, FP8, TOKEN_DTYPES, Element
from sprat.formats.reference import reference_linear
from sprat.formats.scheme import Scheme
from sprat.formats.spec import WeightSpec
from sprat.runtime import native, packing
from sprat.runtime.backends import REFERENCE
from sprat.runtime.invariance import invariance
from sprat.runtime.operators import backend_for, define
from sprat.runtime.packing import pack, packed_bytes, unpack

_FP8_ELEMENTS = {TOKEN_DTYPES[element]: element for element in FP8}


def _spec(m: int, k: int, element: int, weight_element: int) -> WeightSpec:
    return WeightSpec(
        Scheme("fp8-2:4", Element(element), Element(weight_element), None, False), m, k, None
    )


def _backend(device: torch.device, dtype: torch.dtype, forced: str) -> str:
    return backend_for(_spec(1, 1, Element.E4M3, Element.E4M3), device, dtype, forced)


def _room(m: int, k: int) -> int:
    """Bytes enough for any back end's layout: a tracer must know the size without asking one."""
    return (m + 127) // 128 * 128 * ((k + 127) // 128 * 80 + 4)


def _sparsify(
    x: torch.Tensor, element: int, by_magnitude: bool, relu2: bool, forced: str
) -> torch.Tensor:
    (m, k), backend = x.shape, _backend(x.device, x.dtype, forced)
    if backend == REFERENCE:
        packed = pack(
            sparsify_activations(x, _spec(m, k, element, element), by_magnitude, relu2), backend
        )
    else:
        packed = native.call(
            torch.ops.sprat.sparsify_activations.default, x, backend, element, by_magnitude, relu2
        )
    spare = _room(m, k) - len(packed)
    return F.pad(packed, (0, spare)) if spare else packed


def _multiply(
    packed: torch.Tensor,
    m: int,
    element: int,
    dtype: torch.dtype,
    forced: str,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    bias: torch.Tensor | None,
    activation: int,
) -> torch.Tensor:
    if m == 0:
        return weight.new_empty((0, len(weight)), dtype=dtype)
    spec = _spec(m, weight.shape[1], element, _FP8_ELEMENTS[weight.dtype])
    backend = _backend(packed.device, dtype, forced)
    packed, bias = packed[: packed_bytes(spec, backend)], None if bias is None else bias.float()
    if backend == REFERENCE:
        y = reference_linear(weight, unpack(packed, spec, backend), None, None, weight_scales).T
        return (
            list(ACTIVATIONS.values())[activation](y if bias is None else y + bias)
            .to(dtype)
            .contiguous()
        )
    settings = (spec.fields(), activation, weight_scales, int(FLOAT_ELEMENTS[dtype]), None)
    call = (weight, packed, bias, backend, *settings, invariance.plan, (), True)
    result: torch.Tensor = native.call(torch.ops.sprat.linear.default, *call)
    return result


def dequantize(
    packed: torch.Tensor, m: int, k: int, element: int, dtype: torch.dtype, forced: str
) -> torch.Tensor:
    if m == 0:
        return packed.new_empty((0, k), dtype=torch.float32)
    spec, backend = _spec(m, k, element, element), _backend(packed.device, dtype, forced)
    return packing.dequantize(packed[: packed_bytes(spec, backend)], spec, backend, torch.float32)


sparsify = define(
    "routed_sparsify_activations",
    "(Tensor x, int element, bool by_magnitude, bool relu2, str forced) -> Tensor",
    _sparsify,
    lambda x, *_: x.new_empty(_room(*x.shape), dtype=torch.uint8),
)
multiply = define(
    "sparse_linear",
    "(Tensor packed, SymInt m, int element, ScalarType dtype, str forced, Tensor weight, "
    "Tensor weight_scales, Tensor? bias, int activation) -> Tensor",
    _multiply,
    lambda packed, m, element, dtype, forced, weight, *_: weight.new_empty(
        (m, len(weight)), dtype=dtype
    ),
)
