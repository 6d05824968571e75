"""What a reader of one kind of checkpoint does."""

from typing import NamedTuple, Protocol

import torch

from sprat.checkpoints.tensors import LayerTensors
from sprat.formats.stored import StoredWeight


class SavedLayer(NamedTuple):
    stored: StoredWeight
    input_order: torch.Tensor | None = None
    activation: str | None = None
    caveat: str | None = None  # How it will run otherwise than its checkpoint says.


class Reader(Protocol):
    def read(self, layer: LayerTensors) -> SavedLayer | None:
        """None if the layer was left in float."""
