"""A layer of experts, from a checkpoint that has a module for each expert or one for them all."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from sprat.checkpoints.schemes.base import FLOATS, PART, CheckpointScheme, SavedLayer
from sprat.formats.experts import ExpertWeights
from sprat.formats.gating import alternating_rows
from sprat.formats.scheme import UnsupportedError
from sprat.formats.spec import INPUT_ORDER, INPUT_SCALE, SCALES, ZEROS
from sprat.formats.weight import QuantizedWeight

_ROLES = {"w1": "gate", "w3": "up", "w2": "down", "w13": "gate_up"}
_ROLES |= {f"{role}_proj": role for role in _ROLES.values()}
_ROLE = f"(?P<role>{'|'.join(_ROLES)})"
_KEYS = [
    rf"(?P<layer>.*?\bexperts)(\.experts)?\.(?P<expert>\d+)\.{_ROLE}\.(?P<part>{PART})",
    rf"(?P<layer>.*\bexperts)\.{_ROLE}s\.(?P<expert>\d+)\.(?P<part>{PART})",
    rf"(?P<layer>.*\bexperts)\.{_ROLE}([._](?P<part>\w+))?",
]
# What the parts of a stack are called in a linear layer.
_PARTS = {None: "weight", "scale_inv": "weight_scale_inv"}


class ExpertsShape(NamedTuple):
    experts: int
    hidden: int
    inner: int
    has_gate: bool
    has_bias: bool
    is_concatenated: bool  # A joined gate and up of one expert has all gates first.


class Projection(NamedTuple):
    """Of one expert, or of all."""

    weight: Any  # Quantized, or a float tensor.
    bias: torch.Tensor | None


class SavedExperts:
    """One layer's tensors, or things that `[...]` reads them from."""

    def __init__(self, name: str) -> None:
        self.name, self.tensors = name, dict[str, Any]()
        self._modules: dict[tuple[int | None, str], tuple[str, dict[str, str]]] = {}
        self.caveats: set[str] = set()

    @staticmethod
    def layer_of(key: str) -> str | None:
        return (found := _match(key)) and found["layer"]

    def add(self, key: str, tensor: Any) -> None:
        found, self.tensors[key] = _match(key), tensor
        assert found
        expert, part = found.groupdict().get("expert"), found["part"]
        name = key[: found.start("part") - 1] if part else key
        place = (None if expert is None else int(expert), _ROLES[found["role"]])
        parts = self._modules.setdefault(place, (name, {}))[1]
        if (first := parts.setdefault(_PARTS.get(part, part), key)) != key:
            raise ValueError(f"the checkpoint has both {key} and {first}")

    def is_quantized(self, scheme: CheckpointScheme) -> bool:
        return any(scheme.is_quantized(*module) for module in self._modules.values())

    def projections(
        self, scheme: CheckpointScheme, shape: ExpertsShape, chosen: Sequence[int]
    ) -> Iterator[list[Projection]]:
        """For each chosen expert: its gate and up, or its first weight whole, and then its down."""
        first = ["gate", "up"] if shape.has_gate else ["up"]
        roles = ["gate_up"] if any(role == "gate_up" for _, role in self._modules) else first
        is_stacked = (None, "down") in self._modules
        experts = [None] if is_stacked else range(shape.experts)
        wanted = {(expert, role) for expert in experts for role in (*roles, "down")}
        if lacking := sorted(wanted - self._modules.keys()):
            expert, role = lacking[0]
            raise ValueError(f"the checkpoint lacks the {role} of {self.name}.{expert or 0}")
        if extra := sorted(self._modules[place][0] for place in self._modules.keys() - wanted):
            raise ValueError(f"the checkpoint has the unexpected layer {extra[0]}")
        if not is_stacked:
            for expert in chosen:
                yield [self._decode(scheme, shape, expert, role) for role in (*roles, "down")]
            return
        if scheme.layers is None and "weight" in self._modules[None, "down"][1]:
            yield from self._unstacked(shape).projections(scheme, shape, chosen)
            return
        stacks = [self._decode(scheme, shape, None, role) for role in (*roles, "down")]
        each = [(stack.weight.unbind(), stack.bias) for stack in stacks]
        for e in chosen:
            yield [Projection(of[e], None if bias is None else bias[e]) for of, bias in each]

    def _unstacked(self, shape: ExpertsShape) -> "SavedExperts":
        """Stacks of codes, such as FP8 ones, lie as the float weights did: some are [E, K, N]."""
        stacks = {
            (role, part): (key, self.tensors[key][...])
            for (_, role), (_, keys) in self._modules.items()
            for part, key in keys.items()
        }
        is_transposed = any(
            stack.shape[-1:] != (shape.inner if role == "down" else shape.hidden,)
            for (role, part), (_, stack) in stacks.items()
            if part == "weight"
        )
        each = SavedExperts(self.name)
        each.caveats = self.caveats
        for (role, part), (key, stack) in stacks.items():
            stack = stack.flatten().expand(shape.experts) if stack.numel() == 1 else stack
            if len(stack) != shape.experts:
                raise ValueError(f"{key} must have {shape.experts} experts, but has {len(stack)}")
            for expert, tensor in enumerate(stack):
                tensor = tensor.T.contiguous() if is_transposed and tensor.dim() == 2 else tensor
                each.add(f"{self.name}.{expert}.{role}_proj.{part}", tensor)
        return each

    def _decode(
        self, scheme: CheckpointScheme, shape: ExpertsShape, expert: int | None, role: str
    ) -> Projection:
        name, keys = self._modules[expert, role]
        rows = (1 + (role == "gate_up")) * shape.inner
        size = (shape.hidden, shape.inner) if role == "down" else (rows, shape.hidden)
        size = size if expert is not None else (shape.experts, *size)  # type: ignore[assignment]
        tensors = {part: self.tensors[key][...] for part, key in keys.items()}
        saved = SavedLayer(tensors, size, [name, *self._other_names(expert, role)])
        bias = None
        if shape.has_bias:
            bias = saved.take("bias", FLOATS, size[:-1])
        elif "bias" in tensors and tensors.pop("bias").any():  # AutoGPTQ gave every layer zeros.
            raise ValueError(f"{name} has a bias, which the model has no place for")
        weight: Any
        if scheme.is_quantized(name, tensors):
            weight, activation, caveats = scheme.decode(saved)
            if activation:
                raise ValueError(f"layer {name}: experts take their activation from the config")
            self.caveats.update(caveats)
            weight.tensors.pop(INPUT_SCALE, None)  # A token's own is never coarser.
        elif "weight" in tensors and tensors["weight"].dtype not in FLOATS:
            raise ValueError(f"{name}.weight holds codes, but the checkpoint lacks its scales")
        else:
            weight = saved.take("weight", FLOATS, size)
            if tensors:
                raise ValueError(f"layer {name}: it has the unexpected tensor {min(tensors)}")
        # Whole stacks are sprat's or gpt-oss's, whose gates and ups alternate already.
        if role == "gate_up" and expert is not None and shape.is_concatenated:
            return _alternating(Projection(weight, bias))
        return Projection(weight, bias)

    def _other_names(self, expert: int | None, role: str) -> list[str]:
        """Settings name modules as transformers does, whichever names the files have."""
        layers = dict.fromkeys([self.name, self.name.replace("block_sparse_moe", "mlp")])
        return [f"{layer}.{expert}.{role}_proj" for layer in layers]


