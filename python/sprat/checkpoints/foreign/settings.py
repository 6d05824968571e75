"""Another tool's quantization settings, in whichever spelling they were saved."""

from __future__ import annotations

import re
from typing import Any, TypeVar

Value = TypeVar("Value")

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
_DECISIVE = ("quant_method", "format", "bits", "group_size")
_KINDS = {int: "a whole number", bool: "true or false", str: "text", list: "a list", dict: "a map"}


class Settings:
    """Keys and words are taken in any letter case. A null counts as absent."""

    def __init__(self, values: Any, source: str) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"the settings in {source} must be a map; got {values!r}")
        self.source = source
        self._values: dict[str, Any] = {}
        for key, value in values.items():
            self._add(_OLD_KEYS.get(key.strip().lower(), key.strip().lower()), value, source)

    @staticmethod
    def merged(sources: list[Settings]) -> Settings:
        """Later sources fill in what earlier ones lack."""
        merged = Settings({}, " and ".join(dict.fromkeys(part.source for part in sources)))
        for part in sources:
            for key, value in part._values.items():
                merged._add(key, value, merged.source)
        return merged

    def overridden(self, changes: Any) -> Settings:
        result = Settings(changes, self.source)
        result._values = self._values | result._values
        return result

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        """Without a default, the key must be there."""
        value = self._values.get(key, default)
        if value is None:
            raise ValueError(f"{key} is missing from {self.source}")
        if type(value) is not kind:
            raise ValueError(f"{key} in {self.source} must be {_KINDS[kind]}; got {value!r}")
        return value

    def word(self, key: str, default: str | None = None) -> str:
        return self.get(key, str, default).strip().lower()

    def names(self, key: str, default: list[str]) -> list[str]:
        names = self.get(key, list, default)
        if not all(isinstance(name, str) for name in names):
            raise ValueError(f"{key} in {self.source} must list names; got {names!r}")
        return names

    def section(self, key: str) -> Settings:
        return Settings(self.get(key, dict, {}), self.source)

    def is_set(self, key: str) -> bool:
        return bool(self._values.get(key))

    def _add(self, key: str, value: Any, source: str) -> None:
        if value is None:
            return
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        earlier = self._values.setdefault(key, value)
        if key in _DECISIVE and str(earlier).lower() != str(value).lower():
            raise ValueError(f"{key} is both {earlier!r} and {value!r} in {source}")


def starts_with(pattern: str, name: str) -> bool:
    try:
        return re.match(pattern, name) is not None
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
