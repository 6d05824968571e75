"""A quantized weight, apart from any layer, file or device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from sprat.formats import checks
from sprat.formats.codes import nearest_codes, unscaled_values
from sprat.formats.elements import Element
from sprat.formats.rotation import matrix_of, rotated, times_blocks
from sprat.formats.scheme import Scheme
from sprat.formats.slicing import check_rotated_run, input_run, input_run_spec
from sprat.formats.spec import (
    CHANNEL_SCALES,
    CODES,
    INPUT_KEYS,
    INPUT_ORDER,
    INPUT_ROTATION,
    INPUT_SCALE,
    SCALES,
    WeightSpec,
)

# So that the fp32 temporaries stay small, and a GPU is still kept busy.
_SLAB_WEIGHTS = 1 << 25


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A format and its portable tensors: [N, K], or [E, N, K] with a leading axis of experts.

    Make one with `from_float` or `from_tensors`. No method changes a weight's values, or the
    weight that it is called on; as with tensors, a result may share its memory.
    """

    spec: WeightSpec
    tensors: dict[str, torch.Tensor]
    experts: int | None = None

    @staticmethod
    def from_float(
        weight: torch.Tensor,
        format: str = "w4a16",
        *,
        prune: Literal["magnitude"] | None = None,
        **options: Any,
    ) -> QuantizedWeight:
        """Rounds to the nearest codes. The options are those of `sprat.quantize`."""
        if not isinstance(weight, torch.Tensor):
            raise TypeError(f"the weight must be a tensor, not {type(weight).__name__}")
        if weight.dim() not in (2, 3) or weight.shape[:-2] == (0,):
            raise ValueError(f"the weight must be [N, K] or [E, N, K], not {list(weight.shape)}")
        spec = WeightSpec.for_float(weight, format, options)
        checks.check_float_weight(weight, spec.scheme)
        checks.check_pruning(weight, spec.scheme, prune)
        return quantize_weight(weight, spec)

    @staticmethod
    def from_tensors(
        tensors: Mapping[str, torch.Tensor], shape: Sequence[int], format: str, **options: Any
    ) -> QuantizedWeight:
        """From the portable form of a weight of this `shape`, which is checked and not copied."""
        if len(shape) not in (2, 3) or min(shape) < 1:
            raise ValueError(f"the shape must be [N, K] or [E, N, K], not {list(shape)}")
        for name, tensor in tensors.items():
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        # Scales keep their type: casting them would change the weight.
        scales = tensors[SCALES].dtype if SCALES in tensors else torch.bfloat16
        spec = WeightSpec.of(Scheme.of(format, **options), shape[-2], shape[-1], scales)
        return QuantizedWeight(spec, dict(tensors), *shape[:-2]).check()

    @staticmethod
    def cat(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
        """Joins their outputs, as for q, k and v."""
        first = _first_of_alike(weights, "concatenated")
        tensors = dict(first.tensors)
        for name in tensors.keys() & INPUT_KEYS:
            if not all(tensors[name].equal(w.tensors[name]) for w in weights):
                trait = name.removeprefix("weight_").replace("_", " ")
                raise ValueError(f"weights cannot be concatenated that differ in their {trait}")
        for name in first.spec.parts():
            tensors[name] = torch.cat([w.tensors[name] for w in weights], len(first.shape) - 2)
        spec = replace(first.spec, out_features=sum(w.spec.out_features for w in weights))
        return QuantizedWeight(spec, tensors, first.experts)

    @staticmethod
    def stack(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
        """Makes each of them an expert."""
        first = _first_of_alike(weights, "stacked")
        if first.experts or any(w.shape != first.shape for w in weights):
            shapes = sorted({w.shape for w in weights})
            raise ValueError(f"experts must all be of one shape [N, K]; got {shapes}")
        if INPUT_SCALE in first.tensors:
            raise ValueError(f"experts take no {INPUT_SCALE}")
        tensors = {name: torch.stack([w.tensors[name] for w in weights]) for name in first.tensors}
        checks.check_experts_rotation(first.spec, tensors)
        return QuantizedWeight(first.spec, tensors, len(weights))

    @property
    def shape(self) -> tuple[int, ...]:
        matrix = (self.spec.out_features, self.spec.in_features)
        return (self.experts, *matrix) if self.experts else matrix

    @property
    def format(self) -> str:
        return self.spec.scheme.format

    @property
    def options(self) -> dict[str, Any]:
        """The format's options, as `from_tensors` takes them."""
        return {key: value for key, value in self.spec.scheme.options().items() if key != "format"}

    @property
    def device(self) -> torch.device:
        return self.tensors[CODES].device

    def to(self, device: torch.device | str) -> QuantizedWeight:
        return replace(self, tensors={name: t.to(device) for name, t in self.tensors.items()})

    def check(self) -> QuantizedWeight:
        """Raises ValueError if no quantizer could have written its tensors, or else returns it."""
        checks.check_parts(self.spec, self.tensors, self.shape[:-2])
        if self.experts:
            checks.check_experts_rotation(self.spec, self.tensors)
        if self.device.type != "meta":
            for weight in self.unbind() if self.experts else [self]:
                checks.check_values(weight.spec, weight.tensors)
        return self

    def unbind(self) -> list[QuantizedWeight]:
        """Each expert's weight."""
        if not self.experts:
            raise ValueError(f"{self} has no axis of experts")
        return [
            QuantizedWeight(self.spec, {name: t[expert] for name, t in self.tensors.items()})
            for expert in range(self.experts)
        ]

    def narrow(self, dim: int, start: int, length: int) -> QuantizedWeight:
        """A run of the experts, outputs or inputs. A cut inside a group makes groups smaller."""
        rank = len(self.shape)
        if not (-rank <= dim < rank and 0 <= start < start + length <= self.shape[dim]):
            raise IndexError(f"{self} has no run of {length} from {start} in dimension {dim}")
        dim = dim % rank - rank
        if self.experts and dim == -3:
            tensors = {name: t.narrow(0, start, length) for name, t in self.tensors.items()}
            return QuantizedWeight(self.spec, tensors, length)
        if self.experts:
            return self.stack([weight.narrow(dim, start, length) for weight in self.unbind()])
        if dim == -2:
            return self.select_outputs(slice(start, start + length))
        if INPUT_ORDER in self.tensors and length < self.shape[-1]:
            raise ValueError("the inputs of a weight with an input order cannot be cut into runs")
        check_rotated_run(self.tensors.get(INPUT_ROTATION), self.shape[-1], start, length)
        spec = input_run_spec(self.spec, start, length)
        return QuantizedWeight(spec, input_run(self.spec, self.tensors, start, spec))

    def select_outputs(self, index: torch.Tensor | slice) -> QuantizedWeight:
        """These of its outputs, in this order."""
        rows = (slice(None), index) if self.experts else index
        parts = {name: self.tensors[name][rows] for name in self.spec.parts()}
        spec = replace(self.spec, out_features=parts[CODES].shape[len(self.shape) - 2])
        return QuantizedWeight(spec, self.tensors | parts, self.experts)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        if self.experts:
            return torch.stack([weight.dequantize(dtype) for weight in self.unbind()])
        result = torch.empty(self.shape, dtype=dtype, device=self.device)
        order, rows = self.tensors.get(INPUT_ORDER), max(_SLAB_WEIGHTS // self.shape[1], 1)
        for first in range(0, len(result), rows):
            slab = self.select_outputs(slice(first, first + rows))
            values = unscaled_values(slab.spec, slab.tensors)
            if CHANNEL_SCALES in slab.tensors:
                values *= slab.tensors[CHANNEL_SCALES]
            if INPUT_ROTATION in slab.tensors:
                values = times_blocks(values, matrix_of(slab.tensors[INPUT_ROTATION]).T)
            result[first : first + rows] = values if order is None else values[:, order.argsort()]
        return result

    def _with_rotation(self, signs: torch.Tensor | None) -> QuantizedWeight:
        """Says that its codes are of a weight that was rotated so."""
        if signs is None:
            return self
        return replace(
            self, tensors=self.tensors | {INPUT_ROTATION: signs.repeat(*self.shape[:-2], 1)}
        )

    def __repr__(self) -> str:
        return f"QuantizedWeight({list(self.shape)}, {self.spec.scheme})"


def quantize_weight(
    weight: torch.Tensor, spec: WeightSpec, rotation: torch.Tensor | None = None
) -> QuantizedWeight:
    """For a weight, or a stack of them, that has been checked already."""
    if rotation is not None and weight.dim() == 3:  # Each needs a copy in fp32.
        return QuantizedWeight.stack([quantize_weight(expert, spec, rotation) for expert in weight])
    if rotation is not None:
        turned = rotated(weight.detach().float(), rotation)
        return quantize_weight(turned, spec)._with_rotation(rotation)
    if weight.dim() == 2:
        return QuantizedWeight(spec, nearest_codes(weight, spec))
    if spec.scheme.block_scale == Element.E4M3 or spec.scheme.group_rows > 1:  # Scales span rows.
        return QuantizedWeight.stack([quantize_weight(expert, spec) for expert in weight])
    rows = weight.flatten(0, 1)
    tensors = nearest_codes(rows, replace(spec, out_features=len(rows)))
    tensors = {name: torch.unflatten(t, 0, weight.shape[:2]) for name, t in tensors.items()}
    return QuantizedWeight(spec, tensors, len(weight))


def _first_of_alike(weights: Sequence[QuantizedWeight], verb: str) -> QuantizedWeight:
    if not weights or not all(isinstance(weight, QuantizedWeight) for weight in weights):
        raise ValueError(f"only one or more QuantizedWeights can be {verb}")
    traits: dict[str, list[Any]] = {
        "format": [str(w.spec.scheme) for w in weights],
        "type of scale": [w.spec.scale_dtype for w in weights],
        "number of inputs": [w.spec.in_features for w in weights],
        "number of experts": [w.experts for w in weights],
        "having an input order": [INPUT_ORDER in w.tensors for w in weights],
        "having an input scale": [INPUT_SCALE in w.tensors for w in weights],
        "having a rotation": [INPUT_ROTATION in w.tensors for w in weights],
        "device": [w.device for w in weights],
    }
    for trait, values in traits.items():
        if len(distinct := dict.fromkeys(map(str, values))) > 1:
            raise ValueError(
                f"weights cannot be {verb} that differ in {trait}: {' and '.join(distinct)}"
            )
    return weights[0]
