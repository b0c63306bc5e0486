"""The state that an optimizer starts from. PyTorch has no public call that makes it without taking a step."""

import contextlib
import copy
import inspect
from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning wrap an optimizer in one that has no state or hooks of its own."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer) and inner.state is optimizer.state:
        optimizer = inner
    return optimizer


def first_states(optimizer: Optimizer) -> dict[Tensor, dict[str, Any]]:
    """For each trainable parameter that has no state yet. The optimizer and the parameters stay as they were."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    new = dict.fromkeys(p for p in parameters if p.requires_grad and not optimizer.state.get(p))
    # The state of LBFGS is a history that grows, and that of SparseAdam is never on the device.
    if not new or isinstance(optimizer, optim.LBFGS | optim.SparseAdam):
        return {}
    gradients = [p.grad for p in parameters]
    try:
        with _restored(vars(optimizer)):
            states = optimizer.state = defaultdict(dict, {p: s for p, s in optimizer.state.items() if p not in new})
            for p in parameters:
                p.grad = torch.zeros_like(p) if p in new else None
            if _is_pytorchs(optimizer):
                _initialise_groups(optimizer)
            else:
                _take_a_trial_step(optimizer, list(new))
    finally:
        for p, gradient in zip(parameters, gradients, strict=True):
            p.grad = gradient
    return {p: states[p] for p in new if states.get(p)}


def first_state_is_exact(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether a step from `first_states` is the step from no state. ASGD and Rprop start from the learning rate of
    their first step, and SGD does not dampen its first gradient."""
    if not _is_pytorchs(optimizer) or isinstance(optimizer, optim.ASGD | optim.Rprop):
        return False
    return not (isinstance(optimizer, optim.SGD) and group["dampening"])


def _is_pytorchs(optimizer: Optimizer) -> bool:
    return type(optimizer).step.__module__.startswith("torch.optim.") and hasattr(optimizer, "_init_group")


def _initialise_groups(optimizer: Any) -> None:
    """`_init_group` takes a group, and lists that it fills for the step."""
    lists = len(inspect.signature(optimizer._init_group).parameters) - 1
    for group in optimizer.param_groups:
        optimizer._init_group(group, *([] for _ in range(lists)))
        if isinstance(optimizer, optim.SGD) and group["momentum"]:
            for p in group["params"]:
                if p.grad is not None:
                    optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)


def _take_a_trial_step(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    weights = [p.clone() for p in parameters]  # on the device, a clone copies nothing
    hooks: list[MutableMapping[int, Any]] = [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
    hooks += [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    needs_closure = closure is not None and closure.default is closure.empty
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([0], device_type="plait"))
        for registry in hooks:
            stack.enter_context(_restored(registry)).clear()
        for group in optimizer.param_groups:
            stack.enter_context(_restored(group))
            group.update(copy.deepcopy({key: value for key, value in group.items() if key != "params"}))
            if group.get("weight_decay"):
                group["weight_decay"] = 0.0  # it would reach the moments
        for p, weight in zip(parameters, weights, strict=True):
            stack.callback(p.copy_, weight)
        arguments: list[Any] = [lambda: torch.zeros(())] if needs_closure else []
        type(optimizer).step(optimizer, *arguments)  # a scheduler wraps the instance's, and would count it
    for state in (optimizer.state[p] for p in parameters):
        if "step" in state:
            state["step"] = state["step"] * 0


@contextlib.contextmanager
def _restored(mapping: MutableMapping[Any, Any]) -> Iterator[MutableMapping[Any, Any]]:
    before = dict(mapping)
    try:
        yield mapping
    finally:
        mapping.clear()
        mapping.update(before)
