"""Humming's layers, as a peer."""

import importlib.metadata
import importlib.util
from typing import Any

import torch

from sprat.cli.bench.setting import Setting

_FP8 = {"dtype": "float8e4m3"}
_FP8_BLOCKS = _FP8 | {"group_size_n": 128, "scale_dtype": "float32"}
# Each format's weight and input, less their groups.
_CONFIGS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    **{f"w{bits}a16": ({"dtype": f"uint{bits}"}, {}) for bits in (2, 3, 4)},
    "mxfp4a16": ({"dtype": "float4e2m1", "scale_dtype": "float8e8m0"}, {}),
    "w4afp8": ({"dtype": "uint4"}, _FP8),
    "fp8-block": (_FP8_BLOCKS, _FP8 | {"group_size": 128}),
}


def humming_name(setting: Setting) -> str | None:
    """With its version, if it is installed and has this format."""
    has_format = setting.device.type == "cuda" and setting.scheme.format in _CONFIGS
    if not (has_format and importlib.util.find_spec("humming")):
        return None
    return f"Humming {importlib.metadata.version('humming-kernels')}"


def humming_layer(setting: Setting, weight: torch.Tensor) -> Any:
    """From an [n, k] weight, or an [experts, n, k] one."""
    from humming.layer import HummingLayer

    scheme, (*experts, n, k) = setting.scheme, weight.shape
    of_weight, of_input = _CONFIGS[scheme.format]
    groups = {"group_size": scheme.group_size or 0, "has_zero_point": scheme.zero_point}
    grouped = (
        {"num_experts": experts[0], "pad_n_to_multiple": 128, "pad_k_to_multiple": 128}
        if experts
        else {}
    )
    layer = HummingLayer(
        n, k, of_weight | groups, dict(of_input), torch_dtype=weight.dtype, **grouped
    )
    layer.to(setting.device).load_from_unquantized(weight)
    layer.transform()
    return layer
