"""The backend for `torch.compile(model, backend="plait")`.

AOTAutograd makes a forward and a backward graph of ATen ops. The engine records each once, and from then on
takes it as one op. What runs is still the whole step, optimizer included, compiled when it is flushed.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from plait import _C
from plait._nested import tensors_in
from plait.integrations.markers import replace_markers, take_leading_markers

_NUMBERS = (int, torch.SymInt)


def uses_the_device(graph: GraphModule) -> bool:
    values = [node.meta.get("example_value") for node in graph.graph.nodes]
    return any(tensor.device.type == "plait" for tensor in tensors_in(values))


def _is_repeatable(node: Node) -> bool:
    """Whether it does the same for the same shapes. The device's random numbers are drawn anew."""
    if node.op != "call_function" or node.target is operator.getitem or isinstance(node.meta.get("val"), _NUMBERS):
        return True
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace not in (
        "aten",
        "prims",
        "plait",
    ):
        return False
    if "attention_overrideable" in node.target.name():
        return False  # it hands its random state to backward by way of the host
    results = list(tensors_in(node.meta.get("val")))
    if torch.Tag.nondeterministic_seeded in node.target.tags:
        return all(result.device.type == "plait" for result in results)
    return bool(results) or "assert" in node.target.name()


def _compile(graph: GraphModule, inputs: Sequence[Any]) -> Callable[[list[Any]], Any]:
    compiled = _C.CompiledGraph(graph.forward) if all(map(_is_repeatable, graph.graph.nodes)) else None

    def run(arguments: list[Any]) -> Any:
        results = compiled.call(arguments) if compiled else None
        return graph.forward(*arguments) if results is None else results

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _partition(joint: GraphModule, inputs: Any, **options: Any) -> Any:
    """PyTorch can draw random numbers again for a checkpoint only on its own devices, so they are kept. It takes
    attention for random too."""
    for node in joint.graph.nodes:
        if "recompute" in node.meta and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            for result in (node, *(user for user in node.users if user.target is operator.getitem)):
                result.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return default_partition(joint, inputs, **options)


def backend(graph: GraphModule, inputs: Sequence[Any]) -> Any:
    mark_inputs = take_leading_markers(graph.graph)
    for module in graph.modules():
        if isinstance(module, GraphModule):
            replace_markers(module.graph)
            module.recompile()
    compiled = aot_autograd(fw_compiler=_compile, partition_fn=_partition)(graph, inputs)

    def run(*arguments: Any) -> Any:
        mark_inputs(arguments)
        return compiled(*arguments)

    return run
