"""Joins the other processes that torchrun has started."""

import datetime
import functools
import os
import sys
from typing import Any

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


def show_interrupts_plainly() -> None:
    """Ctrl-C ends a wait for a peer with an error. Python raises KeyboardInterrupt at the next line that it runs,
    and if nothing catches the error, that would be in the middle of printing it."""
    show = sys.excepthook

    def show_interrupt(*error: Any) -> None:
        show(KeyboardInterrupt, KeyboardInterrupt().with_traceback(error[2]), error[2])

    sys.excepthook = functools.partial(_C.show_exception, show, show_interrupt)
