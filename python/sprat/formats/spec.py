"""The tensors that make a weight's portable form, as docs/formats.md defines it."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sprat.formats.elements import FLOAT_DTYPES, FLOAT_ELEMENTS, SCALE_DTYPES, Element
from sprat.formats.scheme import VARIANTS, Scheme

# The keys in a state dict. The codes take the name `weight` so that a loader that knows nothing of
# sprat stops at their shape, where it would only warn of an unknown name.
CODES, SCALES, ZEROS = "weight", "weight_scale", "weight_zero_point"
CHANNEL_SCALES, POSITIONS = "weight_channel_scale", "weight_positions"
# These are optional, and are of the layer's input. No back end packs them.
INPUT_ORDER, INPUT_SCALE = "weight_input_order", "weight_input_scale"
INPUT_ROTATION = "weight_input_rotation"
INPUT_KEYS = (INPUT_ORDER, INPUT_SCALE, INPUT_ROTATION)
KEYS = (CODES, SCALES, ZEROS, CHANNEL_SCALES, POSITIONS, *INPUT_KEYS)
ELEMENT = "weight_element"  # In state dicts alone. A checkpoint names its formats elsewhere.

# Any fewer products of int8s have a sum that fits 32 bits.
_INTEGER_INPUTS_LIMIT = 1 << 17


class Part(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class WeightSpec:
    """Everything about a quantized weight but its numbers."""

    scheme: Scheme
    out_features: int
    in_features: int
    scale_dtype: torch.dtype | None  # Of the groups, if they have scales.

    @staticmethod
    def of(
        scheme: Scheme, n: int, k: int, float_scales: torch.dtype = torch.bfloat16
    ) -> WeightSpec:
        if n < 1 or k < 1:
            raise ValueError(f"the weight is empty: {n} x {k}")
        if scheme.input_element.is_integral and k >= _INTEGER_INPUTS_LIMIT:
            raise ValueError(
                f"{scheme.format} sums in 32 bits, so it takes fewer than 2^17 inputs; got {k}"
            )
        dtypes = [_SCALE_DTYPES[variant.weight.group_scale.element] for variant in scheme.variants]
        if len(dtypes) > 1 and float_scales not in dtypes:
            raise ValueError(f"{SCALES} must be float16 or bfloat16; got {float_scales}")
        return WeightSpec(scheme, n, k, float_scales if len(dtypes) > 1 else dtypes[0])

    @staticmethod
    def for_float(weight: torch.Tensor, format: str, options: dict[str, Any]) -> WeightSpec:
        """What a float [N, K] weight would be quantized to, by a user's options."""
        if weight.dtype not in FLOAT_ELEMENTS:
            raise TypeError(f"the weight must be float16, bfloat16 or float32, not {weight.dtype}")
        # bf16 has the range for any fp32 weight, and for its scales.
        half = weight.dtype if weight.dtype in SCALE_DTYPES else torch.bfloat16
        scheme = Scheme.of(format, **options, preferred=FLOAT_ELEMENTS[half])
        return WeightSpec.of(scheme, weight.shape[-2], weight.shape[-1], half)

    @property
    def group_width(self) -> int:
        return self.scheme.group_size or self.in_features

    @property
    def groups(self) -> int:
        return -(-self.in_features // self.group_width)

    @property
    def row_codes(self) -> int:
        return 2 * -(-self.in_features // 4) if self.scheme.is_sparse else self.in_features

    @property
    def size_in_bytes(self) -> int:
        return sum(math.prod(part.shape) * part.dtype.itemsize for part in self.parts().values())

    def parts(self) -> dict[str, Part]:
        """In the order of SpratStored in kernels/abi/sprat.h."""
        n, row_bytes = self.out_features, -(-self.row_codes * self.scheme.element.bits // 8)
        # Never the float weight's own shape, or that loader would take the codes for its values.
        shape = (n, row_bytes, 1) if row_bytes == self.in_features else (n, row_bytes)
        parts = {CODES: Part(shape, torch.uint8)}
        if self.scale_dtype is not None:
            parts[SCALES] = Part((n, self.groups), self.scale_dtype)
        if self.scheme.zero_point:
            parts[ZEROS] = Part((n, self.groups), torch.uint8)
        if self.scheme.has_channel_scales:
            parts[CHANNEL_SCALES] = Part((n, 1), torch.float32)
        if self.scheme.is_sparse:
            parts[POSITIONS] = Part((n, -(-self.in_features // 8)), torch.uint8)
        return parts

    def empty_parts(
        self, device: torch.device, experts: int | None = None
    ) -> dict[str, torch.Tensor]:
        leading = [experts] if experts else []
        return {
            name: torch.empty(*leading, *part.shape, dtype=part.dtype, device=device)
            for name, part in self.parts().items()
        }

    def fields(self, experts: int = 1) -> tuple[int, ...]:
        """SpratWeight of kernels/abi/sprat.h in 64-bit words, which is how operators take it."""
        format_words = _WORDS[self.scheme, self.scale_dtype]
        return experts, self.out_features, self.in_features, *format_words

    @staticmethod
    def from_fields(fields: Sequence[int]) -> WeightSpec:
        _, n, k, *format_words = fields
        scheme, scale_dtype = _FORMAT_OF_WORDS[tuple(format_words)]
        return WeightSpec(scheme, n, k, scale_dtype)


_SCALE_DTYPES: dict[Element, torch.dtype | None] = {
    Element.NONE: None,
    Element.INT8: torch.int8,
    Element.E8M0: torch.uint8,
    Element.E4M3: torch.uint8,
    **FLOAT_DTYPES,
}
_WORDS = {
    (scheme, _SCALE_DTYPES[weight.group_scale.element]): struct.unpack(
        "5q", struct.pack("18h4x", *weight.integers(), *activation.integers())
    )
    for scheme, variants in VARIANTS.items()
    for weight, activation, _ in variants
}
_FORMAT_OF_WORDS = {words: key for key, words in _WORDS.items()}
