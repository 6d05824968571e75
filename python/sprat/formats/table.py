"""The formats, one row each."""

from dataclasses import dataclass

from sprat.formats.elements import Element


@dataclass(frozen=True)
class Format:
    name: str
    element: Element
    bits: int
    group_sizes: tuple[int | None, ...]  # None is one scale a channel.
    input_element: Element = Element.NONE
    sparse: bool = False


FORMATS = {
    row.name: row
    for row in [
        Format("w4a16", Element.INT4, bits=4, group_sizes=(32, 64, 128, 256, None)),
    ]
}


def formats() -> list[str]:
    """The names of the formats that `quantize` takes."""
    return list(FORMATS)


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"unknown format {name!r}; the formats are {', '.join(FORMATS)}")
    return FORMATS[name]
