"""The quantized experts of a mixture-of-experts layer."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.autograd import forward_ad

from sprat.formats.experts import ExpertWeights, check_shapes
from sprat.formats.gating import Gating, alternating_rows
from sprat.formats.spec import INPUT_ORDER, INPUT_ROTATION
from sprat.formats.weight import QuantizedWeight
from sprat.nn.packed import PackedLayer
from sprat.nn.recipe import Recipe
from sprat.runtime import native
from sprat.runtime.backends import forcing
from sprat.runtime.experts import routed_experts
from sprat.runtime.gradients import needs_gradients
from sprat.runtime.invariance import invariance
from sprat.runtime.operators import check_float

Weight = torch.Tensor | QuantizedWeight


class Experts(nn.Module):
    """For each token, the sum of its experts' outputs, each times its weight.

    The weights are frozen, and held as `sprat.Linear` holds its own. Make one with `from_weights`.
    """

    down_proj: PackedLayer

    def __init__(self, weights: ExpertWeights, gating: Gating, dtype: torch.dtype) -> None:
        """Not public: the arguments may change."""
        super().__init__()
        if gating.has_gate != weights.has_gate:
            raise ValueError(f"the weights are not of the shapes that {gating} needs")
        weights = weights.without_down_order()
        self.num_experts, self.hidden_size, self.intermediate_size = weights.down.shape
        self._gating, self._gating_numbers = gating, gating.numbers()
        self._up_name = "gate_up_proj" if gating.has_gate else "up_proj"
        # A shard holds a run of the experts that tokens choose among.
        self._first_expert, self._all_experts = 0, self.num_experts
        self.add_module(self._up_name, PackedLayer(weights.up, weights.up_bias, dtype))
        self.down_proj = PackedLayer(weights.down, weights.down_bias, dtype)

    @classmethod
    def from_weights(
        cls,
        gate_up: Weight,
        down: Weight,
        format: str = "w4a16",
        *,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        activation: str = "silu",
        limit: float | None = None,
        alpha: float = 1.0,
        up_offset: float = 0.0,
        prune: Literal["magnitude"] | None = None,
        rotate: bool | None = None,
        **options: Any,
    ) -> Self:
        """From [E, 2I, H], with all gates before all ups, and [E, H, I]. [E, I, H] has no gate.

        Between them comes `activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`.
        `activation` is "silu", which is `g * sigmoid(alpha * g)`, "gelu", "gelu_tanh", "relu" or
        "relu2". `rotate` and the format's `options` are as in `quantize`; a `QuantizedWeight`
        keeps its own.
        """
        if not (isinstance(gate_up, Weight) and isinstance(down, Weight)):
            raise TypeError("gate_up and down must be tensors or QuantizedWeights")
        check_shapes(gate_up.shape, down.shape)
        gating = Gating(activation, gate_up.shape[1] != down.shape[2], limit, alpha, up_offset)
        dtype = down.dtype if isinstance(down, torch.Tensor) else torch.bfloat16
        recipe = Recipe(format, options, prune=prune, rotate=rotate)
        up, down = (
            recipe.quantize([""], w) if isinstance(w, torch.Tensor) else w for w in (gate_up, down)
        )
        weights = ExpertWeights(up, down, gate_up_bias, down_bias)
        rows = alternating_rows(up.shape[1]) if gating.has_gate else torch.arange(up.shape[1])
        biases = (copied_bias(gate_up_bias, rows), copied_bias(down_bias))
        return cls(ExpertWeights(weights.up.select_outputs(rows), down, *biases), gating, dtype)

    def forward(
        self, x: torch.Tensor, expert_ids: torch.Tensor, expert_weights: torch.Tensor
    ) -> torch.Tensor:
        """From [..., H] and two of [..., top_k]. An id that is no expert's adds nothing."""
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        self._check_call(x, expert_ids, expert_weights)
        if self._first_expert:
            expert_ids = expert_ids - self._first_expert
        if x.dim() == 2:
            return self._sum_experts(x, expert_ids, expert_weights)
        rows = (t.reshape(-1, t.shape[-1]) for t in (x, expert_ids, expert_weights))
        return self._sum_experts(*rows).view(x.shape)

    def extra_repr(self) -> str:
        settings = {"num_experts": self.num_experts, **dataclasses.asdict(self._gating)}
        return ", ".join(f"{name}={value}" for name, value in settings.items())

    @property
    def _up(self) -> Any:
        return self._modules[self._up_name]

    def _choices(self) -> int:
        """Kernels plan for each expert to get one in this many ids."""
        return self._all_experts

    def _weights(self) -> ExpertWeights:
        up, down = self._up, self.down_proj
        return ExpertWeights(up.quantized_weight(), down.quantized_weight(), up.bias, down.bias)

    def _check_call(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> None:
        check_float(x.dtype)
        check_float(weights.dtype, "expert_weights")
        if ids.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"sprat: expert_ids must be int32 or int64, not {ids.dtype}")
        is_routed = ids.shape == weights.shape and ids.shape[:-1] == x.shape[:-1] and ids.dim()
        if not is_routed or x.shape[-1:] != (self.hidden_size,) or ids.shape[-1] == 0:
            raise RuntimeError(
                f"sprat: the input must be [..., {self.hidden_size}], and the ids and weights "
                f"[..., top_k]; got {list(x.shape)}, {list(ids.shape)} and {list(weights.shape)}"
            )
        if forward_ad._current_level >= 0:
            raise NotImplementedError("sprat.Experts has no forward-mode derivative")

    def _sum_experts(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        up, forced = self._up, forcing.backend
        down: Any = self._modules["down_proj"]
        if up._bad_writes or down._bad_writes:
            (up if up._bad_writes else down)._refuse_call()
        if down._buffers[INPUT_ORDER] is not None:
            raise RuntimeError(f"sprat: the experts' down_proj cannot have a {INPUT_ORDER}")
        biases = up._parameters["bias"], down._parameters["bias"]
        tensors = (x, ids, weights, up._buffers["_packed"], biases[0], up._buffers[INPUT_ORDER])
        tensors += (down._buffers["_packed"], biases[1])  # type: ignore[assignment]
        plans = (0, plan, plan) if (plan := invariance.plan) else ()
        rest = (up._fields, down._fields, *self._gating_numbers, self._choices(), plans)
        signs = up._buffers[INPUT_ROTATION], down._buffers[INPUT_ROTATION]
        backend = up._routes.get((forced, x.dtype))
        is_tracked = needs_gradients(x, weights, *biases)
        is_direct = backend is not None and backend == down._routes.get((forced, x.dtype))
        y: torch.Tensor
        if is_direct and not is_tracked and not torch.compiler._is_exporting_flag:
            y = native.call(torch.ops.sprat.experts.default, *tensors, backend, *rest, *signs)
        else:
            y = routed_experts(*tensors, *signs, up._home, down._home, *rest, forced)
        return y


class RepeatedExperts(Experts):
    """For Llama 4, which gives each expert every token, as zeros where it was not chosen."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        ids = repeated_ids(x, self._all_experts)
        return super().forward(x, ids, x.new_ones(ids.shape))

    def _choices(self) -> int:
        return self._all_experts**2


def repeated_ids(x: torch.Tensor, experts: int) -> torch.Tensor:
    """[rows, 1]. Without biases, an expert gives zeros for zeros, and so need not be run."""
    is_used = x.detach().any(-1).view(experts, -1)
    return torch.arange(experts, device=x.device)[:, None].where(is_used, -1).view(-1, 1)


def copied_bias(bias: torch.Tensor | None, rows: Any = slice(None)) -> nn.Parameter | None:
    """It trains if the original did."""
    if bias is None:
        return None
    return nn.Parameter(bias.detach()[:, rows].clone(), bias.requires_grad)
