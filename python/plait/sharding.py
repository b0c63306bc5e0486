"""Annotating tensors, and looking at their shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

from plait import _C, _arguments, runtime
from plait._arguments import Axis, PartitionSpec
from plait.mesh import Mesh

_Tensor = TypeVar("_Tensor", bound=torch.Tensor)

#: By parameter, the mesh and the spec that `mark_sharding` gave it, or None after `clear_sharding`.
users_marks: Any = WeakIdKeyDictionary()


class Sharding:
    """Where a tensor's elements live. `str()` gives XLA's form, such as `{devices=[2,2]0,1,2,3}`."""

    def __init__(self, engine: _C.Sharding) -> None:
        self._engine = engine

    @property
    def tiles(self) -> tuple[int, ...]:
        """The number of tiles along each dimension."""
        return tuple(self._engine.grid(_C.device_count()).tiles)

    def iota_form(self) -> str | None:
        """XLA's short form, such as `{devices=[2,2]<=[4]}`, or None if the mesh has a device order of its own."""
        return self._engine.hlo_iota(_C.device_count())

    def __str__(self) -> str:
        return self._engine.hlo(_C.device_count())

    def __repr__(self) -> str:
        return f"Sharding({self})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sharding) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))


@dataclass(frozen=True)
class LocalShard:
    """One device's part of a tensor."""

    #: A CPU copy, without padding.
    data: torch.Tensor
    #: Where it lies in the whole tensor, one slice a dimension.
    indices: tuple[slice, ...]
    #: The device's id.
    device: int
    #: Numbers the devices that hold the same part, from 0.
    replica_id: int


def checked(t: object, mesh: object, spec: object, caller: str) -> tuple[torch.Tensor, _C.Mesh, list[list[Axis]]]:
    return (
        _arguments.instance(t, torch.Tensor, f"{caller}: t"),
        _arguments.instance(mesh, Mesh, f"{caller}: mesh")._engine,
        _arguments.spec(spec, caller),
    )


def _is_weight(t: torch.Tensor) -> bool:
    return isinstance(t, torch.nn.Parameter) or isinstance(t._base, torch.nn.Parameter)


def mark_sharding(t: _Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> _Tensor:
    """Annotates a tensor on the device, and returns `t` itself. Marking it again reshards it.

    The spec has one entry a dimension: None, an axis name or index, or a tuple of them, major first.
    """
    _, engine, spec = checked(t, mesh, partition_spec, "mark_sharding")
    _C.mark_sharding(t, engine, spec, _is_weight(t))
    if isinstance(t, torch.nn.Parameter):
        users_marks[t] = engine, spec
    return t


def mark_sharding_with_gradients(t: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> torch.Tensor:
    """Gives a new tensor with this sharding, and gives the gradient that flows back through it the same."""
    arguments = checked(t, mesh, partition_spec, "mark_sharding_with_gradients")
    return _C.mark_sharding_with_gradients(*arguments, _is_weight(t))


def clear_sharding(t: _Tensor) -> _Tensor:
    """Removes a tensor's annotation, and returns `t` itself. Data that was split becomes replicated."""
    _C.clear_sharding(_arguments.instance(t, torch.Tensor, "clear_sharding: t"))
    if isinstance(t, torch.nn.Parameter):
        users_marks[t] = None
    return t


def sharding_of(t: torch.Tensor) -> Sharding | None:
    """The annotation, or what propagation chose once `t` is computed, or else None. It runs nothing."""
    engine = _C.sharding_of(_arguments.instance(t, torch.Tensor, "sharding_of: t"))
    return None if engine is None else Sharding(engine)


def local_shards(t: torch.Tensor) -> list[LocalShard]:
    """This process's shards of a tensor, in the order of their devices' ids."""
    shards = _C.local_shards(_arguments.instance(t, torch.Tensor, "local_shards: t"), _C.ShardData.all)
    return [
        LocalShard(data, tuple(slice(start, stop) for start, stop in box), device, replica)
        for data, box, device, replica in shards
        if data is not None
    ]


def from_local_shards(
    shards: Sequence[torch.Tensor | LocalShard], mesh: Mesh, partition_spec: PartitionSpec, shape: Sequence[int]
) -> torch.Tensor:
    """The tensor of that shape whose shards these are, one for each of this process's devices in order of id."""
    caller = "from_local_shards"
    if not isinstance(shards, tuple | list):
        raise TypeError(f"{caller}: shards must be a list of tensors, but got {type(shards).__name__}.")
    tensors = [shard.data if isinstance(shard, LocalShard) else shard for shard in shards]
    return _C.from_local_shards(
        [_arguments.instance(tensor, torch.Tensor, f"{caller}: each shard") for tensor in tensors],
        _arguments.instance(mesh, Mesh, f"{caller}: mesh")._engine,
        _arguments.spec(partition_spec, caller),
        _arguments.integers(shape, f"{caller}: shape"),
    )


@dataclass(frozen=True)
class ShardingSpec:
    """A mesh and a spec, for `MpDeviceLoader` to give to batches.

    With `minibatch`, each process brings only the rows of the batch that its devices hold.
    """

    mesh: Mesh
    partition_spec: PartitionSpec
    minibatch: bool = False

    def __post_init__(self) -> None:
        spec = _arguments.spec(self.partition_spec, "ShardingSpec")
        _arguments.instance(self.mesh, Mesh, "ShardingSpec: mesh")._engine.sharding(
            spec, [1] * len(spec), "ShardingSpec"
        )

    def can_apply(self, t: torch.Tensor) -> bool:
        """Whether the spec has one entry for each of the tensor's dimensions."""
        return t.dim() == len(self.partition_spec)

    def apply(self, t: torch.Tensor) -> torch.Tensor:
        """Moves a tensor to the device, if it is not there, and annotates it."""
        if self.minibatch and t.is_cpu:
            return _C.from_minibatch(*checked(t, self.mesh, self.partition_spec, "ShardingSpec"))
        return mark_sharding(t.to(runtime.device()), self.mesh, self.partition_spec)
