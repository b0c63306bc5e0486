"""How much a slow loader adds to an epoch, when it takes as long for a batch as the step does."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch

import plait
from contenders import DEVICES
from workloads import WORKLOADS

BATCHES = 30


def measure() -> float:
    """An epoch through `MpDeviceLoader`, over the same steps alone."""
    torch.set_num_threads(DEVICES)
    plait.use_spmd(DEVICES)
    workload, mesh = WORKLOADS["small"], plait.make_mesh(fsdp=DEVICES)
    model = plait.SpmdFullyShardedDataParallel(workload.model(), mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    rows = plait.ShardingSpec(mesh, ("fsdp", None))

    def epoch(batches: Iterable[Any]) -> float:
        start = time.perf_counter()
        for batch in batches:
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            plait.sync(wait=True)
        return time.perf_counter() - start

    def ready(count: int) -> list[dict[str, torch.Tensor]]:
        return [{name: rows.apply(tensor) for name, tensor in workload.inputs().items()} for _ in range(count)]

    epoch(ready(3))
    alone = epoch(ready(BATCHES))

    def slow() -> Iterator[dict[str, torch.Tensor]]:
        for _ in range(BATCHES):
            time.sleep(alone / BATCHES)
            yield workload.inputs()

    return epoch(plait.MpDeviceLoader(slow(), plait.device(), input_sharding=rows)) / alone
