"""What the GPU ran, by kernel, whichever thread launched it."""

import contextlib
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
_NOISE = r"^void |\(anonymous namespace\)::|\b(?:at|native|c10|std|cuda|detail|cutlass)::|::operator\(\)"


@dataclass(frozen=True)
class Kernel:
    name: str
    launches: int
    seconds: float


def by_kernel(events: Iterable[dict[str, Any]]) -> list[Kernel]:
    """Sums the events of a Chrome trace, longest first. Copies and fills count as kernels."""
    durations = defaultdict(list)
    for event in events:
        if event.get("cat") in _CATEGORIES and "dur" in event:
            durations[event["name"]].append(float(event["dur"]) / 1e6)
    return sorted(
        (Kernel(name, len(each), sum(each)) for name, each in durations.items()), key=lambda k: -k.seconds
    )


@contextlib.contextmanager
def recording() -> Iterator[list[Kernel]]:
    """The list is filled when the block ends, so the block must wait for the GPU. With no GPU it stays empty."""
    kernels: list[Kernel] = []
    activity = ProfilerActivity.CUDA if torch.cuda.is_available() else ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profiler:
        yield kernels
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(trace))
        kernels += by_kernel(json.loads(trace.read_text(errors="replace"), strict=False)["traceEvents"])
    if activity == ProfilerActivity.CUDA and not kernels:
        raise RuntimeError("The profiler saw no kernel. Is CUPTI missing, or used by another profiler?")


def short_name(name: str) -> str:
    """The first distinct words of a C++ signature, which for ATen's templates include the op and its types."""
    words = dict.fromkeys(re.findall(r"[A-Za-z_]\w*", re.sub(_NOISE, "", name)))
    plumbing = ("gpu_kernel_impl", "TensorIterator", "lambda", "const", "array", "char")
    return " ".join(word for word in words if not word.startswith(plumbing))[:80]


def listing(kernels: Iterable[Kernel], short: bool) -> str:
    rows = (
        f"{k.seconds * 1e3:8.2f} ms {k.launches:5}x {short_name(k.name) if short else k.name}\n" for k in kernels
    )
    return "".join(rows)
