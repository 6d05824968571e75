"""Plugs sprat into transformers once both are imported, in either order.

transformers has no entry points for quantizers, and takes seconds to import.
"""

import importlib
import sys
import warnings
from types import ModuleType
from typing import Any

_MODELS = "transformers.modeling_utils"


def register_with_transformers() -> None:
    if _MODELS not in sys.modules:
        return sys.meta_path.insert(0, _ImportWatcher())
    try:
        importlib.import_module("sprat.integrations.plugin")
    except (AttributeError, ImportError) as error:  # Someone else's import must go on.
        warnings.warn(f"sprat cannot plug into this transformers: {error}", stacklevel=1)


class _ImportWatcher:
    def find_spec(self, name: str, *where: Any, **more: Any) -> Any:
        """Leaves every import to the finders after it."""
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if name == _MODELS else []
        spec: Any = next(filter(None, (f.find_spec(name, *where, **more) for f in later)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                register_with_transformers()

            spec.loader.exec_module = execute_and_register
        return spec
