"""Writes a model as compressed-tensors, for programs that have no sprat."""

import copy
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sprat.checkpoints.folders import GENERATION_FILE
from sprat.checkpoints.publishing import publishing
from sprat.checkpoints.schemes.compressing import compressed
from sprat.checkpoints.schemes.manifest import CONFIG_KEY
from sprat.checkpoints.sharded import write_shards
from sprat.formats.scheme import UnsupportedError
from sprat.formats.spec import ZEROS
from sprat.formats.weight import QuantizedWeight
from sprat.integrations.save import SHARD_SIZE, as_it_would_reopen, checked_tensors, modules_of
from sprat.nn import choice, shards
from sprat.nn.embedding import Embedding
from sprat.nn.experts import Experts
from sprat.nn.float_experts import float_experts
from sprat.nn.float_layers import is_transposed
from sprat.nn.matrix import MatrixLayer
from sprat.nn.scaled_activation import ScaledActivation

_EXPERTS = r"re:.*\.experts\.\d+\."  # transformers finds their group by a pattern that says so.


def export(model: Any, folder: str | os.PathLike[str], *, max_shard_size: Any = SHARD_SIZE) -> None:
    """Writes the very same weights as compressed-tensors. What that cannot hold is refused.

    The folder may hold other files, such as a tokenizer's, but no model.
    """
    if not choice.is_transformers_model(model):
        raise TypeError(f"a {type(model).__name__} is no transformers model")
    shards.refuse_saving(model)
    with publishing(Path(folder), _no_model) as staging:
        write_exported(model, staging, max_shard_size)


def _no_model(folder: Path) -> list[Path]:
    if any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
        raise FileExistsError(f"{folder} holds a model, which would be lost")
    return []


def write_exported(model: Any, folder: Path, max_shard_size: Any) -> None:
    blank = as_it_would_reopen(model)
    config, ties = copy.deepcopy(blank.config), dict(blank.all_tied_weights_keys)
    if not (quantized := modules_of(model, MatrixLayer | Experts)):
        raise ValueError("the model has no quantized layer")
    _check_layers(model, blank, quantized)
    floats = {
        key: tensor
        for key, tensor in checked_tensors(model, blank, None).items()
        if not any(key.startswith(f"{name}.") and key != f"{name}.bias" for name in quantized)
    }
    layers = {name: layer for name, layer in quantized.items() if not _goes_as_float(layer)}
    for name in quantized.keys() - layers.keys():
        first = quantized.get(ties.get(f"{name}.weight", "").removesuffix(".weight"))
        if first not in quantized[name]._sharers:
            floats[f"{name}.weight"] = quantized[name].dequantize().cpu()
    groups: dict[str, list[str]] = {}  # The targets of each, by its settings.
    tensors = _as_published(blank, floats)
    taken = {key.removesuffix(".weight") for key in tensors}
    for name, layer in layers.items():
        for module, weight in _published_weights(blank, name, layer):
            if module in taken:
                raise UnsupportedError(f"cannot export {name}: it is only a part of {module}")
            taken.add(module)
            try:
                parts, group = compressed(weight, model.dtype, not isinstance(layer, Experts))
            except UnsupportedError as error:
                raise UnsupportedError(f"cannot export {name}: {error}") from None
            tensors |= {f"{module}.{part}": tensor for part, tensor in parts.items()}
            targets = [_EXPERTS] if isinstance(layer, Experts) else [name, module]
            groups.setdefault(json.dumps(group), []).extend(targets)
    if sum(_EXPERTS in targets for targets in groups.values()) > 1:
        raise UnsupportedError("cannot export experts that differ in format or in group size")
    if any(key.removesuffix(".weight") in layers for tie in ties.items() for key in tie):
        _untie(config, ties, layers)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    if groups:
        setattr(config, CONFIG_KEY, _settings(groups, model))
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / GENERATION_FILE, True, ["compile_config"])
    write_shards(tensors, folder, max_shard_size)


