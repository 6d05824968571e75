"""Opens a quantized checkpoint, sprat's or another tool's, as a transformers model."""

import ctypes
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sprat.checkpoints.folders import CONFIG_FILE, GENERATION_FILE, local_folder, read_json
from sprat.checkpoints.manifest import ManifestReader, record
from sprat.checkpoints.methods import take_reader
from sprat.checkpoints.names import adopt_names, linear_layers
from sprat.checkpoints.reader import Reader
from sprat.checkpoints.skeleton import build_skeleton
from sprat.checkpoints.tensors import FLOATS, LayerTensors, Tensors, weight_files
from sprat.formats.stored import check_input_order
from sprat.nn import swap
from sprat.nn.linear import Linear

# Buffers that are now computed, and the scales of a quantized cache, which sprat keeps in float.
_NEEDLESS = [r"rotary_emb\.inv_freq$", r"position_ids$", r"\.[kv]_(scale|zero_point)$"]


def load(
    folder: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
    revision: str | None = None,
) -> Any:
    """Opens a folder or a Hub name as a transformers model in eval mode.

    It reads sprat's own checkpoints, GPTQ, AWQ and compressed-tensors, without requantizing and
    without building the float model. `dtype` is by default the saved one, and `revision` a branch
    or commit on the Hub. A checkpoint that is damaged, or that sprat cannot run, raises ValueError.
    """
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"dtype must be torch.float16, bfloat16 or float32, not {dtype!r}")
    path = local_folder(folder, revision)
    try:
        model, caveats = _load(path, torch.device(device), dtype)
    except (FileNotFoundError, ValueError) as error:
        kind = ValueError if isinstance(error, ValueError) else FileNotFoundError
        raise kind(f"cannot load {folder}: {error}") from None
    for caveat in sorted(caveats):
        warnings.warn(f"sprat: in {folder}, {caveat}", stacklevel=2)
    return model


def _load(folder: Path, device: torch.device, dtype: torch.dtype | None) -> tuple[Any, set[str]]:
    if not (folder / CONFIG_FILE).is_file():
        raise FileNotFoundError(f"it has no {CONFIG_FILE}")
    config = read_json(folder / CONFIG_FILE)
    reader = take_reader(config, folder)
    tensors = Tensors(weight_files(folder))
    model = build_skeleton(config, dtype, tensors)
    adopt_names(model, tensors)
    layers = linear_layers(model, tensors)
    _check_fit(model, tensors, reader, layers)
    caveats = set()
    for layer in layers:
        caveats.add(_fill_layer(model, layer, reader, device))
        _release_freed_memory()
    _fill_floats(model, tensors, device)
    _check_nothing_is_left(model, tensors)
    if model.can_generate() and (folder / GENERATION_FILE).is_file():
        settings = read_json(folder / GENERATION_FILE)
        try:
            model.generation_config = type(model.generation_config).from_dict(settings)
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"{GENERATION_FILE} is malformed: {error}") from None
    record(model)
    return model.to(device).eval(), {caveat for caveat in caveats if caveat}


def _check_fit(model: Any, tensors: Tensors, reader: Reader, layers: list[LayerTensors]) -> None:
    """For what would otherwise be reported as some missing tensor."""
    if isinstance(reader, ManifestReader):
        unknown = reader.layers.keys() - {layer.saved_name for layer in layers}
        if unknown:
            name = min(map(str, unknown))
            raise ValueError(f"layer {name} is quantized, but the model has no such linear layer")
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    for name in tensors.entries:
        if re.search(r"\.experts\.\d+\.", name) and name.rpartition(".")[0] not in modules:
            raise ValueError(
                f"it holds each expert apart, as in {name}. transformers holds a layer's experts "
                "as one float tensor, which sprat's kernels cannot run"
            )


def _fill_layer(
    model: Any, layer: LayerTensors, reader: Reader, device: torch.device
) -> str | None:
    """One at a time, so that the stored and the packed weights are never both held whole."""
    try:
        saved = reader.read(layer)
        if saved is None:
            return None
        stored, order = saved.stored.to(device), saved.input_order
        stored.validate()
        if order is not None:
            order = check_input_order(order, stored.spec).to(device)
        original, bias = model.get_submodule(layer.name), None
        dtype = original.weight.dtype
        if original.bias is not None or layer.has("bias"):
            bias = layer.read("bias", FLOATS, [layer.out_features]).to(device, dtype)
            if original.bias is None and not bias.any():  # AutoGPTQ gave every layer one.
                bias = None
    except ValueError as error:
        raise ValueError(f"layer {layer.name}: {error}") from None
    swap.replace(model, [layer.name], Linear(stored, bias, dtype, saved.activation, order))
    return saved.caveat


def _release_freed_memory() -> None:
    """glibc would keep the holes that temporaries leave between the weights."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _fill_floats(model: Any, tensors: Tensors, device: torch.device) -> None:
    """Tied tensors stay one object, unless the checkpoint has a copy for each name."""
    ties: dict[torch.Tensor, list[str]] = {}
    for named in (model.named_parameters, model.named_buffers):
        for name, tensor in named(remove_duplicate=False):
            if tensor.is_meta:
                ties.setdefault(tensor, []).append(name)
    loaded: dict[str, torch.Tensor] = {}
    for slot, names in ties.items():
        present = next((name for name in names if name in tensors.entries), names[0])
        for name in names:
            source = name if name in tensors.entries else present
            key = tensors.entry(source).key
            if key not in loaded:
                loaded[key] = _read_like(slot, source, tensors, model, device)
            tensors.pass_over(name)
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, loaded[key])


def _read_like(
    slot: torch.Tensor, name: str, tensors: Tensors, model: Any, device: torch.device
) -> torch.Tensor:
    tensor = tensors.read(name, FLOATS if slot.is_floating_point() else [slot.dtype], slot.shape)
    delicate = list(model._keep_in_fp32_modules_strict or [])
    if slot.dtype == torch.float16:
        delicate += model._keep_in_fp32_modules or []
    dtype = torch.float32 if any(f".{part}." in f".{name}." for part in delicate) else slot.dtype
    tensor = tensor.to(device, dtype)
    return nn.Parameter(tensor, slot.requires_grad) if isinstance(slot, nn.Parameter) else tensor


def _check_nothing_is_left(model: Any, tensors: Tensors) -> None:
    needless = [*_NEEDLESS, *(model._keys_to_ignore_on_load_unexpected or [])]
    computed = {name for name, _ in model.named_buffers()}
    left = [
        name
        for name in tensors.unused()
        if name not in computed and not any(re.search(pattern, name) for pattern in needless)
    ]
    if left:
        more = f" and {len(left) - 1} more" if len(left) > 1 else ""
        raise ValueError(f"the checkpoint has the unexpected tensor {left[0]}{more}")
