"""Tells the engine what `use_spmd(auto=True)` is to choose for."""

import os

import torch

from plait import _C

# Only their ratios matter. They are fixed, and not measured, so that every process and every run chooses alike.
_CORE = {"flops": 8e10, "half_flops": 2e10, "memory_bandwidth": 1.2e10, "link_bandwidth": 6e9}
_CPU = {"network_bandwidth": 1e9, "kernel_latency": 4e-6, "link_latency": 4e-6, "network_latency": 1e-4}
GPU_RATES = {"flops": 5e13, "half_flops": 6e14, "memory_bandwidth": 2.5e12, "link_bandwidth": 3e11}
GPU_RATES |= {"network_bandwidth": 4e10, "kernel_latency": 6e-6, "link_latency": 2e-5, "network_latency": 5e-5}
# The rest is for the allocator's gaps, kernels' workspaces and the host.
_USABLE_SHARE = 0.85

_memory_cap: int | None = None
_mesh: _C.Mesh | None = None


def _default_cap() -> int:
    gpus, devices = _C.local_gpus(), _C.device_count() // _C.process_count()
    on_host = devices * int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    sharing = -(-on_host // torch.cuda.device_count()) if gpus else on_host
    own = int(_USABLE_SHARE * torch.accelerator.get_memory_info()[1] / sharing)
    return min(map(int, _C.share_text("agreeing on the memory cap", str(own))))


def turn_on(memory_cap: int | None) -> None:
    global _memory_cap
    _memory_cap = memory_cap or _memory_cap or _default_cap()
    use_mesh(_mesh)


def use_mesh(mesh: _C.Mesh | None) -> None:
    """None stands for all the devices along one axis."""
    global _mesh
    _mesh = mesh
    if _memory_cap is None:
        return
    count, has_gpus = _C.device_count(), bool(_C.local_gpus())
    # GPUs in other processes of the host are as near as those in this one.
    near = count // _C.process_count() * (int(os.environ.get("LOCAL_WORLD_SIZE") or 1) if has_gpus else 1)
    rates = GPU_RATES if has_gpus else _CORE | _CPU
    cluster = _C.Cluster(devices=count, devices_per_host=near, memory_bytes=_memory_cap, has_gpus=has_gpus, **rates)
    _C.choose_shardings(mesh or _C.Mesh.of_sizes([("all", count)], count), cluster)
