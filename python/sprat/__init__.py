"""Low-bit linear layers for PyTorch. What this module exports is the whole public API."""

from typing import TYPE_CHECKING, Any

from sprat import ops
from sprat.formats.table import formats
from sprat.formats.weight import QuantizedWeight
from sprat.integrations.export import export
from sprat.integrations.load import load
from sprat.integrations.registration import register_plugins
from sprat.integrations.save import save
from sprat.nn.embedding import Embedding
from sprat.nn.experts import Experts
from sprat.nn.explaining import explain
from sprat.nn.linear import Linear
from sprat.nn.sharding import shard
from sprat.optimization import optimize
from sprat.quantization import quantize
from sprat.runtime.backends import backends, use_backend
from sprat.runtime.invariance import batch_invariant

if TYPE_CHECKING:
    from sprat.integrations.config import SpratConfig

__version__ = "0.2.0"

__all__ = [
    "Embedding",
    "Experts",
    "Linear",
    "QuantizedWeight",
    "SpratConfig",
    "backends",
    "batch_invariant",
    "explain",
    "export",
    "formats",
    "load",
    "ops",
    "optimize",
    "quantize",
    "save",
    "shard",
    "use_backend",
]


def __getattr__(name: str) -> Any:
    """SpratConfig derives from a class of transformers, which is slow to import."""
    if name != "SpratConfig":
        raise AttributeError(f"module 'sprat' has no attribute {name!r}")
    from sprat.integrations.config import SpratConfig

    return SpratConfig


register_plugins()
