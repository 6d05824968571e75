"""What each back end declares that it runs. The conformance cases are derived from this."""

import contextlib
import functools
import os
from dataclasses import dataclass, replace

import torch

import sprat
from sprat.formats.elements import Element
from sprat.runtime.backends import NATIVE_BACKENDS, NativeBackend
from support import as_fastest, multiplies_fp8

# These run the code of a back end whose hardware is missing. See tests/simulated.
EMULATED = [f"rocm_{name}_emulated" for name in ("gfx90a", "gfx942", "gfx950")]
MOCKS = ["sm100a_mock", "sm120a_mock"]
_SOURCE = "the SPRAT_SIMULATED option"
SIMULATED = {
    **{name: NativeBackend(name, "cuda", _SOURCE, proven=False) for name in MOCKS},
    **{name: NativeBackend(name, "cpu", _SOURCE, proven=False) for name in EMULATED},
}
TESTED = NATIVE_BACKENDS | SIMULATED
QEMU_CPU = os.environ.get("SPRAT_TEST_QEMU_CPU")  # See tests/aarch64.


def known(name):
    """A context in which sprat knows the back end."""
    return as_fastest(SIMULATED[name]) if name in SIMULATED else contextlib.nullcontext()


@functools.cache
def status_of(name):
    with known(name):
        return next(status for status in sprat.backends() if status.name == name)


@dataclass(frozen=True)
class Target:
    """A back end, forced, and an input type."""

    backend: str
    dtype: torch.dtype
    input_unit: float = 1  # What `integer_input` counts in.

    @property
    def device(self):
        return torch.empty(0, device=TESTED[self.backend].device_type).device

    @property
    def is_emulated(self):
        return self.backend in EMULATED

    @property
    def flushes_subnormals(self):
        """gfx90a's multipliers take them as zero."""
        if self.backend == "rocm":
            return "gfx90a" in torch.cuda.get_device_properties(self.device).gcnArchName
        return "gfx90a" in self.backend

    def size(self, usual, emulated):
        return emulated if self.is_emulated or QEMU_CPU else usual

    def runs(self, scheme):
        """By formats.json and the docs' table of back ends, and never by asking the library."""
        is_turing = status_of(self.backend).detail.endswith("code for 7.5")
        if is_turing and (scheme.is_sparse or self.dtype == torch.bfloat16):
            return False
        is_listed = self.backend.partition("_")[0] in scheme.variants[0].backends
        return is_listed and (self.dtype != torch.float32 or self.backend == "cpu")

    def suited_to(self, schemes):
        """Sums of FP8 blocks are exact only if the inputs' scales are powers of two."""
        by_block = any(scheme.input_block_scale == Element.FP32 for scheme in schemes)
        return replace(self, input_unit=7 / 8) if by_block else self

    def is_tested_on(self, scheme):
        """The source of gfx950 is that of gfx942, but for FP8."""
        is_repeat = self.backend == "rocm_gfx950_emulated" and not multiplies_fp8(scheme)
        return self.runs(scheme) and not is_repeat
