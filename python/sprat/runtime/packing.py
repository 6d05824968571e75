"""Between the portable form and a back end's private one, which is a single run of bytes."""

import torch

from sprat.formats.stored import CODES, SCALES, ZEROS, StoredWeight, WeightSpec
from sprat.runtime.backends import REFERENCE


def pack(stored: StoredWeight, backend: str) -> torch.Tensor:
    tensors = {name: tensor.contiguous() for name, tensor in stored.tensors.items()}
    if backend == REFERENCE:
        return torch.cat(
            [tensors[name].flatten().view(torch.uint8) for name in stored.spec.parts()]
        )
    packed: torch.Tensor = torch.ops.sprat.pack(
        tensors[CODES], tensors[SCALES], tensors.get(ZEROS), backend, stored.spec.fields()
    )
    return packed


def unpack(packed: torch.Tensor, spec: WeightSpec, backend: str) -> StoredWeight:
    """The result shares no memory with `packed`."""
    stored = StoredWeight.empty(spec, packed.device)
    tensors = stored.tensors
    if backend == REFERENCE:
        parts = [tensors[name].flatten().view(torch.uint8) for name in tensors]
        for part, source in zip(parts, packed.split([p.numel() for p in parts]), strict=True):
            part.copy_(source)
    else:
        torch.ops.sprat.unpack(
            packed, tensors[CODES], tensors[SCALES], tensors.get(ZEROS), backend, spec.fields()
        )
    return stored
