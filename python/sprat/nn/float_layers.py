"""The float layers that sprat can replace."""

import torch
from torch import nn

# What a subclass of nn.Linear may define, and still be one.
_HARMLESS_METHODS = {"__init__", "reset_parameters", "extra_repr"}
# By name, so that sprat need not import transformers.
_TRANSFORMERS_LAYERS = ("Conv1D", "FalconLinear")
_SCALING_NAMES = {"super", "forward", "embed_scale", "to", "weight", "dtype"}


def float_weight(module: nn.Module) -> torch.Tensor:
    """The [out, in] weight of an nn.Linear or a transformers Conv1D."""
    if isinstance(module, nn.Linear):
        return module.weight
    if not is_transposed(module):
        raise TypeError(f"expected an nn.Linear or a Conv1D, got {type(module).__name__}")
    weight: torch.Tensor = module.weight.t()  # type: ignore[operator]
    return weight


def is_transposed(module: nn.Module) -> bool:
    return _is_transformers_layer(type(module)) and not isinstance(module, nn.Linear)


def is_replaceable(module: nn.Module) -> bool:
    """Whether a module is known to compute x W^T + b, and to have no other use."""
    kind = type(module)
    if kind is nn.Linear or _is_transformers_layer(kind):
        return True
    # torch's own subclasses are lazy, or parametrized, or read and never called.
    return isinstance(module, nn.Linear) and not any(
        base.__module__.startswith("torch.") or _methods_of(base) - _HARMLESS_METHODS
        for base in kind.__mro__
        if base not in nn.Linear.__mro__
    )


def is_replaceable_embedding(module: nn.Module) -> bool:
    """Whether a module is known only to look up rows, and perhaps to scale them."""
    kind = type(module)
    is_scaled = kind.__name__.endswith("ScaledWordEmbedding") and kind.__module__.startswith(
        "transformers."
    )
    is_known = kind is nn.Embedding or (
        is_scaled and {*kind.forward.__code__.co_names} <= _SCALING_NAMES
    )
    return is_known and module.max_norm is None


def may_share_table(module: nn.Module) -> bool:
    """An embedding, or a head that can be tied to one."""
    return is_replaceable_embedding(module) or (
        is_replaceable(module) and not is_transposed(module)
    )


def _is_transformers_layer(kind: type) -> bool:
    return kind.__name__ in _TRANSFORMERS_LAYERS and kind.__module__.startswith("transformers.")


def _methods_of(kind: type) -> set[str]:
    return {name for name, value in vars(kind).items() if hasattr(value, "__get__")}
