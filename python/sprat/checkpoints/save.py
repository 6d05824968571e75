"""Writes a quantized transformers model."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sprat.checkpoints.folders import CONFIG_FILE, GENERATION_FILE, WEIGHTS_FILE
from sprat.checkpoints.manifest import CONFIG_KEY, describe
from sprat.checkpoints.publishing import publishing
from sprat.formats.elements import dtype_name
from sprat.nn.shares import Share, refuse_saving


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes safetensors and JSON that `sprat.load` opens on any device.

    Other files in the folder, such as a tokenizer's, are kept. If writing fails, an earlier save in
    the same folder is untouched.
    """
    import safetensors.torch
    import transformers

    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"save takes a transformers model, not {type(model).__name__}; for other modules, "
            "save state_dict() with safetensors"
        )
    if any(isinstance(module, Share) for module in model.modules()):
        refuse_saving()
    documents = {CONFIG_FILE: _config_of(model)}
    if model.can_generate():
        documents[GENERATION_FILE] = json.loads(model.generation_config.to_json_string())
    tensors, aliases = _distinct_tensors(model)

    folder = Path(folder).expanduser()
    with publishing(folder) as staging:
        for file, document in documents.items():
            (staging / file).write_text(json.dumps(document, indent=2, sort_keys=True) + "\n")
        metadata = {"format": "pt", "aliases": json.dumps(aliases)}
        try:
            safetensors.torch.save_file(tensors, staging / WEIGHTS_FILE, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {folder / WEIGHTS_FILE}: {error}") from None
        # safetensors may create its file for the owner alone.
        (staging / WEIGHTS_FILE).chmod((staging / CONFIG_FILE).stat().st_mode)


def _config_of(model: Any) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(model.config.to_json_string())
    config["architectures"] = [type(model).__name__]
    config["dtype"] = dtype_name(model.dtype)
    config[CONFIG_KEY] = describe(model)
    return config


def _distinct_tensors(model: nn.Module) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Tied tensors are written once, under their first name."""
    tensors, aliases = {}, {}
    first_names: dict[int, str] = {}
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if tensor.is_meta:
            raise ValueError(f"cannot save {name}: it is on the meta device, and has no values")
        first = first_names.setdefault(id(tensor), name)
        if first == name:
            tensors[name] = tensor.detach().cpu().contiguous()
        else:
            aliases[name] = first
    return tensors, aliases
