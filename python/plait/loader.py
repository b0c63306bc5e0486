"""Brings batches to the device in the background."""

import atexit
import queue
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from plait import _arguments, runtime
from plait._nested import Nesting, map_tensors, tensors_in, with_values
from plait.sharding import ShardingSpec

InputSharding: TypeAlias = "ShardingSpec | Mapping[Any, InputSharding] | None"

# How long leaving a loop waits for a wrapped loader that is stuck inside a batch.
_PATIENCE_SECONDS = 10


class MpDeviceLoader:
    """Wraps an iterable of batches. It uploads them in the background, and syncs between them.

    Batches may be nested, and what is no tensor passes through. An error of the wrapped loader is raised in its
    place in the order, with its traceback.

    Args:
        loader: The batches, on the CPU.
        device: `plait.device()`.
        input_sharding: One spec, for the tensors of its rank; or a dict with an entry (a spec, None or another
            dict) for each key of the batch that has tensors.
        batches_per_execution: The number of batches between two syncs.
        loader_prefetch_size: With `device_prefetch_size`, the number of batches that are read ahead.
        device_prefetch_size: See above. Each device takes its slice of a batch when it first uses it.
        host_to_device_transfer_threads: The threads that copy the tensors of one batch.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        device: torch.device | str,
        *,
        input_sharding: InputSharding = None,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 8,
        host_to_device_transfer_threads: int = 1,
    ) -> None:
        if str(device) not in ("plait", str(runtime.device())):
            raise ValueError(f"MpDeviceLoader: device must be plait.device(), but got {device!r}.")
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise TypeError(f"MpDeviceLoader: loader must be iterable, but got {type(loader).__name__}.")
        _check_sharding(input_sharding, Nesting("MpDeviceLoader: input_sharding"))

        def positive(name: str, value: int) -> int:
            return _arguments.integer(value, f"MpDeviceLoader: {name}", at_least=1)

        self._loader = loader
        self._sharding = input_sharding
        self._batches_per_execution = positive("batches_per_execution", batches_per_execution)
        self._prefetch = positive("loader_prefetch_size", loader_prefetch_size)
        self._prefetch += positive("device_prefetch_size", device_prefetch_size)
        self._threads = positive("host_to_device_transfer_threads", host_to_device_transfer_threads)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        """`dataset`, `sampler` and the like are the wrapped loader's."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        producer = _Producer(iter(self._loader), self._sharding, self._prefetch, self._threads)
        try:
            count = 0
            while True:
                if count % self._batches_per_execution == 0:
                    runtime.sync()  # the devices work while the next batch is awaited
                item = producer.take()
                if isinstance(item, _End):
                    runtime.sync()
                    if item.error is not None:
                        raise item.error
                    return
                yield item
                count += 1
        finally:
            producer.stop()


@dataclass
class _End:
    error: BaseException | None


class _Producer:
    def __init__(self, batches: Iterator[Any], sharding: InputSharding, prefetch: int, threads: int) -> None:
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._room = threading.Semaphore(prefetch)
        self._stopping = False
        self._thread = threading.Thread(
            target=self._run, args=(batches, sharding, threads), name="plait loader", daemon=True
        )
        self._thread.start()
        atexit.register(self.stop)  # a thread that is inside PyTorch as Python ends would abort the process

    def take(self) -> Any:
        item = self._ready.get()
        self._room.release()
        return item

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._stopping = True
        self._room.release()
        if threading.current_thread() is not self._thread:  # the garbage collector may run anywhere
            self._thread.join(_PATIENCE_SECONDS)

    def _run(self, batches: Iterator[Any], sharding: InputSharding, threads: int) -> None:
        end = _End(None)
        try:
            with ThreadPoolExecutor(threads, "plait upload") as pool:
                while self._room.acquire() and not self._stopping and (batch := next(batches, end)) is not end:
                    # The copy is done before the next batch is read, since a loader may reuse its buffers.
                    self._ready.put(_upload(batch, sharding, pool if threads > 1 else None))
        except BaseException as error:
            end.error = error
        self._ready.put(end)


def _check_sharding(sharding: object, nesting: Nesting, depth: int = 0) -> None:
    if isinstance(sharding, Mapping):
        nesting.enter(depth)
        for entry in sharding.values():
            _check_sharding(entry, nesting, depth + 1)
    elif sharding is not None and not isinstance(sharding, ShardingSpec):
        raise TypeError(
            f"MpDeviceLoader: input_sharding must be a ShardingSpec or a dict of them, but got "
            f"{_arguments.shown(sharding)}. Write plait.ShardingSpec(mesh, spec)."
        )


def _upload(batch: Any, sharding: InputSharding, pool: Executor | None, key: Any = None) -> Any:
    if isinstance(sharding, Mapping):
        if not isinstance(batch, Mapping):
            raise ValueError(
                f"MpDeviceLoader: input_sharding is a dict, so batches must be mappings, but got "
                f"{type(batch).__name__}. Give one ShardingSpec instead."
            )
        if missing := [name for name, value in batch.items() if name not in sharding and list(tensors_in(value))]:
            raise KeyError(f"MpDeviceLoader: input_sharding has no entry for {missing}. It has {list(sharding)}.")
        return with_values(
            batch, {name: _upload(value, sharding.get(name), pool, name) for name, value in batch.items()}
        )
    if (
        key is not None
        and sharding is not None
        and isinstance(batch, torch.Tensor)
        and not sharding.can_apply(batch)
    ):
        raise ValueError(
            f"MpDeviceLoader: {key!r} has shape {list(batch.shape)}, but its spec is {sharding.partition_spec}. "
            "Give one entry a dimension."
        )

    def upload(tensor: torch.Tensor) -> torch.Tensor:
        return sharding.apply(tensor) if sharding and sharding.can_apply(tensor) else tensor.to(runtime.device())

    uploaded = iter(list((pool.map if pool else map)(upload, tensors_in(batch))))
    return map_tensors(lambda _: next(uploaded), batch)
