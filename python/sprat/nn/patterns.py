"""The names that users give modules by: whole dotted parts, which may hold `*`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches(names: Iterable[str], pattern: str) -> bool:
    """Whether it names the module, or one that the module is within."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in names)


def matches_itself(names: Iterable[str], pattern: str) -> bool:
    return not pattern.endswith("*") and any(fnmatchcase(f".{n}", f"*.{pattern}") for n in names)
