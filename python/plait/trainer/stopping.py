"""Turns SIGTERM into a request to stop, which all the processes see after the same step."""

import contextlib
import signal
from collections.abc import Callable, Iterator

import torch

import plait


def in_any_process(flag: bool) -> bool:
    """Every process must call this, and it waits for them all."""
    if plait.process_count() == 1:
        return flag
    shards = [torch.tensor([int(flag)])] * plait.addressable_runtime_device_count()
    flags = plait.from_local_shards(shards, plait.get_1d_mesh(), (0,), [plait.global_runtime_device_count()])
    return bool(flags.sum().item())


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Gives a function that says whether any process has had the signal."""
    received: list[int] = []
    before = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        yield lambda: in_any_process(bool(received))
    finally:
        signal.signal(signal.SIGTERM, before)
