"""Which of a model's layers are split which way, and into how many shards they can be."""

import inspect
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from sprat.formats.experts import inner_run
from sprat.formats.slicing import check_rotated_run, input_run_spec
from sprat.formats.spec import INPUT_ROTATION
from sprat.nn.experts import Experts
from sprat.nn.float_layers import float_weight, is_replaceable
from sprat.nn.linear import Linear
from sprat.nn.patterns import matches
from sprat.nn.shards import Shard
from sprat.nn.swap import attachments

COLUMN, ROW, INNER, EXPERT = "column", "row", "inner", "expert"
_LLAMA_ATTENTION = {"q_proj": COLUMN, "k_proj": COLUMN, "v_proj": COLUMN, "o_proj": ROW}
_LLAMA_MLP = {"gate_proj": COLUMN, "up_proj": COLUMN, "down_proj": ROW}
_WHOLE_SIZES = ("num_heads", "num_attention_heads", "num_key_value_heads", "hidden_size")
_MOST_SHARES_LISTED = 64


class Split(NamedTuple):
    way: str
    head: int = 1  # Features that must stay together.


def splits_of(model: nn.Module, plan: Mapping[str, str] | None) -> dict[str, Split]:
    if any(isinstance(module, Shard) for module in model.modules()):
        raise ValueError("the model is sharded already")
    splits = _llama_splits(model) if plan is None else _planned_splits(model, plan)
    for name in splits:
        # A hook or a buffer is made for the whole of a layer's inputs and outputs.
        if extras := attachments(model.get_submodule(name)):
            raise ValueError(f"cannot shard {name}: it has {extras[0]}")
    return splits


def check_degree(model: nn.Module, splits: dict[str, Split], count: int) -> None:
    if cause := _refusal(model, splits, count):
        counts = range(1, _MOST_SHARES_LISTED + 1)
        working = ", ".join(str(c) for c in counts if not _refusal(model, splits, c))
        raise ValueError(f"cannot shard {count} ways: {cause}. The degrees that work are {working}")


def _is_layer(module: nn.Module | None) -> bool:
    return isinstance(module, Linear) or (module is not None and is_replaceable(module))


def _planned_splits(model: nn.Module, plan: Mapping[str, str]) -> dict[str, Split]:
    splits: dict[str, Split] = {}
    for pattern, way in plan.items():
        if way not in (COLUMN, ROW, INNER, EXPERT):
            raise ValueError(
                f"the plan for {pattern!r} must be 'column' or 'row', or for experts 'inner' or "
                f"'expert'; got {way!r}"
            )
        is_linear = way in (COLUMN, ROW)
        names = [
            name
            for name, module in model.named_modules()
            if (_is_layer(module) if is_linear else isinstance(module, Experts))
            if matches([name], pattern)
        ]
        if not names:
            kind = "linear layer" if is_linear else "sprat.Experts"
            raise ValueError(f"the plan names {pattern!r}, which is no {kind} of the model")
        splits = dict.fromkeys(names, Split(way)) | splits
    return splits


def _llama_splits(model: nn.Module) -> dict[str, Split]:
    splits: dict[str, Split] = {}
    for prefix, module in model.named_modules():
        if isinstance(module, Experts):
            splits[prefix] = Split(INNER)
        children = dict(module.named_children())
        for ways in (_LLAMA_ATTENTION, _LLAMA_MLP):
            if not all(_is_layer(children.get(name)) for name in ways):
                continue
            head = getattr(module, "head_dim", 1) if ways is _LLAMA_ATTENTION else 1
            for name, parameter in module.named_parameters():
                # A norm within each head is the same in every shard.
                if name.partition(".")[0] not in ways and parameter.numel() != head:
                    raise ValueError(f"the Llama plan cannot split {prefix}.{name}; give a plan")
            if fixed := _fixed_sizes(module):
                raise ValueError(
                    f"the Llama plan cannot split {prefix}: its code takes {fixed[0]} to be that "
                    "of the whole layer"
                )
            splits |= {f"{prefix}.{name}".lstrip("."): Split(ways[name], head) for name in ways}
    if not splits:
        names = ", ".join([*_LLAMA_ATTENTION, *_LLAMA_MLP])
        raise ValueError(f"the model does not have Llama's layers ({names}); give a plan")
    return splits


def _fixed_sizes(module: nn.Module) -> list[str]:
    """Sizes that a block's code reads, where it would have to infer them from its tensors."""
    read = inspect.unwrap(type(module).forward).__code__.co_names
    return [name for name in _WHOLE_SIZES if name in read and hasattr(module, name)]


def _refusal(model: nn.Module, splits: dict[str, Split], count: int) -> str:
    for name, (way, head) in splits.items():
        layer = model.get_submodule(name)
        if isinstance(layer, Experts):
            if cause := _experts_refusal(layer, way, count):
                return f"in {name}, {cause}"
            continue
        weight = layer.weight if isinstance(layer, Linear) else float_weight(layer)
        features = weight.shape[way == ROW]
        if features % (count * head):
            unit = "heads" if head > 1 else "inputs" if way == ROW else "outputs"
            return f"{name} has {features // head} {unit}"
        if way == ROW and isinstance(layer, Linear):
            try:
                input_run_spec(layer._spec, 0, features // count)
                check_rotated_run(layer._buffers[INPUT_ROTATION], features, 0, features // count)
            except ValueError as error:
                return f"{name} has {features} inputs, and {error}"
    return ""


def _experts_refusal(layer: Experts, way: str, count: int) -> str:
    if way == EXPERT:
        return f"there are {layer.num_experts} experts" if layer.num_experts < count else ""
    spec, signs = layer.down_proj._spec, layer.down_proj._buffers[INPUT_ROTATION]
    try:
        for index in range(count if count > 1 else 0):
            input_run_spec(spec, *inner_run(spec, signs, index, count))
    except ValueError as error:
        return str(error)
    return ""
