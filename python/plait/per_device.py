"""Code that sees shards, and the collectives between them.

`groups` is a list of lists of device ids, a mesh axis name, or a tuple of names; None means all the devices.
`pin_layout` is accepted for programs written for PyTorch/XLA, and has no effect.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, overload

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from plait import _C, _arguments, runtime
from plait._arguments import Axis, PartitionSpec
from plait._nested import map_tensors, tensors_in
from plait.mesh import Mesh, get_global_mesh, given_or_global
from plait.sharding import checked

Groups: TypeAlias = Sequence[Sequence[int]] | str | Sequence[str] | None


class _Region(TorchFunctionMode):
    """The body of a `shard_map`. A whole tensor that it uses without being given it, such as a module's weight,
    is a replicated input too, so that its gradient is summed."""

    current = threading.local()
    # Axis names outside a body, as after `enable_manual_sharding` or in a backward pass, are this mesh's.
    latest_mesh: Mesh | None = None

    def __init__(self, mesh: Mesh) -> None:
        super().__init__()
        self.mesh = mesh
        self._own: Any = WeakIdKeyDictionary()

    def per_device(self, t: Tensor) -> Tensor:
        if t.device.type != "plait" or _C.is_per_device(t):
            return t
        return _C.to_per_device(t, self.mesh._engine, [[]] * t.dim(), "shard_map")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = list(tensors_in((args, kwargs)))
        if torch.is_grad_enabled() and func is not torch.autograd.grad:
            # A leaf that the body has made is each device's own, so its gradient is not summed.
            for t in given:
                if t.requires_grad and self._own.pop(t, False) and t.is_leaf:
                    t.data = self.per_device(t.detach())
            if any(map(_C.is_per_device, given)):
                args, kwargs = map_tensors(lambda t: self.per_device(t) if t.requires_grad else t, (args, kwargs))
        results = func(*args, **(kwargs or {}))
        if isinstance(results, Tensor) and not any(t.requires_grad or t is results for t in given):
            self._own[results] = True
        return results


def _uncompiled() -> Any:
    """Dynamo's stand-ins cannot be per-device. Importing it takes seconds, and nothing is compiled without it."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def _region() -> _Region | None:
    return getattr(_Region.current, "region", None)


def _mesh(caller: str) -> Mesh:
    region = _region()
    return given_or_global(region.mesh if region else _Region.latest_mesh or get_global_mesh(), caller)


def shard_map(
    fn: Callable[..., Any],
    mesh: Mesh,
    in_specs: Sequence[PartitionSpec | None],
    out_specs: PartitionSpec | list[PartitionSpec | None],
) -> Callable[..., Any]:
    """Gives a function of whole tensors in which `fn` sees each device's shards.

    `in_specs` has one spec an argument, with None for one that is replicated or is no tensor. `out_specs` is one
    spec, or a list of them for several results. Splits must be even. The gradient of an input is summed over the
    axes that its spec omits. A result that may vary along an axis that its spec omits is refused. Random numbers
    differ between shards, and are the same for replicas.
    """
    _arguments.instance(mesh, Mesh, "shard_map: mesh")
    if not callable(fn):
        raise TypeError(f"shard_map: fn must be callable, but got {type(fn).__name__}.")
    if not isinstance(in_specs, tuple | list):
        raise TypeError(f"shard_map: in_specs must be a list with one spec an argument, but got {in_specs!r}.")
    several = isinstance(out_specs, list)
    for given in (*in_specs, *(out_specs if several else [out_specs])):
        if given is not None:
            spec = _arguments.spec(given, "shard_map")
            mesh._engine.sharding(spec, [1] * len(spec), "shard_map")

    def convert(
        direction: Callable[..., Tensor], values: Sequence[Any], specs: Sequence[Any], what: str
    ) -> list[Any]:
        if len(values) != len(specs):
            raise ValueError(
                f"shard_map: got {len(values)} {what}, but {len(specs)} specs for them. Give one for each."
            )

        def one(spec: Any, t: Tensor) -> Tensor:
            return direction(
                *checked(t, mesh, [None] * t.dim() if spec is None else spec, "shard_map"), "shard_map"
            )

        return [map_tensors(functools.partial(one, spec), value) for value, spec in zip(values, specs, strict=True)]

    def join(t: Tensor, engine: _C.Mesh, spec: Any, caller: str) -> Tensor:
        return _C.from_per_device(t, engine, spec, None, caller)

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(mapped)(*args, **kwargs)
        shards = convert(_C.to_per_device, args, in_specs, "arguments")
        outer, _Region.latest_mesh = _region(), mesh
        try:
            with _uncompiled(), _Region(mesh) as _Region.current.region:
                results = _C.call_per_device(lambda: fn(*shards, **kwargs), list(tensors_in(shards)))
        finally:
            _Region.current.region = outer
        if not several:
            return convert(join, [results], [out_specs], "results")[0]
        if not isinstance(results, tuple | list):
            return convert(join, [results], out_specs, "results")[0]
        return tuple(convert(join, results, out_specs, "results"))

    return mapped


