"""Brings weights from the host to the device, where possible with each process copying only its own shards.

An ordinary upload is a copy of the whole tensor in every process until its first use, which lets the processes
check that they agree. A tensor that maps a file, as those of `from_pretrained` and safetensors do, is spared both.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from plait import _C, runtime
from plait.checkpoint.shards import fill


def _mapped(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Those whose memory is a file's."""
    plain = (t for t in tensors if type(t) in (Tensor, nn.Parameter) and t.is_cpu and t.layout == torch.strided)
    borrowed = [t for t in plain if not t.untyped_storage().resizable()]
    if not borrowed:
        return []
    with open("/proc/self/maps", "rb") as maps:
        regions = [line.split() for line in maps]
    files = [range(*(int(end, 16) for end in span.split(b"-"))) for span, *about in regions if about[3] != b"0"]
    return [t for t in borrowed if any(t.data_ptr() in addresses for addresses in files)]


def split_like(value: Tensor, annotated: Tensor) -> Tensor:
    """A host tensor's values on the device, with the annotation of another tensor of the same shape."""
    result = annotated.detach()
    result.data = torch.empty(value.shape, dtype=value.dtype, device=annotated.device)
    fill(result, value.__getitem__)
    return result


@contextlib.contextmanager
def mapped_parameters_last(model: nn.Module) -> Iterator[None]:
    """Within it, the parameters that map a file are empty on the device, to be annotated before they are read."""
    values = {parameter: parameter.data for parameter in _mapped(model.parameters())}
    for parameter in values:
        parameter.data = torch.empty_like(parameter, device=runtime.device())
    try:
        yield
    finally:
        for parameter, value in values.items():
            if _C.is_annotated(parameter):
                fill(parameter, value.__getitem__)
            else:
                parameter.detach().copy_(value)
    if values:
        runtime.sync()


def load_onto_the_device(module: nn.Module) -> None:
    """Makes `load_state_dict` leave the module's own tensors on the device, even with `assign=True`."""
    hooks = module._load_state_dict_pre_hooks.values()
    if not any(getattr(hook, "hook", None) is _before_loading for hook in hooks):
        module.register_load_state_dict_pre_hook(_before_loading)


def _before_loading(module: nn.Module, state: dict[str, Any], prefix: str, about: dict[str, Any], *_: Any) -> None:
    for name, present in (module._parameters | module._buffers).items():
        value = state.get(prefix + name)
        if present is None or present.device.type != "plait" or not isinstance(value, Tensor):
            continue
        if _mapped([value]) and _C.is_annotated(present) and value.shape == present.shape:
            state[prefix + name] = split_like(value, present)
        elif about.get("assign_to_params_buffers") and value.device.type not in ("plait", "meta"):
            state[prefix + name] = value.detach().to(present.device)
