"""The one writer, behind `sprat.save`, `save_pretrained` and the command."""

import contextlib
import inspect
import json
import os
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch

from sprat.checkpoints.folders import CONFIG_FILE, GENERATION_FILE, read_json, untagged
from sprat.checkpoints.publishing import publishing
from sprat.checkpoints.schemes.manifest import CONFIG_KEY, is_manifest, manifest_of
from sprat.formats.spec import ELEMENT, INPUT_KEYS, INPUT_ORDER, KEYS
from sprat.nn import choice, shards, swap
from sprat.nn.embedding import Embedding
from sprat.nn.experts import Experts
from sprat.nn.float_experts import FloatExperts
from sprat.nn.float_layers import float_weight, is_replaceable, is_replaceable_embedding
from sprat.nn.linear import Linear
from sprat.nn.matrix import MatrixLayer
from sprat.nn.packed import PackedLayer
from sprat.nn.rescaling import undo_rescaling
from sprat.nn.scaled_activation import ScaledActivation

SHARD_SIZE = "5GB"
_SAVED = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")


def save(model: Any, folder: str | os.PathLike[str], *, max_shard_size: Any = SHARD_SIZE) -> None:
    """Writes safetensors and JSON that `sprat.load` opens on any device.

    Other files in the folder, such as a tokenizer's, are kept. An earlier save there is replaced in
    one step, and any other model never. A model that would not open again is refused.
    """
    if not choice.is_transformers_model(model):
        raise TypeError(f"a {type(model).__name__} is no transformers model; save state_dict()")
    shards.refuse_saving(model)
    with publishing(Path(folder), earlier_save) as staging:
        write(model, staging, max_shard_size=max_shard_size)


def write(
    model: Any,
    folder: Path,
    state_dict: Any = None,
    *,
    notes: Any = None,
    elsewhere: tuple[str, ...] = (),
    **how: Any,
) -> None:
    """Through transformers' own writer. `notes` are more entries for the manifest.

    Tensors whose names start as one of `elsewhere` are checked, and left for the caller to write.
    """
    from transformers import PreTrainedModel

    blank = as_it_would_reopen(model)
    how |= {
        "state_dict": checked_tensors(model, blank, state_dict, elsewhere),
        "save_original_format": False,
    }
    setattr(blank.config, CONFIG_KEY, describe(model) | (notes or {}))
    blank._keys_to_ignore_on_save, blank.should_save_on_this_rank = None, lambda _: True
    if model.can_generate():  # Its own method refuses settings that published models have.
        model.generation_config.to_json_file(folder / GENERATION_FILE, True, ["compile_config"])
        blank.generation_config = types.SimpleNamespace(save_pretrained=lambda _: None)
    try:
        inspect.unwrap(PreTrainedModel.save_pretrained)(blank, folder, **how)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write the weights: {error}") from None


def describe(model: Any) -> dict[str, Any]:
    """In the oldest version that can hold the model, so that the most releases open it."""
    packed = modules_of(model, PackedLayer)
    needs_3 = any(
        layer._experts
        or isinstance(layer, Embedding)
        or layer._input_parts().keys() - {INPUT_ORDER}
        for layer in packed.values()
    )
    version = 3 if needs_3 else 2 if modules_of(model, ScaledActivation) else 1
    layers = {name: layer._options() for name, layer in packed.items()}
    manifest, kind = manifest_of(layers, version), type(model)
    base: Any = next(base for base in kind.__mro__ if base.__module__.startswith("transformers."))
    is_alike = base is not kind and base.forward is kind.forward
    return manifest | ({"base_architecture": base.__name__} if is_alike else {})


