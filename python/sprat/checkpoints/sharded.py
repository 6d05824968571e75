"""Writes tensors as one safetensors file, or as several and their index."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from sprat.checkpoints.folders import weight_files
from sprat.checkpoints.opening import open_tensors

WEIGHTS_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_JOINED_BYTES = 1 << 27  # As much as is held in memory at once.


def write_shards(tensors: dict[str, torch.Tensor], folder: Path, max_shard_size: Any) -> None:
    from huggingface_hub import split_torch_state_dict_into_shards

    copies = {
        key: t.clone(memory_format=torch.contiguous_format)
        if t._is_view() or not t.is_contiguous()
        else t
        for key, t in tensors.items()
    }
    split = split_torch_state_dict_into_shards(copies, max_shard_size=max_shard_size)
    for name, keys in split.filename_to_tensors.items():
        write_file({key: copies[key] for key in keys}, folder / name)
    if split.is_sharded:
        write_index(split.tensor_to_filename, split.metadata["total_size"], folder)


def write_file(tensors: dict[str, torch.Tensor], path: Path) -> None:
    try:
        safetensors.torch.save_file(tensors, path, {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write the weights: {error}") from None


def write_index(files: Mapping[str, str], size: int, folder: Path) -> None:
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / _INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True))


def finish_file(unfinished: Path, path: Path) -> None:
    with unfinished.open("rb") as file:
        os.fsync(file.fileno())
    unfinished.replace(path)


def add_files(paths: Sequence[Path], folder: Path) -> None:
    """To the weights in `folder`. Small files are joined, and others are never read."""
    own = weight_files(folder)
    (folder / _INDEX_FILE).unlink(missing_ok=True)
    own = [path.rename(path.with_suffix(".own")) for path in own]
    groups: list[list[Path]] = []
    for path in (*own, *paths):
        if not groups or sum(p.stat().st_size for p in (*groups[-1], path)) > _JOINED_BYTES:
            groups.append([])
        groups[-1].append(path)
    files, size = dict[str, str](), 0
    for number, group in enumerate(groups, 1):
        name = f"model-{number:05}-of-{len(groups):05}.safetensors" if groups[1:] else WEIGHTS_FILE
        tensors = open_tensors(group)[0]
        files |= dict.fromkeys(tensors, name)
        size += sum(tensor.size_in_bytes for tensor in tensors.values())
        if group[1:]:
            write_file({key: tensor[...] for key, tensor in tensors.items()}, folder / name)
        else:
            try:
                os.link(group[0], folder / name)
            except OSError:  # There are no hard links here.
                shutil.copyfile(group[0], folder / name)
    for path in own:
        path.unlink()
    if groups[1:]:
        write_index(files, size, folder)
