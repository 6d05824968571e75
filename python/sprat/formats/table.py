"""The formats, one row each."""

from dataclasses import dataclass

from sprat.formats.elements import FP8, Element


@dataclass(frozen=True)
class Format:
    """What a format may be made of. The first of each choice is the default."""

    name: str
    elements: tuple[Element, ...]
    input_elements: tuple[Element, ...] = (Element.NONE,)
    group_sizes: tuple[int | None, ...] = (None,)  # None is one scale a channel.
    zero_points: tuple[bool, ...] = (False,)
    sparse: bool = False
    block_scale: Element = Element.NONE  # The type of a float format's one-byte group scales.
    mx_inputs: bool = False  # Whether inputs are rounded as the weights are.


_INT4, _INT8, _E4M3, _E2M1 = (Element.INT4,), (Element.INT8,), (Element.E4M3,), (Element.E2M1,)
_GROUPS = (128, 32, 64, 256, None)

FORMATS = {
    row.name: row
    for row in [
        Format("w4a16", _INT4, group_sizes=_GROUPS, zero_points=(True, False)),
        Format("w8a16", _INT8, group_sizes=_GROUPS, zero_points=(False, True)),
        Format("fp6", (Element.E3M2, Element.E2M3, Element.E2M2, Element.E3M1)),
        Format("w4a8", _INT4, _INT8, group_sizes=_GROUPS),
        Format("w4a4", _INT4, _INT4),
        Format("w8a8", _INT8, _INT8),
        Format("fp8", FP8, FP8),
        Format("w4a16-2:4", _INT4, group_sizes=_GROUPS, zero_points=(True, False), sparse=True),
        Format("w8a16-2:4", _INT8, group_sizes=_GROUPS, zero_points=(False, True), sparse=True),
        Format("w16a16-2:4", (Element.BF16, Element.FP16), sparse=True),
        Format("w8a8-2:4", _INT8, _INT8, sparse=True),
        Format("fp8-2:4", FP8, FP8, sparse=True),
        Format("mxfp8", _E4M3, group_sizes=(32,), block_scale=Element.E8M0, mx_inputs=True),
        Format("mxfp4", _E2M1, group_sizes=(32,), block_scale=Element.E8M0, mx_inputs=True),
        Format("mxfp8a16", _E4M3, group_sizes=(32,), block_scale=Element.E8M0),
        Format("mxfp4a16", _E2M1, group_sizes=(32,), block_scale=Element.E8M0),
        Format("nvfp4a16", _E2M1, group_sizes=(16,), block_scale=Element.E4M3),
    ]
}


def formats() -> list[str]:
    """The names of the formats that `quantize` takes."""
    return list(FORMATS)


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"unknown format {name!r}; the formats are {', '.join(FORMATS)}")
    return FORMATS[name]
