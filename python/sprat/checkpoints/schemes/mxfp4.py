"""gpt-oss's MXFP4, in which only the stacks of experts are quantized."""

import torch

from sprat.checkpoints.schemes.base import CheckpointScheme, Decoded, SavedLayer
from sprat.checkpoints.schemes.settings import Settings
from sprat.formats.spec import CODES, SCALES
from sprat.formats.weight import QuantizedWeight

_BLOCK = 32


def scheme(settings: Settings) -> CheckpointScheme:
    settings.refuse_others("quant_method modules_to_not_convert dequantize")
    return CheckpointScheme(lambda name, parts: "blocks" in parts, _take_weight)


def _take_weight(layer: SavedLayer) -> Decoded:
    *rows, k = layer.shape
    if k % _BLOCK:
        raise ValueError(f"its {k} inputs are not whole blocks of {_BLOCK}")
    blocks = layer.take("blocks", [torch.uint8], [*rows, k // _BLOCK, _BLOCK // 2])
    scales = layer.take("scales", [torch.uint8], [*rows, k // _BLOCK])
    tensors = {CODES: blocks.flatten(-2), SCALES: scales}
    return Decoded(QuantizedWeight.from_tensors(tensors, layer.shape, "mxfp4a16"))
