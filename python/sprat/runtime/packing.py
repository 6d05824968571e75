"""Between the portable form and a back end's private one, which is a single run of bytes."""

import math
from dataclasses import replace

import torch

from sprat.formats.elements import FLOAT_ELEMENTS
from sprat.formats.spec import WeightSpec
from sprat.formats.weight import QuantizedWeight
from sprat.runtime import native
from sprat.runtime.backends import REFERENCE


def packed_bytes(spec: WeightSpec, backend: str) -> int:
    if backend == REFERENCE:
        return spec.size_in_bytes
    return int(torch.ops.sprat.packed_bytes(backend, spec.fields()))


def pack(weight: QuantizedWeight, backend: str) -> torch.Tensor:
    """All but its input order and input scale."""
    parts = [weight.tensors[name].contiguous() for name in weight.spec.parts()]
    if backend == REFERENCE:
        return torch.cat([part.flatten().view(torch.uint8) for part in parts])
    fields = weight.spec.fields(weight.experts or 1)
    packed: torch.Tensor = native.call(torch.ops.sprat.pack, parts, backend, fields)
    return packed


def unpack(
    packed: torch.Tensor, spec: WeightSpec, backend: str, experts: int | None = None
) -> QuantizedWeight:
    """The result shares no memory with `packed`."""
    tensors = spec.empty_parts(packed.device, experts)
    if backend == REFERENCE:
        parts = [tensors[name].flatten().view(torch.uint8) for name in tensors]
        for part, source in zip(parts, packed.split([p.numel() for p in parts]), strict=True):
            part.copy_(source)
    else:
        torch.ops.sprat.unpack(packed, list(tensors.values()), backend, spec.fields(experts or 1))
    return QuantizedWeight(spec, tensors, experts)


def packed_expert(
    packed: torch.Tensor, spec: WeightSpec, backend: str, experts: int, expert: int
) -> torch.Tensor:
    """One expert of a stack, packed as a dense weight."""
    if backend == REFERENCE:
        sizes = [experts * math.prod(p.shape) * p.dtype.itemsize for p in spec.parts().values()]
        return torch.cat([part.view(experts, -1)[expert] for part in packed.split(sizes)])
    size = packed_bytes(spec, backend)
    return packed.narrow(0, expert * (len(packed) - size) // max(experts - 1, 1), size)


def look_up(
    ids: torch.Tensor, packed: torch.Tensor, spec: WeightSpec, backend: str, dtype: torch.dtype
) -> torch.Tensor:
    """Rows of `dequantize`, by a vector of int64 ids. One that is out of range gives NaN."""
    if backend != REFERENCE:
        where = (packed, backend, spec.fields(), int(FLOAT_ELEMENTS[dtype]))
        rows: torch.Tensor = native.call(torch.ops.sprat.look_up, ids, *where)
        return rows
    safe, parts = ids.clamp(0, spec.out_features - 1), spec.parts()
    runs = packed.split([math.prod(part.shape) * part.dtype.itemsize for part in parts.values()])
    tensors = {
        name: run.view(spec.out_features, -1)[safe].view(part.dtype)
        for (name, part), run in zip(parts.items(), runs, strict=True)
    }
    rows = QuantizedWeight(replace(spec, out_features=len(ids)), tensors).dequantize(dtype)
    return rows.where((ids == safe)[:, None], torch.nan)


def dequantize(
    packed: torch.Tensor,
    spec: WeightSpec,
    backend: str,
    dtype: torch.dtype,
    experts: int | None = None,
) -> torch.Tensor:
    """The bits of `unpack(...).dequantize(dtype)`, with no temporary."""
    if backend == REFERENCE:
        return unpack(packed, spec, backend, experts).dequantize(dtype)
    shape = (experts or 1, spec.out_features, spec.in_features)
    values = packed.new_empty(shape, dtype=dtype if dtype in FLOAT_ELEMENTS else torch.float32)
    torch.ops.sprat.dequantize(packed, values, backend, spec.fields(experts or 1))
    return (values if experts else values[0]).to(dtype)
