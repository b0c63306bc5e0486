"""Decides which meshes are compiled.

Compiling takes time for every layer of every microbatch, so the whole steps of all the meshes of a large cluster
would take hours. A few layers tell how fast a mesh could at best be, and that puts the meshes in order. Every
figure that is reported comes from a whole step.
"""

import copy
import dataclasses
import functools
import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass

from rich.console import Console
from rich.progress import Progress

from plait._hardware.description import cluster_of
from plait.trainer.config import MeshSection
from plait.trainer.model_size import state_bytes
from plait.trainer.planner.forecast import Forecast, Forecaster
from plait.trainer.planner.meshes import Sizes, least_bytes, microbatch_rows, microbatches
from plait.trainer.planner.warm_step import dry_run_of_step

# In layers times microbatches, over all meshes. Any mesh is compiled within the first budget, and one that could be
# the fastest until the second is spent.
_BUDGET_TO_LIST, _BUDGET_TO_SEARCH = 800, 1200
# A step that is beyond the first budget by itself must promise to be this many times as fast as the best so far.
_GAIN_OF_A_LONG_STEP = 1.25
# A step of at most this many layers times microbatches costs no more than its samples, and is always compiled.
_SHORT_STEP = 16
# When no mesh can even hold the weights, this many are compiled, to say by how much the nearest misses.
_HOPELESS_TRIES = 3
# Counts of layers to sample. The later pairs suit models whose layers alternate, or whose first ones differ.
_SAMPLES = ((2, 3), (2, 4), (4, 5), (4, 8), (6, 12))


@dataclass(frozen=True)
class Ranking:
    #: Of the meshes that were compiled, the fastest first.
    forecasts: list[Forecast]
    #: The meshes that were not compiled: those that promise no gain, and those that the budget left undecided.
    unpromising: int = 0
    undecided: int = 0


def rank(forecaster: Forecaster, meshes: list[Sizes], exhaustive: bool) -> Ranking:
    """It leaves out the meshes on which the weights alone are too large, unless all are."""
    hardware = forecaster.hardware
    room = hardware.memory_bytes + hardware.host_memory_bytes * hardware.has_gpus
    possible = [sizes for sizes in meshes if least_bytes(forecaster.state_bytes, sizes) <= room]
    if not possible:
        possible = sorted(meshes, key=lambda m: (m["dp_replicate"], m["pp"], m["cp"]))[:_HOPELESS_TRIES]
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        if exhaustive or sum(map(forecaster.work, possible)) <= _BUDGET_TO_LIST:
            shown = progress.track(possible, description="Compiling")
            return Ranking(_fastest_first(map(forecaster.forecast, shown)))
        progress.add_task("Compiling", total=None)
        return _search(forecaster, possible)


def _search(forecaster: Forecaster, meshes: list[Sizes]) -> Ranking:
    """Takes the mesh with the least bound on its time, and either tightens the bound or compiles the mesh."""
    samples = Samples(forecaster)
    # The fastest meshes may all be too large, so the one that is likeliest to fit goes first.
    safest = min(meshes, key=lambda m: (m["dp_replicate"], forecaster.work(m), m["cp"], m["tp"]))
    margins = [_GAIN_OF_A_LONG_STEP if forecaster.work(m) > _BUDGET_TO_LIST else 1 for m in meshes]
    queue = [
        (0, False, index) if m is safest else (samples.ideal_seconds(m) * margins[index], True, index)
        for index, m in enumerate(meshes)
    ]
    heapq.heapify(queue)
    forecasts: list[Forecast] = []
    left_out, spent, best = [], 0, math.inf
    while queue:
        least, is_loose, index = heapq.heappop(queue)
        work = forecaster.work(sizes := meshes[index])
        work = 0 if work <= _SHORT_STEP else work
        is_affordable = spent < _BUDGET_TO_SEARCH if least < best else spent + work <= _BUDGET_TO_LIST
        if work and not is_affordable:
            left_out.append(least)
        elif work and is_loose:
            heapq.heappush(queue, (max(least, samples.least_seconds(sizes) * margins[index]), False, index))
        else:
            forecasts.append(found := forecaster.forecast(sizes))
            spent, best = spent + work, best if found.refusal else min(best, found.step_seconds)
    undecided = sum(least < best for least in left_out)
    return Ranking(_fastest_first(forecasts), len(left_out) - undecided, undecided)


def _fastest_first(forecasts: Iterable[Forecast]) -> list[Forecast]:
    return sorted(forecasts, key=lambda each: (each.step_seconds, each.peak_bytes))


class Samples:
    """Lower bounds on a step's time, from the model cut to two counts of layers. They are 0 if it cannot be cut."""

    def __init__(self, forecaster: Forecaster) -> None:
        self._forecaster, stack = forecaster, forecaster.stack
        sizes = [state_bytes(layer) for layer in stack]
        pairs = [
            (few, more)
            for few, more in _SAMPLES
            if more < len(sizes)
            and sizes[few - 1] in sizes[few:]
            and sum(sizes[few:more]) * (len(sizes) - few) == sum(sizes[few:]) * (more - few)
        ]
        self._models = {
            count: copy.deepcopy(forecaster.model, {id(stack): copy.deepcopy(stack[:count])})
            for count in (pairs[0] if pairs else ())
        }

    def ideal_seconds(self, sizes: Sizes) -> float:
        """One device's work shared out at no cost, but for a pipeline's bubble. It compiles nothing more."""
        count = microbatches(sizes, self._forecaster.train)
        return self._seconds_on_one_device * (count + sizes["pp"] - 1) / count / math.prod(sizes.values())

    @functools.cached_property
    def _seconds_on_one_device(self) -> float:
        """Of the forward and backward passes."""
        alone, rows = MeshSection().model_dump(), [self._forecaster.train.batch_size]
        return self._seconds(alone, rows * 2) - self._seconds(alone, rows)

    def least_seconds(self, sizes: Sizes) -> float:
        """With unlimited memory, equal stages and nothing to send between the stages."""
        rows, stages = microbatch_rows(sizes, self._forecaster.train), sizes["pp"]
        one = self._seconds(sizes | {"pp": 1}, rows[-1:])
        if len(rows) == stages == 1:
            return one
        a_microbatch = self._seconds(sizes | {"pp": 1}, rows[-1:] * 2) - one
        return (one + (len(rows) + stages - 2) * a_microbatch) / stages

    def _seconds(self, sizes: Sizes, rows: list[int]) -> float:
        """Of all the layers, in a straight line through the two samples."""
        if not self._models:
            return 0
        unlimited = dataclasses.replace(self._forecaster.hardware, memory_bytes=2**62)
        cluster, seconds = cluster_of(unlimited, math.prod(sizes.values())), []
        for model in self._models.values():
            programs = dry_run_of_step(model, sizes, self._forecaster.train, rows).programs
            seconds.append(sum(program.estimate(cluster, [], False, 0)["seconds"] for program in programs))
        (few, more), (low, high) = self._models, seconds
        return float(low + (high - low) * (self._forecaster.layers - few) / (more - few))
