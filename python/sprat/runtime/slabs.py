"""Products by torch's own GEMM, with a weight that is dequantized one slab at a time."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F

from sprat.formats.spec import WeightSpec
from sprat.runtime import native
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
    if home == REFERENCE:
        return F.linear(x, dequantize(packed, spec, home, x.dtype), bias)
    n, k = spec.out_features, spec.in_features
    height = _even_run(n, SLAB_BYTES // x.itemsize // k)
    return _multiply(x, packed, bias, home, spec.fields(), height, k, True)


def transposed_in_slabs(
    y: torch.Tensor, packed: torch.Tensor, fields: Sequence[int], home: str
) -> torch.Tensor:
    """`y W`. Slabs are as tall as they can be, since each rounds the sum once more."""
    if home == REFERENCE:
        return y.matmul(dequantize(packed, WeightSpec.from_fields(fields), home, y.dtype))
    _, n, k, *_ = fields
    room = SLAB_BYTES // y.itemsize
    width = _even_run(k, max(room // n, _FEWEST_COLUMNS))
    return _multiply(y, packed, None, home, fields, _even_run(n, room // width), width, False)


def _multiply(*arguments: object) -> torch.Tensor:
    product: torch.Tensor = native.call(torch.ops.sprat.multiply_in_slabs.default, *arguments)
    return product


def _even_run(size: int, most: int) -> int:
    """The length that cuts `size` into the fewest runs, and then into the most even."""
    if size <= most:
        return size
    steps = -(-size // _STEP)
    runs = -(-steps // max(most // _STEP, 1))
    return min(-(-steps // runs) * _STEP, size)
