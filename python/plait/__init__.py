"""SPMD training for stock PyTorch: write a model for one device, name a mesh, and annotate a few tensors."""

from typing import TYPE_CHECKING, Any

from plait import _build_check as _build_check  # must come before the extension is loaded
from plait._hardware.description import Hardware
from plait.checkpoint.files import CheckpointError
from plait.checkpoint.manager import CheckpointManager
from plait.checkpoint.pretrained import load_pretrained
from plait.checkpoint.priming import prime_optimizer
from plait.explain.explaining import explain
from plait.explain.report import Report
from plait.explain.tracing import trace
from plait.integrations import libraries as _libraries  # noqa: F401 (it adds to what use_spmd does)
from plait.loader import MpDeviceLoader
from plait.mesh import HybridMesh, Mesh, get_1d_mesh, get_global_mesh, make_mesh, set_global_mesh
from plait.parallel.fsdp import SpmdFullyShardedDataParallel
from plait.parallel.parallelizing import parallelize
from plait.parallel.wrap_policies import size_based_auto_wrap_policy, transformer_auto_wrap_policy
from plait.per_device import (
    all_gather,
    all_reduce,
    all_to_all,
    axis_index,
    collective_permute,
    disable_manual_sharding,
    enable_manual_sharding,
    reduce_scatter,
    shard_map,
)
from plait.pictures import visualize_sharding, visualize_tensor_sharding
from plait.runtime import (
    Metrics,
    addressable_runtime_device_count,
    compile,
    device,
    global_runtime_device_count,
    manual_seed,
    metrics,
    process_count,
    process_index,
    reset_metrics,
    sync,
    use_spmd,
)
from plait.sharding import (
    LocalShard,
    Sharding,
    ShardingSpec,
    clear_sharding,
    from_local_shards,
    local_shards,
    mark_sharding,
    mark_sharding_with_gradients,
    sharding_of,
)

if TYPE_CHECKING:
    from plait.checkpoint.planners import SPMDLoadPlanner, SPMDSavePlanner

__all__ = [
    "CheckpointError",
    "CheckpointManager",
    "Hardware",
    "HybridMesh",
    "LocalShard",
    "Mesh",
    "Metrics",
    "MpDeviceLoader",
    "Report",
    "SPMDLoadPlanner",
    "SPMDSavePlanner",
    "Sharding",
    "ShardingSpec",
    "SpmdFullyShardedDataParallel",
    "addressable_runtime_device_count",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "axis_index",
    "clear_sharding",
    "collective_permute",
    "compile",
    "device",
    "disable_manual_sharding",
    "enable_manual_sharding",
    "explain",
    "from_local_shards",
    "get_1d_mesh",
    "get_global_mesh",
    "global_runtime_device_count",
    "load_pretrained",
    "local_shards",
    "make_mesh",
    "manual_seed",
    "mark_sharding",
    "mark_sharding_with_gradients",
    "metrics",
    "parallelize",
    "prime_optimizer",
    "process_count",
    "process_index",
    "reduce_scatter",
    "reset_metrics",
    "set_global_mesh",
    "shard_map",
    "sharding_of",
    "size_based_auto_wrap_policy",
    "sync",
    "trace",
    "transformer_auto_wrap_policy",
    "use_spmd",
    "visualize_sharding",
    "visualize_tensor_sharding",
]


def __getattr__(name: str) -> Any:
    if name not in ("SPMDLoadPlanner", "SPMDSavePlanner"):
        raise AttributeError(f"module 'plait' has no attribute {name!r}")
    from plait.checkpoint import planners  # torch.distributed.checkpoint takes a second to import

    return getattr(planners, name)
