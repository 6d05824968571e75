"""sprat saves a model in transformers' names, and vLLM knows those that it was published in."""

import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from sprat.vllm.sources import Weights


def as_published(weights: Weights, model_config: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Markers are renamed, merged and split as float weights would be."""
    kind = getattr(transformers, model_config.architectures[0], None)
    if kind is None:
        yield from weights
        return
    with torch.device("meta"):  # vLLM's config may be of a class of its own.
        model = kind(
            kind.config_class.from_pretrained(model_config.model, revision=model_config.revision)
        )
    if not get_model_conversion_mapping(model, add_legacy=False):
        yield from weights
        return
    blocks: dict[str, dict[str, torch.Tensor]] = {}  # One at a time, since splitting copies.
    for key, tensor in weights:
        blocks.setdefault(re.sub(r"(\.\d+\.).*", r"\1", key), {})[key] = tensor
    while blocks:
        yield from revert_weight_conversion(model, blocks.pop(next(iter(blocks)))).items()
