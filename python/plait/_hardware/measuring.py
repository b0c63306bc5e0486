"""Measures this machine's processor and memory."""

import contextlib
import dataclasses
import functools
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

from plait import _C
from plait._hardware.description import CORE, USABLE_MEMORY, Hardware

_SECONDS_EACH = 0.06
# Where a container finds its own limit, under versions 2 and 1 of cgroups.
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def measure_cpus(devices: int) -> Hardware:
    """That many devices share the cores and the memory."""
    half_flops, memory_bandwidth, copy_rate, latency = _measure()
    devices_a_core = max(devices / torch.get_num_threads(), 1)
    latency *= devices_a_core
    return dataclasses.replace(  # one machine cannot measure a network
        CORE,
        name="this machine",
        memory_bytes=share_of_the_host(devices),
        devices_per_host=devices,
        flops=_float_rate(max(torch.get_num_threads() // devices, 1)) / devices_a_core,
        half_flops=half_flops / devices,
        memory_bandwidth=memory_bandwidth / devices,
        link_bandwidth=copy_rate / devices,
        kernel_latency=latency,
        link_latency=latency,
    )


def share_of_the_host(devices: int) -> int:
    """The bytes of the host's memory that the tensors of each of that many devices may take."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # with no limit, the file is absent or says "max"
            memory = min(memory, int(path.read_text()))
    return max(int(USABLE_MEMORY * memory / devices), 1)


def _seconds(work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < _SECONDS_EACH:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


_float_rate = functools.cache(_C.matmul_rate)


@torch.inference_mode(False)
@torch.enable_grad()
def _seconds_an_op() -> float:
    """With Python's and autograd's part, which takes its time from the same cores as the devices."""
    leaf = torch.ones(16, device="cpu", requires_grad=True)
    return _seconds(lambda: functools.reduce(torch.mul, [leaf] * 100).sum().backward()) / 100


@functools.cache
def _measure() -> tuple[float, float, float, float]:
    """With all of PyTorch's threads. It draws no random numbers, and leaves the device alone."""
    # Far larger than a core's share of the caches.
    a, b = torch.ones(2, 2**24, dtype=torch.float32, device="cpu")
    square, result = torch.ones(2, 256, 256, dtype=torch.bfloat16, device="cpu")
    return (
        2 * 256**3 / _seconds(lambda: torch.mm(square, square, out=result)),
        3 * a.nbytes / _seconds(lambda: a.mul_(b)),
        a.nbytes / _seconds(lambda: a.copy_(b)),
        _seconds_an_op(),
    )
