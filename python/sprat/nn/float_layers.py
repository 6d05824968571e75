"""The float layers that sprat replaces."""

from typing import Any

import torch
from torch import nn

from sprat.formats.elements import FLOAT_ELEMENTS, SCALE_DTYPES, Element
from sprat.formats.scheme import Scheme
from sprat.formats.sparsity import is_two_of_four
from sprat.formats.stored import WeightSpec, check_magnitudes, largest_size


def float_weight(module: nn.Module) -> torch.Tensor | None:
    """The [out, in] weight of an nn.Linear or a transformers Conv1D; None for anything else."""
    kind = type(module)
    if isinstance(module, nn.Linear):
        return module.weight
    # By name, so that sprat need not import transformers.
    if kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers."):
        return module.get_parameter("weight").t()
    return None


def is_replaceable(module: nn.Module) -> bool:
    """A subclass of nn.Linear may compute something else, or be read and never called."""
    is_subclass = isinstance(module, nn.Linear) and type(module) is not nn.Linear
    return not is_subclass and float_weight(module) is not None


def checked_weight(
    module: nn.Module, format: str, options: dict[str, Any]
) -> tuple[torch.Tensor, WeightSpec]:
    """A layer's weight, and the spec that it would be quantized to. Raises if it cannot be."""
    weight = float_weight(module)
    if weight is None:
        raise TypeError(f"expected an nn.Linear or a Conv1D, got {type(module).__name__}")
    if weight.dtype not in FLOAT_ELEMENTS:
        raise TypeError(f"the weight must be float16, bfloat16 or float32, not {weight.dtype}")
    # bf16 has the range for any fp32 weight, and for its scales.
    half = weight.dtype if weight.dtype in SCALE_DTYPES else torch.bfloat16
    scheme = Scheme.of(format, **options, preferred=FLOAT_ELEMENTS[half])
    spec = WeightSpec.of(scheme, weight.shape[0], weight.shape[1], half)
    if not weight.is_meta:
        largest = largest_size(weight)
        check_magnitudes(largest, "the weight")
        if scheme.element == Element.FP16:
            check_magnitudes(largest.half(), "the weight, as fp16,")
    return weight, spec


def check_pruning(weight: torch.Tensor | None, scheme: Scheme, prune: str | None) -> None:
    """For a weight that is not calibrated. Pruning it does such harm that it must be asked for."""
    if prune not in (None, "magnitude"):
        raise ValueError(f"prune must be 'magnitude' or None; got {prune!r}")
    if prune and not scheme.is_sparse:
        raise ValueError(f"{scheme.format} is dense, so it cannot be pruned; the 2:4 formats can")
    if prune or not scheme.is_sparse or weight is None or weight.is_meta:
        return
    if not is_two_of_four(weight):
        raise ValueError(
            "the weight is not 2:4. Give sprat.quantize some calibration batches, or ask for "
            'prune="magnitude", which ruins most models'
        )
