"""Plans a dry run's programs to fit a cluster, as a real run would, and estimates them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from plait import _C
from plait._hardware.description import Hardware, cluster_of


@dataclass(frozen=True)
class ProgramEstimate:
    #: What `Program.estimate` gives.
    figures: dict[str, Any]
    #: On a device, besides what the program reads and makes.
    untouched_bytes: int


@dataclass(frozen=True)
class StepEstimate:
    """Of programs that run one after another."""

    programs: Sequence[ProgramEstimate]

    @property
    def seconds(self) -> float:
        return float(sum(each.figures["seconds"] for each in self.programs))

    @property
    def peak_bytes(self) -> int:
        return max((each.untouched_bytes + _peak_bytes(each.figures) for each in self.programs), default=0)

    @property
    def host_bytes(self) -> int:
        return max((int(each.figures["host_bytes"]) for each in self.programs), default=0)

    @property
    def bytes_received(self) -> int:
        """By a device of the stage that receives most."""
        received: Counter[int] = Counter()
        for each in self.programs:
            received.update({stage["index"]: stage["bytes_received"] for stage in each.figures["stages"]})
        return max(received.values(), default=0)

    @property
    def refusal(self) -> str | None:
        return next((str(text) for each in self.programs if (text := each.figures["refusal"])), None)


def _peak_bytes(figures: dict[str, Any]) -> int:
    return max(int(stage["peak_bytes"]) for stage in figures["stages"])


@dataclass(frozen=True)
class Estimator:
    hardware: Hardware
    devices: int
    #: They give the axes their names.
    meshes: list[_C.Mesh]
    with_events: bool = True

    def program(self, program: _C.Program, untouched_bytes: int) -> ProgramEstimate:
        cluster = cluster_of(self.hardware, self.devices)
        figures = program.estimate(cluster, self.meshes, self.with_events, untouched_bytes)
        return ProgramEstimate(figures, 0 if figures["offloads_idle"] else untouched_bytes)

    def step(self, programs: Sequence[_C.Program], held_bytes: int) -> StepEstimate:
        """`held_bytes` is a device's memory as the step begins. A program starts with what the last one left."""
        estimates, made = [], 0
        for program in programs:
            readable = program.resident_bytes() + made
            estimate = self.program(program, least := max(held_bytes - readable, 0))
            # Only the estimate tells how much of the earlier programs' results this one reads.
            inputs = estimate.figures["stages"][0]["input_bytes"]
            if (untouched := held_bytes - min(readable, inputs)) > least:
                estimate = self.program(program, untouched)
            estimates.append(estimate)
            if last := next((event for event in reversed(estimate.figures["events"]) if event["stage"] == 0), None):
                held_bytes = estimate.untouched_bytes + last["bytes_in_use"]
            made += estimate.figures["stages"][0]["output_bytes"]
        return StepEstimate(estimates)
