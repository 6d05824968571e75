"""The check that a back end must pass if it has never run on its hardware."""

import torch

from sprat.formats.elements import FLOAT_ELEMENTS, SCALE_DTYPES, dtype_name
from sprat.formats.reference import reference_linear
from sprat.formats.scheme import Scheme
from sprat.formats.stored import StoredWeight, WeightSpec
from sprat.formats.table import FORMATS
from sprat.formats.weights import dequantize_weight, quantize_weight

# Ragged, and more than one tile each way.
_CHANNELS, _INPUTS, _BATCHES = 141, 300, (3, 131)
# Of the size of an output's terms. Rounding explains a quarter of it at most.
_ALLOWED = 2.0**-4


def wrong_answer(backend: str, device: torch.device) -> str:
    """Tries every format that the back end takes. Describes its first failure, if there is one."""
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        generator = torch.Generator().manual_seed(0)
        weight, x = (_uneven(rows, generator) for rows in (_CHANNELS, max(_BATCHES)))
        for name in FORMATS:
            for dtype in SCALE_DTYPES:
                spec = WeightSpec.of(Scheme.of(name), _CHANNELS, _INPUTS, dtype)
                element = int(FLOAT_ELEMENTS[dtype])
                if torch.ops.sprat.refusal(backend, spec.fields(), element, device.index or 0):
                    continue
                try:
                    fault = _fault(backend, device, quantize_weight(weight, spec), x.to(dtype))
                except RuntimeError as error:
                    if isinstance(error, torch.OutOfMemoryError):
                        raise
                    fault = f"failed ({error})"
                if fault:
                    return f"{name} in {dtype_name(dtype)} {fault}"
    return ""


def _uneven(rows: int, generator: torch.Generator) -> torch.Tensor:
    """Sizes change along each row, so that a scale from the wrong place shows."""
    blocks = torch.arange(_INPUTS) // 32
    sizes = 2.0 ** torch.randint(-3, 1, (rows, _INPUTS), generator=generator)
    return torch.randn(rows, _INPUTS, generator=generator) * sizes[:, blocks]


def _fault(backend: str, device: torch.device, stored: StoredWeight, x: torch.Tensor) -> str:
    fields, parts = stored.spec.fields(), list(stored.to(device).tensors.values())
    packed = torch.ops.sprat.pack(parts, backend, fields)
    unpacked = [torch.zeros_like(part) for part in parts]
    torch.ops.sprat.unpack(packed, unpacked, backend, fields)
    if not all(map(torch.equal, parts, unpacked)):
        return "lost part of the weight in packing"
    bias = torch.linspace(-4, 4, _CHANNELS).to(x.dtype)
    expected = reference_linear(x, stored, bias)
    terms = (x.float().square() @ dequantize_weight(stored).square().T).sqrt()
    for m in _BATCHES:
        y = torch.ops.sprat.linear(x[:m].to(device), packed, bias.to(device), backend, fields, 0)
        if not ((y.cpu() - expected[:m]).abs() <= _ALLOWED * (terms[:m] + bias.abs())).all():
            return f"gave a wrong answer for {m} tokens"
    return ""
