"""Decodes a checkpoint's quantized layers while `from_pretrained` reads the rest of it."""

import copy
import warnings
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from sprat.checkpoints.opening import Checkpoint, SavedTensor
from sprat.checkpoints.schemes.base import FLOATS, SavedLayer, split_key
from sprat.checkpoints.schemes.experts import SavedExperts
from sprat.checkpoints.schemes.methods import scheme_of
from sprat.integrations.reading_experts import ExpertsSource
from sprat.nn import swap
from sprat.nn.float_experts import FloatExperts
from sprat.nn.float_layers import (
    is_replaceable,
    is_replaceable_embedding,
    is_transposed,
    may_share_table,
)
from sprat.nn.rescaling import rescaled_layers
from sprat.nn.scaled_activation import ScaledActivation
from sprat.runtime.memory import release_temporaries


class _Source(NamedTuple):
    name: str  # Of a quantized module, in the checkpoint.
    parts: dict[str, SavedTensor]
    shape: tuple[int, int]
    rows: dict[str, Any]  # Those of its outputs that each of the model's layers holds now.


def _holds_codes(part: str, tensor: SavedTensor) -> bool:
    is_weight = part == "weight" or part.endswith("_proj")  # A stack of experts has no suffix.
    return is_weight and tensor.get_dtype().startswith(("F8", "I", "U"))


