"""Picks the scheme of a checkpoint from its settings."""

from collections.abc import Collection
from typing import Any

from sprat.checkpoints.schemes import (
    bitsandbytes,
    compressed_tensors,
    fp8,
    manifest,
    modelopt,
    mxfp4,
    qweight,
)
from sprat.checkpoints.schemes.base import CheckpointScheme
from sprat.checkpoints.schemes.settings import Settings

_METHODS = {
    "gptq": qweight.gptq,
    "awq": qweight.awq,
    "auto-round": qweight.auto_round,
    "compressed-tensors": compressed_tensors.scheme,
    "mxfp4": mxfp4.scheme,
    "fp8": fp8.scheme,
    "modelopt": modelopt.scheme,
    "bitsandbytes": bitsandbytes.scheme,
}
# The first writers named no method. These keys give theirs away.
_IMPLIED = {
    "quantization": "modelopt",
    "quant_algo": "modelopt",
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "config_groups": "compressed-tensors",
    "sparsity_config": "compressed-tensors",
    "zero_point": "awq",
}


def scheme_of(entries: Collection[Any]) -> CheckpointScheme:
    """From the settings in config.json, and then those in any other files."""
    if own := next(filter(manifest.is_manifest, entries), None):
        return manifest.scheme(own)
    settings = Settings(*entries)
    implied = next((method for key, method in _IMPLIED.items() if key in settings), "gptq")
    method = settings.word("quant_method", implied).replace("_", "-").removeprefix("intel/")
    method = method.removeprefix("gpt-oss-").removesuffix("-fp4")  # vLLM renames them so.
    settings["quant_method"] = method
    return _METHODS[settings.one_of("quant_method", " ".join(_METHODS))](settings)
