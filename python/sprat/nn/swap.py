"""Puts a quantized layer in a float one's place, with all that hangs on it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from sprat.formats.experts import ExpertWeights
from sprat.formats.weight import QuantizedWeight
from sprat.nn.choice import is_transformers_model
from sprat.nn.embedding import Embedding
from sprat.nn.experts import Experts
from sprat.nn.float_experts import float_experts
from sprat.nn.float_layers import float_weight
from sprat.nn.linear import Linear
from sprat.nn.packed import BUFFERS
from sprat.nn.replaceable import Replaceable

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_STATE_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
_CONTENTS = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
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
    for weight in map(layer._parameters.get, Replaceable(layer).names):
        if weight is None:
            raise ValueError(
                "a hook works out its weight, as in torch.nn.utils.prune and weight_norm; make "
                "that permanent first, with prune.remove or remove_weight_norm"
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
    own = ["weight", "bias", *BUFFERS]
    own += ["gate_up_proj", "up_proj", "down_proj"] * isinstance(layer, Experts)
    hooks = [kind.strip("_").replace("_", " ") for kind in _HOOKS if getattr(layer, kind)]
    return hooks + [name for name in names if name not in own]


def replace(
    model: nn.Module,
    names: list[str],
    weight: QuantizedWeight | ExpertWeights,
    activation: str | None = None,
) -> None:
    """`names` are all those of one float layer. Its very bias is kept, for optimizers and ties."""
    old: Any = model.get_submodule(names[0])
    new: nn.Module
    if isinstance(weight, ExpertWeights):
        new = float_experts(old).quantized(weight).train(old.training)
        kept = vars(nn.Module()).keys() - _CONTENTS
    else:
        new = _matrix_layer(old, weight, activation)
        kept = vars(old).keys() - {"weight", *_ACCELERATE, *_CONTENTS}
        for name in _CONTENTS:
            vars(new)[name].update(vars(old)[name])
        new._parameters.pop("weight", None)
    _put(model, names, new, kept)


def restore(model: nn.Module, names: list[str], floats: nn.Module) -> None:
    """The reverse, for a float layer that has its weights already."""
    old = model.get_submodule(names[0])
    if not isinstance(old, Experts):
        own = [*BUFFERS, *["bias"] * isinstance(old, Embedding)]
        for kind in ("_parameters", "_buffers", "_modules"):
            vars(floats)[kind].update({k: v for k, v in vars(old)[kind].items() if k not in own})
    _put(model, names, floats, vars(nn.Module()).keys() - _CONTENTS)


def _put(model: nn.Module, names: list[str], new: nn.Module, kept: Iterable[str]) -> None:
    old: Any = model.get_submodule(names[0])
    # Hooks stay in the same dicts, so their handles still work.
    vars(new).update({name: vars(old)[name] for name in kept})
    if hasattr(old, "_hf_hook"):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, old._hf_hook)
    for name in names:
        model.set_submodule(name, new)


def _matrix_layer(old: Any, weight: QuantizedWeight, activation: str | None) -> nn.Module:
    if not isinstance(old, nn.Embedding):
        return Linear(weight, old.bias, float_weight(old).dtype, activation)
    if activation:
        raise ValueError(f"an embedding cannot apply {activation}")
    new = Embedding(weight, old.weight.dtype)
    new._is_scaled = type(old) is not nn.Embedding
    return new


def tie(model: nn.Module, name: str, first: str) -> None:
    """Has a quantized layer let go of its weight, which another holds too."""
    layer: Any = model.get_submodule(name)
    layer._tie_to(model.get_submodule(first))


def untie(model: nn.Module, layers: set[nn.Module]) -> None:
    """Has transformers forget the ties of these layers' weights, and no others.

    The config stays as it is. It may be shared, and its one flag stands for all of a model's ties.
    """
    owner: Any
    for owner in filter(is_transformers_model, model.modules()):
        modules = owner.named_modules(remove_duplicate=False)
        weights = {
            f"{name}.{part}"
            for name, module in modules
            if module in layers
            for part in Replaceable(module).names
        }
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