def stacked(experts: Sequence[list[Projection]]) -> ExpertWeights:
    """Raises UnsupportedError if they are not all of one format, which one kernel needs."""
    columns = [
        [projection.weight for projection in column] for column in zip(*experts, strict=True)
    ]
    if any(isinstance(weight, torch.Tensor) for column in columns for weight in column):
        raise UnsupportedError("some of a layer's experts are float, or need float weights")
    try:
        ups = _alike([weight for column in columns[:-1] for weight in column])
        halves = [ups[first : first + len(experts)] for first in range(0, len(ups), len(experts))]
        up = QuantizedWeight.cat([*map(QuantizedWeight.stack, halves)])
        down = QuantizedWeight.stack(_alike(columns[-1]))
    except ValueError as error:
        raise UnsupportedError(f"a layer's experts are not alike: {error}") from None
    up = up.select_outputs(alternating_rows(up.shape[1])) if len(halves) == 2 else up
    return ExpertWeights(up, down, *biases_of(experts))


def dequantized(experts: Sequence[list[Projection]], dtype: torch.dtype) -> list[torch.Tensor]:
    def values(weight: Any) -> Any:
        return weight.to(dtype) if isinstance(weight, torch.Tensor) else weight.dequantize(dtype)

    return _joined([[values(projection.weight) for projection in expert] for expert in experts])


def biases_of(experts: Sequence[list[Projection]]) -> Sequence[torch.Tensor | None]:
    if experts[0][0].bias is None:
        return None, None
    given: Any = [[projection.bias for projection in expert] for expert in experts]
    return _joined(given)


def _joined(experts: list[list[torch.Tensor]]) -> list[torch.Tensor]:
    *firsts, down = map(torch.stack, zip(*experts, strict=True))
    return [torch.stack(firsts, 2).flatten(1, 2), down]


def _match(key: str) -> re.Match[str] | None:
    return next(filter(None, (re.fullmatch(pattern, key) for pattern in _KEYS)), None)


def _alternating(joined: Projection) -> Projection:
    weight, rows = joined.weight, alternating_rows(joined.weight.shape[0])
    weight = weight[rows] if isinstance(weight, torch.Tensor) else weight.select_outputs(rows)
    return Projection(weight, None if joined.bias is None else joined.bias[rows])


def _alike(weights: list[QuantizedWeight]) -> list[QuantizedWeight]:
    """Decoding drops zero points and input orders that do nothing, which may be only some."""
    parts = {name for weight in weights for name in weight.tensors}

    def completed(weight: QuantizedWeight) -> QuantizedWeight:
        spec, scheme = weight.spec, weight.spec.scheme
        if not scheme.has_half_scales:
            return weight
        plain: Mapping[str, Any] = {
            INPUT_ORDER: torch.arange(spec.in_features, dtype=torch.int32, device=weight.device),
            ZEROS: torch.full_like(weight.tensors[SCALES], 1 << scheme.element.bits - 1).byte(),
        }
        tensors = {name: plain[name] for name in parts & plain.keys()} | weight.tensors
        return QuantizedWeight(
            replace(spec, scheme=replace(scheme, zero_point=ZEROS in parts)), tensors
        )

    return [*map(completed, weights)]
