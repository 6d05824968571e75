"""Low-bit linear layers for PyTorch. What this module exports is the whole public API."""

from sprat import ops
from sprat.checkpoints.load import load
from sprat.checkpoints.save import save
from sprat.formats.table import formats
from sprat.nn.linear import Linear, explain
from sprat.quantization import quantize
from sprat.runtime.backends import backends, use_backend

__version__ = "0.1.0"

__all__ = [
    "Linear",
    "backends",
    "explain",
    "formats",
    "load",
    "ops",
    "quantize",
    "save",
    "use_backend",
]
