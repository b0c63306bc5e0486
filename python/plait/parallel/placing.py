"""What FSDP and `parallelize` share: bringing a model to the device, and initialising what was on `meta`."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from plait import _C, runtime
from plait.integrations.reparametrisations import plain_weights
from plait.parallel import uploading
from plait.parallel.unwritten import Unwritten

# The tensors that an UninitialisedError has named, so that a second attempt does not take them for values.
_refused: Any = WeakIdKeyDictionary()


class UninitialisedError(ValueError):
    def __init__(self, names: list[str]) -> None:
        super().__init__(names)
        self.names = names

    def __str__(self) -> str:
        shown = ", ".join(self.names[:8]) + (f" and {len(self.names) - 8} more" if self.names[8:] else "")
        return (
            f"The model was on 'meta', and nothing initialised {shown}. Give the module that owns each a "
            "reset_parameters() method that writes all its elements, or give the model init_weights()."
        )


def place(model: nn.Module, annotate: Callable[[], None]) -> None:
    """Moves a model to the device and calls `annotate`. Tensors on `meta` are initialised after that, so each
    device makes only its own shards. An initialiser may replace tensors, so `annotate` is then called again."""
    empty = to_empty(model)
    with uploading.mapped_parameters_last(model):
        model.to(runtime.device())
        empty |= {t for _, t in _named_tensors(model) if _refused.pop(t, False) and not _C.has_content(t)}
        annotate()
    if empty:
        _initialise(model, empty)
        annotate()
        runtime.sync()


def _named_tensors(model: nn.Module, recurse: bool = True) -> list[tuple[str, Tensor]]:
    options = {"recurse": recurse, "remove_duplicate": False}
    return [*model.named_parameters("", **options), *model.named_buffers("", **options)]


def to_empty(model: nn.Module) -> set[Tensor]:
    """Like `Module.to_empty` for the tensors on `meta`, but tied ones stay tied. Gives the new tensors."""
    replacements: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, tensor in _named_tensors(module, recurse=False):
            if not tensor.is_meta:
                continue
            if tensor not in replacements:
                empty = torch.empty_like(tensor, device=runtime.device())
                is_parameter = isinstance(tensor, nn.Parameter)
                replacements[tensor] = nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
            setattr(module, name, replacements[tensor])
    return set(replacements.values())


def _holders(model: nn.Module, tensors: set[Tensor]) -> list[nn.Module]:
    """The modules with any of the tensors in or below them. Children come first, as their constructors ran."""
    holds: dict[nn.Module, bool] = {}

    def visit(module: nn.Module) -> bool:
        if module not in holds:
            below = [visit(child) for child in reversed(list(module.children()))]
            holds[module] = any(below) or any(t in tensors for _, t in _named_tensors(module, recurse=False))
        return holds[module]

    visit(model)
    return [module for module in holds if holds[module]]


def _resets(module: nn.Module) -> Iterator[Callable[[], object]]:
    for name in ("reset_parameters", "_reset_parameters"):
        # A wrapper forwards attributes to its module, which has had its turn.
        if inspect.getattr_static(module, name, None) is not None and callable(reset := getattr(module, name)):
            try:
                inspect.signature(reset).bind()
            except TypeError:
                continue
            yield reset


def _outermost_initialisers(module: nn.Module) -> Iterable[Callable[[], object]]:
    if callable(init_weights := getattr(module, "init_weights", None)):
        yield init_weights
    else:
        for child in module.children():
            yield from _outermost_initialisers(child)


@torch.no_grad()
def _initialise(model: nn.Module, empty: set[Tensor]) -> None:
    # A model that was only partly on meta keeps the rest. On the device, a clone copies nothing.
    kept = [(t, t.clone()) for _, t in _named_tensors(model) if t not in empty and _C.has_content(t)]
    unwritten = Unwritten(t for _, t in _named_tensors(model) if t in empty or not _C.has_content(t))
    off_meta = torch.device("cpu") if torch.get_default_device().type == "meta" else contextlib.nullcontext()
    try:
        with off_meta, unwritten:
            for module in _holders(model, empty):
                with plain_weights(module):
                    for reset in _resets(module):
                        reset()
            for init_weights in _outermost_initialisers(model):
                init_weights()
            for tensor, value in kept:
                tensor.copy_(value)
            to_empty(model)
            model.to(runtime.device())
    except BaseException:
        _refuse(empty)
        raise
    if missing := {name: t for name, t in _named_tensors(model) if t in unwritten}:
        _refuse(missing.values())
        raise UninitialisedError(list(missing))


def _refuse(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        tensor.data = torch.empty_like(tensor, device=runtime.device())
        _refused[tensor] = True
