"""Replaces a model's float linear layers."""

import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn
from tqdm.auto import tqdm

from sprat.formats.scheme import GroupSize, Scheme
from sprat.nn.float_layers import float_weight, is_replaceable
from sprat.nn.linear import Linear, checked_spec

Model = TypeVar("Model", bound=nn.Module)


def quantize(
    model: Model,
    format: str = "w4a16",
    *,
    group_size: GroupSize = "auto",
    zero_point: bool | None = None,
    element: str | None = None,
    input_element: str | None = None,
    skip: Iterable[str] | None = None,
    progress: bool = False,
) -> Model:
    """Replaces each `nn.Linear` and transformers `Conv1D` by a `sprat.Linear`, and returns `model`.

    `group_size` inputs share a scale; None gives one scale a channel. `element` and `input_element`
    choose among a float format's types, such as "e5m2". Each format has its own defaults.

    `skip` names modules to leave in float, with all that they contain. A name is whole dotted
    parts, anywhere in the path, and may hold `*`: "lm_head", "layers.0", "layers.*.mlp". By default
    a language model's output head is skipped. If any layer is refused, none is replaced.
    """
    scheme = Scheme.of(
        format,
        group_size=group_size,
        zero_point=zero_point,
        element=element,
        input_element=input_element,
    )
    if not isinstance(model, nn.Module) or is_replaceable(model):
        raise TypeError("quantize takes a model; for one layer, use sprat.Linear.from_linear")
    layers = _layer_names(model, _default_skip(model) if skip is None else _checked(model, skip))
    if not layers:
        raise ValueError("the model has no float linear layer left to quantize")
    for name, *_ in layers:
        _check_layer(model.get_submodule(name), name, scheme)

    # Only names are held, so that each float weight is freed as soon as it is replaced.
    for names in tqdm(layers, desc=f"Quantizing to {format}", unit="layer", disable=not progress):
        layer = Linear.from_linear(model.get_submodule(names[0]), **scheme.options())
        for name in names:
            model.set_submodule(name, layer)
    if isinstance(_output_head(model), Linear):
        model.config.tie_word_embeddings = False  # type: ignore[union-attr]
    return model


def _layer_names(model: nn.Module, skip: list[str]) -> list[list[str]]:
    """The names of each layer to replace. A shared layer has several, and stays shared."""
    layers: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if is_replaceable(module):
            layers.setdefault(module, []).append(name)
    return [names for names in layers.values() if not any(_matches(names, p) for p in skip)]


def _matches(names: Iterable[str], pattern: str) -> bool:
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in names)


def _checked(model: nn.Module, skip: Iterable[str]) -> list[str]:
    patterns = [skip] if isinstance(skip, str) else list(skip)
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for pattern in patterns:
        if not _matches(names, pattern):
            warnings.warn(f"sprat: skip names {pattern!r}, which is not in the model", stacklevel=3)
    return patterns


def _default_skip(model: nn.Module) -> list[str]:
    head = _output_head(model)
    return ["lm_head", *(name for name, module in model.named_modules() if module is head)]


def _output_head(model: nn.Module) -> nn.Module | None:
    find = getattr(model, "get_output_embeddings", None)
    return find() if find else None


def _check_layer(module: nn.Module, name: str, scheme: Scheme) -> None:
    weight = float_weight(module)
    assert weight is not None
    try:
        checked_spec(weight, scheme)
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot quantize {name}: {error}") from None
