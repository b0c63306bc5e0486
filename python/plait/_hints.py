"""Hints on the activations that pass into and out of modules, which `torch.compile` can trace."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _C
from plait._arguments import Axis
from plait._nested import map_tensors, tensors_in
from plait.mesh import Mesh

_by_number: "weakref.WeakValueDictionary[int, Hint]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Hint:
    """Splits a tensor's rows over `leading[0]` and its sequence over `leading[1]`, and brings it to a stage."""

    def __init__(self, mesh: Mesh, leading: Sequence[Sequence[Axis]], stage: int | None = None) -> None:
        self.mesh, self.leading, self.stage = mesh, leading, stage
        self._number = next(_numbers)
        _by_number[self._number] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Hint, (self.mesh, self.leading, self.stage)

    def __call__(self, t: Tensor) -> Tensor:
        """Gives a new tensor, whose gradient gets the hint too."""
        if torch.compiler.is_compiling():
            traced: Tensor = torch.ops.plait.hint(t, self._number)
            return traced
        return self._record(t)

    def _record(self, t: Tensor) -> Tensor:
        return _C.with_hint(t, self.mesh._engine, self.leading, self.stage)

    def on_batches(self, nested: Any) -> Any:
        """Hints the unannotated tensors of a batch. Outside `torch.compile`, they stay the same tensors."""
        tensors = [t for t in tensors_in(nested) if not isinstance(t, torch.nn.Parameter)]
        if not torch.compiler.is_compiling():
            _C.shard_batch(tensors, self.mesh._engine, self.leading)
            return nested

        # Dynamo cannot trace the engine, so this chooses the tensors as `shard_batch` does.
        has_rows = any(t.device.type == "plait" and t.dim() > 1 and t.shape[0] > 1 for t in tensors)

        def is_split(t: Tensor) -> bool:
            if t.device.type != "plait" or t.dim() == 0 or isinstance(t, torch.nn.Parameter):
                return False
            return not has_rows or t.shape[0] != 1

        return map_tensors(lambda t: self(t) if is_split(t) else t, nested)


def _keep_number(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
    ctx.number = inputs[1]


_library = torch.library.Library("plait", "DEF")
_library.define("hint(Tensor t, int number) -> Tensor")
_library.impl("hint", lambda t, number: _by_number[number]._record(t), "PrivateUse1")
_library.impl("hint", lambda t, number: torch.empty_like(t), "Meta")
torch.library.register_autograd(
    "plait::hint",
    lambda ctx, gradient: (torch.ops.plait.hint(gradient, ctx.number), None),
    setup_context=_keep_number,
    lib=_library,
)
