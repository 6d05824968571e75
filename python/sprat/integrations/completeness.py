"""Refuses a checkpoint that does not fill its model exactly, where transformers would only warn."""

import re
from typing import Any

from sprat.checkpoints.opening import Checkpoint
from sprat.nn import choice

# Buffers that are now computed, and scales for a cache and an attention that stay in float.
_NEEDLESS = r"rotary_emb\.inv_freq$|position_ids$|(attn|attention)\.(bias|masked_bias|causal_mask)$"
_NEEDLESS += r"|\.([qkv]|kv|prob|[kv]_proj\.output)_(scale|zero_point)$"
_ONLY_FOR_TRAINING = ("masked_spec_embed", "num_batches_tracked")
# Settings that transformers loops over, or makes a list of, before any weight can be compared.
_COUNT = re.compile(r"(^|_)(layers?|experts|blocks|depths?)$|^num_labels$")
_WEIGHTS_A_BYTE = 4  # No format has under two bits a weight.


def check_shapes(model: Any, wanted: dict[str, Any], found: Any) -> None:
    saved = {name: tensor.shape for name, tensor in model.state_dict().items()}
    saved |= {name: shape for name, shape, _ in found.mismatched_keys}
    found.mismatched_keys.clear()  # Or transformers raises its own error over ours.
    for name, shape in wanted.items():
        if saved[name] != shape:
            raise ValueError(f"{name} must be of shape {list(shape)}, but is {list(saved[name])}")


def check_missing(model: Any, missing: set[str], may_lack_head: bool) -> None:
    heads = {model, *(module for head in choice.heads(model) for module in head.modules())}
    for name in sorted(missing):
        is_of_head = "pooler." in name or model.get_submodule(name.rpartition(".")[0]) in heads
        if not (may_lack_head and is_of_head) and not name.endswith(_ONLY_FOR_TRAINING):
            raise ValueError(f"the checkpoint lacks tensor {name}")


def check_unexpected(model: Any, unexpected: set[str]) -> None:
    computed = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    if left := sorted(name for name in unexpected - computed if not re.search(_NEEDLESS, name)):
        raise ValueError(f"the checkpoint has the unexpected tensor {left[0]}, of {len(left)} such")


def check_counts(value: Any, checkpoint: Checkpoint, key: str = "") -> None:
    """In a config, or a part of one."""
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else ((key, v) for v in value):
            check_counts(inner, checkpoint, name)
    elif isinstance(value, int | float) and value > 1024 and _COUNT.search(key):
        sizes = [size for tensor in checkpoint.tensors.values() for size in tensor.get_shape()]
        if value > (max(sizes, default=0) if key == "num_labels" else len(checkpoint.tensors)):
            raise ValueError(f"its config claims {key} = {value}, far more than it has weights")


def check_sizes(model: Any, checkpoint: Checkpoint) -> None:
    """transformers would make up whatever the files lack, at any size."""
    room = _WEIGHTS_A_BYTE * sum(tensor.size_in_bytes for tensor in checkpoint.tensors.values())
    for tensors, limit in ((model.named_parameters(), room), (model.named_buffers(), room + 2**26)):
        sizes = {n: t.numel() for n, t in tensors if n not in model.all_tied_weights_keys}
        if (total := sum(sizes.values())) > limit:
            most = max(sizes, key=sizes.__getitem__)
            raise ValueError(f"its config claims {total:,} weights, the most in {most}: too many")
