"""Takes back what an optimizer did on the host in steps that the device has undone.

A failure on the device is found after Python has gone on. The device then puts its own tensors back, but an
optimizer also counts its steps in CPU tensors, and may have made its first state from gradients that have no value.
"""

import math
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from plait import _C

# More than can be recorded and queued behind a failure that has not been raised.
_KEPT_STEPS = 8


@dataclass(frozen=True)
class _Layout:
    """What an optimizer's state consists of. It changes only in a parameter's first step."""

    size: int
    keys: dict[Any, set[str]]
    counters: list[torch.Tensor]

    @classmethod
    def of(cls, optimizer: Optimizer, known: "_Layout | None") -> "_Layout":
        states = optimizer.state.values()
        size = sum(map(len, states))
        if known is not None and known.size == size:
            return known
        tensors = (value for state in states for value in state.values() if isinstance(value, torch.Tensor))
        counters = [t for t in tensors if t.is_cpu and t.dim() == 0]
        return cls(size, {key: set(state) for key, state in optimizer.state.items()}, counters)


@dataclass
class _Step:
    layout: _Layout
    counts: torch.Tensor
    last_op: float = math.inf

    def take_back(self, optimizer: Optimizer) -> None:
        for parameter, state in list(optimizer.state.items()):
            for key in state.keys() - self.layout.keys.get(parameter, ()):
                del state[key]
            if parameter not in self.layout.keys:
                del optimizer.state[parameter]
        for counter, count in zip(self.layout.counters, self.counts, strict=True):
            counter.copy_(count)


class _History:
    def __init__(self, optimizer: Optimizer) -> None:
        self._steps: deque[_Step] = deque(maxlen=_KEPT_STEPS)
        self._failures = len(_C.progress()[1])
        self._hook = optimizer.register_state_dict_pre_hook(self._take_back)
        optimizer.register_load_state_dict_pre_hook(lambda *_: self._steps.clear())

    def is_attached(self) -> bool:
        """`explain` takes back the hooks that its dry run has added."""
        return self._hook.id in (self._hook.hooks_dict_ref() or ())

    def before_step(self, optimizer: Optimizer) -> None:
        self._take_back(optimizer)
        layout = _Layout.of(optimizer, self._steps[-1].layout if self._steps else None)
        self._steps.append(
            _Step(layout, torch.stack(layout.counters) if layout.counters else torch.empty(0, device="cpu"))
        )

    def after_step(self) -> None:
        # A subclass's step may hold its parent's.
        for step in reversed(self._steps):
            if step.last_op == math.inf:
                step.last_op = _C.progress()[0]
                return

    def _take_back(self, optimizer: Optimizer) -> None:
        stops = _C.progress()[1][self._failures :]
        self._failures += len(stops)
        while stops and self._steps and self._steps[-1].last_op >= min(stops):
            self._steps.pop().take_back(optimizer)


_histories: weakref.WeakKeyDictionary[Optimizer, _History] = weakref.WeakKeyDictionary()


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    if optimizer not in _histories or not _histories[optimizer].is_attached():
        if not any(p.device.type == "plait" for group in optimizer.param_groups for p in group["params"][:1]):
            return
        _histories[optimizer] = _History(optimizer)
    _histories[optimizer].before_step(optimizer)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling() and optimizer in _histories:
        _histories[optimizer].after_step()


def set_up() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
