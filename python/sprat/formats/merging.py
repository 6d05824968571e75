"""Adds a small change, such as an adapter's, to a quantized weight.

Rounding to nearest would erase it, since it is mostly under half a step. So each weight goes
to one of the levels on either side, by chance, which is right on average. A group keeps its scale
unless a new one does better.
"""

from dataclasses import replace

import torch

from sprat.formats import sparsity
from sprat.formats.checks import largest_size
from sprat.formats.codes import fit_grid, grid_of, store_rows
from sprat.formats.elements import FP8
from sprat.formats.grid import Grid, divide, grouped, ungrouped
from sprat.formats.rotation import rotated
from sprat.formats.spec import INPUT_ORDER, INPUT_ROTATION, POSITIONS
from sprat.formats.weight import QuantizedWeight

_SLAB_WEIGHTS = 1 << 21


def moved_toward(old: QuantizedWeight, wanted: torch.Tensor) -> QuantizedWeight:
    """The same call gives the same codes."""
    spec, order = old.spec, old.tensors.get(INPUT_ORDER)
    rotation = old.tensors.get(INPUT_ROTATION)
    generator = torch.Generator(old.device).manual_seed(0)
    largest = largest_size(wanted if rotation is None else rotated(wanted.float(), rotation))
    tensors, count = spec.empty_parts(old.device), max(_SLAB_WEIGHTS // spec.in_features, 1)
    for first in range(0, spec.out_features, count):
        slab, rows, kept = (
            old.select_outputs(slice(first, first + count)),
            wanted[first : first + count],
            None,
        )
        if spec.scheme.is_sparse:  # Those that are kept make up for the half that cannot change.
            rows = 2 * rows - slab.dequantize()
            kept = sparsity.unpack_positions(slab.tensors[POSITIONS], spec.row_codes // 2)
        rows, grid = rows if order is None else rows[:, order], grid_of(slab.spec, slab.tensors)
        rows = rotated(rows, rotation)
        groups = grouped(rows, spec)
        if spec.scheme.element.bits == 16:
            codes = grid.encode(groups)
        else:
            grid = _better_of(grid, fit_grid(rows, spec, largest), groups)
            low, high, choices = _levels_around(grid, groups)
            chance = torch.rand(groups.shape, generator=generator, device=groups.device)
            codes = choices[1].where(chance < divide(groups - low, high - low), choices[0])
        store_rows(tensors, first, grid, ungrouped(codes, spec), kept)
    return QuantizedWeight(spec, old.tensors | tensors)


def _levels_around(
    grid: Grid, groups: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]:
    """The two that are nearest on either side, or else the outermost two, and their codes."""
    element = grid.spec.scheme.element
    every = (
        torch.arange(1 << element.bits, device=groups.device).byte().expand(*groups.shape[:2], -1)
    )
    every = grid.encode(grid.values(every)) if element in FP8 else every  # Some mean NaN.
    levels, places = grid.values(every).sort(stable=True)
    above = torch.searchsorted(levels, groups.contiguous()).clamp(1, levels.shape[-1] - 1)
    sides, codes = (above - 1, above), every.gather(-1, places)
    low, high = (levels.gather(-1, side) for side in sides)
    return low, high, [codes.gather(-1, side) for side in sides]


def _better_of(old: Grid, new: Grid, groups: torch.Tensor) -> Grid:
    """By the squared error to be expected. Groups that share a scale are decided together."""
    errors = []
    for grid in (old, new):
        low, high, _ = _levels_around(grid, groups)
        within = groups.clamp(low, high)
        error = ((within - low) * (high - within) + (groups - within).square()).sum(2, keepdim=True)
        errors.append(error.sum(1, keepdim=True) if old.spec.scheme.has_channel_scales else error)
    keeps = errors[0] <= errors[1]
    return replace(old, scales={k: t.where(keeps, new.scales[k]) for k, t in old.scales.items()})
