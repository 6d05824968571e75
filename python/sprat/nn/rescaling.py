"""RWKV divides some of its weights in place for inference, and multiplies them for training."""

from typing import Any

from torch import nn

_RESCALED = {"RwkvSelfAttention": "output", "RwkvFeedForward": "value"}


def rescaled_layers(model: nn.Module) -> list[nn.Module]:
    owners = (module for module in model.modules() if type(module).__name__ in _RESCALED)
    return [owner.get_submodule(_RESCALED[type(owner).__name__]) for owner in owners]


def undo_rescaling(model: nn.Module) -> None:
    """A model that is opened takes its weights to be whole. This one's next call divides again."""
    for owner in _rescalers(model):
        training, owner.training = owner.training, True
        owner._rescale_layers()
        owner.training = training


def forgo_rescaling(model: nn.Module) -> None:
    """For a model whose weights come and go. It only gives fp16 more room."""
    for owner in _rescalers(model):
        owner._rescale_layers = lambda: None


def _rescalers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if "layers_are_rescaled" in vars(module)]
