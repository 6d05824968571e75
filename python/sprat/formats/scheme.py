"""A format with all of its options settled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from sprat.formats.elements import Element, element_named
from sprat.formats.table import FORMATS, Variant

GroupSize = int | Literal["auto"] | None


class UnsupportedError(ValueError):
    """A weight is sound, but sprat has no format for it."""


@dataclass(frozen=True)
class Scheme:
    format: str
    element: Element
    input_element: Element  # If activations are quantized, and their only scale is their token's.
    group_size: int | None
    zero_point: bool

    @staticmethod
    def of(
        format: str,
        *,
        group_size: GroupSize = "auto",
        zero_point: bool | None = None,
        element: str | None = None,
        input_element: str | None = None,
        preferred: Element | None = None,
    ) -> Scheme:
        """From a user's options. Raises if the format does not have them.

        `preferred` is the default element, for a format that has it.
        """
        elements, inputs, sizes, zero_points = _choices(format)
        if element is None and preferred and preferred in elements:
            element = preferred.label
        size = sizes[0] if group_size == "auto" else group_size
        if size not in sizes or isinstance(size, float):
            raise ValueError(
                f"group_size of {format} must be one of "
                f"{sorted(sizes, key=lambda size: size or float('inf'))}, where None is one scale "
                f"a channel; got {size!r}"
            )
        if zero_point is None:
            zero_point = zero_points[0]
        if not isinstance(zero_point, bool):
            raise TypeError(f"zero_point must be True or False; got {zero_point!r}")
        if zero_point not in zero_points:
            raise ValueError(f"{format} has no zero points")
        if input_element is not None and Element.NONE in inputs:
            by_block = Scheme.every(format)[0].input_block_scale
            how = "rounds inputs as it does weights" if by_block else "does not round its inputs"
            raise ValueError(f"{format} {how}, so it takes no input_element")
        return Scheme(
            format,
            _chosen(element, elements, f"element of {format}"),
            _chosen(input_element, inputs, f"input_element of {format}"),
            size,
            zero_point,
        )

    @staticmethod
    def every(format: str) -> list[Scheme]:
        """Each combination of a format's options."""
        if not isinstance(format, str) or format not in FORMATS:
            raise ValueError(f"unknown format {format!r}; the formats are {', '.join(FORMATS)}")
        return [scheme for scheme in VARIANTS if scheme.format == format]

    def options(self) -> dict[str, Any]:
        """The arguments of `of` that give this scheme. An element with no choice is left out."""
        elements, inputs, *_ = _choices(self.format)
        options = {
            "format": self.format,
            "group_size": self.group_size,
            "zero_point": self.zero_point,
        }
        if len(elements) > 1:
            options["element"] = self.element.label
        if len(inputs) > 1:
            options["input_element"] = self.input_element.label
        return options

    def __str__(self) -> str:
        format, *options = self.options().items()
        return f"{format[1]} with {', '.join(f'{name}={value}' for name, value in options)}"

    @property
    def variants(self) -> list[Variant]:
        """As formats.json declares them. They differ only in the type of their 16-bit scales."""
        return VARIANTS[self]

    @property
    def group_scale(self) -> Element:
        return self.variants[0].weight.group_scale.element

    @property
    def is_sparse(self) -> bool:
        return self.variants[0].weight.sparse

    @property
    def block_scale(self) -> Element:
        """The type of a float format's one-byte group scales."""
        is_block = self.group_scale in (Element.E8M0, Element.E4M3)
        return self.group_scale if is_block else Element.NONE

    @property
    def group_rows(self) -> int:
        """How many channels the quantizer gives the same scales."""
        return self.variants[0].weight.group_scale.group_rows

    @property
    def input_block_scale(self) -> Element:
        return self.variants[0].activation.group_scale.element

    @property
    def has_token_scales(self) -> bool:
        return bool(self.variants[0].activation.row_scale.element)

    @property
    def has_channel_scales(self) -> bool:
        return bool(self.variants[0].weight.row_scale.element)

    @property
    def has_half_scales(self) -> bool:
        return self.group_scale in (Element.FP16, Element.BF16)

    @property
    def is_two_level(self) -> bool:
        """Whether groups have small integer scales, under their channel's."""
        return self.group_scale == Element.INT8


def _variants_by_scheme() -> dict[Scheme, list[Variant]]:
    found: dict[Scheme, list[Variant]] = {}
    for name, variants in FORMATS.items():
        for variant in variants:
            weight, activation, _ = variant
            by_token = Element.NONE if activation.group_scale.element else activation.element
            size = weight.group_scale.group_k or None
            scheme = Scheme(name, weight.element, by_token, size, weight.zero_point)
            found.setdefault(scheme, []).append(variant)
    return found


VARIANTS = _variants_by_scheme()


def _choices(format: str) -> list[tuple[Any, ...]]:
    """Of each option, in the order of Scheme's fields."""
    options = ("element", "input_element", "group_size", "zero_point")
    schemes = Scheme.every(format)
    return [tuple(dict.fromkeys(getattr(s, option) for s in schemes)) for option in options]


def _chosen(label: str | None, choices: tuple[Element, ...], option: str) -> Element:
    return choices[0] if label is None else element_named(label, choices, option)
