"""Gives an optimizer its state before its first step, so that a checkpoint has somewhere to go.

That state is a placeholder until something is written to it. Some first steps cannot be had from any state, such as
that of SGD with dampening. So a hook removes the placeholders, and the optimizer starts as it would have.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from plait import _C, _arguments, _automatic, runtime
from plait.integrations import optimizers


class _Placeholder(NamedTuple):
    version: int
    parameter_type: tuple[torch.Size, torch.dtype]


_placeholders: Any = WeakIdKeyDictionary()


@torch.inference_mode(False)
@torch.no_grad()
def prime_optimizer(optimizer: Optimizer) -> None:
    """Creates the optimizer's state, sharded like the parameters, with zero moments and a step count of 0.

    It changes no weight, gradient or existing state, and calls no hook. Unless a checkpoint is then restored, the
    steps that follow are those of an optimizer that was not primed.
    """
    optimizer = optimizers.unwrapped(_arguments.instance(optimizer, Optimizer, "prime_optimizer: optimizer"))
    runtime.use_spmd()
    states = optimizers.first_states(optimizer)
    for parameter, state in states.items():
        state.update({key: _sharded_like(parameter, t) for key, t in _tensors_of(state).items()})
    for parameter, state in optimizer.state.items():  # Adagrad's constructor makes its state
        if isinstance(parameter, Tensor) and _C.is_annotated(parameter):
            for t in _tensors_of(state).values():
                if _C.sharding_of(t) is None:
                    t.data = _sharded_like(parameter, t)
    with _automatic.before_choosing():
        runtime.sync()
        for state in states.values():
            state.update({key: _automatic.leave_open(t) for key, t in _tensors_of(state).items()})
    for parameter, state in states.items():
        for t in _tensors_of(state).values():
            _placeholders[t] = _Placeholder(t._version, (parameter.shape, parameter.dtype))
        optimizer.state[parameter] = state
    hooks: Any = optimizer._optimizer_step_pre_hooks
    if _remove_placeholders not in hooks.values():
        hooks.move_to_end(optimizer.register_step_pre_hook(_remove_placeholders).id, last=False)


def is_placeholder(state: object) -> bool:
    """Whether this is a parameter's state as priming left it."""
    tensors = _tensors_of(state).values() if _placeholders and isinstance(state, Mapping) else ()
    return bool(tensors) and all(t in _placeholders and _placeholders[t].version == t._version for t in tensors)


def _tensors_of(state: Mapping[Any, Any]) -> dict[Any, Tensor]:
    return {key: value for key, value in state.items() if isinstance(value, Tensor)}


def _sharded_like(parameter: Tensor, t: Tensor) -> Tensor:
    """The same values from an op that also takes the parameter, so that its sharding propagates as in a step."""
    if t.device.type != "plait" or t.dim() != parameter.dim():
        return t
    if any(size not in (1, whole) for size, whole in zip(t.shape, parameter.shape, strict=True)):
        return t
    never = torch.zeros((), dtype=torch.bool, device=t.device)
    return torch.where(never, parameter.sum_to_size(t.shape).to(t.dtype), t)


@torch._disable_dynamo
def _remove_placeholders(optimizer: Optimizer, args: object, kwargs: object) -> None:
    """Those stay that the step would now make again, so the first step is the same program as the later ones."""
    if not _placeholders:
        return
    for group in optimizer.param_groups:
        is_exact = optimizers.first_state_is_exact(optimizer, group)
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            tensors = _tensors_of(state).values()
            if is_placeholder(state):
                fits = all(_placeholders[t].parameter_type == (parameter.shape, parameter.dtype) for t in tensors)
                if not is_exact or not fits or parameter.grad is None:
                    del optimizer.state[parameter]  # still a placeholder, since a dry run puts it back
                    continue
            for t in tensors:
                _placeholders.pop(t, None)
