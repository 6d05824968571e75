"""Quantizes a whole model."""

import contextlib
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from tqdm.auto import tqdm

from sprat.calibration.batches import calls_of
from sprat.calibration.experts import calibrated_experts
from sprat.calibration.folding import Folds
from sprat.calibration.hessians import samples_of
from sprat.calibration.smoothing import Consumer, best_scales
from sprat.calibration.solver import calibrated_weight
from sprat.calibration.stages import Stage, Survey
from sprat.formats.checks import check_float_weight
from sprat.formats.experts import ExpertWeights
from sprat.formats.scheme import GroupSize
from sprat.formats.weight import QuantizedWeight, quantize_weight
from sprat.nn import choice, swap
from sprat.nn.float_layers import is_replaceable
from sprat.nn.recipe import Formats, Recipe
from sprat.nn.replaceable import Replaceable
from sprat.nn.tables import Tables
from sprat.runtime.memory import release_temporaries

Model = TypeVar("Model", bound=nn.Module)


def quantize(
    model: Model,
    format: Formats = "w4a16",
    *,
    group_size: GroupSize = "auto",
    zero_point: bool | None = None,
    element: str | None = None,
    input_element: str | None = None,
    skip: Iterable[str] | None = None,
    embeddings: bool | str = False,
    calibration: Iterable[Any] | Literal[False] | None = None,
    prune: Literal["magnitude"] | None = None,
    rotate: bool | None = None,
    smooth: bool | None = None,
    progress: bool | None = None,
) -> Model:
    """Replaces linear layers by `sprat.Linear` and experts by `sprat.Experts`, and returns `model`.

    `group_size` inputs share a scale; None gives one scale a channel. `element` and `input_element`
    choose among a float format's types, such as "e5m2". Each format has its own defaults.

    Heads, routers and adapters stay in float, and so do the modules in `skip`. A name there is
    whole dotted parts, anywhere in the path, and may hold `*`: "layers.0", "layers.*.mlp". With
    `skip=[]`, heads and routers are quantized too. If any layer is refused, none is replaced.

    `format` may map such names to formats, as in `{"*": "w4a16", "down_proj": "w8a16"}`.

    `embeddings` is True, or a format of their own, to replace the embeddings of tokens by
    `sprat.Embedding` too. A head that is tied to them is then quantized, and stays tied.

    `calibration` is sample inputs, each a tensor or a tuple or dict of the model's arguments. With
    them, weights are rounded by GPTQ and pruned by SparseGPT. w4a4 and w2a16 need them, or
    `calibration=False`. Without, a 2:4 format needs weights that are 2:4 already, or
    `prune="magnitude"`. A progress bar is shown by default if calibrating.

    `smooth` has calibration rescale channels, as it does by default in the formats that gain.
    `rotate` turns inputs and weights by a block Hadamard matrix, as w4a4 and mxfp4 do by default.
    """
    options = {
        "group_size": group_size,
        "zero_point": zero_point,
        "element": element,
        "input_element": input_element,
    }
    recipe = Recipe(format, options, skip, embeddings, prune, rotate, smooth)
    if not isinstance(model, nn.Module) or is_replaceable(model):
        raise TypeError("quantize takes a model; for one layer, use sprat.Linear.from_linear")
    if smooth and (calibration is None or calibration is False):
        raise ValueError("smoothing needs calibration")
    if calibration is None:
        recipe.ask_for_calibration("Give calibration some sample inputs", "calibration=False")
    calibration = None if calibration is False else calibration
    job = Job(model, recipe)
    job.check_values(job.layers)
    shown = calibration is not None if progress is None else progress
    with torch.no_grad(), _evaluating(model):
        survey = None
        if calibration is not None and job.layers:
            survey = Survey(model, list(job.layers), calls_of(model, calibration), shown)
        reached = survey.reached if survey else set()
        job.check_pruning([name for name in job.layers if name not in reached], bool(survey))
        job.untie()
        total, title = len(job.layers), f"Quantizing to {recipe}"
        with tqdm(desc=title, total=total, unit="layer", disable=not shown) as job.progress:
            for stage in survey.stages() if survey else []:
                job.calibrate(stage)
            if survey:
                warn_of_unreached(job.left)
            job.round_to_nearest(list(job.left))
        job.tables.quantize()
    return model


