"""Planners with which `torch.distributed.checkpoint` reads and writes plait's tensors, shard by shard."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    ReadItem,
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)

from plait import runtime
from plait.checkpoint.shards import Box, Staged, parts_to_save


def _chunk(box: Box) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))


class _Parts:
    """Stands in for a tensor, with the methods that the default planners look for."""

    def __init__(self, t: torch.Tensor, parts: dict[Box, torch.Tensor]) -> None:
        self._tensor = t
        # An empty shard starts where another does, so only a tensor that is empty as a whole keeps one.
        self.parts = {box.offsets: (box, data) for box, data in parts.items() if data.numel() or not t.numel()}

    def size(self) -> torch.Size:
        return self._tensor.shape

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [_chunk(box) for box, _ in self.parts.values()]

    def __create_write_items__(self, key: str, _: object) -> list[WriteItem]:
        properties = TensorProperties(dtype=self._tensor.dtype)
        return [
            WriteItem(
                MetadataIndex(key, box.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(_chunk(box), properties, self.size()),
            )
            for box, _ in self.parts.values()
        ]

    def at(self, index: MetadataIndex) -> torch.Tensor:
        return self.parts[tuple(index.offset or ())][1]


def _tensors_on_the_device(state_dict: dict[str, Any]) -> dict[str, torch.Tensor]:
    if runtime.process_count() > 1 and not dist.is_initialized():
        raise RuntimeError(
            "With several processes, torch.distributed.checkpoint needs a process group. Call "
            "torch.distributed.init_process_group('gloo') first, or use plait.CheckpointManager."
        )
    runtime.sync(wait=True)
    return {key: t for key, t in state_dict.items() if isinstance(t, torch.Tensor) and t.device.type == "plait"}


class SPMDSavePlanner(DefaultSavePlanner):
    """For `torch.distributed.checkpoint.save`. Each process writes its devices' shards, and replicas once."""

    def create_local_plan(self) -> SavePlan:
        """Copies this process's shards to the host, and lists them."""
        self.state_dict = self.state_dict | {
            key: _Parts(t, {box: data for _, box, data in parts_to_save(t)})
            for key, t in _tensors_on_the_device(self.state_dict).items()
        }
        return super().create_local_plan()

    def lookup_object(self, index: MetadataIndex) -> Any:
        """The shard at that place."""
        value = self.state_dict[index.fqn]
        return value.at(index) if isinstance(value, _Parts) else super().lookup_object(index)


class SPMDLoadPlanner(DefaultLoadPlanner):
    """For `torch.distributed.checkpoint.load`. Each process reads its devices' shards, whatever wrote them.

    The tensors on the device change only once this process has read everything.
    """

    def create_local_plan(self) -> LoadPlan:
        """Lists the shards that this process needs."""
        tensors = _tensors_on_the_device(self.state_dict)
        saved = self.metadata.state_dict_metadata if self.metadata else {}
        self._staged = {key: Staged(t) for key, t in tensors.items() if key in saved}
        self._parts = {key: _Parts(tensors[key], staged.parts) for key, staged in self._staged.items()}
        original, self.state_dict = self.state_dict, self.state_dict | self._parts
        try:
            plan = super().create_local_plan()
        finally:
            self.state_dict = original
        self._unread = sum(item.dest_index.fqn in self._parts for item in plan.items)
        if not self._unread:
            self._write()
        return plan

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        """Where the shard at that place is gathered."""
        return self._parts[index.fqn].at(index) if index.fqn in self._parts else super().lookup_tensor(index)

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        """After the last shard, writes them all to the device."""
        if read_item.dest_index.fqn in self._parts:
            self._unread -= 1
            if not self._unread:
                self._write()

    def _write(self) -> None:
        self._parts = {}
        while self._staged:
            self._staged.popitem()[1].write()
