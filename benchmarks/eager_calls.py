"""The ATen calls of eager PyTorch's training step on an H100, and their bytes, found with no GPU.

Where a figure is in doubt, it favours eager PyTorch: a real call may launch several kernels, and may read its
operands twice.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from architectures import Transformer, backpropagate, update
from like_cuda import like_cuda, make_fake

_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NO_KERNEL |= {"_unsafe_view", "_local_scalar_dense", "scalar_tensor"}
# What these do with their first operand.
_UNREAD = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_LOOKUPS = {"embedding", "index", "index_select", "gather"}
_SCATTERS = {"index_put_", "_index_put_impl_", "index_copy_", "index_add_", "scatter_", "scatter_add_"}


@dataclass(frozen=True)
class Launch:
    name: str
    bytes_moved: int
    line: str = ""


def _tensors(values: object) -> list[torch.Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _distinct_bytes(values: object) -> int:
    """An operand that is given twice, or is broadcast, counts once."""
    sizes = {}
    for t in _tensors(values):
        layout = sorted((stride, size) for stride, size in zip(t.stride(), t.shape, strict=True) if stride)
        elements = torch.Size(size for _, size in layout).numel() if t.numel() else 0
        sizes[t.untyped_storage()._cdata, t.storage_offset(), *layout] = elements * t.element_size()
    return sum(sizes.values())


def _bytes_moved(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: object) -> int:
    name, rest = op.overloadpacket.__name__, (args[1:], kwargs)
    changed = [value for value, formal in zip(args, op._schema.arguments, strict=False) if formal.is_write]
    if name == "_fused_adamw_":
        del changed[1]  # the gradients, which only a gradient scaler changes
    read, written = _distinct_bytes((args, kwargs)), _distinct_bytes((changed, result))
    if name in _UNREAD:
        read = _distinct_bytes(rest)
    elif name in _LOOKUPS:
        read = _distinct_bytes(rest) + min(_distinct_bytes(args[0]), written)
    elif name in _SCATTERS:
        read = _distinct_bytes(rest)
        written = min(read, written)
    elif name == "nll_loss_forward":
        read = _distinct_bytes(rest) + args[1].numel() * args[0].element_size()
    elif name == "nll_loss_backward":
        read -= _distinct_bytes(args[1])
    return read + written


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.launches: list[Launch] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        is_kernel = op.namespace == "aten" and not op.is_view and op.overloadpacket.__name__ not in _NO_KERNEL
        if is_kernel and torch.Tag.inplace_view not in op.tags and _tensors((args, result)):
            self.launches.append(Launch(op._schema.name, _bytes_moved(op, args, kwargs, result)))
        return result


def eager_launches(workload: Transformer) -> list[Launch]:
    """Of a step with a fused AdamW that has its state."""
    with torch.device("meta"):
        model = workload.model()
    real_inputs = workload.inputs()
    with like_cuda():
        make_fake(model)
        inputs = {name: torch.empty(t.shape, dtype=t.dtype) for name, t in real_inputs.items()}
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for parameter in model.parameters():
            moments = {name: torch.empty_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[parameter] = moments | {"step": parameter.new_empty(())}
        counting = Counting()
        with counting:
            backpropagate(model, inputs)
            update(model, optimizer)
    return counting.launches
