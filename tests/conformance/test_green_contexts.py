"""A green context holds some of a GPU's multiprocessors."""

import ctypes
import json

import pytest
import torch

from support import integer_input, make_case
from targets import MOCKS


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


@pytest.mark.backends("cuda", "sm90a", "sm100a", "sm120a", *MOCKS)
@pytest.mark.formats("w4a16", "w8a8", "mxfp8")
@pytest.mark.parametrize("multiprocessors", [8, 40])
def test_a_call_stays_in_its_context_and_fits_it(gpu_backend, format, multiprocessors, tmp_path):
    from torch.cuda.green_contexts import GreenContext

    whole, device = current_context(), gpu_backend.device.index
    green = GreenContext.create(num_sms=multiprocessors, device_id=device)
    green.set_context()
    try:
        inside = current_context()
        case = make_case(gpu_backend, format, 6144, 2048, exact=True)
        for m in (1, 16, 64, 300, 1000):
            case.check_exact(integer_input(gpu_backend, m, 2048))
        assert torch.equal(case.layer.dequantize(torch.float32), case.stored.dequantize())
        assert current_context() == inside != whole
        if gpu_backend.backend == "sm90a":  # Its CTAs are persistent: one a multiprocessor here.
            x = integer_input(gpu_backend, 1000, 2048)
            with torch.profiler.profile() as profile:
                case.layer(x)
                torch.cuda.synchronize()
            profile.export_chrome_trace(str(trace := tmp_path / "trace.json"))
            events = json.loads(trace.read_text())["traceEvents"]
            (grid,) = (e["args"]["grid"] for e in events if "gemm_kernel" in e.get("name", ""))
            assert grid[0] <= multiprocessors
    finally:
        torch.cuda.synchronize()
        green.pop_context()
