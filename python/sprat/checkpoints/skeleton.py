"""Builds a transformers model that has its structure and buffers, but no weights."""

import threading
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook


def build_skeleton(config: dict[str, Any], dtype: torch.dtype | None) -> Any:
    """Parameters go to the meta device. Buffers stay real: checkpoints lack the computed ones."""
    import transformers

    name = (config.get("architectures") or [None])[0]
    kind = getattr(transformers, str(name), None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise ValueError(f"transformers {transformers.__version__} has no architecture {name!r}")
    model_class: Any = kind
    settings = model_class.config_class.from_dict(config)
    builder = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta or threading.get_ident() != builder:  # The hook is process-wide.
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return model_class._from_config(settings, dtype=dtype or settings.dtype)
