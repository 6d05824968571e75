"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it."""

import re

import torch

from sprat.checkpoints.foreign import integers
from sprat.checkpoints.foreign.settings import Settings, starts_with
from sprat.checkpoints.reader import SavedLayer
from sprat.checkpoints.tensors import FLOATS, LayerTensors

_VERSIONS = {"gptq": 1, "gptq_v2": 2}


class GptqReader:
    def __init__(self, settings: Settings) -> None:
        marlin = settings.get("is_marlin_format", bool, False)
        layout = "marlin" if marlin else settings.word("format", "gptq")
        if layout not in _VERSIONS:
            raise ValueError(f"sprat cannot read GPTQ in the {layout!r} layout")
        word = settings.word("pack_dtype", "int32").removeprefix("torch.")
        if word != "int32":
            raise ValueError(f"sprat cannot read GPTQ with pack_dtype {word}, only int32")
        integers.checked_bits(settings.get("bits", int))
        self._settings, self._version = settings, _VERSIONS[layout]

    def read(self, layer: LayerTensors) -> SavedLayer | None:
        if not layer.has("qweight"):
            return None
        settings = self._settings_of(layer.saved_name)
        n, k = layer.out_features, layer.in_features
        bits = integers.checked_bits(settings.get("bits", int))
        width = integers.group_width(settings.get("group_size", int, -1), layer)
        groups = -(-k // width)
        scales = layer.read("scales", FLOATS, [groups, n])
        zeros = layer.read("qzeros", [torch.int32], [groups, integers.words_for(n, bits)])
        zeros = self._zeros(zeros, bits, n, settings.get("sym", bool, True))
        order = integers.input_order(layer, "g_idx", width)
        codes = integers.bytes_of(
            layer.read("qweight", [torch.int32], [integers.words_for(k, bits), n]).T
        )
        return integers.integer_layer(layer, bits, width, codes, scales.T, zeros.T, order)

    def _settings_of(self, name: str) -> Settings:
        """The first rule of `dynamic` that matches decides."""
        for rule, changes in self._settings.get("dynamic", dict, {}).items():
            if starts_with(rule.removeprefix("-:").removeprefix("+:"), name):
                if rule.startswith("-:"):
                    raise ValueError(f"it is quantized, but the rule {rule!r} leaves it in float")
                return self._settings.overridden(changes)
        return self._settings

    def _zeros(self, words: torch.Tensor, bits: int, n: int, symmetric: bool) -> torch.Tensor:
        """Version 1 stores each zero point less one."""
        stored, middle = integers.fields_of(words, bits, n), 1 << bits - 1
        of_other_version = middle if self._version == 1 else middle - 1
        if symmetric and bool((stored == of_other_version).all()):
            raise ValueError(
                f"the checkpoint is contradictory: it claims symmetric GPTQ v{self._version}, but "
                f"its zero points are stored as {of_other_version}, as v{3 - self._version} does"
            )
        if self._version == 2:
            return stored
        # A zero point of 0 became -1, and so spilled into the higher fields of its word.
        spills = (stored == (1 << bits) - 1) & (torch.arange(1, n + 1) % (32 // bits) != 0)
        if spills[:, :-1].any() and not self._subtracted_whole_words():
            raise ValueError(
                "a zero point of 0 has overwritten its neighbours. Asymmetric GPTQ v1 keeps them "
                "only when GPTQModel 0.9 or later wrote it, and meta.quantizer does not say so"
            )
        ones = sum(1 << shift for shift in range(0, 32, bits))
        return integers.fields_of(words + ones, bits, n)

    def _subtracted_whole_words(self) -> bool:
        meta = self._settings.section("meta")
        try:
            writers = meta.names("quantizer", [])
        except ValueError:  # Early versions name one, not a list.
            writers = [meta.word("quantizer")]
        found = (re.match(r"gptqmodel:(\d+)\.(\d+)", writer.lower()) for writer in writers)
        return any(match and (int(match[1]), int(match[2])) >= (0, 9) for match in found)
