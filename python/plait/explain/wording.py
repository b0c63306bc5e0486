"""What the terminal's report and the page share: units, short and safe names, and repeated layers folded."""

import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from rich import filesize

from plait.explain.records import Analysis, Collective, Parameter, Saving

_T = TypeVar("_T")
_MAX_CHARACTERS = 160
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_PACKAGE = re.compile(
    rf".*/site-packages/|^{re.escape(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))}/"
)


def plain(text: str) -> str:
    """One line, with control codes and invisible characters spelt out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def brief(text: str) -> str:
    text = plain(text)
    return text if len(text) <= _MAX_CHARACTERS else "..." + text[-_MAX_CHARACTERS:]


def place(line: str) -> str:
    """A line of code, from its package or from the current folder."""
    return brief(_PACKAGE.sub("", line).removeprefix(os.path.join(os.getcwd(), "")))


def size(count: float) -> str:
    return filesize.decimal(round(count)).replace("bytes", "B").replace("byte", "B")


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} us"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def spec(axes: Sequence[Sequence[str]]) -> str:
    return brief("(" + ", ".join("+".join(entry) or "-" for entry in axes) + ")") if any(axes) else "replicated"


def mesh(sizes: dict[str, int]) -> str:
    return brief(", ".join(f"{name}={count}" for name, count in sizes.items() if count > 1)) or "one device"


def folded(names: Iterable[str]) -> str:
    """`layers.*.mlp` for several of that form."""
    first, *others = set(names)
    return brief(_INDEX.sub("*", first) if others else first)


def grouped(items: Iterable[_T], key: Callable[[_T], Hashable]) -> list[list[_T]]:
    groups: dict[Hashable, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def total(items: Iterable[Collective | Parameter | Saving]) -> int:
    return sum(item.bytes for item in items)


def collectives_by_cause(report: Analysis) -> list[tuple[str, list[list[Collective]]]]:
    """A sentence for each cause, with its collectives in groups of like ones. The most bytes come first."""
    causes = []
    for same in sorted(grouped(report.collectives, _cause), key=total, reverse=True):
        alike = grouped(same, lambda each: (_INDEX.sub("*", each.module), each.tensor, each.source, each.target))
        first = same[0]
        text = f"{len(same):,} x {first.kind} over {brief(', '.join(first.axes)) or 'a group'}, {size(total(same))}"
        text += f", at {place(first.line)}"
        if lines := Counter(line for each in same for line in each.annotations).most_common(4):
            text += f", from the annotations at {', '.join(place(line) for line, _ in lines)}"
        causes.append((text, sorted(alike, key=total, reverse=True)))
    return causes


def _cause(collective: Collective) -> Hashable:
    return collective.kind, collective.axes, collective.line


def collective_row(alike: list[Collective]) -> list[str]:
    first = alike[0]
    source = "partial" if "reduce" in first.kind else spec(first.source)
    change = f"{source} -> {spec(first.target)}"
    return [f"{len(alike):,} x", size(first.bytes), first.tensor, change, folded(each.module for each in alike)]


def refusal_lines(report: Analysis) -> list[str]:
    return [plain(line) for line in (report.refusal or "").split("\n") if line]


def savings_by_kind(report: Analysis) -> list[tuple[str, list[list[Saving]]]]:
    """A sentence for each kind, with its savings in groups of one line and op. The most bytes come first."""
    kinds = []
    for kind, noun in (("recomputed", "op"), ("tiled", "loop"), ("offloaded", "tensor")):
        if same := [each for each in report.savings if each.kind == kind]:
            text = (
                f"{kind.capitalize()}: {counted(len(same), noun)}, {size(total(same))}, at a cost of {_cost(same)}"
            )
            alike = grouped(same, lambda each: (each.line, each.op, each.tiles))
            kinds.append((text, sorted(alike, key=total, reverse=True)))
    return kinds


def _cost(savings: list[Saving]) -> str:
    return duration(sum(each.seconds for each in savings))


def saving_row(alike: list[Saving]) -> list[str]:
    """The bytes and the time are those of the whole group, and the module is the one with the most bytes."""
    first = alike[0]
    what = brief(first.op) + (f" in {first.tiles:,} tiles" if first.kind == "tiled" else "")
    modules = sorted(grouped(alike, lambda each: _INDEX.sub("*", each.module)), key=total, reverse=True)
    where = folded(each.module for each in modules[0]) + (f" and {len(modules) - 1:,} more" if modules[1:] else "")
    return [f"{len(alike):,} x", size(total(alike)), _cost(alike), what, place(first.line), where]


def like_parameters(report: Analysis) -> list[list[Parameter]]:
    groups = grouped(report.parameters, lambda each: (_INDEX.sub("*", each.name), each.shape, each.spec))
    return sorted(groups, key=total, reverse=True)


def stages(alike: list[Parameter]) -> str:
    indices = sorted({each.stage for each in alike if each.stage is not None})
    if len(indices) > 1:
        return f"stages {indices[0]} to {indices[-1]}"
    return f"stage {indices[0]}" if indices else ""


def heading(report: Analysis) -> str:
    meshes = "; ".join(mesh(each.axes) for each in report.meshes)
    return f"{brief(report.title)} on {counted(report.devices, 'device')}" + (f" ({meshes})" if meshes else "")


def figures(report: Analysis) -> dict[str, str]:
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in report.counts.most_common())
    return {
        "Peak memory a device": size(report.peak_bytes),
        **({"Host memory a device": size(report.host_bytes)} if report.host_bytes else {}),
        "Received by a device": size(report.bytes_received),
        f"Estimated time on {brief(report.hardware)}": duration(report.estimated_seconds),
        "Collectives": kinds or "none",
    }


def memory_curve(report: Analysis, stage: int, points: int) -> list[int]:
    """The most that is in use in each of that many equal parts of the step."""
    heights = [0] * points
    scale = points / (report.estimated_seconds or 1)
    for event in report.timeline:
        if event.stage == stage:
            first, last = (
                min(int(time * scale), points - 1) for time in (event.start, event.start + event.seconds)
            )
            heights[first : last + 1] = [max(height, event.bytes_in_use) for height in heights[first : last + 1]]
    # A stage that waits keeps what it has.
    level = next((height for height in heights if height), 0)
    return [level := height or level for height in heights]
