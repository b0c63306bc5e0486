"""This machine's devices. Outside the set-up of NCCL, no other module asks whether they are CPUs or GPUs."""

import dataclasses
import os

import torch

from plait import _C, _processes
from plait._hardware.description import CORE, PRESETS, USABLE_MEMORY, Hardware
from plait._hardware.measuring import measure_cpus, share_of_the_host


def _on_gpus() -> bool:
    """Before the runtime has started, whether it would choose them."""
    if hasattr(torch, "plait"):
        return bool(_C.local_gpus())
    return torch.cuda.is_available() and os.environ.get("PLAIT_PLATFORM") != "cpu"


def this_machine(devices: int) -> Hardware:
    """CPU devices are measured. GPUs are taken for the preset of their name."""
    if not _on_gpus():
        return measure_cpus(devices)
    card = torch.cuda.get_device_name().lower() if torch.cuda.is_available() else ""
    names = [name for name in PRESETS if all(part in card for part in name.split("-"))]
    preset = PRESETS[max(names, key=len, default="a100")]
    if not card:
        return preset
    memory = int(USABLE_MEMORY * torch.cuda.get_device_properties().total_memory)
    return dataclasses.replace(
        preset,
        name=f"this machine, taken for {preset.name}",
        memory_bytes=memory,
        host_memory_bytes=share_of_the_host(min(devices, torch.cuda.device_count()) or 1),
    )


def typical_machine() -> Hardware:
    """Of the running devices' kind. Nothing is measured, so it is the same in every process and every run."""
    # GPUs in other processes of the host are as near as those in this one, but CPU devices are not.
    if _on_gpus():
        return dataclasses.replace(PRESETS["h100"], devices_per_host=_C.devices_per_host())
    return dataclasses.replace(CORE, devices_per_host=_C.device_count() // _C.process_count())


def memory_of_a_device() -> int:
    """The bytes that tensors may take of a running device's share of its GPU or of the host."""
    if not _on_gpus():
        return share_of_the_host(_C.devices_per_host())
    return int(USABLE_MEMORY * torch.accelerator.get_memory_info()[1] / _processes.devices_on_a_gpu())


def host_memory_of_a_device() -> int:
    """The bytes that a running device may offload. A CPU device's memory is the host's already."""
    return share_of_the_host(_C.devices_per_host()) if _on_gpus() else 0
