"""The operators of a layer of experts, for calls that need gradients or have no direct route."""

import functools
from typing import Any, NamedTuple

import torch

from sprat.formats.experts import ExpertWeights
from sprat.formats.gating import apply_gating
from sprat.formats.reference import reference_experts, slots_of_experts
from sprat.formats.rotation import matrix_of, rotated_in_order, times_blocks
from sprat.formats.spec import INPUT_ORDER, INPUT_ROTATION, WeightSpec
from sprat.runtime import native, shapes
from sprat.runtime.backends import REFERENCE
from sprat.runtime.invariance import token_by_token
from sprat.runtime.operators import backend_for, define, require_home, routed_linear
from sprat.runtime.packing import dequantize, pack, packed_expert, unpack
from sprat.runtime.selection import GroupedSpec, same_layout

_ARGUMENTS = (
    "Tensor x, Tensor ids, Tensor weights, Tensor up, Tensor? up_bias, Tensor? orders, "
    "Tensor down, Tensor? down_bias, Tensor? up_signs, Tensor? down_signs, "
    "str up_home, str down_home, int[] up_spec, int[] down_spec, "
    "int activation, float[] gate, int choices, int[] plans, str forced"
)
_TENSORS = 10


class _Stack(NamedTuple):
    packed: torch.Tensor
    bias: torch.Tensor | None
    signs: torch.Tensor | None
    home: str
    spec: WeightSpec
    experts: int

    def unpacked(self) -> Any:
        return unpack(self.packed, self.spec, self.home, self.experts)

    def packed_for(self, backend: str) -> torch.Tensor:
        return self.packed if same_layout(self.home, backend) else pack(self.unpacked(), backend)

    def through(self, expert: int, x: torch.Tensor, forced: str) -> tuple[Any, torch.Tensor]:
        """One expert's output, and its float weight."""
        packed = packed_expert(self.packed, self.spec, self.home, self.experts, expert)
        bias = None if self.bias is None else self.bias[expert]
        plain = (0, None, 0, None, 0, ())
        signs = None if self.signs is None else self.signs[expert]
        x = rotated_in_order(x, signs)
        y = routed_linear(x, packed, bias, self.home, self.spec.fields(), *plain, forced)
        weight = dequantize(packed, self.spec, self.home, x.dtype)
        return y, weight if signs is None else times_blocks(weight, matrix_of(signs).T)


class _Call(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    up_packed: torch.Tensor
    up_bias: torch.Tensor | None
    orders: torch.Tensor | None
    down_packed: torch.Tensor
    down_bias: torch.Tensor | None
    up_signs: torch.Tensor | None
    down_signs: torch.Tensor | None
    up_home: str
    down_home: str
    up_fields: list[int]
    down_fields: list[int]
    activation: int
    gate: list[float]
    choices: int
    plans: list[int]
    forced: str

    def stacks(self) -> tuple[_Stack, _Stack]:
        require_home(self.up_home)
        require_home(self.down_home)
        up, down = map(WeightSpec.from_fields, (self.up_fields, self.down_fields))
        return (
            _Stack(
                self.up_packed, self.up_bias, self.up_signs, self.up_home, up, self.up_fields[0]
            ),
            _Stack(
                self.down_packed,
                self.down_bias,
                self.down_signs,
                self.down_home,
                down,
                self.down_fields[0],
            ),
        )

    def gating(self, y: torch.Tensor) -> torch.Tensor:
        return apply_gating(y, self.activation, self.gate)


def _routed_experts(*arguments: Any) -> torch.Tensor:
    call = _Call(*arguments)
    x, (up, down) = call.x, call.stacks()
    shapes.check_devices(*arguments[:_TENSORS])
    specs = [GroupedSpec.of_stack(stack.spec) for stack in (up, down)]
    backend, other = (backend_for(spec, x.device, x.dtype, call.forced) for spec in specs)
    if backend == other != REFERENCE:
        held = (up.packed_for(backend), up.bias, call.orders, down.packed_for(backend), down.bias)
        y: torch.Tensor = native.call(
            torch.ops.sprat.experts.default,
            *call[:3],
            *held,
            backend,
            *call[12:-1],
            up.signs,
            down.signs,
        )
        return y
    experts = ExpertWeights(up.unpacked(), down.unpacked(), up.bias, down.bias)
    for weight, name, part in [
        (experts.up, INPUT_ORDER, call.orders),
        (experts.up, INPUT_ROTATION, up.signs),
        (experts.down, INPUT_ROTATION, down.signs),
    ]:
        if part is not None:
            weight.tensors[name] = part
    of_tokens = functools.partial(reference_experts, experts=experts, gating=call.gating)
    return (token_by_token(of_tokens, *call[:3]) if call.plans else of_tokens(*call[:3])).to(
        x.dtype
    )


def _blank_gradients(grad: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    """For x, the routing weights and the two biases, in fp32."""
    call = _Call(*arguments)
    sizes = (call.x.shape, call.weights.shape, call.up_fields[:2], call.down_fields[:2])
    return [grad.new_zeros(size, dtype=torch.float32) for size in sizes]


def _gradients(grad: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    """An expert at a time, so that no more than one is ever in float. Rounding is ignored."""
    call = _Call(*arguments)
    (up, down), dtype = call.stacks(), call.x.dtype
    results = for_x, for_weights, for_up_bias, for_down_bias = _blank_gradients(grad, *arguments)
    for expert, slots in slots_of_experts(call.ids, up.experts):
        order = slice(None) if call.orders is None else call.orders[expert]
        before, up_weight = up.through(expert, call.x[slots[0]][:, order], call.forced)
        hidden, through_gating = torch.func.vjp(call.gating, before.float())  # type: ignore[misc]
        y, down_weight = down.through(expert, hidden.to(dtype), call.forced)
        for_y = grad[slots[0]].float()
        for_weights[slots] = (for_y * y).sum(1)
        for_y *= call.weights[slots][:, None]
        (for_before,) = through_gating((for_y.to(dtype) @ down_weight).float())
        for_up_bias[expert], for_down_bias[expert] = for_before.sum(0), for_y.sum(0)
        for_rows = (for_before.to(dtype) @ up_weight).float()
        if call.orders is not None:
            for_rows = for_rows[:, call.orders[expert].argsort()]
        for_x.index_put_(slots[:1], for_rows, accumulate=True)
    return results


def _remember(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.save_for_backward(*inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise NotImplementedError("sprat.Experts has no second derivative")
    tensors = ctx.saved_tensors
    found = dict(zip((0, 2, 4, 7), _experts_gradients(grad, *tensors, *ctx.settings), strict=True))
    return tuple(
        found[index].to(tensors[index].dtype) if is_needed else None
        for index, is_needed in enumerate(ctx.needs_input_grad)
    )


routed_experts = define(
    "routed_experts", f"({_ARGUMENTS}) -> Tensor", _routed_experts, shapes.experts_output
)
_experts_gradients = define(
    "experts_gradients", f"(Tensor grad, {_ARGUMENTS}) -> Tensor[]", _gradients, _blank_gradients
)
torch.library.register_autograd(routed_experts, _backward, setup_context=_remember)
