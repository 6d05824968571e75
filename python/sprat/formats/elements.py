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
    INT8 = 5
    E4M3 = 6
    E5M2 = 7
    E3M2 = 8
    E2M3 = 9
    E2M2 = 10
    E3M1 = 11
    E2M1 = 12
    E8M0 = 13  # Only for scales.
    INT3 = 14
    INT2 = 15
    NF4 = 16
    FP4 = 17  # bitsandbytes' own, which is not E2M1.

    @property
    def label(self) -> str:
        """How users name it."""
        return self.name.lower()

    @property
    def is_integral(self) -> bool:
        return self in _INTEGER_BITS

    @property
    def has_value_table(self) -> bool:
        return self in (Element.NF4, Element.FP4)

    @property
    def bits(self) -> int:
        if self.has_value_table:
            return 4
        return _INTEGER_BITS[self] if self.is_integral else 1 + sum(FLOAT_FIELDS[self])

    @property
    def largest(self) -> float:
        if self.is_integral:
            return float((1 << self.bits - 1) - 1)
        if self.has_value_table:
            return 1.0
        if self in FP8:  # FP8 gives its top codes to NaN and infinity.
            return torch.finfo(TOKEN_DTYPES[self]).max
        exponent, mantissa = FLOAT_FIELDS[self]
        return (2 - 0.5**mantissa) * (1 << (1 << exponent - 1))


FP8 = (Element.E4M3, Element.E5M2)
_INTEGER_BITS = {Element.INT2: 2, Element.INT3: 3, Element.INT4: 4, Element.INT8: 8}
# Bits of exponent and of mantissa.
FLOAT_FIELDS = {
    Element.FP16: (5, 10),
    Element.BF16: (8, 7),
    Element.E4M3: (4, 3),
    Element.E5M2: (5, 2),
    Element.E3M2: (3, 2),
    Element.E2M3: (2, 3),
    Element.E2M2: (2, 2),
    Element.E3M1: (3, 1),
    Element.E2M1: (2, 1),
}

FLOAT_ELEMENTS = {
    torch.float32: Element.FP32,
    torch.float16: Element.FP16,
    torch.bfloat16: Element.BF16,
}
FLOAT_DTYPES = {element: dtype for dtype, element in FLOAT_ELEMENTS.items()}
SCALE_DTYPES = (torch.float16, torch.bfloat16)
# What activations can be rounded to, and the tensors that then hold them, a value a byte.
TOKEN_DTYPES = {
    Element.INT8: torch.int8,
    Element.INT4: torch.int8,
    Element.E4M3: torch.float8_e4m3fn,
    Element.E5M2: torch.float8_e5m2,
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def element_named(label: str, choices: tuple[Element, ...], option: str) -> Element:
    for element in choices:
        if element.label == label:
            return element
    labels = " or ".join(repr(element.label) for element in choices)
    raise ValueError(f"{option} must be {labels}; got {label!r}")
