"""Follows which elements of tensors have no value yet, while initialisers run.

An element gets a value when an op overwrites it with something that was computed from values alone. So reading or
scaling a tensor does not initialise it, and writing a part initialises that part. A number that
is read from elements without a value is NaN, so that it can be told when it is written back.
"""

import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from plait._nested import map_tensors, tensors_in

# These replace their first argument's elements without reading them.
_OVERWRITING = {
    *("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"),
    *("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_"),
}
# These replace some of them, unless they are told to accumulate or reduce.
_SCATTERING = {"index_copy_", "index_fill_", "index_put_", "masked_fill_", "masked_scatter_", "put_", "scatter_"}
_SCATTERED_VALUES = ("value", "values", "source", "src")
_EMPTY = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


class Unwritten(TorchDispatchMode):
    """Follows the ops within it. Afterwards, `t in unwritten` says whether any element of `t` has no value."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # By storage. None stands for all of it, and otherwise a flag for each element is set where it has no value.
        self._flags: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor | None] = weakref.WeakKeyDictionary()
        self._flags.update((t.untyped_storage(), None) for t in tensors)
        self._has_given_nan = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds

    def __contains__(self, t: Tensor) -> bool:
        if not _is_followed(t) or t.untyped_storage() not in self._flags:
            return False
        return self._flags[t.untyped_storage()] is None or bool(self._flags_of(t).any())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        name, schema = op.overloadpacket.__name__, op._schema
        if name in ("item", "_local_scalar_dense") and isinstance(result, float) and args[0] in self:
            self._has_given_nan = True
            return math.nan
        if name in _EMPTY:
            self._set(result, unwritten=True)
        elif not (
            op.is_view or torch.Tag.inplace_view in op.tags or name.startswith("new_") or name.endswith("_like")
        ):
            arguments = dict(zip((each.name for each in schema.arguments), args, strict=False)) | (kwargs or {})
            self._follow(op, name, arguments, result)
        return result

    def _follow(self, op: Any, name: str, arguments: dict[str, Any], result: Any) -> None:
        written = [each for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
        read = {key: value for key, value in arguments.items() if all(key != each.name for each in written)}
        reads_unwritten = any(t in self for t in tensors_in(read))
        if self._has_given_nan:
            reads_unwritten |= any(isinstance(value, float) and math.isnan(value) for value in read.values())
        if not written and reads_unwritten:
            for t in tensors_in(result):
                self._set(t, unwritten=True)
        for argument in written:
            for t in tensors_in(arguments.get(argument.name)):
                if reads_unwritten or argument.is_out or name in _OVERWRITING:
                    self._set(t, unwritten=reads_unwritten)
                elif t not in self:
                    continue
                elif name in _SCATTERING and not read.get("accumulate") and not read.get("reduce"):
                    self._scatter(op, t, read)
                elif torch.Tag.pointwise not in op.tags:  # any element may now depend on an unwritten one
                    self._set(t, unwritten=True)

    def _set(self, t: Tensor, unwritten: bool) -> None:
        if not _is_followed(t):
            return
        storage = t.untyped_storage()
        if t.nbytes == storage.nbytes() and 0 not in t.stride():
            self._flags[storage] = None
            if not unwritten:
                del self._flags[storage]
        elif unwritten or storage in self._flags:
            self._flags_of(t).fill_(unwritten)

    def _scatter(self, op: Any, t: Tensor, arguments: dict[str, Any]) -> None:
        """Clears the flags with the op that wrote the elements."""
        for key in arguments.keys() & _SCATTERED_VALUES:
            value = arguments[key]
            is_tensor = isinstance(value, Tensor)
            arguments[key] = torch.zeros(value.shape, dtype=torch.bool, device="cpu") if is_tensor else False
        op(self._flags_of(t), **map_tensors(Tensor.cpu, arguments))

    def _flags_of(self, t: Tensor) -> Tensor:
        """A view of the storage's flags with the tensor's shape."""
        storage = t.untyped_storage()
        flags, length = self._flags.get(storage), storage.nbytes() // t.element_size()
        if flags is None or len(flags) != length:  # the length differs under a view with another dtype
            unwritten = storage in self._flags and (flags is None or bool(flags.any()))
            flags = self._flags[storage] = torch.full((length,), unwritten, device="cpu")
        return flags.as_strided(t.shape, t.stride(), t.storage_offset())


def _is_followed(t: Tensor) -> bool:
    return t.layout == torch.strided and t.numel() > 0
