"""The number types that weights, scales and activations are made of."""

from enum import IntEnum

import torch


class Element(IntEnum):
    """Mirrors SpratElement in kernels/abi/sprat.h."""

    NONE = 0
    FP32 = 1
    FP16 = 2
    BF16 = 3
    INT4 = 4


FLOAT_ELEMENTS = {
    torch.float32: Element.FP32,
    torch.float16: Element.FP16,
    torch.bfloat16: Element.BF16,
}
FLOAT_DTYPES = {element: dtype for dtype, element in FLOAT_ELEMENTS.items()}
SCALE_DTYPES = (torch.float16, torch.bfloat16)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
