"""Stands between vLLM's loader and a model's `load_weights`."""

import copy
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sprat.checkpoints.opening import SETTINGS_FILES, settings_beside
from sprat.checkpoints.schemes.base import CheckpointScheme, SavedLayer
from sprat.checkpoints.schemes.experts import SavedExperts
from sprat.checkpoints.schemes.manifest import METHOD, is_manifest, is_request
from sprat.checkpoints.schemes.methods import scheme_of
from sprat.checkpoints.schemes.settings import FLOAT_CACHE
from sprat.formats.weight import QuantizedWeight
from sprat.nn.packed import PackedLayer
from sprat.runtime.invariance import invariance, stay_batch_invariant
from sprat.vllm import compat, dummy
from sprat.vllm.config import SpratQuantizationConfig, log
from sprat.vllm.experts_method import SpratExpertsMethod
from sprat.vllm.experts_receiver import ExpertsReceiver, saved_name_of
from sprat.vllm.gates import fuse_gates
from sprat.vllm.method import SpratLinearMethod
from sprat.vllm.names import as_published
from sprat.vllm.receiver import Receiver, install
from sprat.vllm.request import Request
from sprat.vllm.shard import Piece, Shard
from sprat.vllm.sources import Markers, Source, Weights, quantized_last

_METHODS = (SpratLinearMethod, SpratExpertsMethod)


def prepare(model: Any) -> None:
    """For a model that vLLM has just built, with any quantization or none."""
    methods = [getattr(module, "quant_method", None) for module in model.modules()]
    if method := next((m for m in methods if isinstance(m, _METHODS)), None):
        for part in model.modules():  # A language model within it has been here already.
            if isinstance(vars(part).get("load_weights"), Loading):
                del part.load_weights
        model.load_weights = Loading(model, method.config, compat.get_current_vllm_config())


