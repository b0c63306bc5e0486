"""Initialises a weight that is computed from other tensors, as under `weight_norm` or `spectral_norm`.

A constructor resets the plain weight, and the reparametrisation then derives its own tensors from it. Calling
`reset_parameters` later writes only to a temporary, and PyTorch has no call that derives those tensors again.
Removing the reparametrisation and adding it back would replace the parameters and lose its options.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import _Orthogonal, _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

_POWER_ITERATIONS = 15  # as in _SpectralNorm's constructor


@contextlib.contextmanager
def plain_weights(module: nn.Module) -> Iterator[None]:
    """Within it the module's own weights are plain tensors. Afterwards they are reparametrised from those."""
    with contextlib.ExitStack() as stack:
        for hook in list(module._forward_pre_hooks.values()):
            if isinstance(hook, WeightNorm):
                stack.enter_context(_without_weight_norm(module, hook))
            elif isinstance(hook, SpectralNorm):
                stack.enter_context(_without_spectral_norm(module, hook))
        if parametrize.is_parametrized(module):
            for name, chain in module.get_submodule("parametrizations").named_children():
                stack.enter_context(_without_parametrizations(module, name, chain))
        yield


@contextlib.contextmanager
def _without_weight_norm(module: nn.Module, hook: WeightNorm) -> Iterator[None]:
    direction = getattr(module, f"{hook.name}_v")
    setattr(module, hook.name, direction.detach())
    yield
    direction.copy_(getattr(module, hook.name))
    getattr(module, f"{hook.name}_g").copy_(torch.norm_except_dim(direction, 2, hook.dim))
    setattr(module, hook.name, hook.compute_weight(module))


@contextlib.contextmanager
def _without_spectral_norm(module: nn.Module, hook: SpectralNorm) -> Iterator[None]:
    original = getattr(module, f"{hook.name}_orig")
    setattr(module, hook.name, original.detach())
    yield
    original.copy_(getattr(module, hook.name))
    _draw_unit_vectors([getattr(module, f"{hook.name}_{vector}") for vector in "uv"], hook.eps)


@contextlib.contextmanager
def _without_parametrizations(module: nn.Module, name: str, chain: Any) -> Iterator[None]:
    names = ["original"] if chain.is_tensor else [f"original{index}" for index in range(chain.ntensors)]
    originals = [getattr(chain, each) for each in names]
    # Only an inverse can change the shape. `orthogonal` keeps it, and cannot run until its inverse has run.
    keeps_shape = isinstance(chain[0], _Orthogonal) or not hasattr(chain[0], "right_inverse")
    like = originals[0] if keeps_shape else chain()
    # An original serves if it can. It is sharded, and a reset that goes through `parameters()` writes to it too.
    same_shape = [t for t in originals if t.shape == like.shape]
    plain = same_shape[-1].detach() if same_shape else torch.empty_like(like)
    with mock.patch.object(type(module), name, plain):  # the weight is a property of a class made for the module
        yield
    values = plain
    if hasattr(chain[0], "right_inverse"):  # later members of a chain leave the originals as they are
        with contextlib.suppress(NotImplementedError):
            values = chain[0].right_inverse(plain)
    for original, value in zip(originals, [values] if chain.is_tensor else values, strict=True):
        original.copy_(value.clone())
    inputs = originals
    for index, member in enumerate(chain):
        if isinstance(member, _SpectralNorm) and inputs[0].dim() > 1:
            _draw_unit_vectors([member._u, member._v], member.eps)
            member._power_method(member._reshape_weight_to_matrix(inputs[0]), _POWER_ITERATIONS)
        if index + 1 < len(chain):
            inputs = [member(*inputs)]


def _draw_unit_vectors(vectors: list[Any], eps: float) -> None:
    for vector in vectors:
        vector.copy_(nn.functional.normalize(vector.normal_(), dim=0, eps=eps))
