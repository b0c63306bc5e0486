"""Fake CPU tensors on which the models of architectures.py make the ATen calls that they make on CUDA.

Fake CUDA tensors would need no such help, but have no backward pass on a machine without a GPU.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# What CUDA's autocast runs in float32 and the CPU's does not: by casting the input, or by setting `dtype`.
_FLOAT32 = {
    "layer_norm",
    "rms_norm",
    "group_norm",
    "pow",
    "__pow__",
    "exp",
    "log",
    "rsqrt",
    "reciprocal",
    "softplus",
}
_FLOAT32_BY_DTYPE = {"softmax", "log_softmax", "sum", "cumsum"}


def _attention(q: Any, k: Any, v: Any, attn_mask: Any, dropout_p: float, is_causal: bool, **options: Any) -> Any:
    assert attn_mask is None, "on CUDA these models make no mask"
    q, k, v = q.bfloat16(), k.bfloat16(), v.bfloat16()
    return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=options.get("scale"))[0]


def _dropout(x: torch.Tensor, p: float, training: bool, inplace: bool) -> torch.Tensor:
    return torch.native_dropout(x, p, True)[0] if training and p else x


def _cross_entropy(logits: torch.Tensor, target: torch.Tensor, **options: Any) -> torch.Tensor:
    """The CPU's autocast casts the logits, and CUDA's only their logarithms."""
    kept = {name: options[name] for name in ("ignore_index", "reduction")}
    return F.nll_loss(logits.log_softmax(1).float(), target, **kept)


def _cat(*args: Any, **kwargs: Any) -> torch.Tensor:
    """Only the CPU's autocast casts the parts first."""
    with torch.autocast("cpu", enabled=False):
        return torch.cat(*args, **kwargs)


_OWN: dict[str, Any] = {
    "scaled_dot_product_attention": _attention,
    "dropout": _dropout,
    "cross_entropy": _cross_entropy,
    "cat": _cat,
}


class _CudaFunctions(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        is_half = bool(args) and isinstance(args[0], torch.Tensor) and args[0].dtype == torch.bfloat16
        if is_half and torch.is_autocast_enabled("cpu"):
            if name in _FLOAT32:
                args = (args[0].float(), *args[1:])
            elif name in _FLOAT32_BY_DTYPE and kwargs.get("dtype") is None:
                kwargs["dtype"] = torch.float32
        return _OWN.get(name, function)(*args, **kwargs)


class _CudaKernels(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten._local_scalar_dense.default and args[0].dtype == torch.bool:
            return True  # transformers asks whether each row is one document, and then makes no mask
        if op is aten._grouped_mm.default:  # the fake kernel takes only bfloat16
            return op(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
        return op(*args, **kwargs)


@contextlib.contextmanager
def like_cuda() -> Iterator[None]:
    with (
        FakeTensorMode(),
        _CudaKernels(),  # type: ignore[no-untyped-call]
        _CudaFunctions(),
        mock.patch("transformers.masking_utils.is_tracing", lambda *_: False),
        mock.patch("torch.utils._foreach_utils._foreach_supported_types", [torch.Tensor, FakeTensor]),
        mock.patch("torch.utils._foreach_utils._get_foreach_kernels_supported_devices", lambda: ["cpu"]),
    ):
        yield


def make_fake(model: torch.nn.Module) -> None:
    """Within `like_cuda`, replaces a model's tensors. Tied ones stay tied."""
    fakes: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        for name, t in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            fake = torch.empty(t.shape, dtype=t.dtype)
            is_parameter = isinstance(t, torch.nn.Parameter)
            setattr(module, name, fakes.setdefault(t, torch.nn.Parameter(fake) if is_parameter else fake))
