"""What PyTorch's Python side must be told once the device exists."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import backend_registration

from plait import _C
from plait.integrations import device_module
from plait.integrations.patching import patch


def set_up() -> None:
    backend_registration.rename_privateuse1_backend("plait")
    torch._register_device_module("plait", device_module)
    backend_registration.generate_methods_for_privateuse1_backend()
    torch.set_autocast_dtype("plait", torch.bfloat16)
    # The fast path of TransformerEncoder makes nested tensors, and its fused ops cannot be split.
    torch.backends.mha.set_fastpath_enabled(False)
    _scale_gradients_on_the_device()
    _print_from_the_host()
    _finish_before_settings_change()
    _compile_without_inductor()
    _communicate_over_gloo()


def _communicate_over_gloo() -> None:
    """The device's collectives run on the host, so a group needs a back end for the CPU. Without a back end's name,
    c10d would make one for the accelerator alone. DDP would send every gradient through the host."""
    dist.Backend.default_device_backend_map["plait"] = "gloo"

    @patch(dist.distributed_c10d.BackendConfig, "__init__", "backend")
    def _(original: Callable[..., None], self: Any, backend: str) -> None:
        original(self, "gloo" if backend == dist.Backend.UNDEFINED else backend)

    def refuse(
        original: Callable[..., None], self: Any, module: torch.nn.Module, *args: Any, **kwargs: Any
    ) -> None:
        if any(p.device.type == "plait" for p in module.parameters()):
            raise ValueError(
                f"{type(self).__name__} cannot wrap a model on the plait device. Use plait.parallelize, or for a "
                "loop in which each process has its own rows, Accelerate's prepare."
            )
        original(self, module, *args, **kwargs)

    for wrapper in torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel:
        patch(wrapper, "__init__", "module")(refuse)


def _scale_gradients_on_the_device() -> None:
    """A bare `GradScaler()` would turn itself off. Its default is always "cuda", which no setting changes."""
    scaler: Any = torch.amp.GradScaler.__init__
    scaler.__defaults__ = tuple("plait" if value == "cuda" else value for value in scaler.__defaults__)


def _print_from_the_host() -> None:
    """PyTorch formats a tensor with dozens of small ops. It copies lazy tensors to the CPU first, but only those
    of a fixed list of devices, and only a subclass of `Tensor` may format itself."""
    format_values: Any = torch._tensor_str._tensor_str

    def from_the_host(self: torch.Tensor, indent: int) -> str:
        if self.device.type != "plait":
            return str(format_values(self, indent))
        if _C.is_per_device(self):
            return f"<per-device, shape {list(self.shape)}>"
        return str(format_values(self.cpu(), indent))

    torch._tensor_str._tensor_str = from_the_host


def _compile_without_inductor() -> None:
    """Inductor writes kernels that address memory, which the device has none of. So for a graph on the device,
    `torch.compile`'s default backend is plait's. `set_default_backend` would miss `backend="inductor"`, which
    Hugging Face's Trainer passes, and would take Inductor's options from graphs on the CPU."""
    wrapper: Any = torch._TorchCompileInductorWrapper
    inductor = wrapper.__call__

    def choose(self: Any, graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        from plait.integrations.dynamo import backend, uses_the_device

        return backend(graph, inputs) if uses_the_device(graph) else inductor(self, graph, inputs, **options)

    wrapper.__call__ = choose


def _finish_before_settings_change() -> None:
    """Kernels read these settings when they run, which is later than when they were called. PyTorch has no
    callback for a change, and its public setters and context managers all end in these functions."""

    def after_a_sync(setter: Any) -> Any:
        @functools.wraps(setter)
        def set_later(*args: Any, **kwargs: Any) -> Any:
            if not _C.in_forked_child():
                _C.sync(True)
            return setter(*args, **kwargs)

        return set_later

    precision = ("float32_matmul_precision", "fp32_precision_setter", "cublas_allow_tf32", "cudnn_allow_tf32")
    for name in (*precision, "deterministic_algorithms", "mkldnn_enabled", "cudnn_enabled"):
        setattr(torch._C, f"_set_{name}", after_a_sync(getattr(torch._C, f"_set_{name}")))