def enable_manual_sharding(t: Tensor, partition_spec: PartitionSpec, *, mesh: Mesh | None = None) -> Tensor:
    """Gives each device's shard of `t` as a per-device tensor, as `shard_map` does for an argument."""
    caller = "enable_manual_sharding"
    _Region.latest_mesh = given_or_global(mesh, caller)
    return _C.to_per_device(*checked(t, _Region.latest_mesh, partition_spec, caller), caller)


def disable_manual_sharding(
    t: Tensor, partition_spec: PartitionSpec, full_shape: Sequence[int], *, mesh: Mesh | None = None
) -> Tensor:
    """Gives the whole tensor whose shards `t` holds, as `shard_map` does for a result."""
    caller = "disable_manual_sharding"
    shape = _arguments.integers(full_shape, f"{caller}: full_shape")
    return _C.from_per_device(*checked(t, given_or_global(mesh, caller), partition_spec, caller), shape, caller)


def _groups(groups: Any, caller: str) -> list[list[int]]:
    count = runtime.global_runtime_device_count()
    if not isinstance(groups, str | tuple | list | None):
        raise TypeError(f"{caller}: groups must be lists of device ids, or axis names, but got {groups!r}.")
    if not groups:
        return [list(range(count))]
    if isinstance(groups, str) or isinstance(groups[0], str):
        return _mesh(caller)._engine.groups(_arguments.axes(groups, f"{caller}: groups"), count, caller)
    return [_arguments.integers(group, f"{caller}: a group") for group in groups]


def _collective(caller: str, run: Callable[[Tensor], Tensor], value: Any, output: Any = None) -> Any:
    """Applies `run` to a tensor or to each of a list, and fills `output` if there is one."""
    several = isinstance(value, tuple | list)
    values = [_arguments.instance(t, Tensor, f"{caller}: each input") for t in (value if several else [value])]
    region = _region()
    results = [run(region.per_device(t) if region else t) for t in values]
    if output is None:
        return results if several else results[0]
    targets = output if isinstance(output, tuple | list) else [output]
    if isinstance(output, tuple | list) != several or len(targets) != len(results):
        raise ValueError(f"{caller}: output must be {f'a list of {len(results)}' if several else 'a tensor'}.")
    for target, result in zip(targets, results, strict=True):
        _arguments.instance(target, Tensor, f"{caller}: output")
        if (target.shape, target.dtype, target.device) != (result.shape, result.dtype, result.device):
            raise ValueError(
                f"{caller}: output must be {result.dtype} of shape {list(result.shape)} on {result.device}, but is "
                f"{target.dtype} of shape {list(target.shape)} on {target.device}."
            )
    for target, result in zip(targets, results, strict=True):
        target.copy_(result)
    return output


