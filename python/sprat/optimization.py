"""`sprat.optimize`."""

import functools
from typing import Any, TypeVar

from torch import nn

from sprat.nn.choice import is_transformers_model
from sprat.nn.merging import merge_layers

Model = TypeVar("Model", bound=nn.Module)


def optimize(model: Model) -> Model:
    """Makes a quantized model faster, in place, and returns it. Call it on the model's device.

    Layers that take one input share a launch, and on a GPU `generate` decodes from a CUDA graph.
    What the model saves does not change.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    merge_layers(model)
    modules: list[Any] = [*filter(is_transformers_model, model.modules())]
    for module in modules:
        if module.can_generate() and getattr(module.generate, "func", None) is not _generate:
            module.generate = functools.partial(_generate, module, module.generate)
    return model


def _generate(model: Any, generate: Any, /, *args: Any, **kwargs: Any) -> Any:
    from sprat.decoding.steps import decoding_from_graphs

    with decoding_from_graphs(model):
        return generate(*args, **kwargs)
