"""Turns users' arguments into the plain values that the engine takes. The engine checks what they mean."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

Axis: TypeAlias = str | int
PartitionSpec: TypeAlias = Sequence[Axis | Sequence[Axis] | None]

_T = TypeVar("_T")


def instance(value: object, kind: type[_T], what: str) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be a {kind.__name__}, but got {type(value).__name__}.")
    return value


def integer(value: Any, what: str, *, at_least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{what} must be an integer, but got {value!r}.")
    number = operator.index(value)
    if abs(number) >= 2**63:
        raise ValueError(f"{what} is too large: {number}.")
    if at_least is not None and number < at_least:
        raise ValueError(f"{what} must be at least {at_least}, but got {number}.")
    return number


def integers(values: Any, what: str) -> list[int]:
    if isinstance(values, np.ndarray | torch.Tensor):
        values = values.reshape(-1).tolist()
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a sequence of integers, but got {values!r}.")
    return [integer(value, f"each of {what}") for value in values]


def axes(value: Any, what: str) -> list[Axis]:
    """One axis, or several."""
    items = value if isinstance(value, tuple | list) else [value]
    if not all(isinstance(item, str | int | np.integer) and not isinstance(item, bool) for item in items):
        raise TypeError(f"{what} must be an axis name or index, or a tuple of them, but got {value!r}.")
    return [item if isinstance(item, str) else integer(item, what) for item in items]


def spec(value: Any, caller: str) -> list[list[Axis]]:
    if not isinstance(value, tuple | list | range):
        example = (value,) if isinstance(value, str | int) else ("fsdp", None)
        raise TypeError(
            f"{caller}: a spec is a tuple with one entry a dimension, such as {example!r}, but got {value!r}."
        )
    what = f"{caller}: each entry of the spec {tuple(value)!r} that is not None"
    return [[] if entry is None else axes(entry, what) for entry in value]
