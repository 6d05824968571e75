"""Builds a transformers model that has its structure and computed buffers, but no weights."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from sprat.checkpoints.folders import CONFIG_FILE
from sprat.checkpoints.tensors import FLOATS, Tensors

# Settings that transformers loops over, or makes a list of, before any weight can be compared.
_COUNT = re.compile(r"(^|_)(layers?|experts|blocks|depths?)$")
_LEAST_COUNT_LIMIT = 1024
_LEAST_BUFFER_LIMIT = 256 << 20
_WEIGHTS_A_BYTE = 4  # No format has under two bits a weight.


def build_skeleton(config: dict[str, Any], dtype: torch.dtype | None, tensors: Tensors) -> Any:
    """Refuses sizes that `tensors` could not fill, before anything of those sizes is made."""
    model_class = _model_class(config)
    _check_counts(config, tensors)
    try:
        settings = model_class.config_class.from_dict(config)
        dtype = dtype or settings.dtype or _commonest_float(tensors)
        with torch.device("meta"):
            model = model_class._from_config(settings, dtype=dtype)
    except Exception as error:  # Bad values fail in transformers in many ways.
        cause = f"transformers knows no {error}" if isinstance(error, KeyError) else repr(error)
        raise ValueError(
            f"{CONFIG_FILE} does not describe a {model_class.__name__}: {cause}"
        ) from None
    _check_sizes(model, tensors)
    saved = model.state_dict().keys()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in saved:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()  # Computes those buffers. The parameters have no values to set.
    return model


def _model_class(config: dict[str, Any]) -> Any:
    import transformers

    names = config.get("architectures")
    if not (isinstance(names, list) and names and isinstance(names[0], str)):
        raise ValueError(f"{CONFIG_FILE} lists no architectures")
    kind = getattr(transformers, names[0], None)
    if kind is None:  # Early checkpoints spell some otherwise, such as LLaMAForCausalLM.
        spellings = {name.lower(): name for name in dir(transformers)}
        kind = getattr(transformers, spellings.get(names[0].lower(), ""), None)
    if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
        return kind
    raise ValueError(f"transformers {transformers.__version__} has no architecture {names[0]!r}")


def _numbers(value: Any, key: str = "") -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _numbers(inner, name)
    elif isinstance(value, list):
        for inner in value:
            yield from _numbers(inner, key)
    elif isinstance(value, int | float):
        yield key, value


def _check_counts(config: dict[str, Any], tensors: Tensors) -> None:
    longest = max((size for entry in tensors.entries.values() for size in entry.shape), default=0)
    for key, count in _numbers(config):
        limit = longest if key == "num_labels" else len(tensors.entries)
        if (key == "num_labels" or _COUNT.search(key)) and count > max(limit, _LEAST_COUNT_LIMIT):
            raise ValueError(f"{CONFIG_FILE} claims {key} = {count}, far more than it has weights")


def _check_sizes(model: Any, tensors: Tensors) -> None:
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    if sum(sizes.values()) > _WEIGHTS_A_BYTE * tensors.size_in_bytes:
        raise ValueError(
            f"{CONFIG_FILE} claims {sum(sizes.values()):,} weights, the most in "
            f"{max(sizes, key=sizes.__getitem__)}, in files of {tensors.size_in_bytes:,} bytes"
        )
    sizes = {name: buffer.nbytes for name, buffer in model.named_buffers()}
    if sum(sizes.values()) > max(tensors.size_in_bytes, _LEAST_BUFFER_LIMIT):
        raise ValueError(
            f"{CONFIG_FILE} claims buffers of {sum(sizes.values()):,} bytes, the most in "
            f"{max(sizes, key=sizes.__getitem__)}"
        )


def _commonest_float(tensors: Tensors) -> torch.dtype:
    return max(FLOATS, key=[entry.dtype for entry in tensors.entries.values()].count)
