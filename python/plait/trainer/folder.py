"""The output folder: the names in it, and who may write there."""

import contextlib
import fcntl
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from plait.checkpoint.files import MANIFEST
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
        folder.resolve().mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise InputError(f"cannot write to output.dir, {folder}: {error.strerror}.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is using {folder}. Wait for it, or choose another output.dir.") from None
        yield


def set_aside(folder: Path) -> Path | None:
    """Moves the results of an earlier run out of the way of one that starts from step 1, and says where to. The
    user's files stay, and so do folders, which may be links."""
    checkpoints = folder / CHECKPOINTS
    steps = sorted(
        int(path.parent.name) for path in checkpoints.glob(f"*/{MANIFEST}") if _is_step(path.parent.name)
    )
    others = [
        *(name for name in (METRICS, PLOT) if (folder / name).exists()),
        *(f"{MODEL}/{name}" for name in exported_files(folder / MODEL)),
        *(f"{TENSORBOARD}/{path.name}" for path in (folder / TENSORBOARD).glob("events.out.tfevents.*")),
    ]
    if not steps and not others:
        return None
    name = next(
        name
        for name in map("earlier-{}".format, itertools.count(1))
        if not any(os.path.lexists(parent / name) for parent in (folder, checkpoints))
    )
    aside = folder / name
    aside.mkdir()
    if steps and checkpoints.is_symlink():  # they stay on the disk that was chosen for them
        (checkpoints / name).mkdir()
        (aside / CHECKPOINTS).symlink_to(checkpoints.resolve() / name)
    # The checkpoints go first, and the newest last of them: half a move resumes where the run was, or not at all.
    for moved in (*(f"{CHECKPOINTS}/{step}" for step in steps), *others):
        (aside / moved).parent.mkdir(parents=True, exist_ok=True)
        shutil.move((folder / moved).resolve() if moved == METRICS else folder / moved, aside / moved)
    return aside


def _is_step(name: str) -> bool:
    return name.isdecimal() and name == str(int(name))
