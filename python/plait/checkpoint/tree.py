"""A state dict as JSON, with its tensors set aside.

Strings, integers, booleans, None and finite floats stand as themselves. Anything else is a list that starts with
its kind, such as ["tuple", 0.9, 0.999] or ["tensor", 3].
"""

import base64
import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from plait._nested import Nesting
from plait.checkpoint.priming import is_placeholder

_SEQUENCES: dict[str, type] = {"tuple": tuple, "list": list, "set": set}


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def encode(state: Any, add_tensor: Callable[[str, torch.Tensor], int]) -> Any:
    return _encode(state, add_tensor, "", Nesting("CheckpointManager: the state"), 0)


def _encode(
    value: Any, add_tensor: Callable[[str, torch.Tensor], int], path: str, nesting: Nesting, depth: int
) -> Any:
    def inside(key: object, item: Any) -> Any:
        return _encode(item, add_tensor, _join(path, key), nesting, depth + 1)

    if isinstance(value, torch.Tensor):
        return ["tensor", add_tensor(path, value)]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return ["array", add_tensor(path, torch.from_numpy(value.copy()))]
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return ["float", str(value)]
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, torch.dtype):
        return ["dtype", str(value).removeprefix("torch.")]
    nesting.enter(depth)
    if isinstance(value, Mapping):
        kind = "counter" if isinstance(value, Counter) else "dict"
        # What priming made is no state yet, and would pass for some once it was restored.
        pairs = [(key, item) for key, item in value.items() if not is_placeholder(item)]
        return [kind, *([inside(key, key), inside(key, item)] for key, item in pairs)]
    for kind, sequence in _SEQUENCES.items():
        if isinstance(value, sequence):
            items: Any = value
            return [kind, *(inside(index, item) for index, item in enumerate(items))]
    if _is_stateful(value):
        return _encode(value.state_dict(), add_tensor, path, nesting, depth + 1)
    raise TypeError(
        f"{path!r} is a {type(value).__name__}, which a checkpoint cannot hold without pickle. Use tensors, "
        "numbers, strings, lists and dicts."
    )


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype.")
    return dtype


class Restorer:
    """Matches a saved tree with a state dict, and collects the changes without making any."""

    def __init__(
        self, read: Callable[[int], torch.Tensor], stage: Callable[[int, str, torch.Tensor], None]
    ) -> None:
        self._read, self._stage = read, stage
        self.changes: list[Callable[[], object]] = []
        self._optimizer_states: set[str] = set()

    def decode(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, *items = node
        if kind in ("tensor", "array"):
            return self._read(items[0]) if kind == "tensor" else self._read(items[0]).numpy()
        if kind in ("dict", "counter"):
            pairs = {self.decode(key): self.decode(item) for key, item in items}
            return pairs if kind == "dict" else Counter(pairs)
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](self.decode(item) for item in items)
        leaves: dict[str, Callable[[str], Any]] = {"float": float, "bytes": base64.b64decode, "dtype": dtype_named}
        return leaves[kind](items[0])

    def match(self, target: Any, node: Any, path: str = "") -> Any:
        """Gives what should stand in the place of `target`, which is itself if it can be changed in place."""
        kind = node[0] if isinstance(node, list) else None
        if isinstance(target, torch.Tensor):
            if kind != "tensor":
                raise ValueError(f"{path!r} is a tensor, but in the checkpoint it is not.")
            self._stage(node[1], path, target)
        elif _is_stateful(target):
            state = target.state_dict()
            self._check_loadable(target, state, node, path)
            state = self.match(state, node, path)
            self.changes.append(functools.partial(target.load_state_dict, state))
        elif isinstance(target, MutableMapping) and kind in ("dict", "counter"):
            self._match_mapping(target, self._entries(node), path)
        elif _has_tensors(target, Nesting(repr(path))):
            if not isinstance(target, list | tuple) or kind not in _SEQUENCES or len(node) - 1 != len(target):
                raise ValueError(f"{path!r} has another structure in the checkpoint.")
            items = [self.match(item, node[index + 1], _join(path, index)) for index, item in enumerate(target)]
            return items if isinstance(target, list) else tuple(items)
        else:
            return self.decode(node)
        return target

    def _entries(self, node: Any) -> dict[Any, Any]:
        is_mapping = isinstance(node, list) and node[0] in ("dict", "counter")
        return {self.decode(key): item for key, item in node[1:]} if is_mapping else {}

    def _check_loadable(self, owner: object, state: Any, node: Any, path: str) -> None:
        """What `load_state_dict` would refuse, by when the tensors would have been written."""
        saved = self._entries(node)
        if isinstance(owner, torch.nn.Module) and (extra := [key for key in saved if key not in state]):
            raise ValueError(f"the model has no place for the checkpoint's {_join(path, extra[0])!r}.")
        if isinstance(owner, torch.optim.Optimizer) and "param_groups" in saved:
            ours, theirs = (
                [len(group["params"]) for group in groups]
                for groups in (owner.param_groups, self.decode(saved["param_groups"]))
            )
            if ours != theirs:
                raise ValueError(f"{path!r} has groups of {ours} parameters, but was saved with {theirs}.")

    def _match_mapping(self, target: MutableMapping[Any, Any], saved: dict[Any, Any], path: str) -> None:
        # An optimizer has no state for a parameter that never had a gradient, but a primed one has.
        if "param_groups" in target:
            self._optimizer_states.add(_join(path, "state"))
        if path not in self._optimizer_states and (missing := [_join(path, k) for k in target if k not in saved]):
            raise ValueError(
                f"the checkpoint has no {missing[0]!r}"
                + (f" ({len(missing)} keys are missing)." if missing[1:] else ".")
            )
        # The caller chooses what to restore at the top. Further in, what is missing is filled in, as is the state
        # of an optimizer that has not made a step.
        for key in saved if path or not target else list(target):
            value = (
                self.match(target[key], saved[key], _join(path, key)) if key in target else self.decode(saved[key])
            )
            self.changes.append(functools.partial(target.__setitem__, key, value))
        self.changes += [functools.partial(target.pop, key) for key in target if key not in saved]


def _has_tensors(value: Any, nesting: Nesting, depth: int = 0) -> bool:
    if not isinstance(value, Mapping | list | tuple):
        return isinstance(value, torch.Tensor) or _is_stateful(value)
    nesting.enter(depth)
    items = value.values() if isinstance(value, Mapping) else value
    return any(_has_tensors(item, nesting, depth + 1) for item in items)
