"""The back ends that sprat knows of: their state on this machine, and forcing one."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from sprat.runtime.libraries import find_library, load_binding

REFERENCE = "reference"


@dataclass(frozen=True)
class NativeBackend:
    name: str
    device_type: str
    package: str
    capability: tuple[int, int] | None = None  # Of the only GPUs that an add-on is for.


# Fastest first. Each library decides for itself which devices and weights it takes.
NATIVE_BACKENDS = {
    row.name: row
    for row in [
        NativeBackend("sm90a", "cuda", "libsprat-sm90a", capability=(9, 0)),
        NativeBackend("cuda", "cuda", "the CUDA variant of libsprat"),
        NativeBackend("cpu", "cpu", "libsprat"),
    ]
}
ALL_BACKENDS = (*NATIVE_BACKENDS, REFERENCE)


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
    return [_status_anywhere(name) for name in ALL_BACKENDS]


class _Forcing(threading.local):
    def __init__(self) -> None:
        # Not a class attribute, which older compilers read in place of this thread's value.
        self.backend = ""


# Not a ContextVar, which torch.compile cannot read.
forcing = _Forcing()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's sprat layers on one back end. A layer that cannot run on it raises."""
    if name not in ALL_BACKENDS:
        raise ValueError(f"unknown back end {name!r}; the back ends are {', '.join(ALL_BACKENDS)}")
    status = _status_anywhere(name)
    if not status.usable:
        raise RuntimeError(f"cannot use the {name} back end: {status.detail}")
    previous, forcing.backend = forcing.backend, name
    try:
        yield
    finally:
        forcing.backend = previous


@functools.cache
def status_on(name: str, device: torch.device) -> BackendStatus:
    if name == REFERENCE:
        return BackendStatus(name, True, "plain PyTorch")
    row = NATIVE_BACKENDS[name]
    if device.type != row.device_type:
        return BackendStatus(
            name, False, f"it runs on {row.device_type} devices, not {device.type}"
        )
    if device.type == "cuda" and torch.version.hip:  # ROCm builds of torch say "cuda" too.
        return BackendStatus(name, False, "it runs on NVIDIA GPUs, and this torch is for AMD's")
    if row.capability:
        # Before looking for the library, so that no one is told to install what would not help.
        found = torch.cuda.get_device_capability(device)
        if found != row.capability:
            cause = "it is for compute capability {}.{}, not {}.{}".format(*row.capability, *found)
            return BackendStatus(name, False, cause)
        if find_library(name) is None:
            return BackendStatus(name, False, f"it would be faster here; install {row.package}")
    if failure := _load(name):
        return BackendStatus(name, False, failure)
    return BackendStatus(name, *torch.ops.sprat.probe(name, device.index or 0))


def _status_anywhere(name: str) -> BackendStatus:
    if name == REFERENCE or NATIVE_BACKENDS[name].device_type == "cpu":
        return status_on(name, torch.device("cpu"))
    # The current GPU goes first: probing another starts a context on it.
    gpus = range(torch.cuda.device_count())
    status = None
    for index in sorted(gpus, key=lambda index: index != torch.cuda.current_device()):
        status = status_on(name, torch.device("cuda", index))
        if status.usable:
            break
    no_gpu = "torch sees no NVIDIA GPU" if torch.version.cuda else "this torch has no CUDA support"
    return status or BackendStatus(name, False, _load(name) or no_gpu)


_loading = threading.Lock()


@functools.cache
def _load(name: str) -> str | None:
    """Returns why the library cannot be loaded, if it cannot."""
    with _loading:
        if cause := load_binding():
            return cause
    package = NATIVE_BACKENDS[name].package
    path = find_library(name)
    if path is None:
        return f"it is not installed; it comes with {package}"
    if cause := torch.ops.sprat.load(name, str(path)):
        return f"cannot load {path}: {cause}; reinstall {package}"
    return None
