"""Quantizes a whole model."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from tqdm.auto import tqdm

from sprat.calibration.batches import calls_of
from sprat.calibration.experts import calibrated_experts
from sprat.calibration.hessians import samples_of
from sprat.calibration.solver import calibrated_weight
from sprat.calibration.stages import Survey
from sprat.formats.checks import check_float_weight, check_pruning
from sprat.formats.experts import ExpertWeights
from sprat.formats.scheme import GroupSize, Scheme
from sprat.formats.spec import WeightSpec
from sprat.formats.weight import QuantizedWeight, quantize_weight
from sprat.nn import choice, swap
from sprat.nn.float_experts import FloatExperts
from sprat.nn.float_layers import float_weight, is_replaceable
from sprat.nn.replaceable import Replaceable
from sprat.nn.tables import Tables, table_scheme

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
    embeddings: bool | str = False,
    calibration: Iterable[Any] | None = None,
    prune: Literal["magnitude"] | None = None,
    progress: bool | None = None,
) -> Model:
    """Replaces linear layers by `sprat.Linear` and experts by `sprat.Experts`, and returns `model`.

    `group_size` inputs share a scale; None gives one scale a channel. `element` and `input_element`
    choose among a float format's types, such as "e5m2". Each format has its own defaults.

    Heads, routers and adapters stay in float, and so do the modules in `skip`. A name there is
    whole dotted parts, anywhere in the path, and may hold `*`: "layers.0", "layers.*.mlp". With
    `skip=[]`, heads and routers are quantized too. If any layer is refused, none is replaced.

    `embeddings` is True, or a format of their own, to replace the embeddings of tokens by
    `sprat.Embedding` too. A head that is tied to them is then quantized, and stays tied.

    `calibration` is sample inputs, each a tensor or a tuple or dict of the model's arguments. With
    them, weights are rounded by GPTQ and pruned by SparseGPT. Without, a 2:4 format needs weights
    that are 2:4 already, or `prune="magnitude"`. A progress bar is shown by default if calibrating.
    """
    options: dict[str, Any] = {
        "group_size": group_size,
        "zero_point": zero_point,
        "element": element,
        "input_element": input_element,
    }
    check_pruning(None, Scheme.of(format, **options), prune)
    if not isinstance(model, nn.Module) or is_replaceable(model):
        raise TypeError("quantize takes a model; for one layer, use sprat.Linear.from_linear")
    # Only names are held, so that each float weight is freed as soon as it is replaced.
    patterns = choice.patterns_of(skip)
    tables = Tables(model, table_scheme(embeddings, format, options), patterns)
    layers = choice.layers_to_replace(model, patterns, tables.names)
    specs = {}
    for name in layers:
        with swap.naming(name):
            swap.check_swappable(model, name)
            specs[name] = [_checked_spec(w, format, options) for w in _weights_at(model, name)]
    choice.warn_of_float_experts(model)

    shown = calibration is not None if progress is None else progress
    with torch.no_grad(), _evaluating(model):
        survey = None
        if calibration is not None and layers:
            survey = Survey(model, list(layers), calls_of(model, calibration), shown)
        for name in layers:
            if survey is None or name not in survey.reached:
                with swap.naming(f"{name}, which no calibration batch reaches" if survey else name):
                    _check_pruning(_weights_at(model, name), specs[name][0].scheme, prune)
        swap.untie(model, {model.get_submodule(name) for name in layers})
        weights = _quantized_weights(model, specs, survey)
        title = f"Quantizing to {format}"
        for name, quantized in tqdm(weights, title, len(layers), unit="layer", disable=not shown):
            swap.replace(model, layers[name], quantized)
        tables.quantize()
    return model


def _weights_at(model: nn.Module, name: str) -> list[torch.Tensor]:
    return [*Replaceable(model.get_submodule(name)).weights().values()]


def _checked_spec(weight: torch.Tensor, format: str, options: dict[str, Any]) -> WeightSpec:
    spec = WeightSpec.for_float(weight, format, options)
    check_float_weight(weight, spec.scheme)
    return spec


def _check_pruning(weights: list[torch.Tensor], scheme: Scheme, prune: str | None) -> None:
    for weight in weights:
        check_pruning(weight, scheme, prune)


def _quantized_weights(
    model: nn.Module, specs: dict[str, list[WeightSpec]], survey: Survey | None
) -> Iterator[tuple[str, QuantizedWeight | ExpertWeights]]:
    """The caller replaces each layer at once, so that later ones are calibrated on its output."""
    left = dict(specs)
    for stage in survey.stages() if survey else []:
        samples = samples_of(model, stage)
        for name in list(samples):
            with swap.naming(name):
                weight = _calibrated(model.get_submodule(name), samples.pop(name), left.pop(name))
            yield name, weight
    if survey and left:
        warnings.warn(
            f"sprat: no calibration batch reaches {len(left)} layers, such as {next(iter(left))}, "
            "so they are quantized without calibration",
            stacklevel=1,
        )
    for name, its_specs in left.items():
        yield name, _nearest(Replaceable(model.get_submodule(name)), its_specs)


def _nearest(layer: Replaceable, specs: list[WeightSpec]) -> QuantizedWeight | ExpertWeights:
    return layer.joined([*map(quantize_weight, layer.weights().values(), specs)])


def _calibrated(
    module: nn.Module, samples: Any, specs: list[WeightSpec]
) -> QuantizedWeight | ExpertWeights:
    if floats := FloatExperts.of(module):
        return calibrated_experts(floats, samples, specs)
    return calibrated_weight(float_weight(module), samples, specs[0])


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Dropout would spoil calibration. Modes are kept by name, since modules are replaced."""
    modes = {name: module.training for name, module in model.named_modules()}
    model.eval()
    try:
        yield
    finally:
        for name, module in model.named_modules():
            module.training = modes.get(name, module.training)
