"""From a checkpoint's names for its tensors and layers to a transformers model's."""

from typing import Any

from torch import nn

from sprat.checkpoints.tensors import LayerTensors, Tensors
from sprat.nn.float_layers import float_weight, is_replaceable


def adopt_names(model: Any, tensors: Tensors) -> None:
    """transformers has moved modules over the years, and a head puts a prefix on all of them."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
    renamings = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]
    known, prefix = model.state_dict().keys(), f"{model.base_model_prefix}."

    def new_name(name: str) -> str:
        if name in known:
            return name
        renamed = name
        for renaming in renamings:
            renamed, _ = renaming.rename_source_key(renamed)
        choices = (renamed, name, prefix + renamed, renamed.removeprefix(prefix))
        return next((choice for choice in choices if choice.rpartition(".")[0] in modules), name)

    tensors.rename(new_name)


def linear_layers(model: nn.Module, tensors: Tensors) -> list[LayerTensors]:
    layers = []
    for name, module in model.named_modules(remove_duplicate=False):
        weight = float_weight(module)
        if weight is not None and is_replaceable(module):
            n, k = weight.shape
            layers.append(LayerTensors(tensors, name, n, k, type(module).__name__))
    return layers
