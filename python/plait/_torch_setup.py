"""What PyTorch's Python side must be told once the device exists."""

import atexit
import functools
import sys
from typing import Any

import torch
from torch.utils import backend_registration

from plait import _C, _device_module, _processes
from plait.integrations import hugging_face


def set_up() -> None:
    backend_registration.rename_privateuse1_backend("plait")
    torch._register_device_module("plait", _device_module)
    backend_registration.generate_methods_for_privateuse1_backend()
    torch.set_autocast_dtype("plait", torch.bfloat16)
    scaler: Any = torch.amp.GradScaler.__init__  # a bare GradScaler() is for "cuda", and would turn itself off
    scaler.__defaults__ = tuple("plait" if value == "cuda" else value for value in scaler.__defaults__)
    # The fast path of TransformerEncoder makes nested tensors, and its fused ops cannot be split.
    torch.backends.mha.set_fastpath_enabled(False)
    _print_from_the_host()
    _finish_before_settings_change()
    _compile_without_inductor()
    hugging_face.set_up()
    if _C.process_count() > 1:
        _processes.link_gpus()
        _processes.show_interrupts_plainly()
    atexit.register(_stop)


def _stop() -> None:
    error = getattr(sys, "last_value", None)  # set by an exception that nothing caught
    _C.stop("" if error is None else ascii(error))


def _print_from_the_host() -> None:
    """PyTorch formats a tensor with dozens of small ops. It copies lazy tensors to the CPU first, but only those
    of the devices that it knows by name."""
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
    `torch.compile`'s default backend is plait's."""
    wrapper: Any = torch._TorchCompileInductorWrapper
    inductor = wrapper.__call__

    def choose(self: Any, graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        from plait._dynamo import backend, uses_the_device

        return backend(graph, inputs) if uses_the_device(graph) else inductor(self, graph, inputs, **options)

    wrapper.__call__ = choose


def _finish_before_settings_change() -> None:
    """Kernels read these settings when they run, which is later than when they were called."""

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
