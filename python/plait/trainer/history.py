"""The record of a run: metrics.jsonl, the plot of it, and TensorBoard's copy."""

import importlib.util
import json
import os
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from plait.trainer.config import InputError, OutputSection
from plait.trainer.folder import METRICS, PLOT, TENSORBOARD


def check_tensorboard(output: OutputSection) -> None:
    if output.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise InputError("output.tensorboard needs TensorBoard. In the checkout, run: pip install '.[tensorboard]'")


def _records(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        for line in file:
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):  # a run was killed while it wrote this line
                continue
            if isinstance(record, dict) and isinstance(record.get("step"), int) and "loss" in record:
                yield record


class History:
    """Continues the record after step `done`. Later steps are dropped from it, since they will be run again."""

    def __init__(self, folder: Path, done: int, tensorboard: bool) -> None:
        self._folder, self._path = folder, (folder / METRICS).resolve()
        self._path.touch()
        draft = self._path.with_name(f".{self._path.name}.new")
        self._file = draft.open("w", buffering=1)
        self._file.writelines(
            json.dumps(record) + "\n" for record in _records(self._path) if record["step"] <= done
        )
        os.fsync(self._file.fileno())
        draft.replace(self._path)
        self._board: Any = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str((folder / TENSORBOARD).resolve()), purge_step=done + 1)

    def add(self, step: int, values: dict[str, float]) -> None:
        self._file.write(json.dumps({"step": step} | values) + "\n")
        if self._board is not None:
            for name, value in values.items():
                self._board.add_scalar(name, value, step)

    def make_durable(self) -> None:
        """A checkpoint must never be ahead of the record."""
        os.fsync(self._file.fileno())
        if self._board is not None:
            self._board.flush()

    def plot(self) -> None:
        steps, losses, validations = array("q"), array("d"), {}
        for record in _records(self._path):
            steps.append(record["step"])
            losses.append(record["loss"])
            if "initial_validation_loss" in record:
                validations[0] = record["initial_validation_loss"]
            if "validation_loss" in record:
                validations[record["step"]] = record["validation_loss"]
        figure = Figure(figsize=(8, 4.5))
        axes = figure.add_subplot(xlabel="step", ylabel="loss")
        axes.plot(steps, losses, "." if len(steps) == 1 else "-", linewidth=1, label="training")
        if validations:
            axes.plot(list(validations), list(validations.values()), "o-", label="validation")
        axes.locator_params(axis="x", integer=True)
        axes.grid(alpha=0.3)
        axes.legend()
        draft = self._folder / f".{PLOT}.new"
        figure.savefig(draft, format="png")
        draft.replace(self._folder / PLOT)

    def close(self) -> None:
        self._file.close()
        if self._board is not None:
            self._board.close()
