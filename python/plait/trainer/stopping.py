"""Turns SIGTERM into a request to stop, which all the processes see after the same step."""

import contextlib
import signal
from collections.abc import Callable, Iterator

from plait import _C


def in_any_process(flag: bool) -> bool:
    """Every process must call this. It waits for them all to get here, but not for their devices."""
    return "yes" in _C.share_text("agreeing on whether to stop", "yes" if flag else "no")


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Gives a function that says whether any process has had the signal."""
    received: list[int] = []
    before = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        yield lambda: in_any_process(bool(received))
    finally:
        signal.signal(signal.SIGTERM, before)
