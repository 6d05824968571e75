"""What every checkpoint scheme takes and gives."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, Self

import torch

from sprat.formats.scheme import Scheme
from sprat.formats.spec import CODES, WeightSpec
from sprat.formats.weight import QuantizedWeight

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# The last part of a tensor's name. bitsandbytes' have dots in them.
PART = r"weight\.(?:absmax|quant_map|nested_\w+|quant_state\.\w+)|[^.]*"
_KEY = re.compile(rf"(?:(.*?)\.)??({PART})", re.DOTALL)


def split_key(key: str) -> tuple[str, str]:
    """A tensor's module and part."""
    found: Any = _KEY.fullmatch(key)
    return found[1] or "", found[2]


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

    def take_spread(self, part: str, groups: int = 1, dtypes: Any = FLOATS) -> torch.Tensor:
        """[N, groups], from a number for each group or one for the whole weight."""
        n = self.shape[0]
        if groups == 1 and part in self.tensors and self.tensors[part].numel() == 1:
            return self.take(part, dtypes, [1, 1], [1], []).repeat(n, 1)
        return self.take(part, dtypes, [n, groups], *[[n]] * (groups == 1))

    def name_of(self, *parts: str) -> str:
        """The one that it has, of the names that writers give a part."""
        return next(filter(self.tensors.__contains__, parts), parts[0])

    def discard(self, *parts: str) -> None:
        for part in parts:
            self.tensors.pop(part, None)


class Decoded(NamedTuple):
    weight: QuantizedWeight
    activation: str | None = None
    caveats: tuple[str, ...] = ()  # How it will run otherwise than its checkpoint says.

    @classmethod
    def of(cls, layer: SavedLayer, scheme: Scheme, codes: torch.Tensor, parts: Any) -> Self:
        spec = WeightSpec.of(scheme, *layer.shape)
        codes = codes.view(torch.uint8).reshape(spec.parts()[CODES].shape)
        return cls(QuantizedWeight(spec, parts | {CODES: codes}))

    def with_caveats(self, more: Iterable[str]) -> Self:
        return self._replace(caveats=(*self.caveats, *more))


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
