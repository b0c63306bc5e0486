"""Saves and restores numbered checkpoints in one folder."""

import atexit
import contextlib
import json
import os
import shutil
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from plait import _C, _arguments, runtime
from plait.checkpoint import files, tree
from plait.checkpoint.files import MANIFEST, CheckpointError
from plait.checkpoint.shards import Box, Staged, parts_to_save

_T = TypeVar("_T")
_SHARDS = "shards-"


@dataclass
class _Snapshot:
    """Everything that this process will write, copied to the host."""

    step: int
    tree: Any = None
    tensors: list[dict[str, Any]] = field(default_factory=list)
    by_device: dict[int, dict[int, tuple[Box, torch.Tensor]]] = field(default_factory=lambda: defaultdict(dict))

    def take(self, state_dict: Any) -> None:
        numbers: dict[object, int] = {}
        seen = []  # keeps the addresses from being reused

        def add(key: str, t: torch.Tensor) -> int:
            identity = (t.device, t.data_ptr(), t.shape, t.stride(), t.dtype, t.is_conj())
            if identity not in numbers:  # tied weights are written once
                seen.append(t)
                numbers[identity] = len(self.tensors)
                self.tensors.append(
                    {"key": key, "shape": list(t.shape), "dtype": str(t.dtype).removeprefix("torch.")}
                )
                for device, box, data in parts_to_save(t):
                    if data.numel():
                        self.by_device[device][numbers[identity]] = box, data
            return numbers[identity]

        self.tree = tree.encode(state_dict, add)


