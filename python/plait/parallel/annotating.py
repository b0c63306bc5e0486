"""Gives a model's parameters the annotations that a rule asks for, in place of those of earlier rules."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor, nn

from plait import _C
from plait.parallel import moving
from plait.parallel.notes import Annotation, Record, Rule, note, notes_of, set_record
from plait.sharding import sharding_of, users_marks

_Places = list[tuple[nn.Module, str]]


def impose(model: nn.Module, rule: Rule) -> None:
    """The user's annotations stay, and so do those of the rules that this one does not replace."""
    staying: set[str] = set()
    for module in reversed(list(model.modules())):
        if rules := notes_of(module).rules:
            note(module, rules=tuple(each for each in rules if not rule.replaces(each, module is not model)))
        for each in notes_of(module).rules:
            staying.add(each.key)
            extend(module, each)

    def is_replaced(record: Record | None) -> bool:
        return record is None or (record.rule.key not in staying and rule.replaces(record.rule, False))

    wanted = rule.annotations(model)
    changes: dict[Tensor, Annotation | None] = {}
    for parameter, places in _places(model).items():
        annotation, records = wanted[parameter], _records(places)
        if _apply_mark(parameter):
            record = None
        elif not _C.is_annotated(parameter):
            record = Record(rule, annotation)
            if annotation is not None or any(is_replaced(each) and each.rule != rule for each in records):
                changes[parameter] = annotation
        elif (record := record_behind(parameter, records)) is not None and is_replaced(record):
            if annotation != record.annotation:
                changes[parameter] = annotation
            record = Record(rule, annotation)
        if record is not None:
            users_marks.pop(parameter, None)
        for module, name in places:
            set_record(module, name, record)
    for module, annotation in rule.defaults(model).items():
        if is_replaced(earlier := notes_of(module).default):
            if earlier is not None and earlier.rule != rule:
                changes |= dict.fromkeys(t for t in module.buffers(False) if not _C.is_annotated(t))
            note(module, default=Record(rule, annotation, is_provisional=True))
    moving.move(changes)
    note(model, rules=(*notes_of(model).rules, rule))
    rule.add_hints(model, staying)


def extend(model: nn.Module, rule: Rule) -> None:
    """Gives what has been added to a model since `impose` the annotations that it would have had then."""
    annotate_again(model)
    wanted = rule.annotations(model)
    changes: dict[Tensor, Annotation | None] = {}
    for parameter, places in _places(model).items():
        annotation, records = wanted[parameter], _records(places)
        if parameter in users_marks:
            continue
        if not _C.is_annotated(parameter):
            present = None
        elif (record := record_behind(parameter, records)) is None or record.rule.key != rule.key:
            continue
        elif (present := record.annotation) is not None and not record.is_provisional:
            # The layers may be shared out among the stages in another way now.
            annotation = dataclasses.replace(present, stage=None if annotation is None else annotation.stage)
        if annotation != present:
            changes[parameter] = annotation
        if annotation is not None or all(each.rule.key == rule.key for each in records):
            for module, name in places:
                set_record(module, name, Record(rule, annotation))
    for module, annotation in rule.defaults(model).items():
        if (earlier := notes_of(module).default) is None or earlier.rule.key == rule.key:
            note(module, default=Record(rule, annotation, is_provisional=True))
    moving.move(changes)
    rule.renew_hints(model)


def annotate_again(model: nn.Module) -> None:
    """A parameter loses its annotation when it gets data of another shape, or has been to the CPU."""
    for parameter, places in _places(model).items():
        annotate_as_recorded(parameter, _records(places))


def annotate_as_recorded(parameter: Tensor, records: Collection[Record]) -> None:
    if not _is_shardable(parameter) or _C.is_annotated(parameter):
        return
    if _apply_mark(parameter) or parameter in users_marks:
        return
    for record in records:
        if record.annotation is not None and record.annotation.fits(parameter):
            return record.annotation.apply(parameter)


def _is_shardable(t: Tensor) -> bool:
    return t.device.type == "plait" and not nn.parameter.is_lazy(t) and not _C.is_per_device(t)


def _places(model: nn.Module) -> dict[Tensor, _Places]:
    places: dict[Tensor, _Places] = defaultdict(list)
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and _is_shardable(parameter):
                places[parameter].append((module, name))
    return places


def _records(places: _Places) -> list[Record]:
    return [record for module, name in places if (record := notes_of(module).records.get(name)) is not None]


def _apply_mark(parameter: Tensor) -> bool:
    """Whether the user's `mark_sharding` holds for the parameter. If its annotation was lost, it is made again."""
    mark = users_marks.get(parameter)
    if mark is None:
        return False
    if not _C.is_annotated(parameter):
        mesh, spec = mark
        if len(spec) != parameter.dim():
            del users_marks[parameter]
            return False
        _C.mark_sharding(parameter, mesh, spec, True)
    return True


def record_behind(parameter: Tensor, records: list[Record]) -> Record | None:
    """The first that explains the parameter's annotation. If none does, the annotation is the user's."""
    for record in records:
        if record.annotation is not None and record.annotation.fits(parameter):
            probe = torch.empty_like(parameter)
            record.annotation.apply(probe)
            if sharding_of(probe) == sharding_of(parameter):
                return record
    return None
