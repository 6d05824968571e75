"""Another tool's quantization settings, in whichever spelling they were saved."""

from collections.abc import Iterable
from typing import Any, TypeVar

import regex

from sprat.formats.scheme import UnsupportedError

Value = TypeVar("Value")

FLOAT_CACHE = "the KV cache stays in float"
_OLD_KEYS = {
    "w_bit": "bits",
    "wbits": "bits",
    "q_group_size": "group_size",
    "groupsize": "group_size",
    "act_order": "desc_act",
    "checkpoint_format": "format",
    "method": "quant_method",
}
# Two files that differ in these cannot both describe the tensors.
_DECISIVE = ("quant_method", "format", "bits", "group_size", "quant_algo")
_KINDS = {int: "a whole number", bool: "true or false", list: "a list", dict: "a map"}


class Settings(dict[str, Any]):
    """Keys and words are taken in any letter case. A null counts as absent."""

    def __init__(self, *entries: Any) -> None:
        """Later entries win, but never turn a setting off."""
        for entry in entries:
            if not isinstance(entry, dict):
                raise ValueError(f"quantization settings must be a map; got {entry!r}")
            for spelling, value in entry.items():
                key = _OLD_KEYS.get(spelling.strip().lower(), spelling.strip().lower())
                value = int(value) if isinstance(value, float) and value.is_integer() else value
                if value is not None:
                    earlier = self.get(key, value)
                    if key in _DECISIVE and str(earlier).lower() != str(value).lower():
                        raise ValueError(f"{key} is both {earlier!r} and {value!r}")
                    self[key] = value or earlier

    def typed(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        if type(value := self.get(key, default)) is not kind:
            raise ValueError(f"the setting {key} must be {_KINDS[kind]}; got {value!r}")
        return value

    def word(self, key: str, default: str = "") -> str:
        return str(self.get(key, default)).strip().lower().removeprefix("torch.")

    def one_of(self, key: str, choices: str) -> str:
        """The first choice is the default."""
        if (word := self.word(key, choices.split()[0])) not in choices.split():
            known = ", ".join(choices.split())
            raise UnsupportedError(f"sprat cannot read {key} {word!r}, only {known}")
        return word

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, {}))

    def refuse_others(self, known: str) -> None:
        """A setting that sprat does not know may change the arithmetic, unless it is off."""
        if unknown := sorted(filter(self.get, self.keys() - known.split())):
            raise ValueError(f"it sets {unknown[0]}, which sprat does not apply")


def matches(pattern: str, names: Iterable[str]) -> bool:
    """From the start of any of the names."""
    try:
        return any(regex.match(pattern, name, timeout=1) for name in names)
    except (regex.error, TimeoutError) as error:
        raise ValueError(f"cannot match the regular expression {pattern!r}: {error}") from None
