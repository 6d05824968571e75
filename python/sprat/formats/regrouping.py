"""Cuts groups into smaller ones that repeat their scales, which changes no weight."""

import torch

from sprat.formats.scheme import Scheme, UnsupportedError
from sprat.formats.spec import WeightSpec


def fitting_group_size(scheme: Scheme, width: int) -> int:
    """The format's largest group of which `width` inputs are a whole number."""
    sizes = [other.group_size for other in Scheme.every(scheme.format) if other.group_size]
    if width % min(sizes):
        raise UnsupportedError(
            f"groups of {width} do not fit {scheme.format}, whose groups are multiples of "
            f"{min(sizes)}"
        )
    return max(size for size in sizes if width % size == 0)


def regrouped_columns(spec: WeightSpec, old_width: int, first_input: int = 0) -> torch.Tensor:
    """For each of a spec's groups, the one of `old_width` inputs that it was cut from."""
    return (first_input + spec.group_width * torch.arange(spec.groups)) // old_width
