"""The quantization method of a layer of experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sprat.formats.experts import MOST_EXPERTS, ExpertWeights
from sprat.formats.gating import Gating
from sprat.nn.experts import Experts
from sprat.vllm import compat
from sprat.vllm.compat import FusedMoEMethodBase
from sprat.vllm.method import watch_for_models

WEIGHTS, BIASES = ("w13_weight", "w2_weight"), ("w13_bias", "w2_bias")


def gating_of(layer: Any) -> Gating | None:
    name, limit = layer.activation.value, layer.swiglu_limit
    alpha, offset = layer.swiglu_alpha, layer.swiglu_beta
    if name == "swigluoai":
        return Gating("silu", True, limit or 7.0, alpha or 1.702, 1.0 if offset is None else offset)
    if name == "swigluoai_uninterleave":
        return Gating("silu", True, limit or None, alpha or 1.0, offset or 0.0)
    if alpha not in (None, 1) or offset or (limit and name != "silu"):
        return None
    if name in ("silu", "gelu", "gelu_tanh"):
        return Gating(name, limit=limit or None)
    is_known = name in ("silu_no_mul", "gelu_no_mul", "relu2_no_mul")
    return Gating(name.removesuffix("_no_mul"), has_gate=False) if is_known else None


def obstacle(layer: Any) -> str:
    """What sprat's experts cannot do for this layer, if anything."""
    if gating_of(layer) is None:
        return f"the activation {layer.activation.value}"
    if layer.local_num_experts > MOST_EXPERTS:
        return f"more than {MOST_EXPERTS} experts"
    return compat.experts_feature_in_use(layer)


class SpratExpertsMethod(FusedMoEMethodBase):  # type: ignore[misc]
    # Set if no weights will come: it makes random ones.
    make_weight: Callable[[], None] | None = None

    def __init__(self, config: Any, layer: Any) -> None:
        super().__init__(layer.moe_config)
        self.config = config

    def create_weights(self, layer: Any, **arguments: Any) -> None:
        """Float weights, on the host, where they take no memory unless some are loaded."""
        watch_for_models()
        self.arguments, self.device = arguments, torch.empty(0).device
        experts, hidden = arguments["num_experts"], arguments["hidden_size"]
        inner, dtype = arguments["intermediate_size_per_partition"], arguments["params_dtype"]
        shapes = [(experts, inner << self.moe.is_act_and_mul, hidden), (experts, hidden, inner)]
        for weight, bias, shape in zip(WEIGHTS, BIASES, shapes, strict=True):
            tensors = {weight: torch.empty(shape, dtype=dtype, device="cpu")}
            if self.moe.has_bias:
                tensors[bias] = torch.zeros(shape[:2], dtype=dtype)
            for name, tensor in tensors.items():
                setattr(layer, name, nn.Parameter(tensor, requires_grad=False))
                getattr(layer, name).weight_loader = arguments["weight_loader"]

    def install(self, layer: Any, weights: ExpertWeights) -> None:
        gating = gating_of(layer)
        assert gating
        for name in (*WEIGHTS, *BIASES):
            layer._parameters.pop(name, None)
        layer.sprat = Experts(weights.to(self.device), gating, layer.params_dtype)
        layer.sprat._all_experts = layer.global_num_experts

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.make_weight:
            self.make_weight()
            self.make_weight = None
        if not hasattr(layer, "sprat"):
            raise ValueError(f"no weights came for {layer.layer_name}")

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, *_: Any, **__: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        *_: Any,
        **__: Any,
    ) -> Any:
        if layer.expert_map is not None:
            topk_ids = layer.expert_map[topk_ids]
        if not layer.apply_router_weight_on_input:
            return layer.sprat(x, topk_ids, topk_weights)
        scaled, ids = x[:, None] * topk_weights[..., None].to(x.dtype), topk_ids[..., None]
        return layer.sprat(scaled, ids, x.new_ones(ids.shape)).sum(1)