@overload
def all_gather(
    value: Tensor, dim: int = 0, groups: Groups = None, output: Tensor | None = None, pin_layout: bool = True
) -> Tensor: ...
@overload
def all_gather(
    value: Sequence[Tensor],
    dim: int = 0,
    groups: Groups = None,
    output: Sequence[Tensor] | None = None,
    pin_layout: bool = True,
) -> list[Tensor]: ...
def all_gather(value: Any, dim: int = 0, groups: Groups = None, output: Any = None, pin_layout: bool = True) -> Any:
    """Joins the group's tensors along `dim`, in the group's order. Fills and returns `output` if given."""
    arguments = _arguments.integer(dim, "all_gather: dim"), _groups(groups, "all_gather")
    return _collective("all_gather", lambda t: _C.all_gather(t, *arguments), value, output)


@overload
def all_reduce(
    reduce_type: str, inputs: Tensor, scale: float = 1.0, groups: Groups = None, pin_layout: bool = True
) -> Tensor: ...
@overload
def all_reduce(
    reduce_type: str, inputs: Sequence[Tensor], scale: float = 1.0, groups: Groups = None, pin_layout: bool = True
) -> Sequence[Tensor]: ...
def all_reduce(
    reduce_type: str, inputs: Any, scale: float = 1.0, groups: Groups = None, pin_layout: bool = True
) -> Any:
    """Reduces over the group by "sum", "mul", "min", "max", "and" or "or", and multiplies by `scale`.

    A tensor gives a new one. A list is reduced in place, and returned.
    """
    _arguments.instance(reduce_type, str, "all_reduce: reduce_type")
    arguments = float(scale), _groups(groups, "all_reduce")
    output = inputs if isinstance(inputs, tuple | list) else None
    return _collective("all_reduce", lambda t: _C.all_reduce(reduce_type, t, *arguments), inputs, output)


def reduce_scatter(
    reduce_type: str,
    input: Tensor | Sequence[Tensor],
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Tensor | Sequence[Tensor] | None = None,
    pin_layout: bool = True,
) -> Any:
    """Reduces as `all_reduce` does, and gives each member its part along `scatter_dim`, for a tensor or a list.

    `shard_count` is the size of a group. Fills and returns `output` if it is given.
    """
    caller = "reduce_scatter"
    _arguments.instance(reduce_type, str, f"{caller}: reduce_type")
    dim = _arguments.integer(scatter_dim, f"{caller}: scatter_dim")
    arguments = (
        float(scale),
        dim,
        _arguments.integer(shard_count, f"{caller}: shard_count"),
        _groups(groups, caller),
    )
    return _collective(caller, lambda t: _C.reduce_scatter(reduce_type, t, *arguments), input, output)


def all_to_all(
    value: Tensor | Sequence[Tensor],
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    """Sends part i along `split_dimension` to member i, and joins what arrives along `concat_dimension`.

    `split_count` is the size of a group.
    """
    caller = "all_to_all"
    split, concat, count = _arguments.integers(
        (split_dimension, concat_dimension, split_count), f"{caller}: the dimensions and split_count"
    )
    members = _groups(groups, caller)
    return _collective(caller, lambda t: _C.all_to_all(t, split, concat, count, members), value)


def collective_permute(value: Tensor | Sequence[Tensor], pairs: Sequence[Sequence[int]]) -> Any:
    """Sends the tensor along each (source, target) pair of device ids. A device that is no target gets zeros."""
    caller = "collective_permute"
    routes = [_arguments.integers(pair, f"{caller}: a pair") for pair in pairs]
    if any(len(route) != 2 for route in routes):
        raise ValueError(f"{caller}: each pair is (source, target), but got {pairs!r}.")
    return _collective(caller, lambda t: _C.collective_permute(t, routes), value)


def axis_index(axis: Axis | Sequence[Axis]) -> Tensor:
    """Each device's index along an axis, or along several taken as one, as a per-device int64 scalar."""
    return _C.axis_index(_mesh("axis_index")._engine, _arguments.axes(axis, "axis_index: axis"))
