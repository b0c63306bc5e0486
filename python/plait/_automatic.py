"""Tells the engine what `use_spmd(auto=True)` is to choose for."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from plait import _C, _memory
from plait._hardware.description import cluster_of
from plait._hardware.machine import memory_of_a_device, typical_machine

_memory_cap: int | None = None
_mesh: _C.Mesh | None = None


def _default_cap() -> int:
    """The same in every process, so that all choose alike."""
    return min(map(int, _C.share_text("agreeing on the memory cap", str(memory_of_a_device()))))


def turn_on() -> None:
    global _memory_cap
    _memory_cap = _memory.given_cap() or _memory_cap or _default_cap()
    use_mesh(_mesh)


@contextlib.contextmanager
def before_choosing() -> Iterator[None]:
    """State that no step has split yet is whole on each device, so only the device's own memory bounds it."""
    given = _memory.given_cap()
    if not is_on() or given is None:
        yield
        return
    _memory.set_cap(max(given, memory_of_a_device()))
    try:
        yield
    finally:
        _memory.set_cap(given)


def leave_open(t: torch.Tensor) -> torch.Tensor:
    """What is whole on the devices would stay so. On the host, it is split as the step that uses it chooses."""
    if _memory_cap is None:
        return t
    sharding = _C.sharding_of(t)
    is_whole = sharding is not None and sharding.hlo(_C.device_count()) == "{replicated}"
    return t.cpu().to(t.device) if is_whole else t


def use_mesh(mesh: _C.Mesh | None) -> None:
    """None stands for all the devices along one axis."""
    global _mesh
    _mesh = mesh
    if _memory_cap is None:
        return
    count = _C.device_count()
    hardware = dataclasses.replace(typical_machine(), memory_bytes=_memory_cap)  # only its rates' ratios matter
    _C.choose_shardings(mesh or _C.Mesh.of_sizes([("all", count)], count), cluster_of(hardware, count))


def is_on() -> bool:
    return _memory_cap is not None
