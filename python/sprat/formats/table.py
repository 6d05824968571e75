"""Reads formats.json, the one list of formats. The native build reads it too.

A row stands for every combination of its choices, which are words with the default first. Rows
with one name make one format.
"""

import itertools
import json
from pathlib import Path
from typing import NamedTuple

from sprat.formats.elements import Element
from sprat.formats.quant import Quant, Scale


class Variant(NamedTuple):
    """A format with every choice made."""

    weight: Quant
    activation: Quant
    backends: tuple[str, ...]


def _quants(choices: dict[str, str]) -> list[Quant]:
    def elements(key: str) -> list[Element]:
        return [Element[word.upper()] for word in choices.get(key, "none").split()]

    def numbers(key: str, default: str = "0") -> list[int]:
        return [*map(int, choices.get(key, default).split())]

    return [
        Quant(element, bool(zero_point), bool(sparse), Scale(group, rows, group_k), Scale(row))
        for element in elements("element")
        for group_k in numbers("group_k")
        for rows in numbers("group_rows", "1")
        for zero_point in numbers("zero_point")
        for sparse in numbers("sparse")
        for group in elements("group_scale")
        for row in elements("row_scale")
    ]


def _read() -> dict[str, list[Variant]]:
    variants: dict[str, list[Variant]] = {}
    for row in json.loads(Path(__file__).with_name("formats.json").read_bytes()):
        operands = itertools.product(_quants(row["weight"]), _quants(row.get("activation", {})))
        backends = tuple(row["backends"].split())
        variants.setdefault(row["name"], []).extend(Variant(*pair, backends) for pair in operands)
    return variants


FORMATS = _read()


def formats() -> list[str]:
    """The names of the formats that `quantize` takes."""
    return list(FORMATS)
