"""Calls a back end through its C table, with a band of poison around every buffer.

The binding allocates outputs and workspaces itself, so only this way can a test surround them.
"""

import ctypes
from ctypes import CFUNCTYPE, c_char_p, c_int32, c_int64, c_void_p

import torch

from sprat.formats.by_token import quantize_activations
from sprat.formats.elements import FLOAT_ELEMENTS
from sprat.runtime.libraries import find_library
from sprat.runtime.packing import pack

ABI_VERSION = 11
BAND_BYTES = 1 << 14
POISON = 0xFF  # NaN in every float type.


def structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


ParallelFor = CFUNCTYPE(
    None, c_int64, c_int64, CFUNCTYPE(None, c_int64, c_int64, c_void_p), c_void_p
)
Context = structure(device=c_int32, stream=c_void_p, parallel_for=ParallelFor)
Epilogue = structure(
    token_scales=c_void_p,
    bias=c_void_p,
    element=c_int32,
    activation=c_int32,
    transposed=c_int32,
    gate=c_int32 * 5,
)
Problem = structure(
    weight=c_int64 * 8,
    packed=c_void_p,
    m=c_int64,
    x=c_void_p,
    x_stride=c_int64,
    y=c_void_p,
    element=c_int32,
    epilogue=Epilogue,
    routing=c_int64 * 4,
    plan=c_int32,
    fixed_scale=c_void_p,
    rotation=c_int64 * 2,
    row_tokens=c_void_p,
)
Function = CFUNCTYPE(c_char_p, c_void_p, c_void_p, c_void_p)
Table = structure(
    abi_version=c_int32,
    device_type=c_int32,
    unused=c_void_p * 10,
    workspace_bytes=Function,
    gemm=Function,
)


@ParallelFor
def in_two_runs(count, grain, task, closure):
    for begin, end in [(count // 2, count), (0, count // 2)]:
        if begin < end:
            task(begin, end, closure)


class Bands:
    def __init__(self, device):
        self.device, self.buffers = device, []

    def poisoned(self, size, offset=0):
        whole = torch.full(
            [size + offset + 2 * BAND_BYTES], POISON, dtype=torch.uint8, device=self.device
        )
        self.buffers.append(whole)
        return whole[BAND_BYTES + offset : -BAND_BYTES]

    def around(self, tensor):
        return self.poisoned(tensor.nbytes).view(tensor.dtype).copy_(tensor.flatten())

    def around_rows(self, x, gap, offset):
        """The gaps between the rows are poisoned too."""
        (m, k), size = x.shape, x.itemsize
        room = self.poisoned(m * (k + gap) * size, offset * size).view(x.dtype)
        return room.view(m, k + gap)[:, :k].copy_(x)

    def are_untouched(self):
        edges = [
            whole[at]
            for whole in self.buffers
            for at in (slice(BAND_BYTES), slice(-BAND_BYTES, None))
        ]
        return bool((torch.cat(edges) == POISON).all())


def run_guarded(backend, case, x, gap, offset):
    """The layer's output for a matrix x, whose rows are `gap` elements apart."""
    find = ctypes.CDLL(str(find_library(backend))).sprat_backend
    find.restype = ctypes.POINTER(Table)
    table, layer, bands = find().contents, case.layer, Bands(x.device)
    assert table.abi_version == ABI_VERSION
    dtype, epilogue = x.dtype, Epilogue(activation=layer._activation_number)
    if element := case.stored.spec.scheme.input_element:
        x, token_scales = quantize_activations(x, element)
        epilogue.token_scales = bands.around(token_scales).data_ptr()
    if layer.bias is not None:
        epilogue.bias = bands.around(layer.bias.detach()).data_ptr()
        epilogue.element = FLOAT_ELEMENTS[layer.bias.dtype]
    packed, x = bands.around(pack(case.stored, backend)), bands.around_rows(x, gap, offset)
    y = bands.poisoned(len(x) * layer.out_features * dtype.itemsize).view(dtype)
    buffers = (packed.data_ptr(), len(x), x.data_ptr(), x.stride(0), y.data_ptr())
    problem = ctypes.pointer(Problem(layer._fields, *buffers, FLOAT_ELEMENTS[dtype], epilogue))
    stream = torch.cuda.current_stream().cuda_stream if x.is_cuda else None
    context, size = ctypes.pointer(Context(x.device.index or 0, stream, in_two_runs)), c_int64()
    assert table.workspace_bytes(problem, context, ctypes.byref(size)) is None
    assert table.gemm(problem, bands.poisoned(size.value).data_ptr(), context) is None
    assert bands.are_untouched(), "a kernel wrote outside its buffers"
    return y.view(len(x), -1)
