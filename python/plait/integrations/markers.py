"""Carries the hints of `parallelize` through `torch.compile`.

A hint leaves a marker in Dynamo's graph, which the backend turns into an op whose result takes the tensor's place.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

import torch
from torch import Tensor
from torch.fx import Graph, Node

from plait import _C
from plait._nested import tensors_in

Role = Literal["batch", "arguments", "results"]


class _Hint(Protocol):
    def mark(self, tensors: list[Tensor], role: Role) -> None: ...
    def applied_to(self, t: Tensor) -> Tensor: ...


_by_name: weakref.WeakValueDictionary[str, _Hint] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(hint: _Hint) -> str:
    """Gives the name by which markers refer to the hint. Dynamo would make a symbol of an integer that varies."""
    name = str(next(_numbers))
    _by_name[name] = hint
    return name


def take_leading_markers(graph: Graph) -> Callable[[Sequence[Any]], None]:
    """Removes the markers that come before all other ops, and gives a function that hints the graph's inputs as
    they say. A hook may be a graph of its own, and its hints must last beyond it."""
    places = {node: place for place, node in enumerate(graph.find_nodes(op="placeholder"))}
    others = [node for node in graph.nodes if node not in places]
    taken = []
    for marker in itertools.takewhile(_is_marker, others):
        tensors, name, role = marker.args
        taken.append((_by_name[name], [places[t] for t in tensors], role))
        graph.erase_node(marker)

    def mark(inputs: Sequence[Any]) -> None:
        for hint, chosen, role in taken:
            hint.mark([inputs[place] for place in chosen], role)

    return mark


def replace_markers(graph: Graph) -> None:
    for marker in list(filter(_is_marker, graph.nodes)):
        tensors, name, role = marker.args
        if role == "batch":  # a size of 1 is never symbolic
            shapes = [[size if isinstance(size, int) else 2 for size in _example(t).shape] for t in tensors]
            tensors = itertools.compress(tensors, _C.have_own_rows(shapes))
        for t in dict.fromkeys(tensors):
            if _can_be_replaced(t, marker):
                with graph.inserting_before(marker):
                    hinted = graph.call_function(torch.ops.plait.hint.default, (t, name))
                hinted.meta = dict(t.meta)
                # The caller keeps its own tensor.
                for user in [u for u in t.users if u > marker and (t.op, u.op) != ("placeholder", "output")]:
                    user.replace_input_with(t, hinted)
        graph.erase_node(marker)


def _is_marker(node: Any) -> bool:
    return node.target is torch.ops.plait.mark


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _can_be_replaced(t: Node, marker: Node) -> bool:
    """Not if it is written to, and that could be seen by way of the caller's tensor or of an earlier view."""
    if _example(t)._version == 0:
        return True
    storage = _example(t).untyped_storage()
    for node in itertools.takewhile(lambda node: node is not marker, marker.graph.nodes):
        shares = any(each.untyped_storage() is storage for each in tensors_in(_example(node)))
        if shares and (node.op == "placeholder" or (node is not t and any(user > marker for user in node.users))):
            return False
    return True


def _record(t: Tensor, name: str) -> Tensor:
    return _by_name[name].applied_to(t)


def _keep_name(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.name = inputs[1]


_library = torch.library.Library("plait", "DEF")
_library.define("mark(Tensor[] tensors, str name, str role) -> ()")
_library.impl("mark", lambda *_: None, "CompositeImplicitAutograd")
_library.define("hint(Tensor t, str name) -> Tensor")
_library.impl("hint", _record, "PrivateUse1")
_library.impl("hint", lambda t, name: torch.empty_like(t), "Meta")
torch.library.register_autograd(
    "plait::hint",
    lambda ctx, gradient: (torch.ops.plait.hint(gradient, ctx.name), None),
    setup_context=_keep_name,
    lib=_library,
)
