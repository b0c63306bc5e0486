"""Keeps a model sharded when its parameters are added, replaced or resized.

A parameter that is registered takes the annotation of the one that it replaces, or else its module's default. Only
the whole model shows what a plan would give it, so the rule is applied again before the next forward pass.
"""

import functools
import sys

import torch
from torch import Tensor, nn

from plait import _C
from plait.integrations import hugging_face
from plait.parallel import annotating, placing, uploading
from plait.parallel.notes import Record, Rule, note, notes_of, set_record
from plait.sharding import users_marks


def shard_and_follow(model: nn.Module, rule: Rule) -> None:
    _watch_all_modules()
    placing.place(model, lambda: annotating.impose(model, rule))
    _follow(model)


def shard_additions(model: nn.Module) -> None:
    """Shards new parameters now, and not at the next forward pass. The model may be a part of a sharded one."""
    annotating.annotate_again(model)
    _catch_up(model)


def shard_as_part_of(model: nn.Module, addition: nn.Module) -> None:
    """Shards a module that a wrapper keeps beside the model."""
    _on_new_module(model, "", addition)


def unwrap(model: nn.Module) -> None:
    """Gives a model the rule and the hints of the wrapper that it was sharded in, if it has none of its own."""
    notes = notes_of(model)
    if notes.default is not None and not notes.rules:
        note(model, rules=(notes.default.rule,))
        notes.default.rule.add_hints(model, {rule.key for each in model.modules() for rule in notes_of(each).rules})
        annotating.extend(model, notes.default.rule)
        _follow(model)
    _catch_up(model)


def _follow(model: nn.Module) -> None:
    for module in model.modules():
        uploading.load_onto_the_device(module)
        hooks = module._forward_pre_hooks
        for number in [number for number, hook in hooks.items() if hook is _before_forward]:
            del hooks[number]
        if notes_of(module).rules:
            module.register_forward_pre_hook(_before_forward, prepend=True)
            note(module, fingerprint=_fingerprint(module))


@functools.cache
def _watch_all_modules() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_on_new_parameter)
    nn.modules.module.register_module_module_registration_hook(_on_new_module)
    hugging_face.after_resizing(annotating.annotate_again)


def _on_new_parameter(module: nn.Module, name: str, parameter: Tensor) -> None:
    if not torch.compiler.is_compiling():
        _inherit(module, name, parameter, module)


def _on_new_module(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if torch.compiler.is_compiling() or child is None or notes_of(parent).default is None:
        return
    replaced = parent._modules.get(name)
    predecessors = {} if replaced is None else dict(replaced.named_modules())
    for path, module in child.named_modules():
        if notes_of(module).default is None:
            uploading.load_onto_the_device(module)
            predecessor = predecessors.get(path, replaced if replaced is not None else parent)
            note(module, default=notes_of(predecessor).default or notes_of(parent).default)
            for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                _inherit(module, key, parameter, predecessors.get(path))


def _inherit(module: nn.Module, name: str, parameter: Tensor, predecessor: nn.Module | None) -> None:
    """`predecessor` is the module that has the parameter which this one replaces, if there is any."""
    if (record := notes_of(module).default) is None:
        return
    old = None if predecessor is None else predecessor._parameters.get(name)
    if old is parameter and module is predecessor:
        return
    if predecessor is not None and old is not None and len(old.size()) == len(parameter.size()):
        record = notes_of(predecessor).records.get(name, record)
        if old in users_marks and not _C.is_annotated(parameter):
            users_marks.setdefault(parameter, users_marks[old])
    if _C.is_annotated(parameter):
        candidates = [record, *(Record(record.rule, annotation) for annotation in record.rule.given)]
        is_users = parameter in users_marks
        set_record(module, name, None if is_users else annotating.record_behind(parameter, candidates))
    else:
        set_record(module, name, record)
        annotating.annotate_as_recorded(parameter, [record])


def _before_forward(model: nn.Module, args: object) -> None:
    if not torch.compiler.is_compiling():
        # Dynamo may run this hook as it is, and still trace what it calls. Importing Dynamo takes seconds.
        (_catch_up_untraced if "torch._dynamo" in sys.modules else _catch_up)(model)


def _catch_up(model: nn.Module) -> None:
    if _fingerprint(model) in (None, notes_of(model).fingerprint):
        return
    roots = [module for module in model.modules() if notes_of(module).rules]
    for root in reversed(roots):
        for rule in notes_of(root).rules:
            annotating.extend(root, rule)
    for root in {model, *roots}:
        note(root, fingerprint=_fingerprint(root))


_catch_up_untraced = torch._disable_dynamo(_catch_up)


def _fingerprint(model: nn.Module) -> tuple[object, ...] | None:
    """None while other tensors stand in for parameters, as under `functional_call`. It runs in every step, and is
    several times as quick as `parameters()`."""
    facts = []
    modules, seen = [model], {model}
    for module in modules:
        for parameter in module._parameters.values():
            if isinstance(parameter, nn.Parameter):
                facts.append((id(parameter), type(parameter), parameter.is_cpu, _C.is_annotated(parameter)))
            elif parameter is not None:
                return None
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
    return tuple(facts)
