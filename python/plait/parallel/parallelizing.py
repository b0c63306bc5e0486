"""One call for any mix of data, context, tensor, expert and pipeline parallelism."""

import dataclasses
import difflib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import Tensor, nn

from plait import _arguments, runtime
from plait._arguments import Axis, PartitionSpec
from plait.mesh import Mesh
from plait.parallel import batches, changes, fsdp, layers, tensor_parallel
from plait.parallel.hints import Hint, remove_hooks
from plait.parallel.notes import Annotation, Rule

_Model = TypeVar("_Model", bound=nn.Module)
_Spec = list[list[Axis]]
_Plan = dict[str, _Spec]

_REPLICATING = ("dp_replicate", "dp")
_SHARDING = ("dp_shard", "fsdp")
_KNOWN = (*_REPLICATING, *_SHARDING, "cp", "tp", "pp")


@dataclass(frozen=True)
class _Parallelism(Rule):
    #: Globs and their specs, in order. None stands for the default plan.
    plan: list[tuple[str, _Spec]] | None
    stage_count: int
    splits_norms: bool

    def _axes(self, *names: str) -> list[Axis]:
        return [name for name in self.mesh.axis_names or () if name in names]

    def _stages(self, model: nn.Module) -> dict[nn.Module, int]:
        return layers.stages_of_layers(layers.find_layers(model), self.stage_count) if self.stage_count > 1 else {}

    def defaults(self, model: nn.Module) -> dict[nn.Module, Annotation | None]:
        fsdp_axes = self._axes(*_SHARDING) + self._axes("cp")
        if self.stage_count == 1:
            return dict.fromkeys(model.modules(), Annotation(self.mesh, None, fsdp_axes) if fsdp_axes else None)
        stages = layers.stages_of_modules(model, self._stages(model))
        return {module: Annotation(self.mesh, None, fsdp_axes, stage) for module, stage in stages.items()}

    def annotations(self, model: nn.Module) -> dict[Tensor, Annotation | None]:
        annotations = super().annotations(model)
        specs = _default_plan(model, self.mesh) if self.plan is None else _matches(model, self.plan)
        # A tied weight has two names, and the first that the plan has wins.
        for name, parameter in reversed(list(model.named_parameters(remove_duplicate=False))):
            if name in specs and len(specs[name]) == parameter.dim():
                default = annotations[parameter] or Annotation(self.mesh, None, [])
                annotations[parameter] = dataclasses.replace(default, spec=specs[name])
        return annotations

    def replaces(self, earlier: Rule, is_inside: bool) -> bool:
        is_view = earlier.mesh.size() < runtime.global_runtime_device_count()
        return not (isinstance(earlier, _Parallelism) and is_inside and (earlier.mesh == self.mesh or is_view))

    def add_hints(self, model: nn.Module, staying: set[str]) -> None:
        remove_hooks(model, lambda hook: hook.rule_key not in staying)
        fsdp.stop_splitting_batches(model)
        if hint := self._batch_hint():
            batches.hint_root(model, hint, self.key)
        self.renew_hints(model)

    def _batch_hint(self) -> Hint | None:
        batch, sequence = self._axes(*_REPLICATING, *_SHARDING), self._axes("cp")
        return Hint(self.mesh, [batch, sequence]) if batch or sequence else None

    def renew_hints(self, model: nn.Module) -> None:
        if hint := self._batch_hint():
            batches.hint_parts(model, hint, self.key)
        if self.stage_count == 1 and not self.splits_norms:
            return
        remove_hooks(model, lambda hook: isinstance(hook, layers.LayerHints) and hook.rule_key == self.key)
        between = [self._axes(*_REPLICATING, *_SHARDING), [*self._axes("cp"), "tp"]] if self.splits_norms else []
        for stage, run in itertools.groupby(layers.find_layers(model), self._stages(model).get):
            layers.hint_layers(list(run), Hint(self.mesh, between, stage), self.key)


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
    `cp` are added to what the plan has split. Annotations from `mark_sharding` are kept.

    A second call replaces the first: the values stay, and gradients and optimizer state move with their parameters.
    Parameters that are later added, replaced or resized are sharded too.
    """
    _arguments.instance(model, nn.Module, "parallelize: model")
    _arguments.instance(mesh, Mesh, "parallelize: mesh")
    globs = None if plan is None else _read_plan(model, mesh, plan)
    specs = _default_plan(model, mesh) if globs is None else _matches(model, globs)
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
    stage_count = mesh["pp"].size() if "pp" in mesh and "pp" not in planned else 1
    if stage_count > 1 and (found := len(layers.find_layers(model))) < stage_count:
        raise ValueError(
            f"parallelize: pp is {stage_count}, but the model has only {found} layers. Each stage needs one. "
            "Layers are the members of a ModuleList or a Sequential."
        )
    splits_norms = sequence_parallel and "tp" in mesh and mesh["tp"].size() > 1
    changes.shard_and_follow(model, _Parallelism(mesh, globs, stage_count, splits_norms))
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


def _matches(model: nn.Module, globs: list[tuple[str, _Spec]]) -> _Plan:
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    return {name: spec for pattern, spec in reversed(globs) for name in names if fnmatchcase(name, pattern)}


def _read_plan(model: nn.Module, mesh: Mesh, plan: Mapping[str, PartitionSpec]) -> list[tuple[str, _Spec]]:
    """Checks the whole plan before anything is changed."""
    if not isinstance(plan, Mapping):
        raise TypeError(f"parallelize: plan must be a dict of globs and specs, but got {type(plan).__name__}.")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    globs = []
    for pattern, given in plan.items():
        _arguments.instance(pattern, str, "parallelize: each key of the plan")
        globs.append((pattern, _arguments.spec(given, f"parallelize: {pattern}")))
        if not any(fnmatchcase(name, pattern) for name in parameters):
            near = difflib.get_close_matches(pattern, parameters, n=1, cutoff=0)
            raise ValueError(f"parallelize: {pattern!r} matches no parameter. The nearest name is {near}.")
    for name, spec in _matches(model, globs).items():
        mesh._engine.sharding(spec, parameters[name].shape, f"parallelize: {name}")
    return globs
