"""Products by torch's own GEMM, with a weight that is dequantized one slab at a time."""

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F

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
    n, k = spec.out_features, spec.in_features
    if home == REFERENCE or n * k * x.itemsize <= SLAB_BYTES:
        return F.linear(x.reshape(-1, k), _whole(packed, spec, home, x.dtype), bias).view(
            *x.shape[:-1], n
        )
    y, tokens = x.new_empty(*x.shape[:-1], n), x.reshape(-1, k)
    height = _even_run(n, SLAB_BYTES // x.itemsize // k)
    outputs = y.view(-1, n).split(height, 1)
    for row, _, slab in _slabs(packed, spec, home, x.dtype, height, k):
        if bias is None:
            torch.mm(tokens, slab.T, out=outputs[row])
        else:  # Into a strided result, cuBLAS would round before it added the bias.
            outputs[row].copy_(F.linear(tokens, slab, bias.narrow(0, row * height, len(slab))))
    return y


def transposed_in_slabs(
    y: torch.Tensor, packed: torch.Tensor, spec: WeightSpec, home: str
) -> torch.Tensor:
    """`y W`. Slabs are as tall as they can be, since each rounds the sum once more."""
    n, k, room = spec.out_features, spec.in_features, SLAB_BYTES // y.itemsize
    if home == REFERENCE or n * k <= room:
        return y.matmul(_whole(packed, spec, home, y.dtype))
    x = y.new_empty(*y.shape[:-1], k)
    width = _even_run(k, max(room // n, _FEWEST_COLUMNS))
    height = _even_run(n, room // width)
    tokens, inputs = y.reshape(-1, n).split(height, 1), x.view(-1, k).split(width, 1)
    for row, column, slab in _slabs(packed, spec, home, y.dtype, height, width):
        inputs[column].addmm_(tokens[row], slab, beta=int(row > 0))
    return x


def _whole(packed: torch.Tensor, spec: WeightSpec, home: str, dtype: torch.dtype) -> torch.Tensor:
    if home == REFERENCE:
        return dequantize(packed, spec, home, dtype)
    slab = packed.new_empty((spec.out_features, spec.in_features), dtype=dtype)
    torch.ops.sprat.dequantize.default(packed, slab, home, spec.fields(), 0, 0, False)
    return slab


def _slabs(
    packed: torch.Tensor, spec: WeightSpec, home: str, dtype: torch.dtype, height: int, width: int
) -> Iterator[tuple[int, int, torch.Tensor]]:
    """Each, with its place among them, takes the memory of the last."""
    n, k, fields = spec.out_features, spec.in_features, spec.fields()
    fill, full = torch.ops.sprat.dequantize.default, packed.new_empty((height, width), dtype=dtype)
    for column, first_input in enumerate(range(0, k, width)):
        for row, first_channel in enumerate(range(0, n, height)):
            shape = min(height, n - first_channel), min(width, k - first_input)
            slab = full if shape == (height, width) else full.as_strided(shape, (shape[1], 1))
            fill(packed, slab, home, fields, first_channel, first_input, False)
            yield row, column, slab


def _even_run(size: int, most: int) -> int:
    """The length that cuts `size` into the fewest runs, and then into the most even."""
    steps = -(-size // _STEP)
    runs = -(-steps // max(most // _STEP, 1))
    return min(-(-steps // runs) * _STEP, size)
