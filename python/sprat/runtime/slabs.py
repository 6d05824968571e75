"""Products by torch's own GEMM, with a weight that is dequantized one slab at a time."""

import contextlib
from collections.abc import Iterator

import torch

from sprat.formats.spec import WeightSpec
from sprat.runtime.backends import NATIVE_BACKENDS, REFERENCE
from sprat.runtime.packing import dequantize

SLAB_BYTES = 32 << 20
_STEP = 128  # Slabs start at multiples of this.
# A narrower result has too few tiles to fill a GPU.
_FEWEST_COLUMNS = 2048
_SHORT_SUMS = [f"allow_{name}_reduced_precision_reduction" for name in ("fp16", "bf16")]


def may_take_slabs(backend: str, x: torch.Tensor) -> bool:
    """Under torch.compile it adds no guard, and is true of any size that is not yet known."""
    tokens = NATIVE_BACKENDS[backend].slab_tokens
    if not tokens or not x.dim():
        return False
    is_small = x.numel() < tokens * x.shape[-1]
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return not statically_known_true(is_small)
    return not is_small


def suits_slabs(spec: WeightSpec) -> bool:
    """The others' kernels do less arithmetic. At odd sizes, cuBLAS is slow and rounds twice."""
    scheme, is_odd = spec.scheme, spec.out_features % 8 or spec.in_features % 8
    return not (is_odd or scheme.input_element or scheme.input_block_scale or scheme.is_sparse)


@contextlib.contextmanager
def _sums_in_fp32() -> Iterator[None]:
    """By default torch lets cuBLAS round the parts of a split sum to 16 bits."""
    settings = torch.backends.cuda.matmul
    allowed = [name for name in _SHORT_SUMS if getattr(settings, name)]
    for name in allowed:
        setattr(settings, name, False)
    try:
        yield
    finally:
        for name in allowed:
            setattr(settings, name, True)


@_sums_in_fp32()
def linear_in_slabs(
    x: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, spec: WeightSpec, home: str
) -> torch.Tensor:
    """`x W^T + bias`."""
    y = x.new_empty(*x.shape[:-1], spec.out_features)
    tokens, outputs = x.reshape(-1, spec.in_features), y.view(-1, spec.out_features)
    for rows, _, slab in _slabs(packed, spec, home, x.dtype, spec.in_features):
        if bias is None:
            torch.mm(tokens, slab.T, out=outputs[:, rows])
        elif len(slab) == spec.out_features:
            torch.addmm(bias, tokens, slab.T, out=outputs)
        else:  # Into a strided result, cuBLAS would round before it added the bias.
            outputs[:, rows] = torch.addmm(bias[rows], tokens, slab.T)
    return y


def transposed_in_slabs(
    y: torch.Tensor, packed: torch.Tensor, spec: WeightSpec, home: str
) -> torch.Tensor:
    """`y W`. Slabs are as tall as they can be, since each rounds the sum once more."""
    x = y.new_empty(*y.shape[:-1], spec.in_features)
    tokens, inputs = y.reshape(-1, spec.out_features), x.view(-1, spec.in_features)
    width = max(SLAB_BYTES // y.itemsize // spec.out_features, _FEWEST_COLUMNS)
    width = _even_run(spec.in_features, width)
    for rows, columns, slab in _slabs(packed, spec, home, y.dtype, width):
        inputs[:, columns].addmm_(tokens[:, rows], slab, beta=int(rows.start > 0))
    return x


def _slabs(
    packed: torch.Tensor, spec: WeightSpec, home: str, dtype: torch.dtype, width: int
) -> Iterator[tuple[slice, slice, torch.Tensor]]:
    """Each takes the place of the last."""
    n, k, fields = spec.out_features, spec.in_features, spec.fields()
    if home == REFERENCE:
        yield slice(0, n), slice(0, k), dequantize(packed, spec, home, dtype)
        return
    height = _even_run(n, SLAB_BYTES // dtype.itemsize // width)
    room = packed.new_empty(height * width, dtype=dtype)
    for column in range(0, k, width):
        for row in range(0, n, height):
            rows, columns = min(height, n - row), min(width, k - column)
            slab = room[: rows * columns].view(rows, columns)
            torch.ops.sprat.dequantize(packed, slab, home, fields, row, column, False)
            yield slice(row, row + rows), slice(column, column + columns), slab


def _even_run(size: int, most: int) -> int:
    """The length that cuts `size` into the fewest runs, and then into the most even."""
    steps = -(-size // _STEP)
    runs = -(-steps // max(most // _STEP, 1))
    return min(-(-steps // runs) * _STEP, size)
