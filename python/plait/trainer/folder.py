"""The output folder: the names in it, and who may write there."""

import contextlib
import fcntl
import itertools
from collections.abc import Iterator
from pathlib import Path

from plait.trainer.config import InputError

CHECKPOINTS = "checkpoints"
METRICS = "metrics.jsonl"
MODEL = "model"
PLOT = "loss.png"
TENSORBOARD = "tensorboard"
TOKENS = "tokens"


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Keeps a second run out. The lock ends with the process, however that ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise InputError(f"cannot write to output.dir, {folder}: {error.strerror}.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is using {folder}. Wait for it, or choose another output.dir.") from None
        yield


def set_aside(folder: Path) -> Path | None:
    """Moves the results of an earlier run out of the way of one that starts from step 1, and says where to."""
    names = (CHECKPOINTS, METRICS, MODEL, PLOT, TENSORBOARD)  # checkpoints first: half a move must not resume
    if not (earlier := [folder / name for name in names if (folder / name).exists()]):
        return None
    aside = next(path for n in itertools.count(1) if not (path := folder / f"earlier-{n}").exists())
    aside.mkdir()
    for path in earlier:
        path.rename(aside / path.name)
    return aside
