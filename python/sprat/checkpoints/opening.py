"""Opens all of a checkpoint as it is at one instant, though someone may be saving over it."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch

from sprat.checkpoints.folders import CONFIG_FILE, GENERATION_FILE, read_json, weight_files
from sprat.checkpoints.schemes.manifest import CONFIG_KEY

SETTINGS_FILES = (
    "quant_config.json",
    "quantization_config.json",
    "quantize_config.json",
    "hf_quant_config.json",
)
# Mapped pages count as memory until their file is closed. Before 0.8, safetensors can only map.
_PREAD: Any = {} if re.match(r"0\.[5-7]\.", safetensors.__version__) else {"backend": "pread"}


class SavedTensor:
    """As much of a safetensors slice as transformers uses. `tensor[...]` reads it."""

    def __init__(self, file: Any, key: str) -> None:
        self._file, self._key, header = file, key, file.get_slice(key)
        self.get_dtype, self.get_shape = header.get_dtype, header.get_shape
        bits = int([*re.findall(r"\d+", self.get_dtype()), 8][0])  # As in F8_E4M3; BOOL has none.
        self.size_in_bytes = torch.Size(self.get_shape()).numel() * bits // 8

    def __getitem__(self, index: Any) -> Any:
        return self._file.get_tensor(self._key)[index].to(copy=not _PREAD)


class Checkpoint(NamedTuple):
    settings: list[Any]  # Of its quantization: those in its config, and then those beside it.
    tensors: dict[str, SavedTensor]
    aliases: dict[str, str]  # The first release's other names for tied tensors.
    config: Any = None  # Of the float model.
    generation: Any = None


def open_checkpoint(folder: Path) -> Checkpoint:
    while True:
        before, touched = identity_of(folder), folder.stat().st_mtime_ns
        try:
            config, path = read_json(folder / CONFIG_FILE), folder / GENERATION_FILE
            settings = take_settings(config, config.get("text_config")) + settings_beside(folder)
            generation = read_json(path) if path.is_file() else None
            found = Checkpoint(settings, *open_tensors(weight_files(folder)), config, generation)
            if identity_of(folder) == before:
                return found
        except (OSError, ValueError):
            if (identity_of(folder), folder.stat().st_mtime_ns) == (before, touched):
                raise


def open_tensors(paths: list[Path]) -> tuple[dict[str, SavedTensor], dict[str, str]]:
    """The files stay open, so a later save in their folder does not change what is read."""
    tensors: dict[str, SavedTensor] = {}
    aliases: dict[str, str] = {}
    for path in paths:
        try:
            file = safetensors.safe_open(path, "pt", **_PREAD)
            saved = json.loads((file.metadata() or {}).get("aliases", "{}"))
            aliases |= {name: str(first) for name, first in saved.items()}
        except (AttributeError, ValueError, safetensors.SafetensorError) as error:
            raise ValueError(f"{path.name} is damaged, or is not safetensors: {error}") from None
        if repeated := tensors.keys() & file.keys():
            raise ValueError(f"{min(repeated)} is both in {path.name} and in another file")
        tensors |= {key: SavedTensor(file, key) for key in file.keys()}  # noqa: SIM118
    return tensors, aliases


def identity_of(folder: Path) -> tuple[int, int] | None:
    """Every save changes it."""
    try:
        return (status := (folder / CONFIG_FILE).stat()).st_ino, status.st_mtime_ns
    except FileNotFoundError:
        return None


def take_settings(*configs: Any) -> list[Any]:
    """Removes them from the configs."""
    keys, owners = (CONFIG_KEY, "compression_config"), [c for c in configs if isinstance(c, dict)]
    entries = filter(None, [owner.pop(key, None) for owner in owners for key in keys])
    return [entry.to_dict() if hasattr(entry, "to_dict") else entry for entry in entries]


def settings_beside(folder: Path) -> list[Any]:
    return [read_json(folder / name) for name in SETTINGS_FILES if (folder / name).is_file()]