def earlier_save(folder: Path) -> list[Path]:
    weights = [path for pattern in _SAVED for path in folder.glob(pattern)]
    config = read_json(folder / CONFIG_FILE) if (folder / CONFIG_FILE).is_file() else {}
    others = config and [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    if (weights or others) and not is_manifest(config.get(CONFIG_KEY)):
        raise FileExistsError(f"{folder} holds a model that is not sprat's, which would be lost")
    return [*weights, *folder.glob(GENERATION_FILE)]


def modules_of(model: Any, kind: Any) -> dict[str, Any]:
    return {n: m for n, m in model.named_modules(remove_duplicate=False) if isinstance(m, kind)}


def as_it_would_reopen(model: Any) -> Any:
    """With no values, and with float layers."""
    from transformers.initialization import meta_device_safe_creation_ops

    def plain(entry: dict[str, Any]) -> Any:
        return untagged({key: value for key, value in entry.items() if key != CONFIG_KEY})

    try:
        config = model.config.from_dict(
            json.loads(model.config.to_json_string(), object_hook=plain)
        )
        with torch.device("meta"), meta_device_safe_creation_ops():
            blank = type(model)._from_config(config, dtype=model.dtype)
    except Exception as error:  # Whatever it is, loading would meet it too.
        raise ValueError(f"cannot save a model that its config cannot build: {error!r}") from error
    for name, module in modules_of(model, ScaledActivation).items():
        blank.set_submodule(name, ScaledActivation(module.activation, module.scales.to("meta")))
    return blank


def checked_tensors(
    model: Any, blank: Any, state: Any, elsewhere: tuple[str, ...] = ()
) -> dict[str, torch.Tensor]:
    layers, places = modules_of(model, PackedLayer), modules_of(blank, object)
    undo_rescaling(model)
    with contextlib.ExitStack() as hooks:
        for layer in set(layers.values()):
            hooks.enter_context(layer.register_state_dict_post_hook(_move_to_host))
        state = state or model.state_dict()
    tensors = {n: t.as_subclass(torch.Tensor) for n, t in state.items() if not n.endswith(ELEMENT)}
    has, wanted = ({n: list(t.shape) for n, t in s.items()} for s in (tensors, blank.state_dict()))
    replaced = modules_of(model, MatrixLayer) | modules_of(model, Experts)
    for name, layer in replaced.items():
        for key in check_place(name, layer, places.get(name, blank), "save"):
            del wanted[f"{name}.{key}"]
    for name, layer in layers.items():
        stack, parts = list(layer._shape[:-2]), layer._spec.parts()
        wanted |= {f"{name}.{key}": [*stack, *part.shape] for key, part in parts.items()}
        wanted |= {
            key: has[key] for key in has.keys() & {f"{name}.{k}" for k in ("bias", *INPUT_KEYS)}
        }
    for name in sorted(has.keys() | wanted.keys()):
        if (ours := has.get(name)) != (theirs := wanted.get(name)):
            raise ValueError(f"cannot save {name}: its shape is {ours}, but by the config {theirs}")
    for name in _tied_to_tables(layers, blank.all_tied_weights_keys):
        for key in KEYS:
            tensors.pop(f"{name}.{key}", None)
    swap.untie(blank, {places[name] for name in replaced})
    # transformers will tie some again. Whatever else shares memory is copied.
    distinct, storages, ties = {}, set(), blank.all_tied_weights_keys
    for name, tensor in tensors.items():
        if name.startswith(elsewhere):
            continue
        if tensor.is_meta:
            raise ValueError(f"cannot save {name}: it is on the meta device, and has no values")
        if name not in ties or not tensor.is_set_to(tensors[ties[name]]):
            storage = tensor.device, tensor.untyped_storage().data_ptr()
            distinct[name] = tensor.to("cpu", copy=storage in storages)
            storages.add(storage)
    return distinct


def _tied_to_tables(layers: dict[str, Any], ties: dict[str, str]) -> Iterator[str]:
    """The layers that loading will tie to a quantized embedding again."""
    for name, layer in layers.items():
        first = layers.get(ties.get(f"{name}.weight", "").removesuffix(".weight"))
        if isinstance(first, Embedding) and layer in first._sharers:
            yield name


def check_place(name: str, layer: Any, place: Any, verb: str) -> list[str]:
    """Returns the float layer's keys that the quantized one does without."""
    if isinstance(layer, Embedding):
        is_alike = is_replaceable_embedding(place) and place.weight.shape == layer._shape
        if not is_alike or layer._is_scaled != (type(place) is not torch.nn.Embedding):
            raise ValueError(f"cannot {verb} {name}: the model's config has no such embedding")
        return []
    if isinstance(layer, Linear):
        if not is_replaceable(place) or float_weight(place).shape != layer._shape:
            raise ValueError(f"cannot {verb} {name}: the model's config has no such linear layer")
        return []
    floats, held = FloatExperts.of(place), (layer._up, layer.down_proj)
    ours = layer._gating, [part._shape for part in held], [part.bias is None for part in held]
    if not floats or ours != (
        floats.gating,
        [weight.shape for weight in floats.weights],
        [bias is None for bias in floats.biases],
    ):
        raise ValueError(f"cannot {verb} {name}: the model's config has no such experts")
    return list(place.state_dict())


def _move_to_host(layer: PackedLayer, state: dict[str, torch.Tensor], prefix: str, _: Any) -> None:
    """A layer at a time, since a GPU may have no room for a second copy of the model."""
    if not layer._packed.is_meta:
        state |= {prefix + name: state[prefix + name].cpu() for name in layer._spec.parts()}
