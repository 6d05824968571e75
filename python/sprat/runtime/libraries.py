"""Finds sprat's shared libraries and loads the binding."""

import ctypes
import functools
import os
import re
import struct
from pathlib import Path

import torch

from sprat.runtime.shapes import experts_output, linear_output, quantized_output


def library_folders() -> list[Path]:
    """Never the working directory, unless SPRAT_BACKEND_PATH names it."""
    named = [Path(p).resolve() for p in os.environ.get("SPRAT_BACKEND_PATH", "").split(":") if p]
    package = Path(__file__).parents[1]
    folders = [*named, package / "lib"]
    if package.parent.name == "site-packages":
        # conda: PREFIX/lib/python3.x/site-packages/sprat finds PREFIX/lib/sprat.
        folders.append(package.parents[2] / "sprat")
    return folders


def find_library(name: str) -> Path | None:
    paths = (folder / f"libsprat_{name}.so" for folder in library_folders())
    return next((path for path in paths if path.is_file()), None)


def file_fault(path: Path) -> str:
    """dlopen maps a truncated library without complaint, then dies of SIGBUS on a missing page."""
    try:
        with path.open("rb") as file:
            if file.read(4) != b"\x7fELF":
                return ""  # The loader says so itself.
            segments_at, sections_at, step, segments, size, sections = struct.unpack(
                "=28x2Q6x4H", file.read(58)
            )
            ends = [sections_at + sections * size]
            # Tools that patch a library may append segments after its section headers.
            for index in range(segments):
                file.seek(segments_at + index * step)
                ends.append(sum(struct.unpack("=8xQ16xQ", file.read(40))))
            whole = max(ends) <= file.seek(0, os.SEEK_END)
    except (struct.error, ValueError):
        whole = False
    except OSError as error:
        return str(error)
    return "" if whole else "the file is truncated"


def share_hip_runtime() -> str | None:
    """Lets a back end bind to the HIP runtime that torch loaded, or returns why it cannot."""
    maps = Path("/proc/self/maps").read_bytes()
    loaded = re.search(rb"/.*/libamdhip64[^/\n]*$", maps, re.MULTILINE)
    if loaded is None:
        return "torch has not loaded a HIP runtime (libamdhip64)"
    try:
        ctypes.CDLL(os.fsdecode(loaded[0]), os.RTLD_NOLOAD | os.RTLD_GLOBAL)
    except OSError as error:
        return f"cannot reopen torch's HIP runtime: {error}"
    return None


@functools.cache
def load_binding() -> str | None:
    """Registers the native operators, or returns why that is not possible."""
    path = find_library("torch")
    if path is None:
        folders = ", ".join(map(str, library_folders()))
        return f"libsprat_torch.so is in none of {folders}; install the libsprat package"
    if cause := file_fault(path):
        return f"cannot load {path}: {cause}"
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        return f"cannot load {path}: {error.__cause__ or error}"
    # A Meta kernel serves tracing too, and unlike register_fake it does not import the compiler.
    torch.library.impl("sprat::linear", "Meta", linear_output)
    torch.library.impl("sprat::experts", "Meta", experts_output)
    torch.library.impl("sprat::quantize_activations", "Meta", quantized_output)
    return None
