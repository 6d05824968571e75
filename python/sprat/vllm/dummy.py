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
    groups = [*map(Settings, settings.get("config_groups", {}).values())]
    sparse = "-2:4" if "24" in settings.section("sparsity_config").word("format") else ""
    if sparse and not groups:
        return {"format": "w16a16-2:4"}
    weights = groups[0].section("weights") if groups else settings
    inputs = groups[0].section("input_activations") if groups else Settings()
    bits, size = weights.get("num_bits", weights.get("bits", 4)), weights.get("group_size", -1)
    if weights.word("type") == "float":
        mx = f"mxfp{bits}{'' if inputs else 'a16'}"
        return {"format": {16: "nvfp4a16", 32: mx}.get(size, f"fp8{sparse}")}
    if inputs.word("type") == "int" and size < 0:
        return {"format": f"w{bits}a{inputs.get('num_bits', 8)}{sparse}", "group_size": None}
    format = f"w{bits}a16{sparse}"
    is_symmetric = weights.get("symmetric", weights.get("sym", not weights.get("zero_point")))
    size = fitting_group_size(Scheme.of(format), size) if size > 0 else None
    return {"format": format, "group_size": size, "zero_point": not is_symmetric}
