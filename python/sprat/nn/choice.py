"""Which of a model's layers are quantized."""

import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import Any

from torch import nn

from sprat.nn.float_experts import FloatExperts
from sprat.nn.float_layers import is_replaceable
from sprat.nn.patterns import matches
from sprat.nn.recipe import Recipe
from sprat.nn.replaceable import Replaceable
from sprat.nn.rescaling import rescaled_layers

_HEAD = re.compile(r"(\w+_)?(heads?|classifier|score)|qa_outputs")
_ROUTER = re.compile(r"(\w+_)?(gate|gating|router)")


def layers_to_replace(
    model: nn.Module, recipe: Recipe, taken: Collection[str] = ()
) -> dict[str, list[str]]:
    """All the names of each layer, by its first. A shared layer has several, and stays shared.

    Those that are `taken` are quantized some other way.
    """
    names = names_of_modules(model)
    never = _within([*_adapters(model), *rescaled_layers(model)])
    layers = {
        module: Replaceable(module).all_names(its_names)
        for module, its_names in names.items()
        if module not in never and (is_replaceable(module) or FloatExperts.of(module))
    }
    recipe.check_names([*chain(*names.values())], [*chain(*layers.values())])
    kept = (
        []
        if recipe.takes_heads
        else [*heads(model), *sensitive_layers(model), *_fp32_layers(model)]
    )
    in_float = _within(kept)
    chosen = [
        names[module]
        for module, its_names in layers.items()
        if recipe.has_format(its_names) and (module not in in_float or recipe.asks_for(its_names))
        if names[module][0] not in taken and not recipe.skips(names[module])
    ]
    if not chosen and not taken:
        raise ValueError("the model has no float linear layer left to quantize")
    return {its_names[0]: its_names for its_names in chosen}


def _within(modules: Iterable[nn.Module]) -> set[nn.Module]:
    return {layer for module in modules for layer in module.modules()}


def names_of_modules(model: nn.Module) -> dict[nn.Module, list[str]]:
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    return names


def is_transformers_model(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix") and hasattr(module, "all_tied_weights_keys")


def warn_of_float_experts(model: nn.Module) -> None:
    """Of those whose code computes something that `sprat.Experts` does not."""
    kinds, weights = set(), 0
    for module in model.modules():
        stacks = [p.numel() for p in module.parameters(recurse=False) if p.dim() > 1]
        is_of_experts = "Expert" in type(module).__name__
        if stacks and is_of_experts and not FloatExperts.of(module):
            kinds.add(type(module).__name__)
            weights += sum(stacks)
    if kinds:
        share = weights / sum(p.numel() for p in model.parameters())
        warnings.warn(
            f"sprat: no kernel computes what {' or '.join(sorted(kinds))} does, so those experts "
            f"are left in float: {share:.0%} of the float weights",
            stacklevel=3,
        )


def _children(model: nn.Module) -> Iterator[tuple[Any, str, nn.Module]]:
    for parent in model.modules():
        for name, child in parent.named_children():
            yield parent, name, child


def _adapters(model: nn.Module) -> Iterator[nn.Module]:
    for parent, name, child in _children(model):
        # Each of PEFT's wrappers lists the children that it trains.
        trained = (*getattr(type(parent), "adapter_layer_names", ()), "prompt_encoder")
        if name in trained or name.startswith("lora_"):
            yield child


def heads(model: nn.Module) -> Iterator[nn.Module]:
    """A task's head is whatever a transformers model has beside its base model."""
    for parent, name, child in _children(model):
        is_top = name == "lm_head"
        if is_transformers_model(parent) and not any(map(is_transformers_model, child.modules())):
            is_top = is_head(name) or parent.base_model not in (parent, child)
        if is_top:
            yield child
    owner: Any
    for owner in filter(is_transformers_model, model.modules()):
        if isinstance(head := owner.get_output_embeddings(), nn.Module):
            yield head


def is_head(name: str) -> bool:
    return bool(_HEAD.fullmatch(name.rpartition(".")[2]))


def sensitive_layers(model: nn.Module) -> Iterator[nn.Module]:
    """Routers, and a weight that Mamba multiplies by itself, and so would dequantize each step."""
    for parent, name, child in _children(model):
        is_gate = _ROUTER.fullmatch(name) and any("expert" in other for other in parent._modules)
        is_router = type(child).__name__.endswith(("Router", "Gating"))
        if is_gate or is_router or name in ("router", "dt_proj"):
            yield child


def _fp32_layers(model: nn.Module) -> Iterator[nn.Module]:
    """Those that transformers keeps in fp32 in a 16-bit model. No GPU kernel takes fp32 inputs."""
    owner: Any
    for owner in filter(is_transformers_model, model.modules()):
        plan = owner._get_dtype_plan(next(owner.parameters(), nn.Parameter()).dtype)
        for name, module in owner.named_modules() if plan else ():
            if any(matches([f"{name}.weight"], pattern) for pattern in plan):
                yield module
