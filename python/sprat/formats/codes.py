"""From a float weight to the tensors of its portable form and back, in any format."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from sprat.formats import sparsity
from sprat.formats.bits import pack_bits, unpack_bits
from sprat.formats.blocks import MxGrid, NvGrid
from sprat.formats.checks import largest_size
from sprat.formats.elements import Element
from sprat.formats.floats import FloatGroupsGrid, HalfGrid, NarrowFloatGrid
from sprat.formats.grid import Grid, grouped, ungrouped
from sprat.formats.integer import IntegerGrid
from sprat.formats.spec import CODES, POSITIONS, WeightSpec

# Rows are rounded a slab at a time, so that the fp32 temporaries stay small. On a CPU, larger
# ones would miss the cache, and leave holes in the heap that add up to many times the layer.
_SLAB_WEIGHTS, _CPU_SLAB_WEIGHTS = 1 << 22, 1 << 18


def nearest_codes(weight: torch.Tensor, spec: WeightSpec) -> dict[str, torch.Tensor]:
    """Of a finite [N, K] weight, on its device. A sparse format keeps the largest two of four."""
    tensors = spec.empty_parts(weight.device)
    if weight.is_meta:
        return tensors
    largest = largest_size(weight)
    most, unit = _CPU_SLAB_WEIGHTS if weight.is_cpu else _SLAB_WEIGHTS, spec.scheme.group_rows
    slab = unit * max(1, most // spec.in_features // unit)
    for first in range(0, spec.out_features, slab):
        rows, kept = weight[first : first + slab].detach().float(), None
        if spec.scheme.is_sparse:
            kept = sparsity.top_two(sparsity.quads_of(rows).abs())
            rows = sparsity.scatter_kept(sparsity.gather_kept(rows, kept), kept, spec.in_features)
        grid = fit_grid(rows, spec, largest)
        store_rows(tensors, first, grid, ungrouped(grid.encode(grouped(rows, spec)), spec), kept)
    return tensors


def fit_grid(rows: torch.Tensor, spec: WeightSpec, largest: torch.Tensor) -> Grid:
    return _grid_type(spec).fit(grouped(rows, spec), spec, largest)


def grid_of(spec: WeightSpec, tensors: Mapping[str, torch.Tensor]) -> Grid:
    names = spec.parts().keys() - {CODES, POSITIONS}
    return _grid_type(spec)(spec, {name: tensors[name].float().unsqueeze(-1) for name in names})


def store_rows(
    tensors: dict[str, torch.Tensor],
    first: int,
    grid: Grid,
    codes: torch.Tensor,
    kept: torch.Tensor | None,
) -> None:
    """`codes` are dense, whatever is kept of them."""
    parts = {name: scales.flatten(1) for name, scales in grid.scales.items()}
    if kept is not None:
        codes, parts[POSITIONS] = sparsity.gather_kept(codes, kept), sparsity.pack_positions(kept)
    parts[CODES] = pack_bits(codes, grid.spec.scheme.element.bits)
    for name, tensor in tensors.items():
        tensor[first : first + len(codes)].flatten(1).copy_(parts[name])


def unscaled_values(spec: WeightSpec, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The [N, K] weight before its channel scales and input order, in fp32."""
    codes = unpack_bits(tensors[CODES].flatten(1), spec.scheme.element.bits, spec.row_codes)
    grid, positions = grid_of(spec, tensors), tensors.get(POSITIONS)
    if positions is None:
        return ungrouped(grid.decode(grouped(codes, spec)), spec)
    width = spec.scheme.group_size // 2 if spec.scheme.group_size else spec.row_codes
    groups = F.pad(codes, (0, -spec.row_codes % width)).unflatten(1, (-1, width))
    values = grid.decode(groups).flatten(1)[:, : spec.row_codes]
    kept = sparsity.unpack_positions(positions, spec.row_codes // 2)
    return sparsity.scatter_kept(values, kept, spec.in_features)


def _grid_type(spec: WeightSpec) -> type[Grid]:
    element, block_scale = spec.scheme.element, spec.scheme.block_scale
    if block_scale:
        return MxGrid if block_scale == Element.E8M0 else NvGrid
    if spec.scheme.group_scale == Element.FP32:
        return FloatGroupsGrid
    return (
        IntegerGrid if element.is_integral else HalfGrid if element.bits == 16 else NarrowFloatGrid
    )
