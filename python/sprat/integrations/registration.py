"""Registers sprat with transformers once both are imported, in either order.

transformers has no entry points for quantizers, and takes seconds to import, so `import sprat` must
not import it.
"""

import importlib
import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REGISTRY = "transformers.quantizers.auto"


def register_with_transformers() -> None:
    if _REGISTRY in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _RegistryWatcher())


def _register() -> None:
    try:
        importlib.import_module("sprat.integrations.quantizer")
    except ImportError as error:  # This runs within someone else's import, which must go on.
        warnings.warn(f"sprat cannot plug into this transformers: {error}", stacklevel=1)


class _RegistryWatcher:
    """Leaves every import to the usual finders."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _REGISTRY or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register()

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
