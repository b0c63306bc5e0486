"""A tensor as the boxes that this process holds, whether it is on the device or on the CPU."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from plait import _C, runtime

# glibc keeps the pages of the temporary tensors that lay between a model's shards, which adds half to their size.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


@dataclass(frozen=True)
class Box:
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def between(cls, bounds: Sequence[tuple[int, int]]) -> "Box":
        return cls(tuple(start for start, _ in bounds), tuple(stop - start for start, stop in bounds))

    def overlap(self, other: "Box") -> "Box | None":
        dims = zip(self.offsets, self.sizes, other.offsets, other.sizes, strict=True)
        common = Box.between([(max(a, b), min(a + m, b + n)) for a, m, b, n in dims])
        return common if all(size > 0 for size in common.sizes) else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        dims = zip(self.offsets, self.sizes, outer.offsets, strict=True)
        return tuple(slice(offset - base, offset - base + size) for offset, size, base in dims)


def _whole(t: torch.Tensor) -> Box:
    return Box((0,) * t.dim(), tuple(t.shape))


def _on_device(t: torch.Tensor) -> bool:
    if _C.is_per_device(t):
        raise ValueError("A per-device tensor cannot be in a checkpoint. Return it from shard_map first.")
    return t.device.type == "plait"


def parts_to_save(t: torch.Tensor) -> list[tuple[int, Box, torch.Tensor]]:
    """Copies of the parts that this process's devices are the first replicas of, with those devices."""
    if not _on_device(t):
        return [(0, _whole(t), t.detach().to("cpu", copy=True))] if runtime.process_index() == 0 else []
    shards = _C.local_shards(t, _C.ShardData.first_replicas)
    return [(device, Box.between(bounds), data) for data, bounds, device, _ in shards if data is not None]


class Staged:
    """New values for a tensor, gathered on the host so that nothing changes until all have been read."""

    def __init__(self, t: torch.Tensor) -> None:
        self._tensor = t
        shards = _C.local_shards(t, _C.ShardData.none) if _on_device(t) else None
        self._boxes = [_whole(t)] if shards is None else [Box.between(bounds) for _, bounds, _, _ in shards]
        self.parts = {box: torch.empty(box.sizes, dtype=t.dtype, device="cpu") for box in self._boxes}

    @torch.no_grad()
    def write(self) -> None:
        if _on_device(self._tensor):
            _C.write_local_shards(self._tensor, [self.parts[box] for box in self._boxes])
            torch.autograd.graph.increment_version(self._tensor)
        else:
            self._tensor.copy_(self.parts[self._boxes[0]])
        self.parts.clear()


@torch.no_grad()
def fill(t: torch.Tensor, read: Callable[[tuple[slice, ...]], torch.Tensor]) -> None:
    """Overwrites a tensor. `read` is asked only for the slices that this process holds."""
    staged = Staged(t)
    for box, part in staged.parts.items():
        if part.numel():
            staged.parts[box] = read(box.within(_whole(t))).to(t.dtype)
    staged.write()
    if t.nbytes >= 1 << 20 and _trim is not None:
        _trim(0)
