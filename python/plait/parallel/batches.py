"""Splits a batch where it enters a parallelized model: at its `forward`, or at a part that is called directly."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from plait.parallel import layers
from plait.parallel.hints import Hint, HintingHook, activations_in, remove_hooks


class _Calls(threading.local):
    def __init__(self) -> None:
        #: The hooked modules whose calls are running.
        self.open: list[nn.Module] = []


_calls = _Calls()


@dataclass
class _BatchHints(HintingHook):
    hint: Hint
    is_root: bool

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        # Further in, propagation knows which dimension is the batch, and that need not be the first.
        if self.is_root or _is_outermost():
            self.hint.mark(activations_in((args, kwargs)), "batch")
        if not torch.compiler.is_compiling():
            _calls.open.append(module)

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and module in _calls.open:
            del _calls.open[_calls.open.index(module) :]


def _is_outermost() -> bool:
    """An activation checkpoint repeats inner calls during the backward pass."""
    return not torch.compiler.is_compiling() and not _calls.open and torch._C._current_graph_task_id() < 0


def _entrances(module: nn.Module, all_layers: set[nn.Module]) -> Iterator[nn.Module]:
    """The parts with parameters, down to the layers."""
    for child in module.children():
        if next(child.parameters(), None) is not None:
            yield child
            if child not in all_layers:
                yield from _entrances(child, all_layers)


def _hook(module: nn.Module, hints: _BatchHints) -> None:
    module.register_forward_pre_hook(hints.before, with_kwargs=True)
    module.register_forward_hook(hints.after, always_call=True)


def hint_root(model: nn.Module, hint: Hint, rule_key: str) -> None:
    _hook(model, _BatchHints(rule_key, hint, is_root=True))


def hint_parts(model: nn.Module, hint: Hint, rule_key: str) -> None:
    """Hooks the model's present parts. The root's hooks stay, since they may be running."""
    hints = _BatchHints(rule_key, hint, is_root=False)
    remove_hooks(
        model, lambda hook: isinstance(hook, _BatchHints) and hook.rule_key == rule_key and not hook.is_root
    )
    for module in dict.fromkeys(_entrances(model, set(layers.find_layers(model)))):
        _hook(module, hints)
