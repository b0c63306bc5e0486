"""`torch.plait`: what PyTorch expects of a device, as `torch.cuda` gives for CUDA."""

import contextlib

import torch

from plait import _C

_Device = int | str | torch.device | None


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


_initialized = True  # activation checkpointing keeps the random state only if this is set


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: _Device) -> None:
    """There is one device, and it is always current."""


def device(device: _Device) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


Stream = torch.Stream
Event = torch.Event


def current_stream(device: _Device = None) -> torch.Stream:
    return torch.accelerator.current_stream()


def stream(stream: torch.Stream | None) -> contextlib.AbstractContextManager[None]:
    """There is one stream, and it is always current."""
    return contextlib.nullcontext()


def synchronize(device: _Device = None) -> None:
    _C.sync(True)


def manual_seed(seed: int) -> None:
    _C.default_generator().manual_seed(seed)


manual_seed_all = manual_seed
_is_in_bad_fork = _C.in_forked_child


def initial_seed() -> int:
    return _C.default_generator().initial_seed()


def get_rng_state(device: _Device = None) -> torch.Tensor:
    return _C.default_generator().get_state()


def set_rng_state(new_state: torch.Tensor, device: _Device = None) -> None:
    _C.default_generator().set_state(new_state)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def is_bf16_supported() -> bool:
    return True
