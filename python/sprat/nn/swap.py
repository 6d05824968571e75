"""Puts a quantized layer in a float one's place, with all that hangs on it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from sprat.formats.weight import QuantizedWeight
from sprat.nn.choice import is_transformers_model
from sprat.nn.float_layers import float_weight
from sprat.nn.linear import Linear

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_STATE_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
# What accelerate puts on a layer whose input it moves. These are bound to that layer.
_ACCELERATE = ("_hf_hook", "_old_forward", "forward")


@contextlib.contextmanager
def naming(layer: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot quantize {layer}: {error}") from None


def check_swappable(model: nn.Module, name: str) -> None:
    """Raises if something that hangs on the layer needs its float weight, or the layer itself."""
    layer = model.get_submodule(name)
    weight = layer._parameters.get("weight")
    if weight is None:
        raise ValueError(
            "a hook works out its weight, as in torch.nn.utils.prune and weight_norm; make that "
            "permanent first, with prune.remove or remove_weight_norm"
        )
    if type(weight) is not nn.Parameter:
        raise TypeError(f"its weight is a {type(weight).__name__}, and no plain parameter")
    if weight.is_meta and any(hasattr(module, "_hf_hook") for module in model.modules()):
        raise ValueError("it is offloaded; load the model with SpratConfig, and no offloading")
    forward = vars(layer).get("_old_forward", layer.forward)
    if getattr(forward, "__func__", None) is not type(layer).forward or layer._compiled_call_impl:
        raise ValueError("its forward has been replaced or compiled; quantize before that")
    if any(getattr(layer, kind) for kind in _STATE_HOOKS):
        raise ValueError("it has hooks on its state dict, which expect a float weight")


def attachments(layer: nn.Module) -> list[str]:
    """Whatever a layer has but its weight and bias, in words."""
    names = [*layer._parameters, *layer._buffers, *layer._modules]
    own = ("weight", "bias", "_packed", "weight_input_order")
    hooks = [kind.strip("_").replace("_", " ") for kind in _HOOKS if getattr(layer, kind)]
    return hooks + [name for name in names if name not in own]


def replace(
    model: nn.Module, names: list[str], weight: QuantizedWeight, activation: str | None = None
) -> None:
    """`names` are all those of one float layer. Its very bias is kept, for optimizers and ties."""
    old: Any = model.get_submodule(names[0])
    new = Linear(weight, old.bias, float_weight(old).dtype, activation)
    for name, value in vars(old).items():
        if name in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
            vars(new)[name].update(value)
        elif name not in ("weight", *_ACCELERATE):
            vars(new)[name] = value  # Hooks stay in the same dicts, so their handles still work.
    new._parameters.pop("weight", None)
    if hasattr(old, "_hf_hook"):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, old._hf_hook)
    for name in names:
        model.set_submodule(name, new)


def untie(model: nn.Module, layers: set[nn.Module]) -> None:
    """Has transformers forget the ties of these layers' weights, and no others.

    The config stays as it is. It may be shared, and its one flag stands for all of a model's ties.
    """
    owner: Any
    for owner in filter(is_transformers_model, model.modules()):
        modules = owner.named_modules(remove_duplicate=False)
        weights = {f"{name}.weight" for name, module in modules if module in layers}
        ties = owner.all_tied_weights_keys
        kept = {target: source for target, source in ties.items() if not {target, source} & weights}
        if kept != ties:
            owner._tied_weights_keys, owner.all_tied_weights_keys = dict(kept), kept


def declared_ties(model: nn.Module) -> dict[str, str]:
    """The source of each tensor that the model's classes would tie, whatever its config says."""
    return {
        f"{name}.{target}".lstrip("."): f"{name}.{source}".lstrip(".")
        for name, owner in model.named_modules()
        if isinstance(ties := getattr(type(owner), "_tied_weights_keys", None), dict)
        for target, source in ties.items()
    }
