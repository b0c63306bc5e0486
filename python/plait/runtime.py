"""Starting the runtime, running what is pending, and counting what it did."""

import atexit
import contextlib
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypedDict, TypeVar, overload

import torch

from plait import _C, _arguments, _automatic, _memory, _processes
from plait.integrations import hugging_face, pytorch, undone_steps

_P = ParamSpec("_P")
_R = TypeVar("_R")
_starting = threading.Lock()
#: What the layers above this module need done when the runtime starts. These must not call `use_spmd`.
on_start: list[Callable[[], None]] = []


def use_spmd(
    devices: int | None = None,
    *,
    auto: bool = False,
    memory_cap: int | None = None,
    round_partials: bool | None = None,
) -> None:
    """Starts the runtime with that many devices in this process.

    The default is `PLAIT_DEVICES`, or else one for each GPU, or else one. The devices are on the GPUs if there are
    any, unless `PLAIT_PLATFORM` is `cpu`.

    Under torchrun it joins the other processes. Any call that needs the runtime starts it with the defaults.
    Repeating this is harmless, but another count is an error. Only after it is "plait" the name of a device.

    Every step is planned to need at most `memory_cap` bytes on a device, by recomputing, tiling and offloading as
    far as that demands. A step that cannot fit raises `torch.OutOfMemoryError` before it runs. The default cap is
    90% of a device's share of the memory, and a later call may set another.

    With `auto`, plait from then on chooses shardings on the global mesh for whatever is not annotated: those with
    the least estimated time among those that fit the cap.

    The devices' partial results of a 16-bit op are kept, sent and combined in float32. With `round_partials=True`,
    each is from then on rounded to the op's dtype first. That halves the bytes, and the answer depends on the mesh.
    """
    if memory_cap is not None:
        memory_cap = _arguments.integer(memory_cap, "use_spmd: memory_cap", at_least=1)
    count = None if devices is None else _arguments.integer(devices, "use_spmd: devices")
    with _starting:
        if not hasattr(torch, "plait"):
            _processes.check_launch()
        if _C.start(count, _processes.connect, signal.getsignal(signal.SIGINT) is signal.default_int_handler):
            _set_up()
    if round_partials is not None:
        _C.round_partials(_arguments.instance(round_partials, bool, "use_spmd: round_partials"))
    if memory_cap is not None:
        _memory.set_cap(memory_cap)
    if auto or (memory_cap is not None and _automatic.is_on()):
        _automatic.turn_on()


def _set_up() -> None:
    pytorch.set_up()
    undone_steps.set_up()
    hugging_face.set_up()
    for set_up in on_start:
        set_up()
    if _C.process_count() > 1:
        _processes.link_gpus()
        _processes.show_interrupts_plainly()
    atexit.register(_stop)
    _memory.set_cap(None)


def _stop() -> None:
    error = getattr(sys, "last_value", None)  # set by an exception that nothing caught
    try:
        if error is None and not _C.in_forked_child() and _C.are_processes_separate():
            _C.sync(False)  # another process may yet save what is pending in all, such as a merged adapter
    except torch.distributed.DistError:
        pass  # none does
    except Exception:
        _C.fail_at_exit()
        raise
    finally:
        _C.stop("" if error is None else ascii(error), isinstance(error, KeyboardInterrupt))


def device() -> torch.device:
    """The one PyTorch device that stands for all of plait's."""
    use_spmd()
    return torch.device("plait", 0)


def global_runtime_device_count() -> int:
    """The number of devices in all processes."""
    use_spmd()
    return _C.device_count()


def addressable_runtime_device_count() -> int:
    """The number of devices in this process."""
    return global_runtime_device_count() // process_count()


def process_index() -> int:
    """This process's place among those that train together."""
    use_spmd()
    return _C.process_index()


def process_count() -> int:
    """The number of processes that train together."""
    use_spmd()
    return _C.process_count()


def sync(wait: bool = False) -> None:
    """Starts what is pending for all live tensors, and with `wait` also waits for it. Reading needs no `sync`."""
    use_spmd()
    _C.sync(bool(wait))


@contextlib.contextmanager
def _between_syncs() -> Iterator[None]:
    sync()
    yield
    sync()


@overload
def compile(fn: Callable[_P, _R]) -> Callable[_P, _R]: ...
@overload
def compile(fn: None = None) -> contextlib._GeneratorContextManager[None]: ...
def compile(fn: Callable[_P, _R] | None = None) -> Callable[_P, _R] | contextlib._GeneratorContextManager[None]:
    """A decorator or context manager that syncs on entry and on exit. The Python in between runs on every call."""
    if fn is None:
        return _between_syncs()
    if not callable(fn):
        raise TypeError(f"compile: fn must be callable, but got {type(fn).__name__}.")
    return _between_syncs()(fn)


def manual_seed(seed: int) -> None:
    """Seeds the device's random numbers, which are the same on every mesh. It is `torch.manual_seed`."""
    torch.manual_seed(seed)


class Metrics(TypedDict):
    """Counts since the start, or since `reset_metrics`."""

    compiles: int
    executions: int
    #: The number of tensors, by kind: all_reduce, all_gather, reduce_scatter, all_to_all, collective_permute.
    collectives: Counter[str]
    #: The largest of any device.
    bytes_received: int
    #: The largest of any device.
    peak_bytes: int
    #: The runs of each op whose split operands were gathered for want of a rule.
    gathered_ops: Counter[str]
    #: The runs of each op whose operands were copied to the host.
    host_ops: Counter[str]


def metrics() -> Metrics:
    """Waits for the work that is running, and gives the counts. It does not start what is pending."""
    use_spmd()
    compiles, executions, collectives, received, peak, gathered, on_host = _C.metrics()
    return Metrics(
        compiles=compiles,
        executions=executions,
        collectives=Counter(collectives),
        bytes_received=received,
        peak_bytes=peak,
        gathered_ops=Counter(gathered),
        host_ops=Counter(on_host),
    )


def reset_metrics() -> None:
    """Waits for the work that is running, and sets the counts to zero and the peak to the memory in use."""
    use_spmd()
    _C.reset_metrics()
