"""Changes the annotations of parameters that may be in training. Their gradients and optimizer state follow."""

import gc
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from plait import _C, runtime
from plait._nested import tensors_in
from plait.parallel.notes import Annotation


@torch.no_grad()
def move(annotations: Mapping[Tensor, Annotation | None]) -> None:
    """A tensor whose annotation is None becomes as if it had just come from the host."""
    in_use = [t for t, new in annotations.items() if new is None or _C.sharding_of(t) is not None]
    for t, annotation in annotations.items():
        if annotation is None:
            _release(t)
        else:
            annotation.apply(t)
    if not in_use:
        return
    for parameter, t in _companions(in_use):
        annotation = annotations[parameter]
        if annotation is None or t.shape != parameter.shape:
            _release(t)
        else:
            moved = t.clone()
            annotation.apply(moved)
            t.data = torch.empty_like(t).copy_(moved)  # it has the sharding, and no annotation
    runtime.sync()


def _release(t: Tensor) -> None:
    """What is on the devices keeps its sharding from step to step. Propagation chooses only for the host's."""
    value = t.cpu().to(t.device) if _C.has_content(t) else torch.empty_like(t)
    _C.clear_sharding(t)
    t.data = value


def _companions(parameters: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Nothing leads from a parameter to its optimizers, so this asks the garbage collector."""
    # Not isinstance, which would wake lazy proxies by asking for their __class__.
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, torch.optim.Optimizer)}
    states = [vars(each).get("state", {}) for each in everything if type(each) in kinds]
    for parameter in parameters:
        for t in tensors_in([parameter.grad, *(state.get(parameter) for state in states)]):
            if t.device.type == "plait" and not _C.is_annotated(t):
                yield parameter, t