def _goes_as_float(layer: Any) -> bool:
    """Few programs read quantized embeddings."""
    if isinstance(layer, Experts):
        return False
    is_table = any(isinstance(sharer, Embedding) for sharer in layer._sharers)
    return is_table or layer._spec.scheme.element.bits == 16


def _check_layers(model: Any, blank: Any, layers: dict[str, Any]) -> None:
    for name in modules_of(model, ScaledActivation):
        raise UnsupportedError(f"cannot export {name}: compressed-tensors has no such scales")
    for name, layer in layers.items():
        if getattr(layer, "_activation", None):
            raise UnsupportedError(f"cannot export {name}: it applies {layer._activation}")
        if is_transposed(dict(blank.named_modules()).get(name, blank)):
            raise UnsupportedError(f"cannot export {name}: compressed-tensors has no Conv1D")
    if any(ZEROS in e.down_proj._spec.parts() for e in modules_of(model, Experts).values()):
        warnings.warn(
            "sprat: transformers reads no zero points of experts, so theirs are folded into 8-bit "
            "codes. Quantize with zero_point=False for a smaller export",
            stacklevel=1,
        )


def _as_published(blank: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """In the names and layouts that other programs know."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(blank, tensors))


def _published_weights(blank: Any, name: str, layer: Any) -> Iterator[tuple[str, QuantizedWeight]]:
    """Row numbers go through transformers' conversion, and show where it sends each row."""
    if isinstance(layer, Experts):
        floats, held = float_experts(blank.get_submodule(name)), layer._weights()
        if floats.is_transposed or held.up_bias is not None:
            raise UnsupportedError(f"cannot export {name}: it has no form with a module an expert")
        weights = dict(
            zip(
                floats.names,
                (held.up.select_outputs(floats.up_rows.argsort()), held.down),
                strict=True,
            )
        )
    else:
        weights = {"weight": layer.quantized_weight()}
    for part, weight in weights.items():
        each, rows = (
            weight.to("cpu").unbind() if weight.experts else [weight.to("cpu")],
            weight.shape[-2],
        )
        numbers = (
            torch.arange(len(each) * rows).view(*weight.shape[:-1], 1).expand(*weight.shape[:-1], 2)
        )
        for key, sent in _as_published(blank, {f"{name}.{part}": numbers}).items():
            if not key.endswith(".weight") or sent.shape[1:] != (2,):
                raise UnsupportedError(
                    f"cannot export {name}: it is not published as linear layers"
                )
            yield (
                key.removesuffix(".weight"),
                each[int(sent[0, 0]) // rows].select_outputs(sent[:, 0] % rows),
            )


def _untie(config: Any, ties: dict[str, str], layers: dict[str, Any]) -> None:
    """One flag stands for all of a model's ties."""
    if kept := [target for target in ties if target.removesuffix(".weight") not in layers]:
        raise UnsupportedError(f"cannot export {kept[0]}: it is tied, and a quantized layer is too")
    config.tie_word_embeddings = config.get_text_config(decoder=True).tie_word_embeddings = False


def _settings(groups: dict[str, list[str]], model: Any) -> dict[str, Any]:
    entries = [
        json.loads(group) | {"targets": [*dict.fromkeys(its)]} for group, its in groups.items()
    ]
    if len(entries) == 1:  # Some readers know only this target.
        entries[0]["targets"] = ["Linear"]
    layouts = {entry["format"] for entry in entries}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": entry for number, entry in enumerate(entries)},
        "ignore": _float_layers(model),
    }


def _float_layers(model: Any) -> list[str]:
    """Routers are linear layers to other programs."""
    routers = set(choice.sensitive_layers(model))
    return [
        name
        for name, module in model.named_modules()
        if (
            _goes_as_float(module)
            if isinstance(module, MatrixLayer)
            else isinstance(module, nn.Linear) or module in routers
        )
    ]
