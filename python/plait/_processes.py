"""Joins the other processes that torchrun has started."""

import datetime
import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from plait import _C


def connect(timeout_seconds: float) -> Any:
    """A Gloo group that is plait's alone, so that the user's own groups may come before or after it."""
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


def link_gpus() -> None:
    """Gives each device a rank in NCCL, unless some share a GPU, which NCCL refuses."""
    gpus = _C.local_gpus()
    if not gpus:
        return
    everyone = " ".join(_C.share_text("naming its GPUs", " ".join(map(_gpu_identity, gpus)))).split()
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
