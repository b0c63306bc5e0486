"""Tells the engine what `use_spmd(auto=True)` is to choose for."""

import dataclasses
import math

import torch

from plait import _C
from plait._hardware.description import CORE, PRESETS, USABLE_MEMORY, cluster_of

_memory_cap: int | None = None
_mesh: _C.Mesh | None = None


def _default_cap() -> int:
    sharing = math.ceil(_C.devices_per_host() / (torch.cuda.device_count() if _C.local_gpus() else 1))
    own = int(USABLE_MEMORY * torch.accelerator.get_memory_info()[1] / sharing)
    return min(map(int, _C.share_text("agreeing on the memory cap", str(own))))


def turn_on(memory_cap: int | None) -> None:
    global _memory_cap
    _memory_cap = memory_cap or _memory_cap or _default_cap()
    use_mesh(_mesh)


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
    # Only the ratios of the rates matter. They are not measured, so that every process and run chooses alike.
    # GPUs in other processes of the host are as near as those in this one, but CPU devices are not.
    kind, near = (
        (PRESETS["h100"], _C.devices_per_host()) if _C.local_gpus() else (CORE, count // _C.process_count())
    )
    hardware = dataclasses.replace(kind, memory_bytes=_memory_cap, devices_per_host=near)
    _C.choose_shardings(mesh or _C.Mesh.of_sizes([("all", count)], count), cluster_of(hardware, count))
