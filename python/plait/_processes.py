"""Joins the other processes that torchrun has started."""

import datetime
import functools
import os
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from plait import _C, _arguments

_MOST_PROCESSES = 1024


def _number(name: str, least: int, most: int, reason: str = "") -> int | None:
    """The value of an environment variable, or None if it is not set."""
    text = os.environ.get(name, "")
    if not text:
        return None
    if not re.fullmatch("[0-9]{1,18}", text) or not least <= int(text) <= most:
        raise ValueError(
            f"{name} must be a whole number from {least} to {most}{reason}, but is {_arguments.shown(text)}."
        )
    return int(text)


def check_launch() -> None:
    """Refuses variables that describe no possible job, for whose other processes this one would wait in vain."""
    count = _number("WORLD_SIZE", 1, _MOST_PROCESSES)
    if count is None:
        return
    since = f", since WORLD_SIZE is {count}"
    _number("RANK", 0, count - 1, since)
    local_count = _number("LOCAL_WORLD_SIZE", 1, count, since)
    local_since = f", since LOCAL_WORLD_SIZE is {local_count}" if local_count else since
    _number("LOCAL_RANK", 0, (local_count or count) - 1, local_since)
    if count == 1:
        return
    _number("MASTER_PORT", 1, 65535)
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise ValueError(
            f"WORLD_SIZE is {count}, but {missing[0]} is not set. Start the processes with torchrun, or unset "
            "WORLD_SIZE to run alone."
        )


def connect(timeout_seconds: float) -> Any:
    """A Gloo group that is plait's alone, so that the user's own groups may come before or after it."""
    check_launch()
    timeout = datetime.timedelta(seconds=max(timeout_seconds, 60))  # starting Python on a busy host takes time
    store, rank, count = next(dist.rendezvous("env://", timeout=timeout))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    global _store
    _store = dist.PrefixStore(f"plait/{attempt}", store)
    return dist.ProcessGroupGloo(_store, rank, count, timeout)


# Without torchrun, rank 0's is the server, which must outlive the others' start.
_store: Any = None


def _gpu_identity(gpu: int) -> str:
    return str(torch.cuda.get_device_properties(gpu).uuid)


def _nccl(store: Any, gpu: int, rank: int, count: int) -> Any:
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)  # no stream that plait has is among those
    options._timeout = datetime.timedelta(days=1)  # plait's own limits come first, and say more
    group: Any = dist.ProcessGroupNCCL(store, rank, count, options)
    with torch.cuda.device(gpu):
        group.allreduce([torch.zeros(1, device="cuda")]).wait()  # connects now, while all are known to be alive
        torch.cuda.synchronize()
    return group


@functools.cache
def _gpus_of_all_devices() -> list[str]:
    """Every process calls it first as the runtime starts."""
    return " ".join(_C.share_text("naming its GPUs", " ".join(map(_gpu_identity, _C.local_gpus())))).split()


def devices_on_a_gpu() -> int:
    """The most devices of the job that share one GPU."""
    gpus = _gpus_of_all_devices() if _C.process_count() > 1 else _C.local_gpus()
    return max(Counter(gpus).values())


def link_gpus() -> None:
    """Gives each device a rank in NCCL, unless some share a GPU, which NCCL refuses."""
    gpus = _C.local_gpus()
    if not gpus:
        return
    everyone = _gpus_of_all_devices()
    if len(set(everyone)) == len(everyone):
        ranks = range(_C.process_index() * len(gpus), len(everyone))
        # Each waits for the others, and a store that is waiting can do nothing else.
        stores = [dist.PrefixStore("nccl", _store.clone()) for _ in gpus]
        with ThreadPoolExecutor(len(gpus)) as pool:
            _C.link_gpus(list(pool.map(_nccl, stores, gpus, ranks, [len(everyone)] * len(gpus))))


def show_interrupts_plainly() -> None:
    """Ctrl-C ends a wait for a peer with an error. Python raises KeyboardInterrupt at the next line that it runs,
    and if nothing catches the error, that would be in the middle of printing it."""
    show = sys.excepthook

    def show_interrupt(*error: Any) -> None:
        show(KeyboardInterrupt, KeyboardInterrupt().with_traceback(error[2]), error[2])

    sys.excepthook = functools.partial(_C.show_exception, show, show_interrupt)
