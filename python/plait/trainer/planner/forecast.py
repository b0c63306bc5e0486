"""The time, memory and traffic of the trainer's step on one mesh."""

import copy
import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from plait._hardware.description import Hardware, cluster_of
from plait.explain.report import Report
from plait.explain.reporting import make_report
from plait.mesh import virtual_mesh
from plait.trainer import limits
from plait.trainer.config import InputError, TrainSection
from plait.trainer.model_size import state_bytes
from plait.trainer.planner.extrapolation import Crossing, Extrapolation, Sample
from plait.trainer.planner.meshes import Sizes, microbatches
from plait.trainer.planner.warm_step import dry_run_of_step

# Layers times microbatches. Up to here, the whole step costs no more than the short ones.
_SHORT_STEP = 16
# Counts of layers to compile. The later pairs suit models whose layers alternate, or whose first ones differ.
_SAMPLES = ((2, 3), (2, 4), (4, 5), (4, 8), (6, 12))


@dataclass(frozen=True)
class Forecast:
    mesh: Sizes
    microbatches: int
    step_seconds: float
    peak_bytes: int
    bytes_received: int
    #: Whether it comes from a shortened model.
    extrapolated: bool


class Forecaster:
    def __init__(self, model: Any, train: TrainSection, hardware: Hardware) -> None:
        self._model, self._train, self._hardware = model, train, hardware
        lists = [(name, each) for name, each in model.named_modules() if isinstance(each, nn.ModuleList)]
        self._path: str
        self._path, stack = max(lists, key=lambda item: state_bytes(item[1]), default=("", nn.ModuleList()))
        self.layers, self.state_bytes = max(len(stack), 1), state_bytes(model)
        sizes = [state_bytes(layer) for layer in stack]
        pairs = [
            (few, more)
            for few, more in _SAMPLES
            if more < len(sizes)
            and sizes[few - 1] in sizes[few:]
            and sum(sizes[few:more]) * (len(sizes) - few) == sum(sizes[few:]) * (more - few)
        ]
        self._short = {count: self._shortened(count) for count in (pairs[0] if pairs else ())}

    def _shortened(self, count: int) -> Any:
        stack = self._model.get_submodule(self._path)
        return copy.deepcopy(self._model, {id(stack): copy.deepcopy(stack[:count])})

    def _rows(self, sizes: Sizes) -> list[int]:
        count = microbatches(sizes, self._train)
        return [len(range(first, self._train.batch_size, count)) for first in range(count)]

    def report(self, sizes: Sizes) -> Report:
        """Of the whole step."""
        rows = self._rows(sizes)
        if self.layers * len(rows) > limits.PLANNED_LAYERS:
            raise InputError(
                f"cannot compile a whole step of {self.layers:,} layers and {len(rows):,} microbatches. The limit "
                f"of their product is {limits.PLANNED_LAYERS:,}."
            )
        dry_run = dry_run_of_step(self._model, sizes, self._train, rows)
        title, devices, meshes = (
            type(self._model).__name__,
            math.prod(sizes.values()),
            [virtual_mesh(sizes)._engine],
        )
        return make_report(title, dry_run, self._hardware, devices, meshes, blames=False)

    def forecast(self, sizes: Sizes, whole: bool = False) -> Forecast:
        rows = self._rows(sizes)
        if whole or not self._short or self.layers * len(rows) <= _SHORT_STEP:
            return self.of_report(sizes, self.report(sizes))
        return self._extrapolate(sizes, rows)

    def of_report(self, sizes: Sizes, report: Report) -> Forecast:
        figures = report.estimated_seconds, report.peak_bytes, report.bytes_received
        return Forecast(sizes, len(self._rows(sizes)), *figures, extrapolated=False)

    def _extrapolate(self, sizes: Sizes, rows: list[int]) -> Forecast:
        stages, stage = sizes["pp"], sizes | {"pp": 1}
        cluster = cluster_of(self._hardware, math.prod(stage.values()))
        samples = {}
        for layers, model in self._short.items():
            for count in (1,) if len(rows) == stages == 1 else (1, 2):
                programs = dry_run_of_step(model, stage, self._train, rows[:1] * count).programs
                estimates = [program.estimate(cluster, [], True) for program in programs]
                samples[layers, count] = Sample.of(estimates, self._path, layers)
        whole = Extrapolation(samples, self.layers, stages, len(rows))
        # The hidden state passes between stages in float32, and each of a stage's devices has a part of it.
        table = self._model.get_input_embeddings().weight
        hidden = 4 * rows[0] * self._train.seq_len * table.shape[-1] * stage["ep"] / math.prod(stage.values())
        is_tied = getattr(self._model.get_output_embeddings(), "weight", None) is table
        tied = is_tied * table.requires_grad * table.nbytes / (stage["dp_shard"] * stage["cp"] * stage["tp"])
        is_near = math.prod(sizes.values()) <= self._hardware.devices_per_host
        rate = self._hardware.link_bandwidth if is_near else self._hardware.network_bandwidth
        seconds = whole.seconds(Crossing(hidden / rate, tied / rate))
        figures = seconds, whole.peak_bytes(is_tied), whole.bytes_received(Crossing(hidden, tied))
        return Forecast(sizes, len(rows), *figures, extrapolated=True)
