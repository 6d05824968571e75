"""What the layouts of FP8 and NVFP4 share."""

from typing import Any

import torch

from sprat.checkpoints.schemes.base import FLOATS, Decoded, SavedLayer
from sprat.checkpoints.schemes.inputs import Inputs
from sprat.checkpoints.schemes.settings import Settings
from sprat.formats.regrouping import fitting_group_size, regrouped_columns
from sprat.formats.scheme import Scheme
from sprat.formats.spec import CHANNEL_SCALES, SCALES, WeightSpec

E4M3, NVFP4_BLOCK, FP8_BLOCK = torch.float8_e4m3fn, 16, 128
_SCALE_TYPES = (*FLOATS, torch.float8_e8m0fnu)


def block_of(settings: Settings, key: str) -> tuple[int, int]:
    """Its channels and its inputs."""
    block: Any = settings.get(key)
    block = [*map(int, block.split("x"))] if isinstance(block, str) else block
    is_pair = isinstance(block, list | tuple) and len(block) == 2
    if not (is_pair and all(type(size) is int and size > 0 for size in block)):
        raise ValueError(f"the setting {key} must be two positive whole numbers; got {block!r}")
    return block[0], block[1]


def fp8_by_channel(layer: SavedLayer, codes: torch.Tensor, part: str, inputs: Inputs) -> Decoded:
    """Or by tensor. `part` names the scales."""
    scales = {CHANNEL_SCALES: layer.take_spread(part).float()}
    return Decoded.of(layer, Scheme.of("fp8" if inputs.are("float8") else "fp8a16"), codes, scales)


def fp8_by_block(
    layer: SavedLayer, codes: torch.Tensor, part: str, block: tuple[int, int], inputs: Inputs
) -> Decoded:
    (n, k), (rows, width) = layer.shape, block
    scales = layer.take(part, _SCALE_TYPES, [-(-n // rows), -(-k // width)]).float()
    is_native = inputs.are("float8", FP8_BLOCK) and not inputs.is_fixed and width % FP8_BLOCK == 0
    format = "fp8-block" if is_native else "fp8a16"
    scheme = Scheme.of(format, group_size=fitting_group_size(Scheme.of(format), width))
    columns = regrouped_columns(WeightSpec.of(scheme, n, k), width)
    return Decoded.of(layer, scheme, codes, {SCALES: scales[torch.arange(n) // rows][:, columns]})


def nvfp4(layer: SavedLayer, part: str, overall: torch.Tensor, inputs: Inputs) -> Decoded:
    """`part` names the codes, and `overall` multiplies each channel."""
    n, k = layer.shape
    codes = layer.take(part, [torch.uint8], [n, -(-k // 2)])
    scales = layer.take("weight_scale", [E4M3], [n, -(-k // NVFP4_BLOCK)]).view(torch.uint8)
    scheme = Scheme.of("nvfp4" if inputs.are("float4", NVFP4_BLOCK) else "nvfp4a16")
    return Decoded.of(layer, scheme, codes, {SCALES: scales, CHANNEL_SCALES: overall})
