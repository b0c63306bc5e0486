"""Gives an optimizer its state before its first step, so that a checkpoint has somewhere to go."""

import torch

from plait import _arguments, _automatic, runtime


@torch.no_grad()
def prime_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Creates the optimizer's state, sharded like the parameters, with zero moments and a step count of 0.

    It changes no weight, gradient or existing state.
    """
    _arguments.instance(optimizer, torch.optim.Optimizer, "prime_optimizer: optimizer")
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    new = {p for p in parameters if p.requires_grad and not optimizer.state.get(p)}
    gradients = [p.grad for p in parameters]
    weights = {p: p.clone() for p in parameters if p in new}  # on the device, a clone copies nothing
    decays = [group.get("weight_decay") for group in optimizer.param_groups]
    try:
        for p in parameters:
            p.grad = torch.zeros_like(p) if p in new else None
        for group in optimizer.param_groups:
            if group.get("weight_decay"):
                group["weight_decay"] = 0.0  # it would reach the moments
        type(optimizer).step(optimizer)  # a scheduler wraps the instance's, and would count it
    finally:
        for group, decay in zip(optimizer.param_groups, decays, strict=True):
            if decay:
                group["weight_decay"] = decay
        for p, gradient in zip(parameters, gradients, strict=True):
            p.grad = gradient
        for p, weight in weights.items():
            p.copy_(weight)
    for p in parameters:
        if p in new and isinstance(step := optimizer.state.get(p, {}).get("step"), torch.Tensor):
            step.zero_()
    runtime.sync()
    for state in (optimizer.state[p] for p in parameters if p in new and p in optimizer.state):
        state.update({key: _automatic.leave_open(t) for key, t in state.items() if isinstance(t, torch.Tensor)})
