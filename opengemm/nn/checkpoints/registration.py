"""Tells transformers of our quantiser as soon as both are imported, in either order.

Importing transformers here would cost seconds, and few programs need it.
"""

import importlib
import importlib.abc
import importlib.machinery
import sys
from typing import Any

_REGISTRY = "transformers.quantizers.auto"
LEAST_VERSION = 5  # of transformers


def register_with_transformers() -> None:
    if _REGISTRY in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Watcher())


def is_recent(transformers: Any) -> bool:
    return int(transformers.__version__.split(".")[0]) >= LEAST_VERSION


def _register() -> None:
    if is_recent(sys.modules["transformers"]):
        importlib.import_module("opengemm.nn.checkpoints.quantizer")


class _Watcher(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path, target) if name == _REGISTRY else None
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        _register()
