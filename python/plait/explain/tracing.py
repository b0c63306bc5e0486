"""`trace`: what each device did, and when."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from plait import _C, runtime


@contextlib.contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Writes each device's ops and collectives within the block to a file in Chrome's trace format.

    It syncs on entry and on exit. With several processes, each writes its own file: `step.json` becomes
    `step.0.json` and so on. After an exception the file has what had run by then.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"trace: path must be a file's name, but got {type(path).__name__}.")
    target, process = Path(path), runtime.process_index()
    if runtime.process_count() > 1:
        target = target.with_suffix(f".{process}{target.suffix}")
    runtime.sync()
    _C.begin_trace()
    try:
        file = target.open("w", encoding="utf-8")
    except BaseException:
        _C.end_trace()
        raise
    with file:
        try:
            yield
            runtime.sync(wait=True)
        finally:
            _end(file, process)


def _end(file: TextIO, process: int) -> None:
    events, dropped = _C.end_trace()
    origin = min((event[4] for event in events), default=0.0)

    def records() -> Iterator[dict[str, Any]]:
        for device in sorted({event[3] for event in events}):
            yield {"ph": "M", "name": "thread_name", "tid": device, "args": {"name": f"device {device}"}}
        for name, is_collective, line, device, start, length in events:
            when = {"ts": round(start - origin, 3), "dur": round(length, 3)}
            category = "collective" if is_collective else "op"
            yield {"ph": "X", "name": name, "cat": category, "tid": device, **when, "args": {"line": line}}

    title = {"ph": "M", "name": "process_name", "pid": process, "args": {"name": f"plait process {process}"}}
    file.write(f'{{"displayTimeUnit": "ms", "traceEvents": [\n{json.dumps(title)}')
    file.writelines(f",\n{json.dumps(record | {'pid': process})}" for record in records())
    file.write("\n]}\n")
    if dropped:
        warnings.warn(
            f"plait.trace: the trace is full, and lacks {dropped:,} events. Trace fewer steps.", stacklevel=4
        )
