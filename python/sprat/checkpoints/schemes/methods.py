"""Picks the scheme of a checkpoint from its settings."""

from collections.abc import Collection
from typing import Any

from sprat.checkpoints.schemes import compressed_tensors, manifest, mxfp4, qweight
from sprat.checkpoints.schemes.base import CheckpointScheme
from sprat.checkpoints.schemes.settings import Settings

_METHODS = {
    "gptq": qweight.gptq,
    "awq": qweight.awq,
    "auto-round": qweight.auto_round,
    "compressed-tensors": compressed_tensors.scheme,
    "mxfp4": mxfp4.scheme,
}


def scheme_of(entries: Collection[Any]) -> CheckpointScheme:
    """From the settings in config.json, and then those in any other files."""
    if own := next(filter(manifest.is_manifest, entries), None):
        return manifest.scheme(own)
    settings = Settings(*entries)
    implied = "awq" if "zero_point" in settings else "gptq"  # The first writers named no method.
    if settings.keys() & {"config_groups", "sparsity_config"}:
        implied = "compressed-tensors"
    method = settings.word("quant_method", implied).replace("_", "-").removeprefix("intel/")
    method = method.removeprefix("gpt-oss-")  # vLLM renames it so.
    settings["quant_method"] = method
    return _METHODS[settings.one_of("quant_method", " ".join(_METHODS))](settings)
