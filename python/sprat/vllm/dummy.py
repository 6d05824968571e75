"""Random weights for `--load-format dummy`, which is how a model is timed without its files."""

from typing import Any

import torch

from sprat.checkpoints.schemes.manifest import is_manifest
from sprat.checkpoints.schemes.settings import Settings
from sprat.formats.regrouping import fitting_group_size
from sprat.formats.scheme import Scheme


def random_weight(like: torch.Tensor) -> torch.Tensor:
    """Uniform, so that every code is as likely: fewer would draw less power."""
    return like.new_empty(like.shape).uniform_(-0.014, 0.014)


def options_of(entries: list[Any]) -> dict[str, Any]:
    """`quantize`'s options for the first format that a checkpoint's settings name."""
    if is_manifest(entries[0]):
        first = entries[0]["schemes"][0]
        options = {key: first[key] for key in first.keys() - {"layers", "activation"}}
    else:
        options = _of_other_tool(Settings(*entries))
    return options | {"prune": "magnitude" if options["format"].endswith("2:4") else None}


def _of_other_tool(settings: Settings) -> dict[str, Any]:
    method = settings.word("quant_method")
    if method == "bitsandbytes":
        return {"format": "nf4", "element": settings.word("bnb_4bit_quant_type", "fp4")}
    if method == "fp8":
        return {"format": "fp8-block" if "weight_block_size" in settings else "fp8"}
    if algorithm := Settings(settings, settings.section("quantization")).word("quant_algo"):
        return {"format": {"nvfp4": "nvfp4", "w4a16_nvfp4": "nvfp4a16"}.get(algorithm, "fp8")}
    groups = [*map(Settings, settings.get("config_groups", {}).values())]
    sparse = "-2:4" if "24" in settings.section("sparsity_config").word("format") else ""
    if sparse and not groups:
        return {"format": "w16a16-2:4"}
    weights = groups[0].section("weights") if groups else settings
    inputs = groups[0].section("input_activations") if groups else Settings()
    bits, size = weights.get("num_bits", weights.get("bits", 4)), weights.get("group_size", -1)
    if weights.word("type") == "float":
        return _of_floats(bits, size, "block_structure" in weights, bool(inputs), sparse)
    if inputs.word("type") == "int" and size < 0:
        return {"format": f"w{bits}a{inputs.get('num_bits', 8)}{sparse}", "group_size": None}
    is_symmetric = weights.get("symmetric", weights.get("sym", not weights.get("zero_point")))
    has_fp8_inputs = inputs.word("type") == "float" and bits == 4 and is_symmetric and not sparse
    format = "w4afp8" if has_fp8_inputs else f"w{bits}a16{sparse}"
    size = fitting_group_size(Scheme.of(format), size) if size > 0 else None
    return {"format": format, "group_size": size, "zero_point": not is_symmetric}


def _of_floats(
    bits: int, size: int, in_blocks: bool, quantizes_inputs: bool, sparse: str
) -> dict[str, Any]:
    if family := {16: "nvfp4", 32: f"mxfp{bits}"}.get(size):
        return {"format": family if quantizes_inputs else f"{family}a16"}
    if not quantizes_inputs:
        return {"format": "fp8a16", "group_size": 128 if in_blocks else None}
    return {"format": "fp8-block" if in_blocks else f"fp8{sparse}"}
