"""The tensors inside batches, arguments and model outputs."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch


def _is_record(value: object) -> bool:
    # The Dynamo of PyTorch 2.11 cannot trace `is_dataclass(None)`.
    return value is not None and dataclasses.is_dataclass(value) and not isinstance(value, type)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif _is_record(value):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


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
