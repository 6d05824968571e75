"""The weights of a layer of experts."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from sprat.formats.elements import FLOAT_ELEMENTS
from sprat.formats.scheme import Scheme, UnsupportedError
from sprat.formats.spec import INPUT_ORDER, INPUT_ROTATION, WeightSpec
from sprat.formats.weight import QuantizedWeight

MOST_EXPERTS = 1024  # SPRAT_MOST_EXPERTS of kernels/abi/sprat.h.
_SHORTEST_RUN = 32


@dataclass(frozen=True, eq=False)
class ExpertWeights:
    """`up` is [E, 2I, H], whose rows are gates and ups in turn, or [E, I, H] with no gate."""

    up: QuantizedWeight
    down: QuantizedWeight  # [E, H, I]
    up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None

    def __post_init__(self) -> None:
        check_shapes(self.up.shape, self.down.shape)
        for weight, bias in ((self.up, self.up_bias), (self.down, self.down_bias)):
            if bias is not None and (
                bias.shape != weight.shape[:2] or bias.dtype not in FLOAT_ELEMENTS
            ):
                raise ValueError(
                    f"the bias of a weight of {list(weight.shape)} must be floats of shape "
                    f"{list(weight.shape[:2])}; got {bias.dtype} {list(bias.shape)}"
                )
        parts = (self.up, self.down, self.up_bias, self.down_bias)
        if len(devices := {str(part.device) for part in parts if part is not None}) > 1:
            raise ValueError(f"the weights and biases are on different devices: {sorted(devices)}")

    @property
    def has_gate(self) -> bool:
        return self.up.shape[1] != self.down.shape[2]

    def to(self, device: torch.device) -> ExpertWeights:
        biases = (bias if bias is None else bias.to(device) for bias in self.biases)
        return ExpertWeights(self.up.to(device), self.down.to(device), *biases)

    def without_down_order(self) -> ExpertWeights:
        """The first weight's outputs take the order that the second wants its inputs in."""
        tensors = dict(self.down.tensors)
        if (order := tensors.pop(INPUT_ORDER, None)) is None:
            return self
        rows = order.long()
        if self.has_gate:
            rows = torch.stack([2 * rows, 2 * rows + 1], -1).flatten(1)
        up = QuantizedWeight.stack([*map(QuantizedWeight.select_outputs, self.up.unbind(), rows)])
        bias = None if self.up_bias is None else self.up_bias.gather(1, rows)
        return ExpertWeights(up, replace(self.down, tensors=tensors), bias, self.down_bias)

    def run_of_experts(self, start: int, length: int) -> ExpertWeights:
        biases = (b if b is None else b.narrow(0, start, length).clone() for b in self.biases)
        return ExpertWeights(*(w.narrow(0, start, length) for w in (self.up, self.down)), *biases)  # type: ignore[arg-type]

    def inner_shard(self, index: int, count: int) -> ExpertWeights:
        """The shards' outputs add up to the whole's, so only the first has the last bias."""
        if count == 1:
            return self
        whole, width = self.without_down_order(), 1 + self.has_gate
        start, length = inner_run(
            self.down.spec, self.down.tensors.get(INPUT_ROTATION), index, count
        )
        rows = (1, width * start, width * length)
        return ExpertWeights(
            whole.up.narrow(*rows),
            whole.down.narrow(2, start, length),
            None if whole.up_bias is None else whole.up_bias.narrow(*rows).clone(),
            whole.down_bias if index == 0 else None,
        )

    @property
    def biases(self) -> tuple[torch.Tensor | None, ...]:
        return self.up_bias, self.down_bias


def check_shapes(up: tuple[int, ...], down: tuple[int, ...]) -> None:
    is_stacked = len(up) == len(down) == 3 and up[0] == down[0]
    if not is_stacked or up[2] != down[1] or up[1] not in (down[2], 2 * down[2]):
        raise ValueError(
            "the experts' weights must be [E, 2I, H], or [E, I, H] with no gate, and [E, H, I]; "
            f"got {list(up)} and {list(down)}"
        )
    if not 1 <= up[0] <= MOST_EXPERTS:
        raise UnsupportedError(f"a layer has from 1 to {MOST_EXPERTS} experts; got {up[0]}")


def inner_run(
    down: WeightSpec, signs: torch.Tensor | None, index: int, count: int
) -> tuple[int, int]:
    """Its start and length. Nothing outside the layer sees it, so runs need not be equal."""
    groups = [scheme.group_size for scheme in Scheme.every(down.scheme.format)]
    inner, unit = down.in_features, max(_SHORTEST_RUN, min(filter(None, groups), default=0))
    unit = unit if signs is None else max(unit, signs.shape[-1])
    if (units := inner // unit) < count:
        raise UnsupportedError(f"experts {inner} wide have no {count} runs of {unit}")
    start, end = (unit * (units * shard // count) for shard in (index, index + 1))
    return start, (inner if index + 1 == count else end) - start
