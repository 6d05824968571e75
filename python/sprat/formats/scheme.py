"""A format with all of its options settled."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, Literal

from sprat.formats.elements import Element, element_named
from sprat.formats.table import FORMATS, format_named

GroupSize = int | Literal["auto"] | None


class UnsupportedError(ValueError):
    """A weight is sound, but sprat has no format for it."""


@dataclass(frozen=True)
class Scheme:
    format: str
    element: Element
    input_element: Element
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
        row = format_named(format)
        if element is None and preferred in row.elements:
            element = preferred.label
        size = row.group_sizes[0] if group_size == "auto" else group_size
        if size not in row.group_sizes or isinstance(size, float):
            sizes = sorted(row.group_sizes, key=lambda size: size or float("inf"))
            raise ValueError(
                f"group_size of {format} must be one of {sizes}, where None is one scale a "
                f"channel; got {size!r}"
            )
        if zero_point is None:
            zero_point = row.zero_points[0]
        if not isinstance(zero_point, bool):
            raise TypeError(f"zero_point must be True or False; got {zero_point!r}")
        if zero_point not in row.zero_points:
            raise ValueError(f"{format} has no zero points")
        if input_element is not None and Element.NONE in row.input_elements:
            how = (
                "rounds inputs as it does weights" if row.mx_inputs else "does not round its inputs"
            )
            raise ValueError(f"{format} {how}, so it takes no input_element")
        return Scheme(
            format,
            _chosen(element, row.elements, f"element of {format}"),
            _chosen(input_element, row.input_elements, f"input_element of {format}"),
            size,
            zero_point,
        )

    @staticmethod
    def every(format: str) -> list[Scheme]:
        """Each combination of a format's options."""
        row = format_named(format)
        choices = (row.elements, row.input_elements, row.group_sizes, row.zero_points)
        return [Scheme(format, *choice) for choice in itertools.product(*choices)]

    def options(self) -> dict[str, Any]:
        """The arguments of `of` that give this scheme. An element with no choice is left out."""
        row = FORMATS[self.format]
        options = {
            "format": self.format,
            "group_size": self.group_size,
            "zero_point": self.zero_point,
        }
        if len(row.elements) > 1:
            options["element"] = self.element.label
        if len(row.input_elements) > 1:
            options["input_element"] = self.input_element.label
        return options

    def __str__(self) -> str:
        format, *options = self.options().items()
        return f"{format[1]} with {', '.join(f'{name}={value}' for name, value in options)}"

    @property
    def is_sparse(self) -> bool:
        return FORMATS[self.format].sparse

    @property
    def block_scale(self) -> Element:
        return FORMATS[self.format].block_scale

    @property
    def has_mx_inputs(self) -> bool:
        return FORMATS[self.format].mx_inputs

    @property
    def has_channel_scales(self) -> bool:
        return not (
            self.has_float_groups or self.block_scale == Element.E8M0 or self.element.bits == 16
        )

    @property
    def has_float_groups(self) -> bool:
        """Whether groups have 16-bit scales."""
        return self.element.is_integral and self.input_element == Element.NONE

    @property
    def is_two_level(self) -> bool:
        """Whether groups have small integer scales, under their channel's."""
        return self.group_size is not None and self.input_element.is_integral


def _chosen(label: str | None, choices: tuple[Element, ...], option: str) -> Element:
    return choices[0] if label is None else element_named(label, choices, option)
