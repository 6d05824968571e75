"""AWQ in its GEMM layout, as AutoAWQ and auto-round write it."""

import torch

from sprat.checkpoints.foreign import integers
from sprat.checkpoints.foreign.settings import Settings
from sprat.checkpoints.reader import SavedLayer
from sprat.checkpoints.tensors import FLOATS, LayerTensors
from sprat.formats.bits import pack_bits

_BITS = 4
_SLAB_WORDS = 32


class AwqReader:
    def __init__(self, settings: Settings) -> None:
        for key in ("version", "format"):
            if (layout := settings.word(key, "gemm")) != "gemm":
                raise ValueError(f"sprat cannot read AWQ in the {layout!r} layout, only gemm")
        if (bits := settings.get("bits", int, _BITS)) != _BITS:
            raise ValueError(f"sprat reads AWQ of 4 bits, not {bits}")
        self._group_size = settings.get("group_size", int, 128)

    def read(self, layer: LayerTensors) -> SavedLayer | None:
        if not layer.has("qweight"):
            return None
        n, k = layer.out_features, layer.in_features
        width = integers.group_width(self._group_size, layer)
        groups, words = -(-k // width), integers.words_for(n, _BITS)
        scales = layer.read("scales", FLOATS, [groups, n])
        zeros = _by_channel(layer.read("qzeros", [torch.int32], [groups, words]))
        slabs = layer.read("qweight", [torch.int32], [k, words]).split(_SLAB_WORDS, 1)
        codes = torch.cat([pack_bits(_by_channel(slab), _BITS) for slab in slabs])
        return integers.integer_layer(layer, _BITS, width, codes[:n], scales.T, zeros[:n])


def _by_channel(words: torch.Tensor) -> torch.Tensor:
    """A word holds eight channels: the four even ones in its low half, and then the odd."""
    fields = integers.fields_of(words, _BITS, 8 * words.shape[1])
    return torch.unflatten(fields, 1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)
