"""What `explain` finds. Sizes are in bytes on one device, and a line reads `path:number`."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

#: For each dimension, the names of the axes that split it.
Spec = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Finding:
    """Something to put right."""

    kind: Literal["needless_annotation", "gathered_op"]
    line: str
    #: What a device receives for it in a step.
    bytes: int
    message: str


@dataclass(frozen=True)
class Collective:
    """One tensor's exchange between devices."""

    #: As `metrics` spells it.
    kind: str
    axes: tuple[str, ...]
    #: Received by the device that receives most.
    bytes: int
    #: The whole tensor's dtype and shape, and how it is split before and after.
    tensor: str
    source: Spec
    target: Spec
    module: str
    line: str
    #: The lines of the annotations that led to it.
    annotations: tuple[str, ...]


@dataclass(frozen=True)
class Parameter:
    """Where a parameter lives."""

    name: str
    shape: tuple[int, ...]
    spec: Spec
    #: XLA's form, which `visualize_sharding` takes.
    sharding: str
    #: Its stage of a pipeline.
    stage: int | None
    bytes: int
    #: The line of its annotation, or None if plait chose.
    annotation: str | None


@dataclass(frozen=True, slots=True)
class Event:
    """An op or a collective, with its estimated time in seconds."""

    name: str
    is_collective: bool
    module: str
    line: str
    #: 0 without a pipeline.
    stage: int
    start: float
    seconds: float
    #: On a device of the stage, while it runs.
    bytes_in_use: int
    #: What it reads and writes.
    bytes_moved: int


@dataclass(frozen=True, slots=True)
class Saving:
    """An op that runs again, a loop of tiles, or a tensor that waits on the host, so that less memory is needed."""

    kind: Literal["recomputed", "tiled", "offloaded"]
    op: str
    module: str
    line: str
    #: Of the tensor on one device.
    bytes: int
    #: The estimated cost.
    seconds: float
    #: 1 unless it is tiled.
    tiles: int


@dataclass(frozen=True)
class MeshLayout:
    """A mesh that the step uses."""

    axes: dict[str, int]
    #: In row-major order.
    device_ids: tuple[int, ...]


@dataclass(frozen=True, repr=False)
class Analysis:
    """The fields of a `Report`, which the terminal and the page show."""

    title: str
    #: The error that a real run would raise, if the step cannot fit. The figures are then the smallest plan's.
    refusal: str | None
    #: The worst first.
    findings: tuple[Finding, ...]
    devices: int
    meshes: tuple[MeshLayout, ...]
    #: Each of the device that has most, as in `metrics`.
    peak_bytes: int
    bytes_received: int
    #: The most pinned memory of the host that one device's offloaded tensors take.
    host_bytes: int
    #: The devices' time on `hardware`, by the cost model. It leaves out Python's.
    estimated_seconds: float
    hardware: str
    #: In the order of the program.
    collectives: tuple[Collective, ...]
    savings: tuple[Saving, ...]
    parameters: tuple[Parameter, ...]
    timeline: tuple[Event, ...]
    #: The runs of each op whose split operands are gathered for want of a rule.
    gathered_ops: Counter[str]

    @property
    def counts(self) -> Counter[str]:
        """The collectives by kind: what `metrics()["collectives"]` will count."""
        return Counter(collective.kind for collective in self.collectives)
