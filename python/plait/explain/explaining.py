"""`explain`: the plan of a step, without the step."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from plait import _memory, mesh, runtime
from plait._hardware.description import Hardware, capped
from plait._hardware.machine import this_machine
from plait.explain.dry_run import DryRun
from plait.explain.report import Report
from plait.explain.reporting import make_report
from plait.explain.snapshot import Snapshot


def explain(
    fn: Callable[..., object],
    /,
    *args: Any,
    hardware: Hardware | str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> Report:
    """Records and compiles `fn(*args, **kwargs)` and a `sync`, runs nothing, and reports what the devices would do.

    Tensors on the device, gradients, modules, optimizers, schedulers, random numbers and `metrics` stay as they
    were. `fn` may read a value that depends on no parameter, such as a mask. Any other read raises, with its line.

    Times are estimates for `hardware`: a `Hardware`, or what `Hardware.load` takes. By default it is this machine.
    The step is planned to fit the running `memory_cap`, or else that hardware's memory and any lower cap that was
    given. A step that cannot fit raises nothing here, and has a `refusal` in its report.
    """
    if not callable(fn):
        raise TypeError(f"explain: fn must be callable, but got {type(fn).__name__}. Write explain(step, batch).")
    if not isinstance(hardware, Hardware | str | os.PathLike | None):
        raise TypeError(f"explain: hardware must be a Hardware, a preset's name or a file, but got {hardware!r}.")
    if hardware is None:
        hardware = _memory.with_running_limits(this_machine(runtime.addressable_runtime_device_count()))
    else:
        hardware = capped(
            hardware if isinstance(hardware, Hardware) else Hardware.load(hardware), _memory.given_cap()
        )
    devices = runtime.global_runtime_device_count()
    snapshot = Snapshot()
    try:
        with DryRun(snapshot.modules) as dry_run:
            held = torch.accelerator.memory_allocated()
            result = fn(*args, **kwargs)
            dry_run.finish()
            del result
            dropped = {
                leaf: old for leaf, old in snapshot.gradients.items() if old is not None and leaf.grad is not old
            }
    finally:
        snapshot.restore()
    _name_other_parameters(dry_run, snapshot)
    title = getattr(fn, "__name__", type(fn).__name__)
    report = make_report(
        title, dry_run, hardware, devices, mesh.known_meshes(), held - _unread_bytes(dry_run, dropped)
    )
    if report.host_bytes:  # under this plan, some of what is held now starts on the host
        return report
    return dataclasses.replace(report, peak_bytes=max(report.peak_bytes, held))


def _unread_bytes(dry_run: DryRun, gradients: dict[Tensor, Tensor]) -> int:
    """A step that begins with `zero_grad` frees the last one's gradients, which are split like their parameters."""
    leaves, read = dry_run.shardings_of(list(gradients), []), dry_run.shardings_of(list(gradients.values()), [])
    return sum(
        leaf["local_bytes"]
        for leaf, used in zip(leaves, read, strict=True)
        if leaf and not used and not leaf["stage"]
    )


def _name_other_parameters(dry_run: DryRun, snapshot: Snapshot) -> None:
    """Those that the step reads without calling a module that has them."""
    others: list[Tensor] = [
        t for t in snapshot.gradients if isinstance(t, nn.Parameter) and t not in dry_run.parameters
    ]
    read = [t for t, found in zip(others, dry_run.shardings_of(others, []), strict=True) if found]
    owners = {t: module for module in snapshot.modules for t in vars(module).get("_parameters", {}).values()}
    for number, parameter in enumerate(read):
        if parameter in owners:
            dry_run.name_of(owners[parameter])
        dry_run.parameters.setdefault(parameter, f"parameter {number}")
