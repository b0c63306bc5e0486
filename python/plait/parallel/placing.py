"""What FSDP and `parallelize` share: bringing a model to the device."""

from collections.abc import Callable, Iterable

import torch
from torch import nn

from plait import _C, runtime


class UninitialisedError(ValueError):
    def __init__(self, names: list[str]) -> None:
        super().__init__(names)
        self.names = names

    def __str__(self) -> str:
        shown = ", ".join(self.names[:8]) + (f" and {len(self.names) - 8} more" if self.names[8:] else "")
        return (
            f"The model was on 'meta', and nothing initialised {shown}. Give the module that owns each a "
            "reset_parameters() method, or give the model init_weights()."
        )


def place(model: nn.Module, annotate: Callable[[], None]) -> None:
    """Moves a model to the device and calls `annotate`. Tensors on `meta` are initialised after that, so each
    device makes only its own shards."""
    owners = to_empty(model)
    model.to(runtime.device())
    annotate()
    if owners:
        _initialise(model, owners)


def _named_tensors(model: nn.Module, recurse: bool = True) -> list[tuple[str, torch.Tensor]]:
    options = {"recurse": recurse, "remove_duplicate": False}
    return [*model.named_parameters("", **options), *model.named_buffers("", **options)]


def to_empty(model: nn.Module) -> list[nn.Module]:
    """Like `Module.to_empty` for those on `meta`, but tied tensors stay tied. Gives the modules that had any."""
    replacements: dict[torch.Tensor, torch.Tensor] = {}
    owners = []
    for module in model.modules():
        on_meta = [(name, tensor) for name, tensor in _named_tensors(module, recurse=False) if tensor.is_meta]
        for name, tensor in on_meta:
            if tensor not in replacements:
                empty = torch.empty_like(tensor, device=runtime.device())
                is_parameter = isinstance(tensor, nn.Parameter)
                replacements[tensor] = nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
            setattr(module, name, replacements[tensor])
        if on_meta:
            owners.append(module)
    return owners


def _outermost_initialisers(module: nn.Module) -> Iterable[Callable[[], object]]:
    if callable(init_weights := getattr(module, "init_weights", None)):
        yield init_weights
    else:
        for child in module.children():
            yield from _outermost_initialisers(child)


@torch.no_grad()
def _initialise(model: nn.Module, owners: list[nn.Module]) -> None:
    # A model that was only partly on meta keeps the rest. On the device, a clone copies nothing.
    kept = [(tensor, tensor.clone()) for _, tensor in _named_tensors(model) if _C.has_content(tensor)]
    for module in reversed(owners):  # children first, as their constructors ran
        for method in ("reset_parameters", "_reset_parameters"):
            if callable(reset := getattr(module, method, None)):
                reset()
    for init_weights in _outermost_initialisers(model):
        init_weights()
    for tensor, value in kept:
        tensor.copy_(value)
    if missing := [name for name, tensor in _named_tensors(model) if not _C.has_content(tensor)]:
        raise UninitialisedError(missing)
    del kept
    runtime.sync()