class CheckpointManager:
    """Keeps a training run's checkpoints, each whole or absent whenever the run is killed.

    Each device writes only its shards, and a checkpoint restores on any mesh and process count. A state dict may
    nest dicts, lists, tensors, numbers, strings, and objects with `state_dict` and `load_state_dict`. With several
    processes, all make the same calls, the folder is one that all can reach, and what is not on the device is taken
    from rank 0.

    Args:
        path: The folder. One run at a time may save to it.
        save_interval: `should_save` is true for the steps that this divides.
        max_to_keep: How many of the latest checkpoints stay; 0 for all. One is removed only after the new one is
            durable.
    """

    def __init__(self, path: str | os.PathLike[str], save_interval: int, max_to_keep: int = 0) -> None:
        self._path = Path(path).expanduser().absolute()
        self._interval = _arguments.integer(save_interval, "CheckpointManager: save_interval", at_least=1)
        self._max_to_keep = _arguments.integer(max_to_keep, "CheckpointManager: max_to_keep", at_least=0)
        if self._path.exists() and not self._path.is_dir():
            raise ValueError(f"CheckpointManager: {self._path} is a file. Give a folder.")
        runtime.use_spmd()
        self._writer: threading.Thread | None = None
        self._failure: BaseException | None = None

    def should_save(self, step: int) -> bool:
        """Whether `save` would save at this step without being forced."""
        self._raise_failure()
        return _arguments.integer(step, "CheckpointManager: step", at_least=0) % self._interval == 0

    def all_steps(self) -> list[int]:
        """The steps of the checkpoints that are whole, in ascending order."""
        self._raise_failure()
        return self._steps()

    def save(self, step: int, state_dict: Any, force: bool = False) -> bool:
        """Saves if `should_save(step)` or `force`, and returns whether it did. It replaces one of the same step."""
        saves = self.save_async(step, state_dict, force)
        self.join()
        return saves

    def save_async(self, step: int, state_dict: Any, force: bool = False) -> bool:
        """As `save`, but writes a snapshot in the background. If that fails, the next call raises its error."""
        global _last_writer
        if not self.should_save(step) and not force:
            return False
        self.join()
        runtime.sync(wait=True)
        snapshot = _Snapshot(int(step))
        snapshot.take(state_dict)
        # The processes must talk about checkpoints in one order, even if there are several managers.
        earlier, _last_writer = (
            _last_writer,
            threading.Thread(name="plait checkpoint", target=lambda: self._write(snapshot, earlier)),
        )
        self._writer = _last_writer
        self._writer.start()
        atexit.register(self._join_at_exit)
        return True

    def join(self) -> None:
        """Waits for the save that is running, and raises its error if it has one."""
        if self._writer is not None:
            self._writer.join()
            self._writer = None
            atexit.unregister(self._join_at_exit)
        self._raise_failure()

    def restore(self, step: int, state_dict: MutableMapping[Any, Any]) -> None:
        """Fills the entries of `state_dict` from a checkpoint. Tensors change in place and keep their shardings.

        Other values are replaced in their dicts, so pass an optimizer's state dict to its `load_state_dict`
        afterwards, or put the optimizer itself in `state_dict`. If anything is wrong, nothing is changed.
        """
        step = _arguments.integer(step, "CheckpointManager: step", at_least=0)
        if not isinstance(state_dict, MutableMapping):
            raise TypeError(f"restore: state_dict must be a dict, but got {type(state_dict).__name__}.")
        self.join()
        if _last_writer is not None:
            _last_writer.join()
        runtime.sync(wait=True)
        changes: list[Callable[[], object]] = []
        _together(lambda: changes.extend(self._read(step, state_dict)))
        for change in changes:
            change()
        if runtime.process_count() > 1:
            runtime.sync()  # from then on, one process can read the others' shards

    def _join_at_exit(self) -> None:
        try:
            self.join()
        except BaseException:
            _C.fail_at_exit()
            raise

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _folders(self) -> dict[int, Path]:
        names = os.listdir(self._path) if self._path.is_dir() else []
        return {int(name): self._path / name for name in names if name.isdecimal() and name == str(int(name))}

    def _steps(self) -> list[int]:
        return sorted(step for step, folder in self._folders().items() if (folder / MANIFEST).exists())

    def _read(self, step: int, state_dict: Any) -> list[Callable[[], object]]:
        folder = self._path / str(step)
        if step not in self._steps():
            raise CheckpointError(f"there is no checkpoint {folder}. The saved steps are {self._steps()}.")
        reader, writes = files.Reader(folder), []

        def stage(number: int, key: str, t: torch.Tensor) -> None:
            if reader.shape(number) != t.shape:
                raise ValueError(
                    f"{key!r} has shape {list(t.shape)}, but was saved as {list(reader.shape(number))}."
                )
            staged = Staged(t)
            reader.fill(number, staged.parts)
            writes.append(staged.write)

        restorer = tree.Restorer(reader.read, stage)
        try:
            restorer.match(state_dict, reader.manifest["tree"])
        except ValueError as error:
            raise CheckpointError(f"cannot restore {folder}: {error}") from None
        return [*writes, *restorer.changes]

    def _write(self, snapshot: _Snapshot, earlier: threading.Thread | None) -> None:
        if earlier is not None:
            earlier.join()
        folder, is_first = self._path / str(snapshot.step), runtime.process_index() == 0
        try:
            layouts = _together(lambda: (_SHARDS + uuid.uuid4().hex, snapshot.step, snapshot.tensors))
            if any(layout[1:] != layouts[0][1:] for layout in layouts):
                raise CheckpointError(f"cannot save {folder}: the processes have different steps or tensors.")
            shards = folder / layouts[0][0]
            parts = {f"device-{device}.safetensors": held for device, held in snapshot.by_device.items()}
            try:
                written = _together(
                    lambda: {name: files.write_shards(shards / name, parts[name]) for name in parts}
                )
            except CheckpointError:
                shutil.rmtree(shards, ignore_errors=True)
                raise
            contents = {"folder": shards.name, "tree": snapshot.tree, "tensors": snapshot.tensors}
            contents["files"] = {name: entry for by_rank in written for name, entry in by_rank.items()}
            _together(lambda: self._commit(snapshot.step, contents) if is_first else None)
        except BaseException as error:
            self._failure = error
        finally:
            snapshot.by_device.clear()

    def _commit(self, step: int, contents: dict[str, Any]) -> None:
        folder = self._path / str(step)
        if missing := [name for name in contents["files"] if not (folder / contents["folder"] / name).exists()]:
            raise CheckpointError(
                f"rank 0 cannot see {missing[0]} in {folder}. Every process must reach that folder."
            )
        files.write_manifest(folder, contents)
        others = [other for other in self._steps() if other != step]
        for old in others[: max(len(others) + 1 - self._max_to_keep, 0)] if self._max_to_keep else []:
            (self._path / str(old) / MANIFEST).unlink()
            files.make_durable(self._path / str(old))
        # What no manifest points to: the shards of those, of a step that was saved again, and of killed saves.
        for other in self._folders().values():
            if other == folder or not (other / MANIFEST).exists():
                stale = [
                    shards for shards in other.glob(_SHARDS + "[0-9a-f]" * 32) if shards.name != contents["folder"]
                ]
                for shards in stale:
                    shutil.rmtree(shards, ignore_errors=True)
                with contextlib.suppress(OSError):  # it has something of the user's
                    if stale and other != folder:
                        other.rmdir()


_last_writer: threading.Thread | None = None


def _together(action: Callable[[], _T]) -> list[Any]:
    """Runs `action` in every process, and gives all their results as JSON has them. If one fails, all do."""
    failure, result = None, None
    try:
        result = action()
    except Exception as error:
        failure = error
    text = json.dumps([None if failure is None else str(failure), result])
    outcomes = [json.loads(text) for text in _C.share_text("saving or restoring a checkpoint", text)]
    if failure is not None:
        raise failure
    for rank, (message, _) in enumerate(outcomes):
        if message is not None:
            raise CheckpointError(f"rank {rank}: {message}")
    return [result for _, result in outcomes]
