"""What every checkpoint scheme takes and gives."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from sprat.formats.weight import QuantizedWeight

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class SavedLayer(NamedTuple):
    tensors: dict[str, torch.Tensor]  # By the last part of their names, and without the bias.
    shape: Any  # [N, K], or [E, N, K] for a stack of experts.
    names: Sequence[str]  # In the checkpoint, and then any others that its settings may use.
    classes: Sequence[str] = ("Linear", "Module")

    def take(self, part: str, dtypes: Collection[object], *shapes: Sequence[int]) -> torch.Tensor:
        """In the first of `shapes`, though it may have been saved in any of them."""
        if (tensor := self.tensors.pop(part, None)) is None:
            raise ValueError(f"the checkpoint lacks tensor {self.names[0]}.{part}")
        if tensor.dtype not in dtypes or tensor.shape not in map(tuple, shapes):
            wanted = f"{' or '.join(map(str, dtypes))} of shape {list(shapes[0])}"
            raise ValueError(f"{part} must be {wanted}, but is {tensor.dtype} {list(tensor.shape)}")
        return tensor.reshape(shapes[0])

    def discard(self, *parts: str) -> None:
        for part in parts:
            self.tensors.pop(part, None)


class Decoded(NamedTuple):
    weight: QuantizedWeight
    activation: str | None = None
    caveats: tuple[str, ...] = ()  # How it will run otherwise than its checkpoint says.
    in_float: bool = False  # Its format would round inputs that the checkpoint does not.


class CheckpointScheme(NamedTuple):
    is_quantized: Callable[[str, Collection[str]], bool]  # From a module's name and its parts.
    take_weight: Callable[[SavedLayer], Decoded]  # Takes each tensor that it knows the meaning of.
    layers: Collection[str] | None = None  # Only sprat's own checkpoints list them.

    def decode(self, layer: SavedLayer) -> Decoded:
        """The weight is checked, and `layer` is left as it is."""
        rest = layer._replace(tensors=dict(layer.tensors))
        try:
            decoded = self.take_weight(rest)
            if rest.tensors:
                raise ValueError(f"it has the unexpected tensor {min(rest.tensors)}")
            return decoded._replace(weight=decoded.weight.check())
        except ValueError as error:
            raise type(error)(f"layer {layer.names[0]}: {error}") from None
