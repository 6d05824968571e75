"""What a user has asked for, in the arguments of `quantize`."""

import contextlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from sprat.formats.checks import check_float_weight, check_pruning
from sprat.formats.rotation import default_signs, quantizer_rotates
from sprat.formats.scheme import Scheme
from sprat.formats.spec import WeightSpec
from sprat.formats.weight import QuantizedWeight, quantize_weight
from sprat.nn.patterns import matches, matches_itself

Formats = str | Mapping[str, str | Mapping[str, Any]]
_OTHERS = "*"
_ROTATED = ("w4a4", "mxfp4")
NEED_CALIBRATION = ("w4a4", "w2a16")


class Recipe:
    """It is checked when it is made. `names` are always all those of one weight's layer."""

    def __init__(
        self,
        format: Formats,
        options: Mapping[str, Any],
        skip: Iterable[str] | None = None,
        embeddings: bool | str = False,
        prune: str | None = None,
        rotate: bool | None = None,
        smooth: bool | None = None,
    ) -> None:
        given = {k: v for k, v in options.items() if v != ("auto" if k == "group_size" else None)}
        if isinstance(format, Mapping):
            self._options = _by_pattern(format, given)
        else:
            self._options = {_OTHERS: {"format": format, **given}}
        self.schemes = [Scheme.of(**its_options) for its_options in self._options.values()]
        check_pruning(None, max(self.schemes, key=lambda scheme: scheme.is_sparse), prune)
        self.skip, self._prune = _patterns_of(skip), prune
        if not isinstance(rotate, bool | None) or not isinstance(smooth, bool | None):
            raise TypeError(f"rotate and smooth are True or False; got {rotate!r} and {smooth!r}")
        if rotate and any(scheme.is_sparse for scheme in self.schemes):
            raise ValueError("a 2:4 weight cannot be rotated, since that would fill its zeros")
        self._rotate, self._smooth = rotate, smooth
        self.table_scheme = self._table_scheme(embeddings)

    def __str__(self) -> str:
        return ", ".join(dict.fromkeys(scheme.format for scheme in self.schemes))

    @property
    def takes_heads(self) -> bool:
        return self.skip == []

    def skips(self, names: Collection[str]) -> bool:
        return any(matches(names, pattern) for pattern in self.skip or ())

    def has_format(self, names: Collection[str]) -> bool:
        return any(matches(names, pattern) for pattern in self._options)

    def asks_for(self, names: Collection[str]) -> bool:
        """By its own name, which overrides what would keep it in float by default."""
        return any(matches_itself(names, pattern) for pattern in self._options)

    def check_names(self, modules: Collection[str], layers: Collection[str]) -> None:
        """`layers` are those that could be quantized."""
        for pattern in self.skip or ():
            if not matches(modules, pattern):
                raise ValueError(f"skip names {pattern!r}, which is not in the model")
        for pattern in self._options.keys() - {_OTHERS}:
            if not matches(layers, pattern):
                raise ValueError(f"format names {pattern!r}, which is no float linear layer")

    def spec_of(self, names: Collection[str], weight: torch.Tensor) -> WeightSpec:
        pattern = next((pattern for pattern in self._options if matches(names, pattern)), None)
        if pattern is None:
            raise ValueError("format names only one of its two weights")
        options = dict(self._options[pattern])
        return WeightSpec.for_float(weight, options.pop("format"), options)

    def smooths(self, scheme: Scheme) -> bool:
        """Never if it is sparse: to pruning, the weights that matter would look small."""
        gains = scheme.element.bits <= 4 or scheme.input_element.is_integral
        return not scheme.is_sparse and (gains if self._smooth is None else self._smooth)

    def rotation_for(self, weight: torch.Tensor, spec: WeightSpec) -> torch.Tensor | None:
        is_wanted = spec.scheme.format in _ROTATED if self._rotate is None else self._rotate
        if is_wanted and (weight.dim() == 2 or quantizer_rotates(spec.scheme)):
            return default_signs(spec.in_features, weight.device)
        return None

    def ask_for_calibration(self, how: str, refusal: str) -> None:
        """For a caller that has none, and whose user has not declined it."""
        if needy := [s.format for s in self.schemes if s.format in NEED_CALIBRATION]:
            raise ValueError(
                f"{needy[0]} ruins most models unless it is calibrated. {how}, or give {refusal} "
                "to round the weights as they are"
            )

    def check_pruning(self, weight: torch.Tensor, spec: WeightSpec) -> None:
        """For a weight that is not calibrated."""
        check_pruning(weight, spec.scheme, self._prune if spec.scheme.is_sparse else None)

    def quantize(self, names: Collection[str], weight: torch.Tensor) -> QuantizedWeight:
        spec = self.spec_of(names, weight)
        check_float_weight(weight, spec.scheme)
        self.check_pruning(weight, spec)
        return quantize_weight(weight, spec, self.rotation_for(weight, spec))

    def _table_scheme(self, embeddings: bool | str) -> Scheme | None:
        if not isinstance(embeddings, bool | str):
            raise TypeError(f"embeddings must be True, False or a format; got {embeddings!r}")
        if embeddings is False:
            return None
        if embeddings is True and _OTHERS not in self._options:
            raise ValueError(f"format has no {_OTHERS!r}, so embeddings must name a format")
        scheme = self.schemes[-1] if embeddings is True else Scheme.of(embeddings)
        if scheme.is_sparse:
            raise ValueError(f"embeddings cannot be pruned to {scheme.format}; name a dense format")
        return scheme


def _by_pattern(formats: Mapping[str, Any], shared: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """In the order that they are tried. A shared option goes to each format that takes it."""
    if not formats or not all(isinstance(pattern, str) for pattern in formats):
        raise ValueError(f"format must map one or more names to formats; got {formats!r}")
    found, unused = {}, dict(shared)
    for pattern in sorted(formats, key=_OTHERS.__eq__):
        given = formats[pattern]
        options = dict(given) if isinstance(given, Mapping) else {"format": given}
        if "format" not in options:
            raise ValueError(f"the options for {pattern!r} name no format")
        Scheme.of(**options)
        for key, value in shared.items():
            with contextlib.suppress(ValueError):
                Scheme.of(**options | {key: value})
                options.setdefault(key, value)
                unused.pop(key, None)
        found[pattern] = options
    for key, value in unused.items():
        raise ValueError(f"none of the formats takes {key}={value!r}")
    return found


def _patterns_of(skip: Iterable[str] | None) -> list[str] | None:
    if skip is None:
        return None
    patterns = [skip] if isinstance(skip, str) else list(skip)
    if odd := [pattern for pattern in patterns if not isinstance(pattern, str)]:
        raise ValueError(f"skip names {odd[0]!r}, which is not in the model")
    return patterns
