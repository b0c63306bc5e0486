"""From short steps to a long one.

Compiling costs time for every layer of every microbatch. So a long step is compiled as one stage with a few layers
and one or two microbatches, and its figures are extended in straight lines. Memory has a line for each phase of the
step, since the phase that is fullest with three layers need not be so with eighty.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from plait.parallel.layers import stage_numbers


class _Phase(NamedTuple):
    #: The latest layer to have run: "first", "last" or "between".
    layer: str
    #: Whether it is still running.
    inside: bool
    #: Outside the layers, the trainer's line tells the optimizer from the embedding.
    line: str

    @property
    def is_head(self) -> bool:
        return self.layer == "last" and not self.inside


@dataclass
class Sample:
    """What a short step costs, and how much of that is its head's: all that comes after the last layer."""

    seconds: float
    received: int
    state_bytes: int
    head_seconds: float = 0
    head_received: int = 0
    peaks: dict[_Phase, int] = field(default_factory=dict)

    @staticmethod
    def of(estimates: list[dict[str, Any]], path: str, layers: int) -> "Sample":
        """`path` names the list of layers."""
        step = max(estimates, key=lambda estimate: estimate["nodes"])  # the other programs compute masks
        (stage,) = step["stages"]
        sample = Sample(sum(each["seconds"] for each in estimates), stage["bytes_received"], stage["input_bytes"])
        latest, names, clock = "first", {"0": "first", str(layers - 1): "last"}, 0.0
        for event in step["events"]:
            if inside := event["module"].startswith(f"{path}."):
                latest = names.get(event["module"][len(path) + 1 :].partition(".")[0], "between")
            phase = _Phase(latest, inside, "" if inside else event["line"])
            sample.peaks[phase] = max(sample.peaks.get(phase, 0), event["bytes_in_use"])
            before, clock = clock, max(clock, event["start"] + event["seconds"])
            if phase.is_head:
                sample.head_seconds += clock - before
                sample.head_received += event["collective"]["bytes"] if event["collective"] else 0
        return sample

    def saved_bytes(self) -> int:
        """What is held at the loss, besides the weights and the optimizer's state."""
        return max((peak - self.state_bytes for phase, peak in self.peaks.items() if phase.is_head), default=0)


class Crossing(NamedTuple):
    """What it costs to send these to another stage. A tied weight goes once, and its gradient comes back for each
    microbatch."""

    hidden: float
    tied: float


_Figure = Callable[[Sample], float]


class Extrapolation:
    """`samples` are by layers and microbatches: two counts of layers, with one microbatch and perhaps two."""

    def __init__(self, samples: dict[tuple[int, int], Sample], layers: int, stages: int, microbatches: int) -> None:
        self._samples, self._microbatches = samples, microbatches
        (self._few, _), (self._more, self._most_parts) = min(samples), max(samples)
        numbers = stage_numbers([1] * layers, stages)
        self._shares = [numbers.count(stage) for stage in range(stages)]

    def seconds(self, crossing: Crossing) -> float:
        """One microbatch passes through all the stages, and the others wait for the slowest."""
        each, once = self._by_stage(lambda s: s.seconds, lambda s: s.head_seconds, crossing)
        return sum(each) + (self._microbatches - 1) * max(each) + max(once)

    def bytes_received(self, crossing: Crossing) -> int:
        each, once = self._by_stage(lambda s: s.received, lambda s: s.head_received, crossing)
        return round(max(self._microbatches * part + rest for part, rest in zip(each, once, strict=True)))

    def peak_bytes(self, is_tied: bool) -> int:
        """The last stage has the logits. The first has as many microbatches under way as there are stages."""
        first, last, stages = self._shares[0], self._shares[-1], len(self._shares)
        a_microbatch = self._at(first, 1, Sample.saved_bytes) - self._at(0, 1, Sample.saved_bytes)
        waiting = (min(self._microbatches, stages) - 1) * a_microbatch
        # Neither has both the embedding and the head, and the last has a tied weight without its two moments. A
        # gradient adds a third to the weight and those.
        half = self._at(0, 1, lambda sample: sample.state_bytes) / 2 * 4 / 3 if stages > 1 else 0
        at_the_first = self._peak(first, with_ends=False) + waiting - (0 if is_tied else half)
        return round(max(self._peak(last, with_ends=True) - half, at_the_first))

    def _at(self, layers: int, parts: int, figure: _Figure) -> float:
        low, high = figure(self._samples[self._few, parts]), figure(self._samples[self._more, parts])
        return low + (high - low) * (layers - self._few) / (self._more - self._few)

    def _peak(self, layers: int, with_ends: bool) -> float:
        parts = min(self._microbatches, 2)
        phases = self._samples[self._few, parts].peaks.keys() & self._samples[self._more, parts].peaks.keys()
        wanted = [phase for phase in phases if phase.layer != "between" and (with_ends or phase.inside)]
        return max((self._at(layers, parts, _peak_in(phase)) for phase in wanted), default=0)

    def _by_stage(self, total: _Figure, head: _Figure, crossing: Crossing) -> tuple[list[float], list[float]]:
        """What each stage spends on every microbatch, and once a step."""
        if self._most_parts == 1:
            return [self._at(self._shares[0], 1, total)], [0]

        def each(layers: int) -> float:
            return self._at(layers, 2, total) - self._at(layers, 1, total)

        def once(layers: int) -> float:
            return self._at(layers, 1, total) - each(layers)

        if len(self._shares) == 1:
            return [each(self._shares[0])], [once(self._shares[0])]
        at_the_head = min(head(self._samples[self._few, 1]), each(0))
        parts = [each(layers) - each(0) + 2 * crossing.hidden for layers in self._shares]
        parts[0] += each(0) - at_the_head - crossing.hidden + crossing.tied
        parts[-1] += at_the_head - crossing.hidden
        rests = [once(layers) - once(0) / 2 for layers in self._shares]
        rests[-1] += crossing.tied
        return parts, rests


def _peak_in(phase: _Phase) -> _Figure:
    return lambda sample: sample.peaks[phase]
