"""Waits for the user to import a library, since importing it here would take seconds."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

# Python asks no other finder once one has found a module, so each module has one finder for all its adapters.
_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


def when_imported(name: str, adapt: Callable[[ModuleType], None]) -> None:
    """Calls `adapt` with the module: now if it is loaded, or else as soon as it is."""
    if name in sys.modules:
        adapt(sys.modules[name])
        return
    if name not in _waiting:
        sys.meta_path.insert(0, _AdaptOnImport(name))
    _waiting.setdefault(name, []).append(adapt)


class _AdaptOnImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str) -> None:
        self._name = name

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(fullname, path) if fullname == self._name else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                for adapt in _waiting[self._name]:
                    adapt(module)

            loader.exec_module = execute_and_adapt
        return spec
