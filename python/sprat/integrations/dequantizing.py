"""Gives a transformers model its float layers back."""

from typing import Any

import torch
from torch import nn

from sprat.integrations.save import as_it_would_reopen, check_place
from sprat.nn import choice, merging, shards, swap
from sprat.nn.experts import Experts
from sprat.nn.float_experts import float_experts
from sprat.nn.float_layers import is_transposed
from sprat.nn.matrix import MatrixLayer
from sprat.nn.scaled_activation import ScaledActivation


def dequantize(model: Any, dtype: torch.dtype | None) -> None:
    """The float layers are of the classes that its config builds."""
    shards.refuse_saving(model)
    blank, found = as_it_would_reopen(model), {}
    for layer, names in choice.names_of_modules(model).items():
        if isinstance(layer, ScaledActivation) or getattr(layer, "_activation", None):
            raise ValueError(f"cannot dequantize {names[0]}: no float model has its activation")
        if isinstance(layer, MatrixLayer | Experts):
            place = dict(blank.named_modules(remove_duplicate=False)).get(
                _unwrapped(names[0]), blank
            )
            check_place(names[0], layer, place, "dequantize")
            found[names[0]] = names, place
    if dtype is not None:
        nn.Module.to(model, dtype)
    weights: dict[Any, nn.Parameter] = {}  # Of the layers that are tied.
    for name, (names, place) in found.items():
        layer = model.get_submodule(name)
        if isinstance(layer, Experts):
            _fill_experts(place, layer)
        else:
            _fill_matrix(place, layer, weights)
        swap.restore(model, names, place)
    merging.forget_stale_merges(model)
    _tie_as_declared(model, blank)


def _unwrapped(name: str) -> str:
    return name.replace(".base_layer", "")  # PEFT's


def _fill_matrix(place: Any, layer: Any, weights: dict[Any, nn.Parameter]) -> None:
    if (weight := weights.pop(layer, None)) is None:
        values = layer.dequantize()
        weight = nn.Parameter(values.T.contiguous() if is_transposed(place) else values)
        weights |= dict.fromkeys(set(layer._sharers) - {layer}, weight)
    place.weight = weight


def _fill_experts(place: Any, layer: Experts) -> None:
    floats, held = float_experts(place), layer._weights()
    rows: Any = (floats.up_rows.argsort(), slice(None))
    parts = zip(floats.names, (held.up, held.down), held.biases, rows, strict=True)
    for name, weight, bias, its_rows in parts:
        values = weight.select_outputs(its_rows).dequantize(layer.down_proj._dtype)
        setattr(place, name, nn.Parameter(floats.oriented(values).contiguous()))
        if bias is not None:
            setattr(place, f"{name}_bias", nn.Parameter(bias.detach()[:, its_rows]))


def _tie_as_declared(model: Any, blank: Any) -> None:
    """Those ties that hold again."""
    tensors = model.state_dict(keep_vars=True)
    declared = blank.all_tied_weights_keys.items()
    held = {a: b for a, b in declared if a in tensors and tensors[a] is tensors.get(b)}
    if held.keys() - model.all_tied_weights_keys.keys():
        model._tied_weights_keys, model.all_tied_weights_keys = dict(held), held
