"""From the `[mesh]` section to a running runtime and its mesh."""

import math

import plait
from plait import _C
from plait.trainer.config import InputError, MeshSection, TrainSection


def axis_sizes(section: MeshSection) -> dict[str, int]:
    """It does not start the runtime, which would fix a count that the mesh may exceed."""
    processes = _C.launched_process_count()
    sizes = section.sizes(_C.default_device_count() * processes)
    if (devices := math.prod(sizes.values())) % processes:
        raise InputError(f"the mesh's {devices} devices cannot be shared equally by {processes} processes.")
    return sizes


def start_mesh(section: MeshSection, memory_cap: int | None = None) -> plait.Mesh:
    """The mesh also knows `dp`, which splits a batch's rows; `dp_cp`, which splits its tokens; and `dp_shard_cp`,
    which splits the parameters."""
    try:
        sizes = axis_sizes(section)
        plait.use_spmd(math.prod(sizes.values()) // _C.launched_process_count(), memory_cap=memory_cap)
    except ValueError as error:
        raise InputError(str(error)) from None
    mesh = plait.make_mesh(**sizes)
    mesh.flatten(("dp_replicate", "dp_shard"), "dp")
    mesh.flatten(("dp_shard", "cp"), "dp_shard_cp")
    mesh.flatten(("dp_replicate", "dp_shard", "cp"), "dp_cp")
    return mesh


def microbatch_count(train: TrainSection, stages: int, data_parallel: int) -> int:
    """By default, enough equal ones to keep a pipeline busy, but not so many that a device gets no row."""
    if train.microbatches is not None or stages == 1:
        return train.microbatches or 1
    most = min(4 * stages, max(train.batch_size // data_parallel, stages))
    return max(count for count in range(1, most + 1) if train.batch_size % count == 0)
