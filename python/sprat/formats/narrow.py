"""Floats of eight bits or fewer, to and from fp32."""

import torch

from sprat.formats.elements import FLOAT_FIELDS, Element


def encode(values: torch.Tensor, element: Element) -> torch.Tensor:
    """The nearest finite code to each fp32 value, ties to even."""
    _, mantissa_bits = FLOAT_FIELDS[element]
    lowest = _lowest_exponent(element)
    sizes = values.abs().clamp_(max=element.largest)
    exponents = ((sizes.view(torch.int32) >> 23) - 127).clamp_(min=lowest)
    # The steps include the hidden bit, which so carries into the exponent.
    steps = (sizes * _two_to(mantissa_bits - exponents)).round_().int()
    codes = (exponents - lowest << mantissa_bits) + steps
    return codes.to(torch.uint8) | values.signbit().to(torch.uint8) << element.bits - 1


def decode(codes: torch.Tensor, element: Element) -> torch.Tensor:
    """In fp32. FP8's codes for NaN and infinity come out larger than `element.largest`."""
    _, mantissa_bits = FLOAT_FIELDS[element]
    sizes = torch.arange(1 << element.bits - 1, dtype=torch.int32, device=codes.device)
    above_lowest = ((sizes >> mantissa_bits) - 1).clamp(min=0)
    steps = sizes - (above_lowest << mantissa_bits)
    positive = steps * _two_to(above_lowest + _lowest_exponent(element) - mantissa_bits)
    return torch.cat([positive, -positive])[codes.int()]


def decode_e8m0(scales: torch.Tensor) -> torch.Tensor:
    """Byte 0 is an fp32 subnormal, and byte 255 is NaN."""
    exponents = scales.int()
    return (exponents << 23 | (exponents % 255 == 0).int() << 22).view(torch.float32)


def _lowest_exponent(element: Element) -> int:
    exponent_bits, _ = FLOAT_FIELDS[element]
    return 2 - (1 << exponent_bits - 1)


def _two_to(exponents: torch.Tensor) -> torch.Tensor:
    return (exponents + 127 << 23).view(torch.float32)
