"""GPTQ and SparseGPT, which share one loop.

Columns are rounded, or pruned, one at a time. The error of each is made up for by those still to
come, as far as their inputs are correlated with its own.
"""

import torch
import torch.nn.functional as F

from sprat.calibration.hessians import Hessian
from sprat.formats import sparsity
from sprat.formats.checks import largest_size
from sprat.formats.codes import fit_grid, store_rows
from sprat.formats.rotation import rotated
from sprat.formats.spec import WeightSpec
from sprat.formats.weight import QuantizedWeight

# Of each input's own energy, added to it so that chance correlations are not leant on. The later
# ones are for when rounding has left the matrix indefinite.
_DAMPINGS = (0.06, 0.2, 1.0)
# Errors reach the columns past a batch only when it ends, in one matrix product.
_BATCH_COLUMNS = 128


def calibrated_weight(
    weight: torch.Tensor, samples: Hessian, spec: WeightSpec, rotation: torch.Tensor | None = None
) -> QuantizedWeight:
    sparse, k = spec.scheme.is_sparse, spec.in_features
    unit = 4 if sparse else 1
    weight = rotated(weight.detach().float(), rotation)
    grid = fit_grid(weight, spec, largest_size(weight))
    of_group = [grid.of_group(group) for group in range(spec.groups)]

    # The busiest inputs go first, while most is left to make up for them. Quads stay whole.
    hessian = rotated(rotated(samples.matrix, rotation).T, rotation)
    hessian = F.pad(hessian, (0, -k % unit) * 2) if k % unit else hessian
    busiest = hessian.diagonal().view(-1, unit).sum(1).argsort(descending=True, stable=True)
    order = (busiest[:, None] * unit + torch.arange(unit, device=weight.device)).flatten()
    spread = _error_spread(hessian, order, samples.tokens)
    del hessian
    columns = F.pad(weight, (0, -k % unit)).T[order]
    pruner = _Pruner(weight, columns, spread) if sparse else None
    groups = (order // spec.group_width).clamp(max=spec.groups - 1).tolist()

    codes = []
    for first in range(0, len(columns), _BATCH_COLUMNS):
        end = min(first + _BATCH_COLUMNS, len(columns))
        errors = torch.empty_like(columns[first:end])
        for at in range(first, end):
            its_grid = of_group[groups[at]]
            wanted = columns[at] if pruner is None else pruner.column(at)
            codes.append(its_grid.encode(wanted[:, None, None]))
            error = (columns[at] - its_grid.values(codes[-1]).flatten()) / spread[at, at]
            columns[at + 1 : end].addr_(spread[at, at + 1 : end], error, alpha=-1)
            errors[at - first] = error
        columns[end:].addmm_(spread[first:end, end:].T, errors, alpha=-1)

    tensors = spec.empty_parts(weight.device)
    kept = None if pruner is None else torch.stack(pruner.kept, 1)[:, busiest.argsort()]
    store_rows(tensors, 0, grid, torch.cat(codes, 1)[:, order.argsort(), 0], kept)
    return QuantizedWeight(spec, tensors)._with_rotation(rotation)


def unexplained_energies(samples: Hessian) -> torch.Tensor:
    """For each input, what an error in its column costs once the later ones have made up for it."""
    order = samples.matrix.diagonal().argsort(descending=True, stable=True)
    pivots = _cholesky(samples.matrix, order.flip(0), samples.tokens).diagonal().flip(0)
    return pivots.square()[order.argsort()]


class _Pruner:
    """Chooses each quad's pattern when the loop reaches it, from the weights as they then are."""

    def __init__(self, weight: torch.Tensor, columns: torch.Tensor, spread: torch.Tensor) -> None:
        self._columns, self._pivots = columns, spread.diagonal()[:, None]
        # A weight that is 2:4 already keeps its zeros, and so its pattern.
        self._used = columns != 0 if sparsity.is_two_of_four(weight) else None
        self.kept: list[torch.Tensor] = []

    def column(self, at: int) -> torch.Tensor:
        """With zeros where it is pruned."""
        if at % 4 == 0:
            self.kept.append(sparsity.top_two(self._worth(slice(at, at + 4)).T))
        stays = (self.kept[-1] == at % 4).any(-1) if self._used is None else self._used[at]
        return self._columns[at] * stays

    def _worth(self, quad: slice) -> torch.Tensor:
        """How little a weight's loss could be made up for."""
        if self._used is not None:
            return self._used[quad].float()
        return self._columns[quad].abs() / self._pivots[quad]


def _error_spread(hessian: torch.Tensor, order: torch.Tensor, tokens: int) -> torch.Tensor:
    """The upper triangle U with U^T U = the inverse of the damped matrix, up to a factor."""
    upper = _cholesky(hessian, order.flip(0), tokens).flip(0, 1)
    spread = torch.eye(len(upper), device=upper.device)
    torch.linalg.solve_triangular(upper, spread, upper=True, out=spread)
    return spread


def _cholesky(hessian: torch.Tensor, order: torch.Tensor, tokens: int) -> torch.Tensor:
    """Of the damped matrix, in this order. It works in place, as each copy may outweigh a block."""
    mean, failed = hessian.diagonal().mean(), order.new_empty((), dtype=torch.int32)
    # With few tokens to a column, most correlations are chance, and leaning on them does harm.
    scarcity = max(len(hessian) / max(tokens, 1) - 0.5, 0)
    for damping in _DAMPINGS:
        # Transposed, since LAPACK would copy a matrix that lies by rows.
        lower = hessian[order[:, None], order].div_(mean.where(mean > 0, 1)).T
        # Not by the mean, or a few huge inputs would drown the rest. Quiet ones count as typical.
        energies = lower.diagonal()
        energies += damping * energies.clamp(min=energies.median().clamp(min=1e-6)) + scarcity
        torch.linalg.cholesky_ex(lower, out=(lower, failed))
        if not failed:
            return lower
    raise ValueError("its inputs overflowed during calibration")
