"""The tensors inside batches, arguments and model outputs."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

_MOST_LEVELS = 100
_SHALLOW_LEVELS = 8
_MOST_DEEP_CONTAINERS = 100_000


def _is_record(value: object) -> bool:
    # The Dynamo of PyTorch 2.11 cannot trace `is_dataclass(None)`.
    return value is not None and dataclasses.is_dataclass(value) and not isinstance(value, type)


class Nesting:
    """Bounds one walk over nested containers, which may be cyclic, or share their parts as `x = [x, x]` does."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._deep_containers = 0

    def enter(self, depth: int) -> None:
        """Counts a container that lies within `depth` others."""
        if depth >= _MOST_LEVELS:
            raise ValueError(f"{self._what} is nested more than {_MOST_LEVELS} levels deep, or contains itself.")
        if depth >= _SHALLOW_LEVELS:
            self._deep_containers += 1
            if self._deep_containers > _MOST_DEEP_CONTAINERS:
                raise ValueError(
                    f"{self._what} has more than {_MOST_DEEP_CONTAINERS:,} containers that are nested more than "
                    f"{_SHALLOW_LEVELS} levels deep."
                )


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    found: list[torch.Tensor] = []
    _collect(value, found, Nesting("plait: a batch, an argument or a result"), 0)
    return iter(found)


def _collect(value: Any, found: list[torch.Tensor], nesting: Nesting, depth: int) -> None:
    if isinstance(value, torch.Tensor):
        found.append(value)
        return
    if isinstance(value, Mapping):
        items = list(value.values())
    elif isinstance(value, tuple | list):
        items = list(value)
    elif _is_record(value):
        items = [getattr(value, field.name) for field in dataclasses.fields(value)]
    else:
        return
    nesting.enter(depth)
    for item in items:
        _collect(item, found, nesting, depth + 1)


def with_values(mapping: Mapping[Any, Any], values: dict[Any, Any]) -> Mapping[Any, Any]:
    """A mapping of the same kind, with other values."""
    if type(mapping) is dict or not isinstance(mapping, MutableMapping):
        return values
    result = copy.copy(mapping)
    if isinstance(result, UserDict):
        result.data = {}  # a copy of a BatchEncoding would share it
    for key, value in values.items():
        result[key] = value
    return result


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """The same structure with `function` applied to each tensor. Everything else passes through."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if next(tensors_in(value), None) is None:
        return value
    if isinstance(value, Mapping):
        return with_values(value, {key: map_tensors(function, item) for key, item in value.items()})
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    result = copy.copy(value)
    for field in dataclasses.fields(value):
        object.__setattr__(result, field.name, map_tensors(function, getattr(value, field.name)))
    return result
