"""How a checkpoint wants a layer's inputs quantized, and giving that to its weight."""

from dataclasses import replace
from typing import NamedTuple

import torch

from sprat.checkpoints.schemes.base import FLOATS, Decoded, SavedLayer
from sprat.formats.spec import INPUT_SCALE

_FIXED_SCALES = ("input_scale", "activation_scale", "input_global_scale")


class Inputs(NamedTuple):
    kind: str = ""  # Such as "int8" or "float4". Empty if they stay as they come.
    group_size: int = 0  # 0 if a token has one scale.
    is_fixed: bool = False  # The token's scale is in the checkpoint.
    is_symmetric: bool = True

    def are(self, kind: str, group_size: int = 0) -> bool:
        return (self.kind, self.group_size, self.is_symmetric) == (kind, group_size, True)


def with_inputs(decoded: Decoded, layer: SavedLayer, inputs: Inputs) -> Decoded:
    """The weight's format quantizes inputs just as asked, or else not at all."""
    weight, scheme = decoded.weight, decoded.weight.spec.scheme
    if inputs.is_fixed and scheme.has_token_scales:
        part = layer.name_of(*_FIXED_SCALES)
        scale = layer.take(part, FLOATS, [1], [], [1, 1]).float()
        scale = torch.reciprocal(scale) if part == "input_global_scale" else scale
        return Decoded(replace(weight, tensors=weight.tensors | {INPUT_SCALE: scale}))
    layer.discard(*_FIXED_SCALES)
    if inputs.kind and not (scheme.has_token_scales or scheme.input_block_scale):
        return Decoded(
            weight,
            caveats=(f"layers that were made for {inputs.kind} inputs run with 16-bit ones",),
        )
    return decoded
