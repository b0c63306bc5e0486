"""Waits for the user to import a library, since importing it here would take seconds."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from plait.integrations.patching import misfit

# Python asks no other finder once one has found a module, so each module has one finder for all its adapters.
_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


def when_imported(name: str, adapt: Callable[[ModuleType], None]) -> None:
    """Calls `adapt` with the module: now if it is loaded, or else as soon as it is."""
    if name in sys.modules:
        _adapt(sys.modules[name], adapt)
        return
    if name not in _waiting:
        sys.meta_path.insert(0, _AdaptOnImport(name))
    _waiting.setdefault(name, []).append(adapt)


def _adapt(module: ModuleType, adapt: Callable[[ModuleType], None]) -> None:
    try:
        adapt(module)
    except AttributeError as error:
        raise misfit(module.__name__.partition(".")[0], f"has no {error.name}") from error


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
                    _adapt(module, adapt)

            loader.exec_module = execute_and_adapt
        return spec
