"""Finds where a scale on some layers' inputs can be folded into the layer before them.

Models are too many to list, so each candidate is tried. Where folding is exact, doubling channels
changes no other bit within the block. Its output alone would hide a branch that is faint there.
"""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sprat.calibration.stages import Stage, layer_input
from sprat.nn.float_layers import float_weight, is_replaceable

# fp16's subnormals lose a bit, and the roundings after them then differ too.
_SAME, _SAME_IN_FP16 = 1e-4, 3e-3
_COMPARED_TOKENS = 256


@dataclass(frozen=True)
class Fold:
    """Its names are within the block."""

    producer: str  # A norm, or a linear layer.
    consumers: tuple[str, ...]
    sources: torch.Tensor  # For each of the consumers' inputs, the producer's output that it is.
    offset: float = 0  # That a norm adds to its weight.

    def apply(self, block: nn.Module, scales: torch.Tensor) -> torch.Tensor:
        """Divides each input by its scale, as nearly as a norm's type can. Returns those."""
        producer: Any = block.get_submodule(self.producer)
        is_norm = producer.weight.dim() == 1
        rows = producer.weight if is_norm else float_weight(producer)
        divisors = scales.new_ones(len(rows)).scatter_(0, self.sources.to(scales.device), scales)
        if is_norm:
            gains = rows.float() + self.offset
            rounded = (gains / divisors - self.offset).to(rows.dtype)
            divisors = gains / (rounded.float() + self.offset)
            rows.copy_(rounded.where(divisors.isfinite(), rows))
            divisors = divisors.where(divisors.isfinite(), 1)
        else:
            rows.div_(divisors[:, None])
        if getattr(producer, "bias", None) is not None:
            producer.bias.div_(divisors)
        scales = divisors[self.sources]
        for name in self.consumers:
            float_weight(block.get_submodule(name)).mul_(scales)
        return scales


class Folds:
    """Of one model. Blocks that are alike are tried once."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._found = model, dict[str, list[Fold]]()
        owners = [*model.named_parameters(remove_duplicate=False)]
        uses = Counter(id(parameter) for _, parameter in owners)
        self._shared = {name.rpartition(".")[0] for name, p in owners if uses[id(p)] > 1}

    def within(self, stage: Stage) -> list[Fold]:
        """Those that change no linear layer but the stage's, and nothing that is used elsewhere."""
        block = self._model.get_submodule(stage.block)
        flags = [v for m in block.modules() for v in vars(m).values() if isinstance(v, bool | str)]
        if (kind := f"{block} {flags}") not in self._found:
            self._found[kind] = [*_folds_in(block, stage)]

        def is_free(name: str) -> bool:
            path, is_linear = f"{stage.block}.{name}", is_replaceable(block.get_submodule(name))
            return path not in self._shared and (path in stage.layers or not is_linear)

        return [f for f in self._found[kind] if all(map(is_free, (f.producer, *f.consumers)))]


def _folds_in(block: nn.Module, stage: Stage) -> Iterator[Fold]:
    calls, _ = _traced(block, stage)
    groups: dict[int, list[str]] = {}
    for name, module in block.named_modules():
        if is_replaceable(module):
            if name not in calls:  # What it would be given is not known.
                return
            groups.setdefault(calls[name][0].data_ptr(), []).append(name)
    for consumers in groups.values():
        candidates = _candidates(block, calls, tuple(consumers))
        yield from itertools.islice((f for f in candidates if _is_exact(block, stage, f)), 1)


def _traced(block: nn.Module, stage: Stage) -> tuple[dict[str, Any], Any]:
    """The input and output of each module with a float weight, in turn, and the block's output."""
    calls = {}

    def note(name: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        x = layer_input(args, kwargs) if args or kwargs else None
        if isinstance(x, torch.Tensor) and isinstance(output, torch.Tensor):
            calls[name] = x, output

    with contextlib.ExitStack() as hooks:
        for name, module in block.named_modules():
            if module._parameters.get("weight") is not None:
                hook = functools.partial(note, name)
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        (output,) = stage.run(count=1)
    return calls, output


def _candidates(
    block: nn.Module, calls: dict[str, Any], consumers: tuple[str, ...]
) -> Iterator[Fold]:
    x, parent = calls[consumers[0]][0], consumers[0].rpartition(".")[0]
    inputs, earlier = torch.arange(x.shape[-1]), [*calls][: [*calls].index(consumers[0])]
    head, k = getattr(block.get_submodule(parent), "head_dim", None), len(inputs)
    if any(calls[name][0].shape[-1] != k for name in consumers):
        return
    for name in reversed(earlier):
        module, output = block.get_submodule(name), calls[name][1]
        if module.weight.shape == (k,) and output.data_ptr() == x.data_ptr():
            yield from (Fold(name, consumers, inputs, offset) for offset in (0, 1))
        elif is_replaceable(module) and name.rpartition(".")[0] == parent:
            n = output.shape[-1]
            if n >= k:  # Its last outputs: the ups after the gates, or the values after the keys.
                yield Fold(name, consumers, inputs + n - k)
            elif isinstance(head, int) and k % n == n % head == 0:  # Heads share their values.
                yield Fold(name, consumers, inputs // (head * k // n) * head + inputs % head)


def _is_exact(block: nn.Module, stage: Stage, fold: Fold) -> bool:
    modules = [*map(block.get_submodule, (fold.producer, *fold.consumers))]
    saved = [(p, p.clone()) for module in modules for p in module.parameters(recurse=False)]
    weight: Any = modules[0].weight
    try:
        if weight.dim() == 1:
            weight.fill_(1 - fold.offset)  # So that halving is exact.
        before = _effects(block, stage, fold, torch.ones((), device=weight.device))
        scales = 0.5 ** (fold.sources % 3 == 0).to(weight.device, torch.float32)
        after = _effects(block, stage, fold, fold.apply(block, scales))
    finally:
        for parameter, values in saved:
            parameter.copy_(values)
    if [t.shape for t in before] != [t.shape for t in after] or not before[0].any():
        return False
    same = _SAME_IN_FP16 if any(p.dtype == torch.float16 for p, _ in saved) else _SAME
    return all((a - b).norm() <= same * b.norm() for a, b in zip(after, before, strict=True))


def _effects(block: nn.Module, stage: Stage, fold: Fold, scales: torch.Tensor) -> list[Any]:
    """The consumers' inputs with the scales undone, and every output but the producer's."""
    calls, output = _traced(block, stage)
    outputs = [y for name, (_, y) in calls.items() if name != fold.producer]
    outputs += torch.utils._pytree.tree_leaves(output)
    inputs = [_some_tokens(calls[name][0]) * scales for name in fold.consumers if name in calls]
    floats = [t for t in outputs if isinstance(t, torch.Tensor) and t.is_floating_point()]
    # Each token counts alike, however large it is.
    return [nn.functional.normalize(t, dim=-1) for t in (*inputs, *map(_some_tokens, floats))]


def _some_tokens(tensor: torch.Tensor) -> torch.Tensor:
    tokens: torch.Tensor = torch.atleast_2d(tensor).flatten(0, -2)
    return tokens[:: len(tokens) // _COMPARED_TOKENS + 1].float()
