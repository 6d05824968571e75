"""Sample inputs, as users give them."""

from collections.abc import Iterable, Mapping
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map_only


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def on(self, module: nn.Module) -> Any:
        return module(*self.args, **self.kwargs)


def calls_of(model: nn.Module, batches: Iterable[Any]) -> list[Call]:
    """A batch is a tensor, a sequence of arguments, or a mapping of keywords."""
    if isinstance(batches, torch.Tensor):
        batches = batches.split(1)
    elif isinstance(batches, Mapping | str):
        batches = [batches]
    elif not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(f"calibration must be batches of sample inputs; got {batches!r}")
    calls = [_call_of(batch) for batch in batches]
    calls = [row for call in calls for row in _without_padding(_completed(call, model))]
    if not calls:
        raise ValueError("calibration has no batches, or only padding")
    device = next(model.parameters()).device
    moved: list[Call] = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), calls)
    return moved


def _call_of(batch: Any) -> Call:
    if isinstance(batch, torch.Tensor):
        return Call((batch,), {})
    if isinstance(batch, Mapping):
        return Call((), dict(batch))
    if isinstance(batch, tuple | list) and any(isinstance(part, torch.Tensor) for part in batch):
        return Call(tuple(batch), {})
    raise TypeError(
        "a calibration batch must be a tensor, or a tuple or dict of the model's arguments, such "
        f"as a tokenizer returns with return_tensors='pt'; got {type(batch).__name__}"
    )


def _completed(call: Call, model: nn.Module) -> Call:
    """A transformers model's arguments, by name, with those that calibration needs."""
    parameters, config = signature(model.forward).parameters, getattr(model, "config", None)
    named = [name for name, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD]
    if "attention_mask" in named and len(call.args) <= len(named):
        call = Call((), dict(zip(named, call.args, strict=False)) | call.kwargs)
    kwargs = dict(call.kwargs)
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    if "use_cache" in parameters or (takes_any and hasattr(config, "use_cache")):
        # A block is run twice on one input, and a cache would remember the first time.
        kwargs["use_cache"] = False
    has_targets = kwargs.keys() & {"labels", "decoder_input_ids", "decoder_inputs_embeds"}
    if getattr(config, "is_encoder_decoder", False) and "input_ids" in kwargs and not has_targets:
        kwargs["decoder_input_ids"] = kwargs["input_ids"]
        if "attention_mask" in kwargs:
            kwargs["decoder_attention_mask"] = kwargs["attention_mask"]
    return Call(call.args, kwargs)


def _without_padding(call: Call) -> list[Call]:
    """Each sequence of a padded batch becomes a call of its own, of its real tokens alone.

    Masking a layer's inputs would not do: experts and cross-attention see other rows than the mask.
    """
    masks = {key: mask.bool() for key in call.kwargs if (mask := _mask_of(key, call)) is not None}
    tokens = [key for key in masks if not key.endswith("attention_mask")]
    if all(masks[key].all() for key in tokens):
        return [call]
    size = len(masks[tokens[0]])
    tensors = {key: t for key, t in call.kwargs.items() if isinstance(t, torch.Tensor) and t.dim()}
    if size > 1 and (whole := [key for key, t in tensors.items() if len(t) not in (1, size)]):
        raise ValueError(
            f"a calibration batch has padding, and its {whole[0]} cannot be divided among its "
            "sequences; give them one at a time"
        )
    calls = []
    for row in range(size):
        own = {key: t[row : row + 1] for key, t in tensors.items() if len(t) == size}
        own |= {key: own[key][:, mask[row].to(own[key].device)] for key, mask in masks.items()}
        if all(own[key].numel() for key in masks):
            calls.append(Call(call.args, call.kwargs | own))
    return calls


def _mask_of(key: str, call: Call) -> torch.Tensor | None:
    """The mask of an argument's real tokens, if it has a value for each token."""
    kwargs = call.kwargs
    is_target = key.startswith("decoder_") or (
        key == "labels" and "decoder_attention_mask" in kwargs
    )
    mask, value = (
        kwargs.get("decoder_attention_mask" if is_target else "attention_mask"),
        kwargs[key],
    )
    if isinstance(mask, torch.Tensor) and isinstance(value, torch.Tensor) and mask.dim() == 2:
        return mask if value.shape[:2] == mask.shape else None
    return None
