"""Turns users' arguments into the plain values that the engine takes. The engine checks what they mean."""

import itertools
import math
import operator
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

Axis: TypeAlias = str | int
PartitionSpec: TypeAlias = Sequence[Axis | Sequence[Axis] | None]

_T = TypeVar("_T")

#: The most devices in a mesh, and so the longest list of integers that an argument can be.
MOST_DEVICES = 2**20
#: The most axes in a mesh or in an entry of a spec, and the most entries in a spec.
MOST_AXES = 64


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 3
        self.maxtuple = self.maxlist = 12
        self.maxstring = self.maxother = 100

    def repr_int(self, x: int, level: int) -> str:
        return repr(x) if x.bit_length() <= 256 else f"a number of {x.bit_length()} bits"


#: `repr` for an error message. It is short and quick, however large, deep or cyclic the value is.
shown = _Brief().repr


def instance(value: object, kind: type[_T], what: str) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be a {kind.__name__}, but got {type(value).__name__}.")
    return value


def integer(value: Any, what: str, *, at_least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{what} must be an integer, but got {shown(value)}.")
    number = operator.index(value)
    if abs(number) >= 2**63:
        raise ValueError(f"{what} is too large: {shown(number)}.")
    if at_least is not None and number < at_least:
        raise ValueError(f"{what} must be at least {at_least}, but got {number}.")
    return number


def check_length(length: int, most: int, what: str) -> None:
    if length > most:
        raise ValueError(f"{what} is too long: it may have at most {most:,} entries.")


def integers(values: Any, what: str) -> list[int]:
    if isinstance(values, np.ndarray | torch.Tensor):
        check_length(math.prod(values.shape), MOST_DEVICES, what)
        values = values.reshape(-1).tolist()
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a sequence of integers, but got {shown(values)}.")
    items = list(itertools.islice(values, MOST_DEVICES + 1))
    check_length(len(items), MOST_DEVICES, what)
    return [integer(item, f"each of {what}") for item in items]


def axes(value: Any, what: str) -> list[Axis]:
    """One axis, or several."""
    items = value if isinstance(value, tuple | list) else [value]
    check_length(len(items), MOST_AXES, what)
    if not all(isinstance(item, str | int | np.integer) and not isinstance(item, bool) for item in items):
        raise TypeError(f"{what} must be an axis name or index, or a tuple of them, but got {shown(value)}.")
    return [item if isinstance(item, str) else integer(item, what) for item in items]


def spec(value: Any, caller: str) -> list[list[Axis]]:
    if not isinstance(value, tuple | list | range):
        example = shown((value,) if isinstance(value, str | int) else ("fsdp", None))
        raise TypeError(
            f"{caller}: a spec is a tuple with one entry a dimension, such as {example}, but got {shown(value)}."
        )
    check_length(len(value[: MOST_AXES + 1]), MOST_AXES, f"{caller}: the spec")
    what = f"{caller}: each entry of the spec {shown(tuple(value))} that is not None"
    return [[] if entry is None else axes(entry, what) for entry in value]
