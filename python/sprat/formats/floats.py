"""Float weights: of eight bits or fewer with a scale for each channel, or of 16 with none."""

from typing import Self

import torch

from sprat.formats.elements import FLOAT_DTYPES, FLOAT_FIELDS, Element
from sprat.formats.grid import Grid, divide
from sprat.formats.stored import CHANNEL_SCALES, WeightSpec


class NarrowFloatGrid(Grid):
    @classmethod
    def fit(cls, groups: torch.Tensor, spec: WeightSpec) -> Self:
        """The largest weight of each row gets the largest code."""
        return cls(
            spec,
            {CHANNEL_SCALES: groups.abs().amax(-1, keepdim=True) / spec.scheme.element.largest},
        )

    def encode(self, groups: torch.Tensor) -> torch.Tensor:
        return encode(divide(groups, self.scales[CHANNEL_SCALES]), self.spec.scheme.element)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return decode(codes, self.spec.scheme.element)


class HalfGrid(Grid):
    @classmethod
    def fit(cls, groups: torch.Tensor, spec: WeightSpec) -> Self:
        return cls(spec, {})

    def encode(self, groups: torch.Tensor) -> torch.Tensor:
        dtype = FLOAT_DTYPES[self.spec.scheme.element]
        largest = torch.finfo(dtype).max
        return groups.clamp(-largest, largest).to(dtype).view(torch.int16)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return codes.view(FLOAT_DTYPES[self.spec.scheme.element]).float()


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


def _lowest_exponent(element: Element) -> int:
    exponent_bits, _ = FLOAT_FIELDS[element]
    return 2 - (1 << exponent_bits - 1)


def _two_to(exponents: torch.Tensor) -> torch.Tensor:
    return (exponents + 127 << 23).view(torch.float32)
