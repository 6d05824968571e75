"""Finds and replaces a model's float linear layers."""

import contextlib
import re
import warnings
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

import torch
from torch import nn

from sprat.nn.float_layers import float_weight, is_replaceable
from sprat.nn.linear import Linear


def layers_to_replace(model: nn.Module, skip: Iterable[str] | None) -> dict[str, list[str]]:
    """All the names of each layer, by its first. A shared layer has several, and stays shared."""
    patterns = _default_skip(model) if skip is None else _checked(model, skip)
    layers: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if is_replaceable(module):
            layers.setdefault(module, []).append(name)
    chosen = [names for names in layers.values() if not any(matches(names, p) for p in patterns)]
    if not chosen:
        raise ValueError("the model has no float linear layer left to quantize")
    return {names[0]: names for names in chosen}


def warn_of_float_experts(model: nn.Module) -> None:
    """transformers holds all of a layer's experts as one tensor, which is no linear layer."""
    stacks = {name: p for name, p in model.named_parameters() if p.dim() == 3 and "expert" in name}
    if stacks:
        kinds = sorted({re.sub(r"\.\d+\.", ".*.", name) for name in stacks})
        share = sum(p.numel() for p in stacks.values()) / sum(p.numel() for p in model.parameters())
        warnings.warn(
            f"sprat: the experts are not linear layers, so {' and '.join(kinds)} are left in "
            f"float: {share:.0%} of the float weights",
            stacklevel=3,
        )


@contextlib.contextmanager
def naming(layer: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot quantize {layer}: {error}") from None


def weight_at(model: nn.Module, name: str) -> torch.Tensor:
    weight = float_weight(model.get_submodule(name))
    assert weight is not None
    return weight


def replace(model: nn.Module, names: list[str], layer: Linear) -> None:
    for name in names:
        model.set_submodule(name, layer)
    if _output_head(model) is layer:
        model.config.tie_word_embeddings = False  # type: ignore[union-attr]


def matches(names: Iterable[str], pattern: str) -> bool:
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in names)


def _checked(model: nn.Module, skip: Iterable[str]) -> list[str]:
    patterns = [skip] if isinstance(skip, str) else list(skip)
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for pattern in patterns:
        if not matches(names, pattern):
            warnings.warn(f"sprat: skip names {pattern!r}, which is not in the model", stacklevel=4)
    return patterns


def _default_skip(model: nn.Module) -> list[str]:
    head = _output_head(model)
    return ["lm_head", *(name for name, module in model.named_modules() if module is head)]


def _output_head(model: nn.Module) -> nn.Module | None:
    find = getattr(model, "get_output_embeddings", None)
    return find() if find else None
