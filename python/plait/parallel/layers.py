"""Finds a model's layers, shares them out among a pipeline's stages, and hints what passes between them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from plait._nested import tensors_in
from plait.integrations.markers import Role
from plait.parallel.hints import Hint, HintingHook, activations_in


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _layers_in(module: nn.Module) -> Iterator[nn.Module]:
    children = [child for child in module.children() if _has_parameters(child)]
    is_list = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    for child in children:
        if is_list and type(child).forward is not nn.Module.forward:
            yield child
        else:
            yield from _layers_in(child)


def find_layers(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules, or if there are none, the model's children."""
    return list(dict.fromkeys(_layers_in(model))) or [child for child in model.children() if _has_parameters(child)]


def holds_experts(parameter_name: str) -> bool:
    """transformers keeps a layer's experts as one parameter, whose first dimension numbers them."""
    return "experts" in parameter_name.split(".")[-2:-1]


def stage_numbers(sizes: list[int], stages: int) -> list[int]:
    """By layer. The stages get about equal shares of the layers' sizes, and at least one layer each."""
    numbers, total = [0], max(sum(sizes), 1)
    for index, before in enumerate(itertools.accumulate(sizes[:-1]), start=1):
        wanted = max(before * stages // total, stages - (len(sizes) - index))
        numbers.append(min(wanted, numbers[-1] + 1, stages - 1))
    return numbers


def stages_of_layers(layers: list[nn.Module], count: int) -> dict[nn.Module, int]:
    if not layers:
        return {}
    sizes = [sum(parameter.numel() for parameter in layer.parameters()) for layer in layers]
    return dict(zip(layers, stage_numbers(sizes, min(count, len(layers))), strict=True))


def stages_of_modules(model: nn.Module, layers: dict[nn.Module, int]) -> dict[nn.Module, int]:
    """What is outside the layers goes with the layer that is declared before it."""
    stages: dict[nn.Module, int] = {}
    stage = 0
    for module in model.modules():
        stages[module] = stage = layers.get(module, stage)
    return stages


@dataclass
class LayerHints(HintingHook):
    # For the first tensor, which is taken to be the hidden state, and for the others that have gradients.
    hidden: Hint
    others: Hint

    def _apply(self, nested: Any, role: Role) -> None:
        first = next(tensors_in(nested), None)
        for t in activations_in(nested):
            if not t.is_floating_point():
                continue
            if t is first and t.dim() == 3:
                self.hidden.mark([t], role)
            elif self.others.stage is not None and (t is first or t.requires_grad):
                self.others.mark([t], role)

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._apply((args, kwargs), "arguments")

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        self._apply(output, "results")


def hint_layers(layers: list[nn.Module], hidden: Hint, rule_key: str) -> None:
    hints = LayerHints(rule_key, hidden, Hint(hidden.mesh, [], hidden.stage))
    for layer in layers:
        layer.register_forward_pre_hook(hints.before, with_kwargs=True)
        layer.register_forward_hook(hints.after)
