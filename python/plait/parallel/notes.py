"""What a module remembers of how it was sharded, so that it can be sharded again or changed."""

import abc
import dataclasses
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor, nn

from plait import _C
from plait._arguments import Axis
from plait.mesh import Mesh

_ATTRIBUTE = "_plait_notes"


@dataclass(frozen=True)
class Annotation:
    """A parameter's spec, if it has one; the axes to add to the spec, as FSDP does; and its pipeline stage."""

    mesh: Mesh
    spec: Sequence[Sequence[Axis]] | None
    fsdp_axes: Sequence[Axis]
    stage: int | None = None

    def fits(self, t: Tensor) -> bool:
        return self.spec is None or len(self.spec) == t.dim()

    def apply(self, t: Tensor) -> None:
        _C.shard_parameter(t, self.mesh._engine, self.spec or [[]] * t.dim(), self.fsdp_axes, self.stage)


@dataclass(frozen=True)
class Rule(abc.ABC):
    """One call of `parallelize`, or one wrapper. It holds no module, so it serves a changed or copied model too."""

    mesh: Mesh
    #: Tells the hooks of this call from those of others.
    key: str = field(default_factory=lambda: uuid.uuid4().hex, compare=False, kw_only=True)
    #: The distinct annotations that it has given. A clone of a parameter has one of them, and no record yet.
    given: list[Annotation] = field(default_factory=list, compare=False, kw_only=True)

    @abc.abstractmethod
    def defaults(self, model: nn.Module) -> Mapping[nn.Module, Annotation | None]:
        """By module, the annotation of a parameter that no plan names. None leaves it to propagation."""

    @abc.abstractmethod
    def replaces(self, earlier: "Rule", is_inside: bool) -> bool:
        """`is_inside` says that the earlier rule was for a submodule of this one's model."""

    def annotations(self, model: nn.Module) -> dict[Tensor, Annotation | None]:
        """A tied weight goes with the module that declares it first."""
        defaults = self.defaults(model)
        return {p: defaults[module] for module in reversed(list(defaults)) for p in module.parameters(False)}

    def add_hints(self, model: nn.Module, staying: set[str]) -> None:  # noqa: B027
        """Hooks the model's inputs and layers, in place of the hooks of the rules whose keys are not given."""

    def renew_hints(self, model: nn.Module) -> None:  # noqa: B027
        """Hooks the model's present layers."""


@dataclass(frozen=True)
class Record:
    """What a rule gave to a parameter."""

    rule: Rule
    annotation: Annotation | None
    #: The parameter was added later, and has its module's default until the rule has seen the whole model.
    is_provisional: bool = False


@dataclass(frozen=True)
class Notes:
    #: The rules for which this module is the model.
    rules: tuple[Rule, ...] = ()
    #: What tells whether the model's parameters have changed since those rules saw them.
    fingerprint: object = None
    #: For the module's own parameters, by name. An annotation without a record is the user's.
    records: Mapping[str, Record] = field(default_factory=dict)
    #: For a parameter that is added.
    default: Record | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a deep copy of a tensor has its annotation

    def __reduce__(self) -> tuple[Any, ...]:
        return Notes, ()  # a pickled one has none


_BLANK = Notes()


def notes_of(module: nn.Module) -> Notes:
    notes: Notes = vars(module).get(_ATTRIBUTE, _BLANK)
    return notes


def note(module: nn.Module, **changes: Any) -> None:
    vars(module)[_ATTRIBUTE] = dataclasses.replace(notes_of(module), **changes)


def set_record(module: nn.Module, name: str, record: Record | None) -> None:
    if record is not None and record.annotation is not None and record.annotation not in record.rule.given:
        record.rule.given.append(record.annotation)
    others = {key: value for key, value in notes_of(module).records.items() if key != name}
    note(module, records=others if record is None else others | {name: record})
