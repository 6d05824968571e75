"""Gives one layer of experts its weights: float ones through vLLM's loader, and quantized whole."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from sprat.checkpoints.schemes import experts
from sprat.checkpoints.schemes.base import CheckpointScheme
from sprat.checkpoints.schemes.settings import FLOAT_CACHE
from sprat.formats.experts import ExpertWeights
from sprat.formats.gating import alternating_rows
from sprat.formats.scheme import UnsupportedError
from sprat.formats.weight import QuantizedWeight
from sprat.runtime.backends import REFERENCE
from sprat.runtime.selection import GroupedSpec, best_backend, refusals_on_device
from sprat.vllm import compat, dummy, fallback
from sprat.vllm.config import log
from sprat.vllm.experts_method import BIASES, WEIGHTS
from sprat.vllm.request import Request


class ExpertsReceiver:
    def __init__(self, name: str, layer: Any, request: Request | None) -> None:
        """Without a request, float weights stay in float."""
        self.name, self.layer, self._request = name, layer, request
        self._method, self._moe = layer.quant_method, layer.moe_config
        self.is_done, self._quantized = False, dict[str, QuantizedWeight]()
        places = range(layer.global_num_experts)
        places = places if layer.expert_map is None else layer.expert_map.tolist()
        self._chosen = sorted((e for e, at in enumerate(places) if at >= 0), key=places.__getitem__)
        shards = (["w1", "w3"][: 1 + self._moe.is_act_and_mul], ["w2"])
        self._awaited = {
            weight: {(shard, expert) for shard in its_shards for expert in self._chosen}
            for weight, its_shards in zip(WEIGHTS, shards, strict=True)
        }
        self._started: set[str] = set()
        for weight in WEIGHTS:
            getattr(layer, weight).weight_loader = functools.partial(self._load_float, weight)
            getattr(layer, weight).weight_loader.supports_moe_loading = True

    def take(self, saved: experts.SavedExperts, scheme: CheckpointScheme) -> None:
        """From a checkpoint's quantized experts, of which each process keeps its shard."""
        moe, self.is_done = self._moe, True
        sizes = (self.layer.global_num_experts, moe.hidden_dim, moe.intermediate_size)
        shape = experts.ExpertsShape(
            *sizes, moe.is_act_and_mul, moe.has_bias, self._is_concatenated
        )
        try:
            with torch.device("cpu"), compat.set_default_torch_dtype(torch.float32):
                whole = experts.stacked([*saved.projections(scheme, shape, self._chosen)])
                self._install(whole.to(self._method.device).inner_shard(moe.tp_rank, moe.tp_size))
        except UnsupportedError as error:
            self._restore_loaders()
            return fallback.give_experts_to_vllm(self.layer, saved, str(error))
        for caveat in saved.caveats:
            if caveat != FLOAT_CACHE:
                log.warning_once("sprat: in this checkpoint, %s", caveat)

    def finish(self, loaded: set[str] | None) -> None:
        """Once the checkpoint has no more. Some models copy weights in, and call no loader."""
        if self.is_done:
            return
        for weight in WEIGHTS:
            was_copied = weight not in self._started and f"{self.name}.{weight}" in (loaded or ())
            if self._awaited[weight] and not was_copied:
                raise ValueError(f"the checkpoint lacks some of the experts of {self.name}")
        for bias in BIASES if self._moe.has_bias and loaded else ():
            if f"{self.name}.{bias}" not in (loaded or ()):
                raise ValueError(f"the checkpoint lacks the biases of {self.name}")
        self._install_floats(lambda weight: getattr(self.layer, weight).data)

    def await_random_weights(self, afterwards: Callable[[], None]) -> None:
        if self._request is None:
            return self._install_floats(lambda weight: getattr(self.layer, weight).data)
        shapes = {name: self.layer._parameters.pop(name).shape for name in WEIGHTS}
        like = torch.empty((), dtype=self.layer.params_dtype, device=self._method.device)

        def make() -> None:
            self._install_floats(lambda name: dummy.random_weight(like.expand(shapes[name])))
            afterwards()

        self._method.make_weight = make

    @property
    def _is_concatenated(self) -> bool:
        return bool(self._moe.is_act_and_mul and self.layer.activation.value != "swigluoai")

    def _load_float(
        self, weight: str, /, param: Any, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Each weight is quantized once it is whole, so that few are ever held in float."""
        given = dict(zip(("weight_name", "shard_id", "expert_id"), args, strict=False)) | kwargs
        if not loaded_weight.is_floating_point() or loaded_weight.itemsize == 1:
            raise ValueError(f"sprat cannot read the quantized experts of {self.name}")
        if weight in self._quantized and given["expert_id"] in self._chosen:
            raise ValueError(f"the checkpoint has {given['weight_name']} twice")
        result = self.layer.weight_loader(param, loaded_weight, *args, **kwargs)
        filled = self._chosen if loaded_weight.dim() == 3 else [given["expert_id"]]
        self._awaited[weight] -= {(given["shard_id"], expert) for expert in filled}
        self._started.add(weight)
        if self._request and not self._awaited[weight] and weight not in self._quantized:
            self._quantized[weight] = self._quantized_stack(weight, param.data)
            param.data = param.new_empty(()).expand(param.shape)
        return result

    def _quantized_stack(self, weight: str, floats: torch.Tensor) -> QuantizedWeight:
        assert self._request
        part = "gate_up_proj" if weight == WEIGHTS[0] else "down_proj"
        with compat.set_default_torch_dtype(torch.float32):
            return self._request.quantize(self.layer, floats.to(self._method.device), part)

    def _install_floats(self, values_of: Callable[[str], torch.Tensor]) -> None:
        self.is_done = True
        if self._request is None:
            self._restore_loaders()
            return fallback.keep_experts_in_float(self.layer)
        up, down = (
            self._quantized.pop(name)
            if name in self._quantized
            else self._quantized_stack(name, values_of(name))
            for name in WEIGHTS
        )
        up_bias, down_bias = (getattr(self.layer, name, None) for name in BIASES)
        if self._is_concatenated:
            rows = alternating_rows(up.shape[1])
            up, up_bias = up.select_outputs(rows), None if up_bias is None else up_bias[:, rows]
        self._install(ExpertWeights(up, down, up_bias, down_bias))

    def _install(self, weights: ExpertWeights) -> None:
        where = (self._method.device, self.layer.params_dtype)
        for spec in (GroupedSpec.of_stack(weight.spec) for weight in (weights.up, weights.down)):
            if best_backend(spec, *where) == REFERENCE:
                raise UnsupportedError(refusals_on_device(spec, *where))
        self._method.install(self.layer, weights)

    def _restore_loaders(self) -> None:
        for weight in WEIGHTS:
            getattr(self.layer, weight).weight_loader = self.layer.weight_loader


def saved_name_of(layer_name: str, saved_names: Iterable[str]) -> str | None:
    """Models rename much, but a layer keeps its number. Among those, the most alike name wins."""

    def words(name: str) -> set[str]:
        return set(name.split("."))

    number = re.findall(r"\.\d+\.", f".{layer_name}")
    numbered = [name for name in saved_names if re.findall(r"\.\d+\.", f".{name}") == number]
    differences = sorted((len(words(name) ^ words(layer_name)), name) for name in numbered)
    if len(differences) > 1 and differences[0][0] == differences[1][0]:
        first, second = differences[0][1], differences[1][1]
        raise ValueError(
            f"cannot tell whether {layer_name} is the checkpoint's {first} or {second}"
        )
    return differences[0][1] if differences else None
