"""Reads each step's numbers one step late, so that Python records the next step while the devices run this one."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from plait import _C
from plait.trainer.config import InputError, TrainSection
from plait.trainer.step import learning_rate


def require_finite(step: int, name: str, value: float) -> float:
    if not math.isfinite(value):
        raise InputError(
            f"at step {step} the {name} is {value}, so the run stops without saving. Try a lower train.lr."
        )
    return value


@dataclass(frozen=True)
class _Launched:
    step: int
    loss: torch.Tensor
    norm: torch.Tensor
    #: What it took to record and launch the step.
    seconds: float


class StepLog:
    """Passes each step's number and values to `write`, in order. A loss or norm that is not finite is an error."""

    def __init__(
        self, train: TrainSection, row_tokens: float, write: Callable[[int, dict[str, float]], None]
    ) -> None:
        """`row_tokens` is the mean length of a row, without its padding."""
        self._train, self._row_tokens, self._write = train, row_tokens, write
        self._unread: deque[_Launched] = deque()
        self.restart_clock()

    def restart_clock(self) -> None:
        """What came before counts towards no step's time."""
        self._start = time.perf_counter()

    def add(self, step: int, loss: torch.Tensor, norm: torch.Tensor) -> None:
        """Takes a step that has just been launched, and waits only for the one before it."""
        self._unread.append(_Launched(step, loss, norm, time.perf_counter() - self._start))
        if len(self._unread) > 1:
            self.write_oldest()
        self.restart_clock()

    def write_oldest(self, validate: Callable[[], float] | None = None) -> None:
        launched, start = self._unread[0], time.perf_counter()
        loss, norm = launched.loss.item(), launched.norm.item()
        seconds = launched.seconds + time.perf_counter() - start
        self._unread.popleft()
        values = {
            "loss": require_finite(launched.step, "loss", loss),
            "lr": learning_rate(self._train, launched.step),
            "grad_norm": require_finite(launched.step, "gradient norm", norm),
            "peak_bytes": _C.peak_bytes(),  # plait.metrics would wait for the next step too
            "tokens_per_second": round(self._train.batch_size * self._row_tokens / seconds),
        }
        if validate:
            values["validation_loss"] = require_finite(launched.step, "validation loss", validate())
        self._write(launched.step, values)

    @contextlib.contextmanager
    def catching_up_on_failure(self) -> Iterator[None]:
        """A step may fail only because the step before it was not finite, and then that is the error to give."""
        try:
            yield
        except (InputError, torch.distributed.DistError):
            raise
        except Exception:
            if self._unread:
                with contextlib.suppress(RuntimeError, IndexError):  # the unread step is the one that failed
                    self.write_oldest()
            raise
