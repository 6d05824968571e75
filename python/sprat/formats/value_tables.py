"""bitsandbytes' four-bit elements, whose codes are indices.

kernels/numeric/value_tables.h has the same numbers.
"""

from typing import Any

import torch

from sprat.formats.elements import Element

# Quantiles of the normal distribution, from QLoRA (Dettmers et al., 2023).
_NF4 = """-1 -0.6961928009986877 -0.5250730514526367 -0.39491748809814453 -0.28444138169288635
    -0.18477343022823334 -0.09105003625154495 0 0.07958029955625534 0.16093020141124725
    0.24611230194568634 0.33791524171829224 0.44070982933044434 0.5626170039176941
    0.7229568362236023 1"""
_FP4_TWELFTHS = (0, 1 / 16, 8, 12, 4, 6, 2, 3)
_VALUES = {
    Element.NF4: [*map(float, _NF4.split())],
    Element.FP4: [sign * size / 12 for sign in (1, -1) for size in _FP4_TWELFTHS],
}


def table_of(element: Element, device: torch.device) -> torch.Tensor:
    """Not copied from the host, which a CUDA graph could not do."""
    like: dict[str, Any] = {"dtype": torch.float32, "device": device}
    return torch.stack([torch.full((), value, **like) for value in _VALUES[element]])


def encode(values: torch.Tensor, element: Element) -> torch.Tensor:
    """The code of the nearest value."""
    ascending, codes = table_of(element, values.device).sort(stable=True)
    places = torch.bucketize(values.contiguous(), (ascending[:-1] + ascending[1:]) / 2)
    return codes.to(torch.uint8)[places]


def decode(codes: torch.Tensor, element: Element) -> torch.Tensor:
    return table_of(element, codes.device)[codes.int()]
