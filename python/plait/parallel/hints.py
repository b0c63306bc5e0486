"""Hints on the activations that pass into and out of modules.

A hint leaves the model its own tensors and containers, since it may write to them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from plait import _C
from plait._arguments import Axis
from plait._nested import tensors_in
from plait.integrations.markers import Role, register
from plait.mesh import Mesh


def activations_in(nested: Any) -> list[Tensor]:
    return [t for t in tensors_in(nested) if t.device.type == "plait" and not isinstance(t, torch.nn.Parameter)]


class Hint:
    """Splits a tensor's rows over `leading[0]` and its sequence over `leading[1]`, and brings it to a stage."""

    def __init__(self, mesh: Mesh, leading: Sequence[Sequence[Axis]], stage: int | None = None) -> None:
        self.mesh, self.leading, self.stage = mesh, leading, stage
        self._name = register(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hint, (self.mesh, self.leading, self.stage)

    def mark(self, tensors: list[Tensor], role: Role) -> None:
        """Of a batch, the unannotated tensors get the hint. A layer's arguments and results get it with their
        gradients, which go back to the stage whose results they are."""
        if not tensors:
            return
        if torch.compiler.is_compiling():
            torch.ops.plait.mark(tensors, self._name, role)
        elif role == "batch":
            _C.shard_batch(tensors, self.mesh._engine, self.leading)
        else:
            for t in tensors:
                _C.hint(t, self.mesh._engine, self.leading, self.stage, self.stage if role == "results" else None)

    def applied_to(self, t: Tensor) -> Tensor:
        """A new tensor with the hint, which takes the place of `t` in a compiled graph."""
        return _C.with_hint(t, self.mesh._engine, self.leading, self.stage)


@dataclass
class HintingHook:
    """A forward hook or pre-hook of `parallelize`, or the object whose method is one."""

    rule_key: str


def remove_hooks(model: nn.Module, is_chosen: Callable[[HintingHook], bool]) -> None:
    """A handle would not do, since the model may be a copy of the one that was hooked."""
    for module in model.modules():
        for hooks in module._forward_pre_hooks, module._forward_hooks:
            for number, hook in list(hooks.items()):
                owner = getattr(hook, "__self__", hook)
                if isinstance(owner, HintingHook) and is_chosen(owner):
                    del hooks[number]
                    module._forward_pre_hooks_with_kwargs.pop(number, None)
                    module._forward_hooks_always_called.pop(number, None)
