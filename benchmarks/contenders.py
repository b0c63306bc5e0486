"""Each contender sets a workload up in its own process, and gives a function that runs one step."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from workloads import BY_COLUMN, BY_ROW, LLAMAS, Llama, Workload

Step = Callable[[], float]
# The set-up, and the number of processes.
Entry = tuple[Callable[[Any], Step], int]
DEVICES = 2


def _step(model: Any, optimizer: Any, inputs: Callable[[], Any], finish: Callable[[], None] = lambda: None) -> Step:
    def step() -> float:
        loss = model(**inputs()).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        finish()
        return float(loss.item())

    return step


def unsharded(workload: Workload) -> Step:
    model, inputs = workload.model(), workload.inputs()
    return _step(model, torch.optim.AdamW(model.parameters(), fused=True), lambda: inputs)


def _own_rows(workload: Workload) -> Callable[[], dict[str, torch.Tensor]]:
    rows = {name: tensor.chunk(DEVICES)[dist.get_rank()] for name, tensor in workload.inputs().items()}
    return lambda: rows


def _device_mesh() -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", (DEVICES,))


def ddp(workload: Workload) -> Step:
    model = torch.nn.parallel.DistributedDataParallel(workload.model(), gradient_as_bucket_view=True)
    return _step(model, torch.optim.AdamW(model.parameters(), fused=True), _own_rows(workload))


def fsdp2(workload: Workload) -> Step:
    from torch.distributed.fsdp import fully_shard

    model, mesh = workload.model(), _device_mesh()
    blocks = [
        module for module in model.modules() if type(module).__name__.endswith(("DecoderLayer", "Block", "Stage"))
    ]
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    return _step(model, torch.optim.AdamW(model.parameters(), fused=True), _own_rows(workload))


def dtensor_tp(workload: Llama) -> Step:
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model, inputs, mesh = workload.model(), workload.inputs(), _device_mesh()
    for layer in model.model.layers:
        plan: dict[str, Any] = {name: ColwiseParallel() for name in BY_COLUMN}
        parallelize_module(layer, mesh, plan | {name: RowwiseParallel() for name in BY_ROW})
    # The fused kernel cannot take DTensors and plain tensors in one group.
    groups = [
        {"params": [p for p in model.parameters() if isinstance(p, DTensor) == split]} for split in (True, False)
    ]
    return _step(model, torch.optim.AdamW(groups, fused=True), lambda: inputs)


def _plait(
    workload: Workload, axis: str | None, plan: dict[str, Any] | None = None, compiled: bool = False
) -> Step:
    """With no axis, plait chooses."""
    import plait

    plait.use_spmd(DEVICES // int(os.environ.get("WORLD_SIZE", "1")), auto=axis is None)
    model, inputs = workload.model().to(plait.device()), workload.inputs()
    if axis is not None:
        plait.parallelize(model, plait.make_mesh(**{axis: DEVICES}), plan)
    return _step(
        torch.compile(model, backend="plait") if compiled else model,
        torch.optim.AdamW(model.parameters()),
        lambda: {name: tensor.to(plait.device()) for name, tensor in inputs.items()},
        lambda: plait.sync(wait=True),
    )


def plait_fsdp(workload: Workload, compiled: bool = False) -> Step:
    return _plait(workload, "fsdp", None, compiled)


def plait_tp(workload: Llama, compiled: bool = False) -> Step:
    plan: dict[str, Any] = {f"*.{name}.weight": ("tp", None) for name in BY_COLUMN}
    return _plait(workload, "tp", plan | {f"*.{name}.weight": (None, "tp") for name in BY_ROW}, compiled)


def jax_fsdp(workload: Llama) -> Step:
    import jax_llama

    return jax_llama.make_step(workload, DEVICES, tensor_parallel=False)


def jax_tp(workload: Llama) -> Step:
    import jax_llama

    return jax_llama.make_step(workload, DEVICES, tensor_parallel=True)


CONTENDERS: dict[str, Entry] = {
    "Unsharded": (unsharded, 1),
    "DDP": (ddp, DEVICES),
    "FSDP2": (fsdp2, DEVICES),
    "DTensor TP": (dtensor_tp, DEVICES),
    "JAX FSDP": (jax_fsdp, 1),
    "JAX TP": (jax_tp, 1),
    "plait FSDP": (plait_fsdp, 1),
    "plait TP": (plait_tp, 1),
    "plait FSDP (Gloo)": (plait_fsdp, DEVICES),
    "plait FSDP (compiled)": (functools.partial(plait_fsdp, compiled=True), 1),
    "plait TP (compiled)": (functools.partial(plait_tp, compiled=True), 1),
}
# For automatic.py.
LAYOUTS: dict[str, Entry] = {
    axis or "auto": (functools.partial(_plait, axis=axis), 1) for axis in (None, "dp", "fsdp", "tp")
}


def takes_part(name: str, workload: str) -> bool:
    """Only tiny may use `torch.compile`, and only Llama has a plan for tensor parallelism and a twin in JAX."""
    if name.endswith("(compiled)"):
        return workload == "tiny"
    return workload in LLAMAS or name in ("Unsharded", "FSDP2", "plait FSDP")
