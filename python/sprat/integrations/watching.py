"""Acts when a module is imported. This file imports nothing but the standard library."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], object]) -> None:
    """At once, if it has been imported already."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, action))


class _ImportWatcher:
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, *where: Any, **more: Any) -> Any:
        """Leaves every import to the finders after it."""
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if name == self._name else []
        spec: Any = next(filter(None, (f.find_spec(name, *where, **more) for f in later)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self._action()

            spec.loader.exec_module = execute_and_act
        return spec
