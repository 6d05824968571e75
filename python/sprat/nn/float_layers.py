"""The float layers that sprat replaces."""

import torch
from torch import nn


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
