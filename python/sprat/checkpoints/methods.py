"""Picks the reader for a checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sprat.checkpoints.folders import CONFIG_FILE, read_json
from sprat.checkpoints.foreign.awq import AwqReader
from sprat.checkpoints.foreign.compressed_tensors import CompressedTensorsReader
from sprat.checkpoints.foreign.gptq import GptqReader
from sprat.checkpoints.foreign.settings import Settings
from sprat.checkpoints.manifest import CONFIG_KEY, METHOD, ManifestReader
from sprat.checkpoints.reader import Reader

_FOREIGN: dict[str, Callable[[Settings], Reader]] = {
    "gptq": GptqReader,
    "awq": AwqReader,
    "compressed-tensors": CompressedTensorsReader,
}
_SIDE_FILES = ("quantize_config.json", "quantization_config.json", "quant_config.json")


def take_reader(config: dict[str, Any], folder: Path) -> Reader:
    """Removes the quantization settings from `config`, which then describes the float model."""
    owners = [owner for owner in (config, config.get("text_config")) if isinstance(owner, dict)]
    found = [owner.pop(key, None) for owner in owners for key in (CONFIG_KEY, "compression_config")]
    if isinstance(found[0], dict) and found[0].get("quant_method") == METHOD:
        return ManifestReader(found[0])
    sources = [Settings(entry, CONFIG_FILE) for entry in found if entry is not None]
    paths = (folder / name for name in _SIDE_FILES)
    sources += [Settings(read_json(path), path.name) for path in paths if path.is_file()]
    if not sources:
        raise ValueError(f"{CONFIG_FILE} has no {CONFIG_KEY}, so this is not a quantized model")
    settings = Settings.merged(sources)
    method = settings.word("quant_method", _implied_method(settings)).replace("_", "-")
    if method not in _FOREIGN:
        raise ValueError(
            f"sprat cannot read quant_method {method!r}, only {', '.join(_FOREIGN)} and its own"
        )
    return _FOREIGN[method](settings)


def _implied_method(settings: Settings) -> str:
    """The first writers did not name themselves."""
    if "config_groups" in settings or "sparsity_config" in settings:
        return "compressed-tensors"
    return "awq" if "zero_point" in settings else "gptq"
