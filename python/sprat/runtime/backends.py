"""The back ends that sprat knows of: their state on this machine, and forcing one."""

import contextlib
import functools
import platform
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from sprat.runtime.known_answers import wrong_answer
from sprat.runtime.libraries import file_fault, find_library, load_binding, share_hip_runtime

REFERENCE = "reference"


@dataclass(frozen=True)
class NativeBackend:
    name: str
    device_type: str
    package: str
    family: int | None = None  # The major compute capability that an add-on is for.
    amd_architectures: tuple[str, ...] = ()  # ROCm builds of torch call their devices "cuda" too.
    proven: bool = True  # Whether it has run on its hardware. If not, it is checked before use.
    slab_tokens: int = 0  # From this many, torch's GEMM on dequantized slabs is faster.

    def serves(self, device: torch.device) -> bool:
        """Whether it is for this kind of device, and this maker."""
        return device.type == self.device_type and (device.type == "cpu" or not _other_maker(self))


# Fastest first. Each library decides for itself which devices and weights it takes.
NATIVE_BACKENDS = {
    row.name: row
    for row in [
        NativeBackend("sm120a", "cuda", "libsprat-sm120a", family=12, proven=False),
        NativeBackend("sm100a", "cuda", "libsprat-sm100a", family=10, proven=False),
        NativeBackend("sm90a", "cuda", "libsprat-sm90a", family=9),
        NativeBackend("cuda", "cuda", "the CUDA variant of libsprat", slab_tokens=512),
        NativeBackend(
            "rocm",
            "cuda",
            "the rocm variant of libsprat",
            amd_architectures=("gfx90a", "gfx942", "gfx950"),
            proven=False,
            slab_tokens=512,
        ),
        NativeBackend("cpu", "cpu", "libsprat", proven=platform.machine() != "aarch64"),
    ]
}


def backend_names() -> list[str]:
    return [*NATIVE_BACKENDS, REFERENCE]


@dataclass(frozen=True)
class BackendStatus:
    """`detail` names the code that runs if the back end is usable, and otherwise says why not."""

    name: str
    usable: bool
    detail: str

    def __str__(self) -> str:
        return f"{self.name}: {'usable' if self.usable else 'not usable'} ({self.detail})"


def backends() -> list[BackendStatus]:
    """Each back end, fastest first: whether any device here can use it, and why not."""
    return [_status_anywhere(name) for name in backend_names()]


class _Forcing(threading.local):
    def __init__(self) -> None:
        # Not a class attribute, which older compilers read in place of this thread's value.
        self.backend = ""


# Not a ContextVar, which torch.compile cannot read.
forcing = _Forcing()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's sprat layers on one back end. A layer that cannot run on it raises."""
    if name not in backend_names():
        raise ValueError(
            f"unknown back end {name!r}; the back ends are {', '.join(backend_names())}"
        )
    status = _status_anywhere(name)
    if not status.usable:
        raise RuntimeError(f"cannot use the {name} back end: {status.detail}")
    previous, forcing.backend = forcing.backend, name
    try:
        yield
    finally:
        forcing.backend = previous


# Why each unproven back end failed its check on a device; empty if it passed.
_verdicts: dict[tuple[str, torch.device], str] = {}
_checking = threading.Lock()


def check_before_use(name: str, device: torch.device) -> str:
    """Sets an unproven back end aside if it fails a known-answer check, and then says why."""
    if NATIVE_BACKENDS[name].proven:
        return ""
    with _checking:
        if (name, device) not in _verdicts:
            fault = wrong_answer(name, device)
            _verdicts[name, device] = fault and f"it was set aside, because {fault}"
            if fault:
                message = f"sprat: the {name} back end is set aside on {device}, because {fault}"
                warnings.warn(f"{message}. Please report this.", RuntimeWarning, stacklevel=1)
    return _verdicts[name, device]


def status_on(name: str, device: torch.device) -> BackendStatus:
    if verdict := _verdicts.get((name, device)):
        return BackendStatus(name, False, verdict)
    return _probe(name, device)


@functools.cache
def _probe(name: str, device: torch.device) -> BackendStatus:
    if name == REFERENCE:
        return BackendStatus(name, True, "plain PyTorch")
    row = NATIVE_BACKENDS[name]
    if device.type != row.device_type:
        return BackendStatus(
            name, False, f"it runs on {row.device_type} devices, not {device.type}"
        )
    if device.type == "cuda" and (cause := _other_maker(row)):
        return BackendStatus(name, False, cause)
    if row.family:
        # Before looking for the library, so that no one is told to install what would not help.
        found = torch.cuda.get_device_capability(device)
        if found[0] != row.family:
            cause = "it is for compute capability {}.x, not {}.{}".format(row.family, *found)
            return BackendStatus(name, False, cause)
        if find_library(name) is None:
            return BackendStatus(name, False, f"it would be faster here; install {row.package}")
    if failure := load_backend(name):
        return BackendStatus(name, False, failure)
    if row.amd_architectures:
        found_name = torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
        if found_name not in (built := torch.ops.sprat.architectures(name).split()):
            return BackendStatus(name, False, f"it is for {', '.join(built)}, not {found_name}")
    return BackendStatus(name, *torch.ops.sprat.probe(name, device.index or 0))


def _other_maker(row: NativeBackend) -> str:
    if row.amd_architectures and not torch.version.hip:
        return "no AMD GPU: this torch has no ROCm support"
    if torch.version.hip and not row.amd_architectures:
        return "it runs on NVIDIA GPUs, and this torch is for AMD's"
    return ""


def _status_anywhere(name: str) -> BackendStatus:
    if name == REFERENCE or NATIVE_BACKENDS[name].device_type == "cpu":
        return status_on(name, torch.device("cpu"))
    if cause := _other_maker(NATIVE_BACKENDS[name]):
        return BackendStatus(name, False, cause)
    # The current GPU goes first: probing another starts a context on it.
    gpus = range(torch.cuda.device_count())
    status = None
    for index in sorted(gpus, key=lambda index: index != torch.cuda.current_device()):
        status = status_on(name, torch.device("cuda", index))
        if status.usable:
            break
    if torch.version.hip:
        no_gpu = "no AMD GPU: torch sees none"
    else:
        no_gpu = (
            "torch sees no NVIDIA GPU" if torch.version.cuda else "this torch has no CUDA support"
        )
    return status or BackendStatus(name, False, load_backend(name) or no_gpu)


_loading = threading.Lock()


@functools.cache
def load_backend(name: str) -> str | None:
    """Returns why the library cannot be loaded, if it cannot."""
    with _loading:
        if cause := load_binding():
            return cause
    package = NATIVE_BACKENDS[name].package
    path = find_library(name)
    if path is None:
        return f"it is not installed; it comes with {package}"
    if NATIVE_BACKENDS[name].amd_architectures and (cause := share_hip_runtime()):
        return cause
    if cause := file_fault(path) or torch.ops.sprat.load(name, str(path)):
        return f"cannot load {path}: {cause}; reinstall {package}"
    return None
