"""Gives vLLM's own method a layer that sprat cannot run."""

from collections.abc import Sequence
from typing import Any

import torch

from sprat.checkpoints.schemes.experts import SavedExperts
from sprat.vllm import compat
from sprat.vllm.config import log
from sprat.vllm.experts_method import BIASES, WEIGHTS
from sprat.vllm.sources import Source

Arrival = tuple[Source, torch.Tensor, tuple[Any, ...]]  # With its marker and its shard's id.


def give_to_vllm(layer: Any, arrivals: Sequence[Arrival], cause: str) -> None:
    """Raises whatever vLLM does if it cannot either, and then leaves the layer as it was."""
    ours, parameters = layer.quant_method, dict(layer._parameters)
    if not isinstance(layer, compat.LinearBase) or not hasattr(ours, "config"):
        raise ValueError("it is built for float weights")
    try:
        del layer.weight
        layer.quant_method = ours.config.own.get_quant_method(layer, layer.prefix)
        is_v2 = type(layer.quant_method).__name__ in compat.WEIGHT_LOADER_V2_SUPPORTED
        loader = getattr(layer, "weight_loader_v2" if is_v2 else "", layer.weight_loader)
        with parameters["weight"].device:
            layer.quant_method.create_weights(layer, **ours.arguments, weight_loader=loader)
        for arrival in arrivals:
            _load(layer, *arrival)
    except Exception:
        layer.quant_method, layer._parameters = ours, parameters
        raise
    log.warning_once(
        "sprat leaves some layers to vLLM's %s: %s", type(layer.quant_method).__name__, cause
    )


def give_experts_to_vllm(layer: Any, saved: SavedExperts, cause: str) -> None:
    ours = layer.quant_method
    try:
        method = ours.config.own.get_quant_method(layer, layer.layer_name)
        layer._parameters.clear()
        _create_experts(layer, method)
        tensors = ((key.removeprefix(f"{saved.name}."), t) for key, t in saved.tensors.items())
        if not [*layer.load_weights(tensors)]:
            raise ValueError("it does not know their names")
    except Exception as error:  # vLLM refuses in many ways.
        causes = f"{cause}; nor can vLLM ({error!r})"
        raise ValueError(f"sprat cannot run {saved.name}: {causes}") from error
    log.warning_once("sprat leaves some experts to vLLM's %s: %s", type(method).__name__, cause)


def keep_experts_in_float(layer: Any) -> None:
    loaded = {
        name: layer._parameters.pop(name) for name in (*WEIGHTS, *BIASES) if hasattr(layer, name)
    }
    _create_experts(layer, compat.UnquantizedFusedMoEMethod(layer.moe_config))
    for name, values in loaded.items():
        getattr(layer, name).data.copy_(values)


def _create_experts(layer: Any, method: Any) -> None:
    ours, whole = layer.quant_method, {"intermediate_size_full": layer.moe_config.intermediate_size}
    with ours.device:
        method.create_weights(layer=layer, **ours.arguments | whole)
    layer.quant_method = method


def _load(layer: Any, source: Source, marker: torch.Tensor, shard_id: tuple[Any, ...]) -> None:
    if not source.name or len(marker) != source.outputs or (marker.flatten().diff() != 1).any():
        raise ValueError("the model rearranges it, or merges it with a float layer")
    for part, tensor in source.parts.items():
        if part != "g_idx" or hasattr(layer, part) or not tensor.equal(tensor.sort().values):
            parameter = getattr(layer, part)
            parameter.weight_loader(parameter, tensor, *shard_id)
