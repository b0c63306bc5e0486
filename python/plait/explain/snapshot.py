"""Puts back what a step changes on Python's side. The engine puts back the values of the device's tensors."""

import functools
import gc
import random
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from plait import _C

_STATEFUL = (nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
# Counters and rates, which optimizers keep on the CPU and change in place.
_MAX_COPIED_ELEMENTS = 16


def _live_objects(kinds: tuple[type, ...]) -> list[Any]:
    # Not isinstance, which would wake lazy proxies by asking for their __class__.
    everything = gc.get_objects()
    wanted = {kind for kind in set(map(type, everything)) if issubclass(kind, kinds)}
    return [each for each in everything if type(each) in wanted]


def _is_counter(t: Tensor) -> bool:
    is_plain = t.is_cpu and t.layout == torch.strided and not t.is_inference()
    return is_plain and t.numel() <= _MAX_COPIED_ELEMENTS


def _is_same(now: Any, before: Any) -> bool:
    if len(now) != len(before):
        return False
    if isinstance(now, dict):
        return all(key in now and now[key] is value for key, value in before.items())
    return bool(now == before) if isinstance(now, set) else all(a is b for a, b in zip(now, before, strict=True))


class Snapshot:
    """Of every module, optimizer, scheduler, gradient scaler, generator and device tensor in the process.

    Other tensors than leaves are held weakly: one that was kept alive would be another output of the step.
    """

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        #: Each leaf on the device that has a gradient or may get one, with that gradient.
        self.gradients: dict[Tensor, Tensor | None] = {}
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._versions: list[tuple[weakref.ref[Tensor], int]] = []
        self._undo: list[Callable[[], object]] = [
            functools.partial(random.setstate, random.getstate()),
            functools.partial(np.random.set_state, np.random.get_state()),
            torch.clear_autocast_cache,
        ]
        for each in (torch.default_generator, _C.default_generator(), *_live_objects((*_STATEFUL, Tensor))):
            if isinstance(each, Tensor):
                self._keep_tensor(each)
            else:
                self._keep(vars(each) if isinstance(each, _STATEFUL) else each)
                self.modules += [each] if isinstance(each, nn.Module) else []

    def _keep(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, dict | list | set) and id(value) not in self._containers:
            items = dict(value) if issubclass(kind, dict) else set(value) if issubclass(kind, set) else list(value)
            self._containers[id(value)] = value, items
            for item in items.values() if isinstance(items, dict) else items:
                self._keep(item)
        elif kind is torch.Generator:
            self._undo.append(functools.partial(value.set_state, value.get_state()))
        elif kind is Tensor and _is_counter(value):
            self._undo.append(functools.partial(_write_back, value, value.detach().clone(), value._version))

    def _keep_tensor(self, t: Tensor) -> None:
        if type(t).__torch_dispatch__ is not Tensor.__torch_dispatch__ or nn.parameter.is_lazy(t):
            return
        if t.device.type != "plait" or t.is_inference():
            return
        self._versions.append((weakref.ref(t), t._version))
        if t.is_leaf and (t.requires_grad or isinstance(t, nn.Parameter)):
            self.gradients[t] = gradient = t.grad
            self._undo.append(functools.partial(_rebind, t, t.data, t.requires_grad))
            if gradient is not None:
                self._versions.append((weakref.ref(gradient), gradient._version))

    def restore(self) -> None:
        for container, before in self._containers.values():
            if not _is_same(container, before):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(before)
        for undo in self._undo:
            undo()
        for leaf, gradient in self.gradients.items():
            if leaf.grad is not gradient:
                leaf.grad = gradient
        for reference, version in self._versions:
            if (t := reference()) is not None:
                _set_version(t, version)


def _set_version(t: Tensor, version: int) -> None:
    """Or autograd would refuse a backward pass that had saved the tensor before."""
    if t._version != version:
        torch._C._autograd._unsafe_set_version_counter((t,), (version,))


def _write_back(t: Tensor, value: Tensor, version: int) -> None:
    if t._version != version:
        t.detach().copy_(value)
        _set_version(t, version)


def _rebind(leaf: Tensor, data: Tensor, requires_grad: bool) -> None:
    if not torch._C._is_alias_of(leaf, data):  # type: ignore[attr-defined]
        leaf.data = data
    if leaf.requires_grad != requires_grad:
        leaf.requires_grad_(requires_grad)
