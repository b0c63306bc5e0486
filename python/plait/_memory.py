"""The limits that the engine plans every program to fit: a device's memory, and its share of the host's."""

import dataclasses

from plait import _C
from plait._hardware.description import Hardware
from plait._hardware.machine import host_memory_of_a_device, memory_of_a_device

_given_cap: int | None = None


def set_cap(memory_cap: int | None) -> None:
    """None stands for the default. Processes may differ, since the engine plans for the smallest room."""
    global _given_cap
    _given_cap = memory_cap
    _C.limit_memory(memory_cap or memory_of_a_device(), host_memory_of_a_device())


def given_cap() -> int | None:
    return _given_cap


def with_running_limits(hardware: Hardware) -> Hardware:
    cap = _given_cap or memory_of_a_device()
    return dataclasses.replace(hardware, memory_bytes=cap, host_memory_bytes=host_memory_of_a_device())
