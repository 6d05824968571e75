"""GPTQ and SparseGPT, which share one loop.

Columns are rounded, or pruned, one at a time. The error of each is made up for by those still to
come, as far as their inputs are correlated with its own.
"""

import torch
import torch.nn.functional as F

from sprat.formats import sparsity
from sprat.formats.stored import StoredWeight, WeightSpec
from sprat.formats.weights import fit_grid, store_rows

# Of the mean diagonal, added to it so that inputs that were seldom seen are not leant on. The later
# ones are for when rounding has left the matrix indefinite.
_DAMPINGS = (0.01, 0.1, 1.0)
# Errors reach the columns past a batch only when it ends, in one matrix product.
_BATCH_COLUMNS = 128


def calibrated_weight(
    weight: torch.Tensor, hessian: torch.Tensor, spec: WeightSpec
) -> StoredWeight:
    """`hessian` is X^T X over the layer's sample inputs."""
    sparse, k = spec.scheme.is_sparse, spec.in_features
    unit = 4 if sparse else 1
    weight = weight.detach().float()
    grid = fit_grid(weight, spec)
    of_group = [grid.of_group(group) for group in range(spec.groups)]

    # The busiest inputs go first, while most is left to make up for them. Quads stay whole.
    hessian = F.pad(hessian, (0, -k % unit) * 2)
    busiest = hessian.diagonal().view(-1, unit).sum(1).argsort(descending=True, stable=True)
    order = (busiest[:, None] * unit + torch.arange(unit, device=weight.device)).flatten()
    spread = _error_spread(hessian[order][:, order])
    columns = F.pad(weight, (0, -k % unit)).T[order]
    # A weight that is 2:4 already keeps its zeros, and so its pattern.
    frozen = columns == 0 if sparse and sparsity.is_two_of_four(weight) else None
    groups = (order // spec.group_width).clamp(max=spec.groups - 1).tolist()

    codes, kept = [], []
    for first in range(0, len(columns), _BATCH_COLUMNS):
        end = min(first + _BATCH_COLUMNS, len(columns))
        errors = torch.empty_like(columns[first:end])
        for at in range(first, end):
            if sparse and at % 4 == 0:
                quad = slice(at, at + 4)
                kept.append(
                    _worth_keeping(
                        columns[quad],
                        spread.diagonal()[quad],
                        None if frozen is None else frozen[quad],
                    )
                )
            wanted = columns[at]
            if sparse:
                stays = (kept[-1] == at % 4).any(-1)
                wanted = wanted * (stays if frozen is None else ~frozen[at])
            its_grid = of_group[groups[at]]
            codes.append(its_grid.encode(wanted[:, None, None]))
            errors[at - first] = (columns[at] - its_grid.values(codes[-1]).flatten()) / spread[
                at, at
            ]
            columns[at + 1 : end].addr_(spread[at, at + 1 : end], errors[at - first], alpha=-1)
        columns[end:].addmm_(spread[first:end, end:].T, errors, alpha=-1)

    stored = StoredWeight.empty(spec, weight.device)
    in_place = torch.cat(codes, 1)[:, order.argsort(), 0]
    store_rows(
        stored, 0, grid, in_place, torch.stack(kept, 1)[:, busiest.argsort()] if sparse else None
    )
    return stored


def _worth_keeping(
    quad: torch.Tensor, pivots: torch.Tensor, frozen: torch.Tensor | None
) -> torch.Tensor:
    """The two of each row's four whose loss could least be made up for."""
    scores = quad.abs() / pivots[:, None] if frozen is None else (~frozen).float()
    return sparsity.top_two(scores.T)


def _error_spread(hessian: torch.Tensor) -> torch.Tensor:
    """The upper triangle U with U^T U = the inverse of the damped matrix, up to a factor."""
    mean = hessian.diagonal().mean()
    identity = torch.eye(len(hessian), device=hessian.device)
    backwards = (hessian / mean if mean > 0 else identity).flip(0, 1)
    for damping in _DAMPINGS:
        lower, failed = torch.linalg.cholesky_ex(backwards + damping * identity)
        if not failed:
            spread: torch.Tensor = torch.linalg.solve_triangular(
                lower.flip(0, 1), identity, upper=True
            )
            return spread
    raise ValueError("its inputs overflowed during calibration")
