"""Runs the planners, which are plain C++, as they would run on an H100."""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sprat.formats.spec import WeightSpec

HERE = Path(__file__).parent
KERNELS = HERE.parents[1] / "kernels"
_FIELDS = """tokens split_k multicast clusters stream_k_tiles stages
tiles shared_bytes workspace window"""
_CANDIDATE = np.dtype([("estimate", "f8"), *((name, "i8") for name in _FIELDS.split())])
_MOST_CANDIDATES = 256


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        options = [
            "-std=c++20",
            "-O2",
            "-shared",
            "-fPIC",
            f"-I{KERNELS}",
            "-o",
            f"{folder}/plans.so",
        ]
        subprocess.run(["c++", HERE / "candidates.cpp", *options], check=True)
        return ctypes.CDLL(f"{folder}/plans.so")


def candidates(backend: str, spec: WeightSpec, m: int, costs: Sequence[float] | None = None) -> Any:
    """A record for each, in the order that a forced plan counts them from 1."""
    found, fields = np.empty(_MOST_CANDIDATES, _CANDIDATE), spec.fields()
    count = getattr(_library(), f"{backend}_candidates")(
        (ctypes.c_int64 * len(fields))(*fields),
        ctypes.c_int64(m),
        costs and (ctypes.c_double * len(costs))(*costs),
        ctypes.c_void_p(found.ctypes.data),
    )
    return found[:count]


def label_of(plan: Any) -> str:
    """Enough to tell a problem's candidates apart, if they launch differently."""
    return "/".join(str(plan[name]) for name in _FIELDS.split()[:6])
