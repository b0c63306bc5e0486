"""The time, memory and traffic of the trainer's step on one mesh, from the compiler's plan for the whole step."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import nn

from plait._hardware.description import Hardware, capped
from plait.explain.dry_run import DryRun
from plait.explain.estimating import Estimator, StepEstimate
from plait.explain.report import Report
from plait.explain.reporting import report_of
from plait.mesh import virtual_mesh
from plait.trainer import limits
from plait.trainer.config import InputError, TrainSection
from plait.trainer.model_size import state_bytes
from plait.trainer.planner.meshes import Sizes, microbatch_rows, microbatches
from plait.trainer.planner.warm_step import dry_run_of_step


@dataclass(frozen=True)
class Forecast:
    mesh: Sizes
    microbatches: int
    step_seconds: float
    peak_bytes: int
    host_bytes: int
    bytes_received: int
    #: Why the step does not fit, or None if it does.
    refusal: str | None


class Forecaster:
    def __init__(self, model: Any, train: TrainSection, hardware: Hardware) -> None:
        self.model, self.train, self.hardware = model, train, capped(hardware, train.memory_cap)
        lists = [each for each in model.modules() if isinstance(each, nn.ModuleList)]
        #: The list of the model's layers.
        self.stack: nn.ModuleList = max(lists, key=state_bytes, default=nn.ModuleList())
        self.layers, self.state_bytes = max(len(self.stack), 1), state_bytes(model)

    def work(self, sizes: Sizes) -> int:
        """Layers times microbatches, which the time to compile the step is in proportion to."""
        return self.layers * microbatches(sizes, self.train)

    def forecast(self, sizes: Sizes) -> Forecast:
        step = _estimate(self._dry_run(sizes), self._estimator(sizes, with_events=False))
        figures = step.seconds, step.peak_bytes, step.host_bytes, step.bytes_received, step.refusal
        return Forecast(sizes, microbatches(sizes, self.train), *figures)

    def report(self, sizes: Sizes) -> Report:
        dry_run, estimator = self._dry_run(sizes), self._estimator(sizes, with_events=True)
        return report_of(type(self.model).__name__, dry_run, estimator, _estimate(dry_run, estimator), blames=False)

    def of_report(self, sizes: Sizes, report: Report) -> Forecast:
        figures = report.estimated_seconds, report.peak_bytes, report.host_bytes, report.bytes_received
        return Forecast(sizes, microbatches(sizes, self.train), *figures, report.refusal)

    def _dry_run(self, sizes: Sizes) -> DryRun:
        rows = microbatch_rows(sizes, self.train)
        if self.work(sizes) > limits.PLANNED_LAYERS:
            raise InputError(
                f"cannot compile a whole step of {self.layers:,} layers and {len(rows):,} microbatches. The limit "
                f"of their product is {limits.PLANNED_LAYERS:,}."
            )
        return dry_run_of_step(self.model, sizes, self.train, rows)

    def _estimator(self, sizes: Sizes, with_events: bool) -> Estimator:
        return Estimator(self.hardware, math.prod(sizes.values()), [virtual_mesh(sizes)._engine], with_events)


def _estimate(dry_run: DryRun, estimator: Estimator) -> StepEstimate:
    """A step may be several programs: masks are read early, and a long step is cut. Only the last reads the
    optimizer's state, so the others run beside the part of that state which the last leaves on the device."""
    *earlier, last = dry_run.programs
    update = estimator.program(last, 0)
    idle = max(_moment_bytes(dry_run) - update.figures["host_bytes"], 0) if earlier else 0
    return StepEstimate([*(estimator.program(each, idle) for each in earlier), update])


def _moment_bytes(dry_run: DryRun) -> int:
    """Of AdamW's two moments, on a device of the stage that has most."""
    by_stage: Counter[int | None] = Counter()
    for found in filter(None, dry_run.shardings_of([p for p in dry_run.parameters if p.requires_grad], [])):
        by_stage[found["stage"]] += 2 * found["local_bytes"]
    everywhere = by_stage.pop(None, 0)
    return everywhere + max(by_stage.values(), default=0)
