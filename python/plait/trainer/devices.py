"""From the `[mesh]` section to a running runtime and its mesh."""

import math
import os

import torch

import plait
from plait.trainer.config import InputError, MeshSection, TrainSection


def _variable(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal() or int(text) < 1:
        raise InputError(f"{name} must be a whole number from 1 on, but is {text!r}.")
    return int(text)


def _default_devices() -> int:
    """What `use_spmd()` would give this process. Asking it would fix a count that the mesh may exceed."""
    gpus = 0 if os.environ.get("PLAIT_PLATFORM") == "cpu" else torch.cuda.device_count()
    return _variable("PLAIT_DEVICES", max(gpus // _variable("LOCAL_WORLD_SIZE", 1), 1))


def axis_sizes(section: MeshSection) -> dict[str, int]:
    sizes: dict[str, int] = section.model_dump()
    processes = _variable("WORLD_SIZE", 1)
    if section.dp_shard == -1:
        available, others = _default_devices() * processes, -math.prod(sizes.values())
        if available > others and available % others:
            raise InputError(
                f"mesh.dp_shard is -1, but the other axes' product, {others}, does not divide {available} devices."
            )
        sizes["dp_shard"] = max(available // others, 1)
    if (devices := math.prod(sizes.values())) % processes:
        raise InputError(f"the mesh's {devices} devices cannot be shared equally by {processes} processes.")
    return sizes


def start_mesh(section: MeshSection) -> plait.Mesh:
    """The mesh also knows `dp`, which splits a batch's rows; `dp_cp`, which splits its tokens; and `dp_shard_cp`,
    which splits the parameters."""
    sizes = axis_sizes(section)
    try:
        plait.use_spmd(math.prod(sizes.values()) // _variable("WORLD_SIZE", 1))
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
