"""One call for any mix of data, context, tensor, expert and pipeline parallelism."""

import difflib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from plait import _C, _arguments
from plait._arguments import Axis, PartitionSpec
from plait.mesh import Mesh
from plait.parallel import layers, placing, tensor_parallel
from plait.parallel.hints import Hint, activations_in

_Model = TypeVar("_Model", bound=nn.Module)
_Plan = dict[str, list[list[Axis]]]

_REPLICATING = ("dp_replicate", "dp")
_SHARDING = ("dp_shard", "fsdp")
_KNOWN = (*_REPLICATING, *_SHARDING, "cp", "tp", "pp")


@dataclass
class _ShardInputs:
    hint: Hint

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.hint.mark(activations_in((args, kwargs)), "batch")


def parallelize(
    model: _Model, mesh: Mesh, plan: Mapping[str, PartitionSpec] | None = None, *, sequence_parallel: bool = False
) -> _Model:
    """Moves a model to the device and shards it as the names of the mesh's axes say. Returns the model.

    `dp_replicate` (or `dp`) splits the batch. `dp_shard` (or `fsdp`) splits the batch and every parameter. `cp`
    splits the sequence and every parameter. `tp` splits projections by column and by row, and with
    `sequence_parallel` also the sequence between them, where the norms are. `ep` splits a mixture's experts.

    `pp` gives each of its slices a run of layers, of about equal size. Microbatches whose forward and backward
    passes follow each other, with no read or sync in between, then run in 1F1B order.

    `plan` maps globs of parameter names to specs, the first match winning. By default a Hugging Face model's own
    tensor-parallel plan is used, and without one, column and row pairs are derived from the model. `dp_shard` and
    `cp` are added to what the plan has split. Annotations that parameters already have are kept.
    """
    _arguments.instance(model, nn.Module, "parallelize: model")
    names = _arguments.instance(mesh, Mesh, "parallelize: mesh").axis_names or ()
    specs = _default_plan(model, mesh) if plan is None else _read_plan(model, mesh, plan)
    planned = {axis for spec in specs.values() for entry in spec for axis in entry}
    for index, (axis, size) in enumerate(mesh.shape().items()):
        if size == 1 or {axis, index} & planned:
            continue
        if axis == "ep":
            raise ValueError("parallelize: the mesh has an axis 'ep', but the model has no experts to split.")
        if axis not in _KNOWN:
            raise ValueError(
                f"parallelize: nothing would use axis {axis!r} of {mesh}. Name the axes dp_replicate, dp_shard (or "
                "fsdp), cp, tp, ep and pp, or use it in a plan."
            )
    batch: list[Axis] = [name for name in names if name in _REPLICATING + _SHARDING]
    sequence: list[Axis] = [name for name in names if name == "cp"]
    sharding = [name for name in names if name in _SHARDING] + sequence

    stage_count = mesh["pp"].size() if "pp" in mesh and "pp" not in planned else 1
    splits_norms = sequence_parallel and "tp" in mesh and mesh["tp"].size() > 1
    hinted = layers.find_layers(model) if stage_count > 1 or splits_norms else []
    layer_stages = layers.stages_of_layers(hinted, stage_count) if stage_count > 1 else {}

    def annotate() -> None:
        # Parameters that were on `meta` have been replaced by now.
        stages = layers.stages_of_parameters(model, layer_stages) if layer_stages else {}
        parameters = list(model.named_parameters(remove_duplicate=False))
        parameters.sort(key=lambda item: item[0] not in specs)  # a tied one has two names
        for name, parameter in parameters:
            if (name in specs or sharding or stages) and not _C.is_annotated(parameter):
                spec = specs.get(name, [[]] * parameter.dim())
                _C.shard_parameter(parameter, mesh._engine, spec, sharding, stages.get(parameter))

    placing.place(model, annotate)
    if batch or sequence:
        model.register_forward_pre_hook(_ShardInputs(Hint(mesh, [batch, sequence])), with_kwargs=True)
    between: list[list[Axis]] = [batch, [*sequence, "tp"]] if splits_norms else []
    for stage, run in itertools.groupby(hinted, layer_stages.get):
        layers.hint_layers(list(run), Hint(mesh, between, stage))
    return model


def _default_plan(model: nn.Module, mesh: Mesh) -> _Plan:
    dims = tensor_parallel.split_dims(model) if "tp" in mesh else {}
    plan: _Plan = {}
    for name, parameter in model.named_parameters():
        of_experts = "ep" in mesh and layers.holds_experts(name)
        if parameter in dims or of_experts:
            plan[name] = [["tp"] if d == dims.get(parameter) else [] for d in range(-parameter.dim(), 0)]
            plan[name][0][:0] = ["ep"] if of_experts else []
    return plan


def _read_plan(model: nn.Module, mesh: Mesh, plan: Mapping[str, PartitionSpec]) -> _Plan:
    """Checks the whole plan before anything is changed."""
    if not isinstance(plan, Mapping):
        raise TypeError(f"parallelize: plan must be a dict of globs and specs, but got {type(plan).__name__}.")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    specs: _Plan = {}
    for pattern, given in plan.items():
        _arguments.instance(pattern, str, "parallelize: each key of the plan")
        spec = _arguments.spec(given, f"parallelize: {pattern}")
        matches = [name for name in parameters if fnmatchcase(name, pattern)]
        if not matches:
            near = difflib.get_close_matches(pattern, parameters, n=1, cutoff=0)
            raise ValueError(f"parallelize: {pattern!r} matches no parameter. The nearest name is {near}.")
        for name in matches:
            if specs.setdefault(name, spec) is spec:
                mesh._engine.sharding(spec, parameters[name].shape, f"parallelize: {name}")
    return specs
