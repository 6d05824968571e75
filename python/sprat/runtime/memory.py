"""Giving freed host memory back to the system."""

import ctypes

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_FEWEST_WEIGHTS = 1 << 16


def release_temporaries(weights: int = _FEWEST_WEIGHTS) -> None:
    """glibc would keep the holes that they leave between a large layer's tensors."""
    if _malloc_trim and weights >= _FEWEST_WEIGHTS:
        _malloc_trim(0)
