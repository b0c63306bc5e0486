"""The tables of gpu.py, and its check that the contenders train alike."""

import math
from dataclasses import dataclass, field

from gpu_contenders import Timing
from kernel_profile import Kernel

# Dense bfloat16 TFLOP/s with float32 sums, by NVIDIA's data sheets. The first match in a card's name counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}


@dataclass
class Result:
    model: str
    contender: str
    timing: Timing | None = None
    kernels: list[Kernel] = field(default_factory=list)
    failure: str | None = None

    def __str__(self) -> str:
        return f"{self.model}, {self.contender}"


def _plait_timing(results: list[Result], model: str) -> Timing | None:
    return next((each.timing for each in results if (each.model, each.contender) == (model, "plait")), None)


def row(result: Result, results: list[Result], card: str) -> dict[str, str]:
    """A cell is empty if its figure is not known."""
    timing, kernels = result.timing, result.kernels
    if timing is None:
        return {"ms a step": "failed"}
    ours = None if result.contender == "plait" else _plait_timing(results, result.model)
    peak = next((rate * 1e12 for part, rate in _PEAKS.items() if part in card), None)
    return {
        "ms a step": f"{timing.step_seconds * 1e3:.1f}",
        "plait's speed over it": f"{timing.step_seconds / ours.step_seconds:.2f}x" if ours else "",
        "Share of peak": f"{timing.flops / timing.step_seconds / peak:.1%}" if peak else "",
        "Peak GiB": f"{timing.peak_bytes / 2**30:.1f}" if timing.peak_bytes else "",
        "First step, s": f"{timing.first_step_seconds:.1f}",
        "Launches": str(sum(kernel.launches for kernel in kernels)) if kernels else "",
        "Kernels, ms": f"{sum(kernel.seconds for kernel in kernels) * 1e3:.1f}" if kernels else "",
        "Recording, ms": f"{timing.host_seconds * 1e3:.1f}" if timing.host_seconds else "",
        "First loss": f"{timing.first_loss:.4f}",
        "Last loss": f"{timing.last_loss:.4f}",
    }


def problems(results: list[Result]) -> list[str]:
    """Losses may differ by rounding and dropout: 1% of the first, and for the last also a tenth of the fall."""
    found = [f"{result}: {result.failure.splitlines()[0][:300]}" for result in results if result.failure]
    references: dict[str, tuple[str, Timing]] = {}
    for result in sorted(results, key=lambda each: each.contender != "eager"):
        if (timing := result.timing) is None:
            continue
        if not math.isfinite(timing.first_loss + timing.last_loss):
            found.append(f"{result}: the loss is not finite")
            continue
        name, reference = references.setdefault(result.model, (result.contender, timing))
        noise, fall = 0.01 * reference.first_loss, abs(reference.first_loss - reference.last_loss)
        if (
            abs(timing.first_loss - reference.first_loss) > noise
            or abs(timing.last_loss - reference.last_loss) > noise + 0.1 * fall
        ):
            found.append(f"{result}: the losses are not close to {name}'s")
    return found