class Job:
    """The layers of a model that are to be quantized, and the steps that do it.

    Only names are held, so that each float weight is freed as soon as it is replaced.
    """

    progress: Any = None

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self._model, self._recipe, self.tables = model, recipe, Tables(model, recipe)
        self.layers = choice.layers_to_replace(model, recipe, self.tables.names)
        self.left = {}  # The specs of each layer's weights, until it is replaced.
        for name, names in self.layers.items():
            with swap.naming(name):
                swap.check_swappable(model, name)
                layer = self._layer(name)
                weights = layer.weights().items()
                self.left[name] = [recipe.spec_of(layer.names_of(p, names), w) for p, w in weights]
        self._folds = Folds(model)
        choice.warn_of_float_experts(model)

    def check_values(self, names: Iterable[str]) -> None:
        for name in names:
            with swap.naming(name):
                for weight, spec in self._weights_and_specs(name):
                    check_float_weight(weight, spec.scheme)

    def check_pruning(self, names: Iterable[str], is_calibrating: bool) -> None:
        """For layers that will be rounded to nearest."""
        for name in names:
            with swap.naming(name + ", which no calibration batch reaches" * is_calibrating):
                for weight, spec in self._weights_and_specs(name):
                    self._recipe.check_pruning(weight, spec)

    def untie(self) -> None:
        swap.untie(self._model, {*map(self._model.get_submodule, self.layers)})

    def calibrate(self, stage: Stage) -> None:
        """Replaces those of its layers that get any input."""
        samples = self.smooth(stage)
        for name in list(samples):
            with swap.naming(name):
                weight = self._calibrated(name, samples.pop(name))
            release_temporaries(self.left[name][0].out_features * self.left[name][0].in_features)
            self._replace(name, weight)

    def smooth(self, stage: Stage) -> dict[str, Any]:
        """Smooths its layers, and returns their samples as they are afterwards."""
        wanted = {name for name in stage.layers if self._recipe.smooths(self.left[name][0].scheme)}
        folds = []
        for fold in self._folds.within(stage) if wanted and stage.block else []:
            names = [f"{stage.block}.{name}" for name in fold.consumers]
            kept = self._recipe.skips([f"{stage.block}.{fold.producer}"])
            if wanted.issuperset(names) and not kept:
                folds.append((fold, names))
        release_temporaries()
        followers = {name: names[0] for _, names in folds for name in names[1:]}
        samples = samples_of(self._model, stage, followers)
        for fold, names in folds:
            if hessian := samples.get(names[0]):
                consumers = [Consumer(*self._parts_of(name)[0]) for name in names]
                scales = best_scales(consumers, hessian, fold.sources)
                hessian.divide_inputs(fold.apply(self._model.get_submodule(stage.block), scales))
        return samples

    def round_to_nearest(self, names: Iterable[str]) -> None:
        for name in names:
            weights = [quantize_weight(*parts) for parts in self._parts_of(name)]
            self._replace(name, self._layer(name).joined(weights))

    def leave_blank(self, names: Iterable[str]) -> None:
        """Replaces them by quantized layers with no values, for a state dict to fill."""
        for name in names:
            self._model.get_submodule(name).to("meta")
            self.round_to_nearest([name])

    def _replace(self, name: str, weight: QuantizedWeight | ExpertWeights) -> None:
        swap.replace(self._model, self.layers[name], weight)
        del self.left[name]
        if self.progress is not None:
            self.progress.update()

    def _calibrated(self, name: str, samples: Any) -> QuantizedWeight | ExpertWeights:
        if floats := self._layer(name).experts:
            _, specs, rotations = zip(*self._parts_of(name), strict=True)
            return calibrated_experts(floats, samples, specs, rotations)
        ((weight, spec, rotation),) = self._parts_of(name)
        return calibrated_weight(weight, samples, spec, rotation)

    def _parts_of(self, name: str) -> list[Any]:
        """Each weight, with its spec and its rotation."""
        pairs = self._weights_and_specs(name)
        return [(weight, spec, self._recipe.rotation_for(weight, spec)) for weight, spec in pairs]

    def _layer(self, name: str) -> Replaceable:
        return Replaceable(self._model.get_submodule(name))

    def _weights_and_specs(self, name: str) -> list[tuple[torch.Tensor, Any]]:
        return [*zip(self._layer(name).weights().values(), self.left[name], strict=True)]


def warn_of_unreached(names: Collection[str]) -> None:
    if names:
        warnings.warn(
            f"sprat: no calibration batch reaches {len(names)} layers, such as "
            f"{next(iter(names))}, so they are quantized without calibration",
            stacklevel=1,
        )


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
