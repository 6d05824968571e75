"""Reads what `sprat.save` wrote."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sprat.checkpoints.manifest import (
    CONFIG_FILE,
    CONFIG_KEY,
    GENERATION_FILE,
    WEIGHTS_FILE,
    schemes_by_layer,
)
from sprat.checkpoints.skeleton import build_skeleton
from sprat.formats.elements import FLOAT_ELEMENTS
from sprat.nn.linear import Linear


def load(
    folder: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
) -> Any:
    """Opens a saved model as a transformers model in eval mode, by default in its saved dtype.

    The float model is never built. A damaged checkpoint raises ValueError.
    """
    import safetensors

    if dtype is not None and dtype not in FLOAT_ELEMENTS:
        raise TypeError(f"dtype must be torch.float16, bfloat16 or float32, not {dtype!r}")
    folder = Path(folder)
    for file in (CONFIG_FILE, WEIGHTS_FILE):
        if not (folder / file).is_file():
            raise FileNotFoundError(f"cannot load {folder}: it has no {file}")
    try:
        model = _quantized_skeleton(_read_json(folder / CONFIG_FILE), dtype)
        _fill(model, folder / WEIGHTS_FILE, torch.device(device))
        if model.can_generate() and (folder / GENERATION_FILE).is_file():
            settings = _read_json(folder / GENERATION_FILE)
            model.generation_config = type(model.generation_config).from_dict(settings)
    except safetensors.SafetensorError as error:
        raise ValueError(f"cannot load {folder}: {WEIGHTS_FILE} is damaged: {error}") from None
    except ValueError as error:
        raise ValueError(f"cannot load {folder}: {error}") from None
    return model.to(device).eval()


def _read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())  # From bytes, which allows a BOM.
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path.name} does not hold a JSON object")
    return document


def _quantized_skeleton(config: dict[str, Any], dtype: torch.dtype | None) -> Any:
    schemes = schemes_by_layer(config.pop(CONFIG_KEY, None))
    model = build_skeleton(config, dtype)
    for name, scheme in schemes.items():
        try:
            model.set_submodule(name, Linear.from_linear(model.get_submodule(name), **scheme))
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"layer {name}: {error}") from None
    return model


def _fill(model: nn.Module, path: Path, device: torch.device) -> None:
    """One module at a time, so that the stored and the packed weights are never both held whole."""
    import safetensors

    with safetensors.safe_open(path, framework="pt") as file:
        sources = {name: name for name in file.keys()}  # noqa: SIM118
        sources |= json.loads((file.metadata() or {}).get("aliases", "{}"))
        expected = model.state_dict(keep_vars=True)
        _check_names(set(expected), set(sources))

        by_module: dict[str, list[str]] = {}
        for name in expected:
            by_module.setdefault(name.rpartition(".")[0], []).append(name)
        parameters: dict[str, nn.Parameter] = {}

        def read(name: str) -> torch.Tensor:
            source, slot = sources[name], expected[name]
            # Always a copy: the file is mapped, and may be overwritten while the model lives.
            if not isinstance(slot, nn.Parameter):
                return file.get_tensor(source).to(device, copy=True)  # type: ignore[no-any-return]
            if source not in parameters:  # Tied parameters become one object again.
                tensor = file.get_tensor(source).to(device, slot.dtype, copy=True)
                parameters[source] = nn.Parameter(tensor, slot.requires_grad)
            return parameters[source]

        for prefix, names in by_module.items():
            state = {name.rpartition(".")[2]: read(name) for name in names}
            try:
                model.get_submodule(prefix).load_state_dict(state, strict=False, assign=True)
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise ValueError(f"layer {prefix}: {error}") from None


def _check_names(expected: set[str], found: set[str]) -> None:
    for names, fault in ((expected - found, "lacks"), (found - expected, "has the unexpected")):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise ValueError(f"{WEIGHTS_FILE} {fault} tensor {min(names)}{more}")