class Reading(WeightConverter):  # type: ignore[misc]
    """One of transformers' converters. It leaves each layer a placeholder for its weight."""

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        super().__init__("sprat", "sprat", [self])
        self._model, self._checkpoint = model, checkpoint
        self._scheme: Any = checkpoint.settings and scheme_of(checkpoint.settings)
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._rescaled, self._told = set(rescaled_layers(model)), set[str]()
        self._sources: dict[str, _Source] = {}  # By the first weight that each fills.
        self._experts: dict[str, ExpertsSource] = {}  # Likewise.
        self._first_weights: dict[str, str] = {}  # Of each key, as the renamings leave it.
        self._reads: dict[str, list[Any]] = {}
        self._sharers: dict[str, list[str]] = {}  # Of each table that stays quantized.
        self.bytes_a_weight: dict[str, float] = {}
        self.done: dict[str, Any] = {}

    def plan(self, conversions: list[Any]) -> list[Any]:
        """Finds each quantized module by the model's own conversions, and joins them."""
        model, listed = self._model, self._scheme.layers if self._scheme else None
        saved: dict[str, dict[str, SavedTensor]] = {name: {} for name in listed or ()}
        for key, tensor in self._checkpoint.tensors.items():
            name, part = split_key(key)
            saved.setdefault(name, {})[part] = tensor
        stacks = {name for name, tensor in model.named_parameters() if tensor.dim() == 3}
        if listed is not None and saved.keys() <= self._modules.keys() | stacks:
            conversions = []  # sprat saved it in today's names and layouts.
        self._renamings = [copy.deepcopy(c) for c in conversions if isinstance(c, WeightRenaming)]
        self._converters = [copy.deepcopy(c) for c in conversions if isinstance(c, WeightConverter)]
        activations = {f"{n}.scales": n for n, m in self._modules.items() if not [*m.parameters()]}
        self._known = activations | model.state_dict()
        taken = self._add_experts() if self._scheme else set()
        weightless = [name for name in listed or () if saved[name].keys() <= {"bias"}]
        for name, parts in saved.items():
            if name in weightless and name not in self._modules:
                raise ValueError(f"layer {name} is quantized, but has no tensors")
            if name in weightless or taken.issuperset(f"{name}.{part}" for part in parts):
                continue
            if self._scheme and self._scheme.is_quantized(name, parts):
                self._add_source(name, parts)
            elif codes := [part for part in parts if _holds_codes(part, parts[part])]:
                key = f"{name}.{codes[0]}"
                raise ValueError(f"{key} holds codes, but the checkpoint lacks its scales")
            elif "scales" in parts and (act := activations.get(self._rename(f"{name}.scales")[0])):
                scales = torch.empty(parts["scales"].get_shape(), dtype=model.dtype, device="meta")
                model.set_submodule(act, ScaledActivation(self._modules[act], scales))
        if self._scheme and listed is None and not (self._sources or self._experts):
            raise ValueError("it has quantization settings, but no quantized layer")
        filled = {self._modules[name] for source in self._sources.values() for name in source.rows}
        sharers = self._find_sharers({self._rename(key)[0] for key in self._checkpoint.tensors})
        if empty := [name for name in weightless if name not in sharers]:
            raise ValueError(f"layer {empty[0]} is quantized, but has no tensors")
        tables = map(self._modules.__getitem__, [*self._sharers, *sharers])
        swap.untie(model, {*filter(is_replaceable, filled), *tables})
        # With a quantized head, the first release denied all of a model's ties in its config.
        is_untied = listed and model.get_output_embeddings() in filled
        self._aliases = swap.declared_ties(model) if is_untied else {}
        for alias, first in self._checkpoint.aliases.items():
            self._aliases[self._rename(alias)[0]] = self._rename(first)[0]
        return [self, *conversions]

    def _find_sharers(self, present: set[str]) -> set[str]:
        """The layers that the files leave out, because they are tied to a quantized embedding."""
        present |= self._sources.keys()
        ties = self._model.all_tied_weights_keys.items()
        for key in self._sources:
            tied = [target for target, first in ties if first == key and target not in present]
            table, *others = (name.removesuffix(".weight") for name in (key, *tied))
            can_share = (
                name in self._modules and may_share_table(self._modules[name]) for name in others
            )
            if is_replaceable_embedding(self._modules[table]) and all(can_share):
                self._sharers[table] = others
        return {name for names in self._sharers.values() for name in names}

    def _rename(self, key: str) -> tuple[str, Any]:
        where = (self._model.base_model_prefix, self._known)
        name, pattern = rename_source_key(key, self._renamings, self._converters, *where)
        if name not in self._known:
            name, pattern = rename_source_key(key, [], [], *where)
        return name, next((c for c in self._converters if pattern in c.source_patterns), None)

    def _add_experts(self) -> set[str]:
        """Returns the keys that they take."""
        layers: dict[str, SavedExperts] = {}
        for key, tensor in self._checkpoint.tensors.items():
            if name := SavedExperts.layer_of(key):
                layers.setdefault(name, SavedExperts(name)).add(key, tensor)
        for saved in layers.values():
            tries = (
                f"{saved.name}.{end}" for end in ("down_proj", "0.down_proj.weight", "0.w2.weight")
            )
            key = next((k for k, _ in map(self._rename, tries) if k in self._known), "")
            name = key.removesuffix(".down_proj")
            if name == key or not saved.is_quantized(self._scheme):
                continue
            if (floats := FloatExperts.of(self._modules[name])) is None:
                kind = type(self._modules[name]).__name__
                raise ValueError(f"sprat has no kernel for {saved.name}, which is a {kind}")
            source = self._experts[key] = ExpertsSource(saved, name, floats)
            for part in saved.tensors:
                self._first_weights[rename_source_key(part, self._renamings, [])[0]] = key
            size = sum(tensor.size_in_bytes for tensor in saved.tensors.values())
            count = sum(weight.numel() for weight in floats.weights)
            self.bytes_a_weight |= dict.fromkeys(source.keys, size / max(count, 1))
        return {key for source in self._experts.values() for key in source.saved.tensors}

    def _add_source(self, name: str, parts: dict[str, SavedTensor]) -> None:
        key, converter = self._rename(f"{name}.weight")
        first = self._modules.get(key.removesuffix(".weight"))
        if first is None and key in self._known and "expert" in name:
            raise ValueError(f"sprat cannot read experts that are saved as {name} is")
        if key not in self._known:  # transformers reports its tensors as unexpected.
            return
        if first is None or self._known[key].dim() != 2:
            raise ValueError(f"layer {name} is quantized, but is no linear layer")
        patterns = converter.target_patterns if converter else [""]
        keys = [key.replace(patterns[0], pattern) for pattern in patterns]
        shapes = [self._known[k].shape[:: -1 if is_transposed(first) else 1] for k in keys]
        n, k = sum(shape[0] for shape in shapes), shapes[0][1]
        rows: dict[str, Any] = {key.removesuffix(".weight"): slice(None)}
        if converter := copy.deepcopy(converter):  # The rows' numbers show where it sends each.
            converter.add_tensor(
                key, name, converter.source_patterns[0], torch.arange(n)[:, None].clone
            )
            is_split = len(converter.source_patterns) == 1
            sent = converter.convert(key, self._model, self._model.config) if is_split else {}
            if [sent[key].shape for key in keys if key in sent] != [(s[0], 1) for s in shapes]:
                raise ValueError(f"transformers rearranges {name}, as its codes cannot be")
            rows = {key.removesuffix(".weight"): sent[key].flatten() for key in keys}
        theirs = first.state_dict().keys() - {"weight"}  # Such as the bias.
        parts = {part: tensor for part, tensor in parts.items() if part not in theirs}
        self._sources[key] = _Source(name, parts, (n, k), rows)
        for part in parts:
            self._first_weights[rename_source_key(f"{name}.{part}", self._renamings, [])[0]] = key
        size = sum(tensor.size_in_bytes for tensor in parts.values())
        self.bytes_a_weight |= dict.fromkeys(keys, size / max(n * k, 1))

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        return (self._first_weights[key], "sprat") if key in self._first_weights else (key, None)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # transformers asks for a copy for each tensor.

    def add_tensor(self, first: str, key: str, pattern: str, read: Any) -> None:
        size = self._checkpoint.tensors[key].size_in_bytes
        self._reads.setdefault(first, []).append((size, key, read))

    def convert(self, first: str, **_: Any) -> dict[str, torch.Tensor]:
        # transformers reads the least of the layer's tensors, which shows its device and dtype.
        like = min(self._reads.pop(first))[2]()
        if first in self._experts:
            return self._convert_experts(self._experts.pop(first), like)
        source = self._sources[first]
        tensors = {part: tensor[...] for part, tensor in source.parts.items()}
        kinds = [kind.__name__ for kind in type(self._modules[min(source.rows)]).__mro__]
        saved = SavedLayer(tensors, source.shape, [source.name, *source.rows], kinds)
        bias = saved.take("bias", FLOATS, source.shape[:1]) if "bias" in tensors else None
        with torch.device("cpu"):
            decoded = self._scheme.decode(saved)
        results, caveats = {}, set(decoded.caveats)
        for name, rows in source.rows.items():
            layer, weight = self._modules[name], decoded.weight.select_outputs(rows).to(like.device)
            if not (is_replaceable(layer) or name in self._sharers) or layer in self._rescaled:
                caveats.add(f"some {kinds[0]} weights are dequantized, for want of a kernel")
                values = weight.dequantize(like.dtype)
                results[f"{name}.weight"] = values.T if is_transposed(layer) else values
            else:
                for holder in (name, *self._sharers.get(name, ())):
                    self.done[holder] = weight, decoded.activation
                    results[f"{holder}.weight"] = like.new_empty(()).expand(layer.weight.shape)
            if bias is not None and bias.any():  # AutoGPTQ gave every layer one.
                layer.bias = results[f"{name}.bias"] = nn.Parameter(bias[rows].to(like))
        self._tell(caveats)
        release_temporaries(source.shape[0] * source.shape[1])
        return results

    def _convert_experts(self, source: ExpertsSource, like: torch.Tensor) -> dict[str, Any]:
        weights, results = source.read(self._scheme, like)
        if weights:
            self.done[source.name] = weights, None
        self._tell(source.saved.caveats)
        release_temporaries(source.floats.weights[0].numel())
        return results

    def finish(self) -> None:
        """Once the quantized layers are in the model."""
        for table, sharers in self._sharers.items():
            for name in sharers:
                swap.tie(self._model, name, table)

    def _tell(self, caveats: set[str]) -> None:
        for caveat in sorted(caveats - self._told):
            warnings.warn(f"sprat: in this checkpoint, {caveat}", stacklevel=1)
        self._told |= caveats

    def settle(self, missing: set[str]) -> None:
        """Ties what the checkpoint has under another name."""
        for alias in sorted(missing & self._aliases.keys()):
            first, (owner, _, name) = self._aliases[alias], alias.rpartition(".")
            # A quantized layer's weight is only a placeholder.
            source = first.removesuffix(".weight")
            is_real = source not in self.done or self._modules[source] is self._modules[owner]
            if is_real and first in self._known and first not in missing:
                setattr(self._modules[owner], name, self._model.get_parameter_or_buffer(first))
                missing.discard(alias)
