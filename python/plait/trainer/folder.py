"""The output folder: the names in it, and who may write there."""

import contextlib
import fcntl
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

from plait.trainer.config import InputError
from plait.trainer.exporting import exported_files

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
    """Moves the results of an earlier run out of the way of one that starts from step 1, and says where to. If
    the model's folder is a link, the link stays, and the model moves out of it."""
    model = folder / MODEL
    models = [f"{MODEL}/{name}" for name in exported_files(model)] if model.is_symlink() else [MODEL]
    names = (CHECKPOINTS, METRICS, *models, PLOT, TENSORBOARD)  # checkpoints first: half a move must not resume
    if not (earlier := [name for name in names if (folder / name).exists()]):
        return None
    aside = next(path for n in itertools.count(1) if not (path := folder / f"earlier-{n}").exists())
    for name in earlier:
        (aside / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(folder / name, aside / name)
    return aside
