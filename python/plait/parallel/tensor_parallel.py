"""Chooses the weights to split over `tp`. A poor choice costs time, but cannot change the numbers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

# These project the same input, so none of them ends a pair.
_QUERY_KEY_OR_VALUE = re.compile(r"(to_|w_?)?(q|k|v|query|key|value)(_?(proj|lin|linear))?")


@dataclass(frozen=True)
class _Projection:
    name: str
    module: nn.Module
    inputs: int
    outputs: int


def _stores_inputs_first(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) or type(module).__name__ == "Conv1D"


def _imitates_linear(module: nn.Module) -> bool:
    """Some models have a class of their own in the form of `nn.Linear`. A wrapper of one has no weight itself."""
    weight = module._parameters.get("weight")
    sizes = getattr(module, "out_features", None), getattr(module, "in_features", None)
    return weight is not None and None not in sizes and weight.shape == sizes


def _split_dims(module: nn.Module, by_column: bool) -> Iterator[tuple[nn.Parameter, int]]:
    """By column splits a projection's outputs, and by row its inputs."""
    weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
    if isinstance(weight, nn.Parameter) and weight.dim() >= 2:
        yield weight, -1 if by_column == _stores_inputs_first(module) else -2
    if isinstance(bias, nn.Parameter) and by_column:
        yield bias, -1


def _from_styles(model: nn.Module, styles: dict[str, str]) -> Iterator[tuple[nn.Parameter, int]]:
    """Reads a Hugging Face plan, whose keys name modules or parameters."""
    for pattern, style in styles.items():
        if "colwise" not in style and "rowwise" not in style:
            continue
        for name, module in model.named_modules():
            if fnmatchcase(name, pattern):
                yield from _split_dims(module, "colwise" in style)
        for name, parameter in model.named_parameters():
            if fnmatchcase(name, pattern) and parameter.dim() >= 2:
                yield parameter, -2 if "colwise" in style else -1


def _ends_pair(columns: list[_Projection], last: _Projection) -> bool:
    if not columns or _QUERY_KEY_OR_VALUE.fullmatch(last.name.lower()):
        return False
    if last.inputs == columns[0].inputs and last.outputs != last.inputs:
        return False
    return any(column.outputs % last.inputs == 0 for column in columns) or last.outputs == columns[0].inputs


def _find_pairs(module: nn.Module, found: list[tuple[nn.Parameter, int]]) -> list[_Projection]:
    """Pairs projections of one input with the one after them, within the smallest module that has both. Gives
    those that are left for a larger module to pair."""
    projections = []
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            projections.append(_Projection(name, child, child.in_features, child.out_features))
        elif _imitates_linear(child):
            projections.append(_Projection(name, child, *reversed(child.get_parameter("weight").shape)))
        elif type(child).__name__ == "Conv1D":
            projections.append(_Projection(name, child, *child.get_parameter("weight").shape))
        elif not isinstance(child, nn.MultiheadAttention):
            projections += _find_pairs(child, found)
    columns: list[_Projection] = []
    paired: list[_Projection] = []
    for projection in projections:
        if _ends_pair(columns, projection):
            found += _split_dims(projection.module, by_column=False)
            paired, columns = columns, []
            found += [split for column in paired for split in _split_dims(column.module, by_column=True)]
        elif columns and projection.inputs != columns[0].inputs:
            columns = [projection]
        else:
            columns.append(projection)
    if (
        len(columns) == 1
        and paired
        and paired[0].inputs == columns[0].inputs != columns[0].outputs == paired[0].outputs
    ):
        found += _split_dims(columns.pop().module, by_column=True)  # a gate that is declared last
    return columns


def split_dims(model: nn.Module) -> dict[nn.Parameter, int]:
    """The dimension of each parameter to split, from the model's own plan or else from its projections."""
    found: list[tuple[nn.Parameter, int]] = []
    planner = next((module for module in model.modules() if getattr(module, "_tp_plan", None)), None)
    if planner is not None:
        found += _from_styles(planner, planner._tp_plan)  # type: ignore[arg-type]
    # Some plans cover only the embedding and the head.
    if sum(parameter.dim() >= 2 for parameter in dict(found)) <= 2:
        _find_pairs(model, found)
    return dict(reversed(found))