class Loading:
    def __init__(self, model: Any, config: SpratQuantizationConfig, vllm_config: Any) -> None:
        if compat.offloads_weights(vllm_config):
            raise ValueError("sprat's layers cannot be offloaded to the CPU")
        if fault := compat.version_fault():
            log.warning_once("%s if it fails", fault)
        if compat.is_batch_invariant():
            stay_batch_invariant()
        self._model, self._load_weights, self._config = model, model.load_weights, config
        self._vllm_config, self._is_used = vllm_config, False
        settings, extra = config.settings(), vllm_config.additional_config
        options = extra.get(METHOD, {}) if isinstance(extra, dict) else {}
        if settings and is_request(settings[0]):
            options = {k: v for k, v in settings.pop().items() if k != "quant_method"} | options
        elif not (settings and is_manifest(settings[0])):
            settings += _settings_beside(vllm_config.model_config)
        if settings and options:
            log.warning_once("sprat: the checkpoint is quantized, and keeps its formats")
        self._scheme = scheme_of(settings) if settings else None
        is_dummy = vllm_config.load_config.load_format == "dummy"
        if settings and is_dummy:
            options = dummy.options_of(settings)
        merged = config.packed_modules_mapping
        self._request = Request(options, model, merged) if is_dummy or not settings else None
        if is_dummy:
            self._await_random_weights()

    def __call__(self, weights: Weights, *args: Any, **kwargs: Any) -> Any:
        if self._is_used:
            raise RuntimeError("sprat cannot load new weights into a model; start it again")
        self._is_used = True
        markers = Markers(compat.get_tensor_model_parallel_world_size())
        receivers: dict[torch.Tensor, Receiver] = {}
        layers = (compat.LinearBase, compat.VocabParallelEmbedding)
        for name, layer in sorted(self._model.named_modules(), key=lambda m: _is_head(m[1])):
            weight: Any = getattr(layer, "weight", None) if isinstance(layer, layers) else None
            if hasattr(weight, "weight_loader") and weight.dim() == 2 and weight not in receivers:
                receivers[weight] = Receiver(name, layer, markers, self._decode)
        experts = self._experts_receivers()
        if self._scheme and experts:
            weights = _without_quantized_experts(weights, experts, self._scheme)
        weights = self._marked(weights, markers, receivers)
        if self._scheme and self._scheme.layers is not None:
            weights = as_published(weights, self._vllm_config.model_config)
        loaded = self._load_weights(weights, *args, **kwargs)
        for receiver in experts:
            receiver.finish(loaded)
        self._finish([*receivers.values()], loaded)
        return loaded

    def _experts_receivers(self) -> list[ExpertsReceiver]:
        request = self._request
        return [
            ExpertsReceiver(name, m, request if request and request.takes(m) else None)
            for name, m in self._model.named_modules()
            if isinstance(m, compat.RoutedExperts) and _awaits_weight(m)
        ]

    def _marked(self, weights: Weights, markers: Markers, receivers: Any) -> Iterator[Any]:
        has_experts = any(isinstance(m, compat.RoutedExperts) for m in self._model.modules())
        left_to_vllm = [r"\.experts\."] * has_experts
        left_to_vllm += [r"\.[kv]_proj\.output_"] * self._config.quantizes_cache
        is_gpt2 = self._vllm_config.model_config.hf_config.model_type == "gpt2"
        for key, value in quantized_last(weights, self._scheme, left_to_vllm):
            if not isinstance(value, Source):
                yield key, value
            elif key.endswith("lm_head.weight") and (head := self._untied_head(receivers)):
                receivers[head.weight] = Receiver("lm_head", head, markers, self._decode)
                receivers[head.weight](head.weight, markers.new(value))
            else:  # GPT-2's float weights are saved transposed.
                yield key, markers.new(value).T if is_gpt2 and ".c_" in key else markers.new(value)

    def _untied_head(self, receivers: dict[torch.Tensor, Receiver]) -> Any:
        """A new head, if the model has one that shares the embedding's weight."""
        for owner in self._model.modules():
            tied: Any = getattr(owner, "lm_head", None)
            if (
                receiver := receivers.get(tied and tied._parameters.get("weight"))
            ) and not receiver.is_head:
                owner.lm_head = head = copy.copy(tied)
                head._parameters, head._modules = dict(head._parameters), dict(head._modules)
                head.__class__, head.weight = compat.ParallelLMHead, receiver.twin()
                return head
        return None

    def _decode(self, source: Source, receiver: Receiver, shard_id: Any) -> Piece:
        layer, like = receiver.layer, receiver.weight
        if not source.name:
            weight = source.parts["weight"]
            if self._request and self._request.takes(layer, shard_id):
                return Piece(
                    self._request.quantize(layer, weight.to(like.device, like.dtype), shard_id)
                )
            return Piece(weight)
        assert self._scheme
        kinds = ("Embedding" if receiver.is_table else "Linear", "Module")
        names = [source.name, *self._names_in_transformers(source.name)]
        saved = SavedLayer(source.parts, (source.outputs, receiver.inputs), names, kinds)
        decoded = self._scheme.decode(saved)
        for caveat in decoded.caveats:
            if caveat != FLOAT_CACHE:
                log.warning_once("sprat: in this checkpoint, %s", caveat)
        return Piece(decoded.weight, decoded.activation)

    def _names_in_transformers(self, name: str) -> Iterator[str]:
        """Settings may name modules so, where the files have the older names that vLLM keeps."""
        for mapper in self._config.name_mappers:
            for theirs, older in mapper.orig_to_new_prefix.items():
                if older and name.startswith(older):
                    yield theirs + name.removeprefix(older)

    def _finish(self, receivers: list[Receiver], loaded: set[str] | None) -> None:
        config = self._vllm_config
        # A draft model borrows its embedding and head, and a layer that shares a cache has no keys.
        may_borrow = config.speculative_config is not None
        shares_cache = bool(getattr(config.model_config.hf_text_config, "num_kv_shared_layers", 0))
        for receiver in receivers:
            receiver.finish(shares_cache if receiver.has_placeholder else may_borrow)
            if receiver.table:
                self._install_table(receiver.weight, receiver.table)
        for name, module in self._model.named_modules() if loaded and not may_borrow else ():
            for key, _ in module.named_parameters(name, recurse=False):
                is_checked = hasattr(module, "quant_method") or ".sprat." in key
                if not is_checked and key not in loaded:  # type: ignore[operator]
                    raise ValueError(f"the checkpoint lacks tensor {key}")
        if self._request:
            self._quantize_vocabulary(self._request, {r.weight: r for r in receivers})
        self._conclude()

    def _quantize_vocabulary(self, request: Request, receivers: dict[Any, Receiver]) -> None:
        """vLLM builds embeddings and heads in float, and has loaded them so."""
        recipe, scheme = request.recipe, request.recipe.table_scheme
        wants_head = recipe.takes_heads or recipe.asks_for(["lm_head"])
        if recipe.skips(["lm_head"]) if scheme else wants_head:
            self._untied_head(receivers)
        for weight, receiver in receivers.items():
            if scheme and receiver.is_table and not recipe.skips([receiver.name]):
                table = Piece(QuantizedWeight.from_float(weight.data, **scheme.options()))
                self._install_table(weight, Shard([table], weight.dtype))
        heads: list[Any] = [*filter(_is_head, self._model.modules())]
        for head in heads if wants_head else ():
            if not hasattr(head, "sprat") and request.takes(head):
                self._install(head, head.weight.data)

    def _install_table(self, weight: torch.Tensor, table: Shard) -> None:
        """In the embedding, and in a head that is tied to it."""
        for layer in list(self._model.modules()):
            if layer._parameters.get("weight") is weight:
                install(layer, table)

    def _install(self, layer: Any, weight: torch.Tensor) -> None:
        assert self._request
        with compat.set_default_torch_dtype(torch.float32):
            install(layer, Shard([Piece(self._request.quantize(layer, weight))], weight.dtype))

    def _await_random_weights(self) -> None:
        """They are made last, since vLLM would overwrite them with invalid ones."""
        assert self._request
        for receiver in self._experts_receivers():
            receiver.await_random_weights(self._conclude_if_whole)
        layers: list[Any] = [m for m in self._model.modules() if isinstance(m, compat.LinearBase)]
        for layer in filter(_awaits_weight, layers):
            if not self._request.takes(layer):
                layer.weight.data = dummy.random_weight(layer.weight)
                layer.quant_method = compat.UnquantizedLinearMethod()
            else:
                make = functools.partial(self._make_random, layer, layer._parameters.pop("weight"))
                layer.quant_method.make_weight = make

    def _make_random(self, layer: Any, like: torch.Tensor) -> None:
        self._install(layer, dummy.random_weight(like))
        self._conclude_if_whole()

    def _conclude_if_whole(self) -> None:
        if not any(_awaits_weight(m) and not hasattr(m, "sprat") for m in self._model.modules()):
            self._conclude()

    def _conclude(self) -> None:
        gates = 0 if self._vllm_config.lora_config else fuse_gates(self._model)
        layers = [module for module in self._model.modules() if isinstance(module, PackedLayer)]
        kinds = sorted({f"{layer._spec.scheme.format} on {layer._home}" for layer in layers})
        log.info("sprat runs %d layers: %s", len(layers), ", ".join(kinds))
        # vLLM caches compiled graphs by its config, and they hold formats and back ends.
        if isinstance(extra := self._vllm_config.additional_config, dict):
            traits = [(layer._fields, layer._routes, [*layer._input_parts()]) for layer in layers]
            text = repr((extra.get("sprat_layers"), traits, gates, invariance.plan))
            extra["sprat_layers"] = hashlib.sha256(text.encode()).hexdigest()


def _without_quantized_experts(
    weights: Weights, receivers: list[ExpertsReceiver], scheme: CheckpointScheme
) -> Iterator[tuple[str, torch.Tensor]]:
    """They go straight to their layers, since a model knows only one of their sets of names."""
    layers: dict[str, SavedExperts] = {}
    for key, tensor in weights:
        if name := SavedExperts.layer_of(key):
            layers.setdefault(name, SavedExperts(name)).add(key, tensor.cpu())
        else:
            yield key, tensor
    for receiver in receivers:
        name = saved_name_of(receiver.layer.layer_name, layers)
        if name and layers[name].is_quantized(scheme):
            receiver.take(layers.pop(name), scheme)
    for saved in layers.values():
        yield from saved.tensors.items()


def _is_head(module: nn.Module) -> bool:
    return isinstance(module, compat.ParallelLMHead)


def _awaits_weight(module: nn.Module) -> bool:
    return isinstance(getattr(module, "quant_method", None), _METHODS)


def _settings_beside(model: Any) -> list[Any]:
    if Path(model.model).is_dir():
        return settings_beside(Path(model.model))
    found = (compat.get_hf_file_to_dict(f, model.model, model.revision) for f in SETTINGS_FILES)
    return list(filter(None, found))
