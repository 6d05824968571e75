"""2:4 matrices of any real type, on any device, to and from their kept values and positions."""

import torch

from sprat.formats import sparsity
from sprat.ops.checks import check_tensor


def compress_2_4(dense: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The [N, 2 * ceil(K / 4)] values and [N, ceil(K / 8)] uint8 positions of an [N, K] matrix.

    It never prunes: more than two non-zeros among four is an error.
    """
    if dense.dim() != 2 or 0 in dense.shape:
        raise ValueError(f"expected a matrix that is not empty; got shape {list(dense.shape)}")
    if dense.is_complex():
        raise TypeError(f"expected a real matrix; got {dense.dtype}")
    used = sparsity.quads_of(dense != 0)
    if len(crowded := (used.sum(-1) > 2).nonzero()):
        row, quad = crowded[0].tolist()
        raise ValueError(
            f"the matrix is not 2:4: row {row} has more than two non-zeros among columns "
            f"{4 * quad} to {4 * quad + 3}; prune it first"
        )
    kept = sparsity.top_two(used.half())
    return sparsity.gather_kept(dense.detach(), kept), sparsity.pack_positions(kept)


def decompress_2_4(
    values: torch.Tensor, positions: torch.Tensor, columns: int | None = None
) -> torch.Tensor:
    """The dense matrix. `columns` is needed only if it is not a multiple of four."""
    if values.dim() != 2 or 0 in values.shape or values.shape[1] % 2:
        raise ValueError(
            f"values must be a matrix with two columns a quad; got shape {list(values.shape)}"
        )
    n, quads = len(values), values.shape[1] // 2
    check_tensor(positions, "positions", [torch.uint8], [n, -(-quads // 2)], values.device)
    sparsity.check_positions(positions, "positions")
    columns = 4 * quads if columns is None else columns
    if -(-columns // 4) != quads:
        raise ValueError(f"columns must be {4 * quads - 3} to {4 * quads}; got {columns}")
    kept = sparsity.unpack_positions(positions, quads)
    return sparsity.scatter_kept(values.detach(), kept, columns).contiguous()
