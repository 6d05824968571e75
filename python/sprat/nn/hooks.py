"""Tells whether a module is being watched."""

from torch import nn


def has_hooks(module: nn.Module) -> bool:
    """Of the user's. transformers leaves idle ones behind, after it has collected outputs."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return any(
        not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks
    )
