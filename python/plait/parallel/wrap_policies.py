"""Policies that choose the submodules for `SpmdFullyShardedDataParallel` to wrap.

A policy is called as `policy(module, recurse, unwrapped_params)`. With `recurse` it says whether to look inside
the module, and without it whether to wrap it. Bind the other arguments with `functools.partial`.
"""

from collections.abc import Iterable

from torch import nn


def transformer_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, transformer_layer_cls: Iterable[type[nn.Module]]
) -> bool:
    """Wraps every instance of the given classes."""
    return recurse or isinstance(module, tuple(transformer_layer_cls))


def size_based_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    min_num_params: int = 100_000_000,
    force_leaf_modules: Iterable[type[nn.Module]] | None = None,
    exclude_wrap_modules: Iterable[type[nn.Module]] | None = None,
) -> bool:
    """Wraps a module that has at least `min_num_params` elements of parameters outside its wrapped children.

    It does not look inside `force_leaf_modules` (by default MultiheadAttention), and does not wrap
    `exclude_wrap_modules` themselves.
    """
    if recurse:
        skipped = (nn.MultiheadAttention,) if force_leaf_modules is None else force_leaf_modules
    else:
        skipped = exclude_wrap_modules or ()
    return unwrapped_params >= min_num_params and not isinstance(module, tuple(skipped))
