"""Makes the processes of a job behave as under DistributedDataParallel, with the weights split as under FSDP.

Each process then computes on rows of its own, in shapes of its own, and a gradient is the mean of the processes'.
"""

import functools
import itertools
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from plait import _C, runtime
from plait.mesh import Mesh
from plait.parallel.by_default import split_by_default
from plait.parallel.notes import notes_of

_averaged: Any = WeakIdKeyDictionary()
_numbers = itertools.count()


def share_the_work(model: nn.Module) -> None:
    """What a library's loop does to a model in place of moving it to the device and wrapping it in DDP."""
    split_by_default(model)
    if not _C.are_processes_separate():
        return
    for mesh in {rule.mesh for module in model.modules() for rule in notes_of(module).rules}:
        _check_mesh(mesh)
    parameters = [p for p in model.parameters() if not nn.parameter.is_lazy(p)]
    _take_rank_zeros([*parameters, *model.buffers()])
    for parameter in parameters:
        _average_gradients(parameter)
    norms = [module for module in model.modules() if _is_norm(module) and not _Norms.is_on(module)]
    hook = _Norms(norms)
    for norm in norms:
        norm.register_forward_pre_hook(hook)


def share_buffers(model: nn.Module) -> None:
    """After a step, gives every process rank 0's buffers, as DDP does. Those of norms wait for an evaluation."""
    if not _C.are_processes_separate():
        return
    owners = [module for module in model.modules() if module._buffers and not _is_norm(module)]
    buffers = [
        buffer
        for module in owners
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]
    if buffers:
        _take_rank_zeros(buffers)


def let_peers_catch_up() -> None:
    """Launches what is pending where DDP would have finished it, so that one process alone may then read it."""
    if _C.are_processes_separate():
        runtime.sync()


def _check_mesh(mesh: Mesh) -> None:
    if mesh.size() == runtime.global_runtime_device_count() and np.any(np.diff(mesh.device_ids) < 0):
        raise ValueError(
            f"Each process has its own rows here, so the devices must be in order, but they are not in {mesh}. "
            "Make the mesh with plait.make_mesh."
        )
    processes = mesh.get_logical_mesh() // runtime.addressable_runtime_device_count()
    for index, name in enumerate(mesh.axis_names or ()):
        if name not in ("tp", "cp", "ep", "pp") or not np.any(np.diff(processes, axis=index)):
            continue
        problem = f"Each process has its own rows here, and axis {name!r} of {mesh} spans processes"
        advice = "Put it last in the mesh, and give each process as many devices with use_spmd(devices=...)."
        if name == "pp":
            raise ValueError(f"{problem}. {advice}")
        warnings.warn(
            f"{problem}, so between them it only splits the weights, as 'fsdp' does. {advice}", stacklevel=1
        )


@torch.no_grad()
def _take_rank_zeros(tensors: Iterable[Tensor]) -> None:
    """As DDP does, since a script need not seed its processes alike. Only what differs is sent."""
    on_device = [t for t in tensors if t.device.type == "plait"]
    everyones: list[Any] = [None] * runtime.process_count()
    dist.all_gather_object(everyones, [(t.shape, _C.fingerprint_of_content(t)) for t in on_device])
    if len({tuple(shape for shape, _ in facts) for facts in everyones}) > 1:
        raise ValueError("The processes have built different models: their weights differ in number or in shape.")
    for t, *facts in zip(on_device, *everyones, strict=True):
        if len(set(facts)) > 1:
            value = t.cpu().contiguous()
            dist.broadcast(value, src=0)
            t.copy_(value)


def _average_gradients(parameter: Tensor) -> None:
    if parameter in _averaged or not (parameter.is_floating_point() or parameter.is_complex()):
        return
    _averaged[parameter] = True
    trains = parameter.requires_grad  # a frozen one may be unfrozen later
    hook = unserializable_hook(functools.partial(_mean, weakref.ref(parameter), next(_numbers)))
    parameter.requires_grad_().register_hook(hook)
    parameter.requires_grad_(trains)


def _mean(parameter: weakref.ref[Tensor], number: int, gradient: Tensor) -> Tensor:
    weight = parameter()
    if weight is None or gradient.device.type != "plait":
        return gradient
    return _C.average_gradient(weight, number, gradient)


def _is_norm(module: nn.Module) -> bool:
    return bool(getattr(module, "track_running_stats", False))


class _Norms:
    """The forward pre-hook of a model's norms. Every process evaluates with the running statistics of rank 0."""

    def __init__(self, norms: list[nn.Module]) -> None:
        # Whether each has seen rows of this process alone.
        self._has_drifted = dict.fromkeys(norms, False)

    @staticmethod
    def is_on(norm: nn.Module) -> bool:
        return any(isinstance(hook, _Norms) for hook in norm._forward_pre_hooks.values())

    @torch._disable_dynamo
    def __call__(self, norm: nn.Module, args: object) -> None:
        if norm.training:
            self._has_drifted[norm] = True
        elif self._has_drifted[norm]:
            _take_rank_zeros([buffer for each in self._has_drifted for buffer in each.buffers()])
            self._has_drifted = dict.fromkeys(self._has_drifted, False)
