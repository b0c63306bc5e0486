"""The backend for `torch.compile(model, backend="plait")`."""

from collections.abc import Callable
from typing import Any

import torch

from plait._nested import tensors_in


def uses_the_device(graph: torch.fx.GraphModule) -> bool:
    values = [node.meta.get("example_value") for node in graph.graph.nodes]
    return any(tensor.device.type == "plait" for tensor in tensors_in(values))


def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Records the graph's ops as any others. plait compiles the whole step when it is cut."""
    return graph.forward
