"""A report as one page of HTML. It is built as a tree, so a name can only ever be text."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from plait import _C
from plait.explain import wording
from plait.explain.records import Analysis, Event, MeshLayout, Parameter

_T = TypeVar("_T")
# These bound the page's size.
_MAX_FINDINGS, _MAX_CAUSES, _MAX_ROWS, _MAX_PARAMETERS, _MAX_STAGES, _MAX_MESHES = 20, 30, 20, 24, 8, 4
_MAX_SIDE, _MAX_BARS = 8, 2400
_LEFT, _WIDTH, _CURVE_HEIGHT, _LANE = 110, 960, 120, 16
_COLOURS = {
    "compute": "#8d99ab",
    "all_gather": "#2f7ed8",
    "reduce_scatter": "#1fa37a",
    "all_reduce": "#e8892b",
    "all_to_all": "#c8448e",
    "collective_permute": "#8a5cd6",
    "host": "#b59a12",
}
_STYLE = """
:root { color-scheme: light dark; --faint: #8882; --dim: #778 }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1090px; margin: 20px auto; padding: 0 16px;
  overflow-wrap: anywhere }
h1 { font-size: 20px; margin: 0 0 10px } h2 { font-size: 15px; margin: 18px 0 6px }
code, td { font: 12px/1.5 ui-monospace, monospace } td { padding: 0 14px 0 0 } table { margin: 4px 0 8px 16px }
.finding { border-left: 4px solid #d9482b; background: #d9482b18; padding: 6px 10px; margin: 6px 0 }
.refusal { white-space: pre-wrap }
.row { display: flex; flex-wrap: wrap; gap: 10px; align-items: flex-start }
.figure { background: var(--faint); border-radius: 6px; padding: 6px 12px } .figure b { display: block }
figure { margin: 0; width: 170px; font-size: 11px } small, figcaption span { color: var(--dim) }
figcaption span { display: block } summary { cursor: pointer } .wide { width: 100% }
svg text { font-size: 11px; fill: currentColor } svg .cell { fill: #111; text-anchor: middle; font-size: 10px }
svg line { stroke: #8885 }
"""


def _node(tag: str, *children: "Element | str", **attributes: object) -> Element:
    """Text comes before the other children. `class_` and `text_anchor` give `class` and `text-anchor`."""
    node = Element(tag)
    for key, value in attributes.items():
        node.set(key.rstrip("_").replace("_", "-"), f"{value:.1f}" if isinstance(value, float) else str(value))
    node.text = "".join(child for child in children if isinstance(child, str))
    node.extend(child for child in children if isinstance(child, Element))
    return node


def render(report: Analysis) -> str:
    head = _node(
        "head",
        _node("meta", charset="utf-8"),
        _node(
            "meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'"
        ),
        _node("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _node("title", wording.heading(report)),
        _node("style", _STYLE),
    )
    figures = [
        _node("div", name, _node("b", text), class_="figure") for name, text in wording.figures(report).items()
    ]
    body = _node(
        "body",
        _node("h1", wording.heading(report)),
        *_refusal(report),
        *_findings(report),
        _node("div", *figures, class_="row"),
        *_charts(report),
        *_savings(report),
        *_layouts(report),
        *_collectives(report),
    )
    return "<!DOCTYPE html>\n" + ElementTree.tostring(
        _node("html", head, body, lang="en"), "unicode", method="html"
    )


def _rest(items: Sequence[object], shown: int) -> list[Element]:
    return [_node("p", f"and {len(items) - shown:,} more, which the JSON has")] if len(items) > shown else []


def _refusal(report: Analysis) -> Iterator[Element]:
    if lines := wording.refusal_lines(report):
        yield _node("div", "\n".join(lines), class_="finding refusal")


def _findings(report: Analysis) -> Iterator[Element]:
    for finding in report.findings[:_MAX_FINDINGS]:
        line, message = _node("code", wording.place(finding.line)), _node("div", wording.plain(finding.message))
        yield _node("div", line, message, class_="finding")
    yield from _rest(report.findings, _MAX_FINDINGS)


def _ends(count: int, most: int) -> list[int | None]:
    """None stands for those that are left out."""
    return [*range(count)] if count <= most else [*range(most - 2), None, count - 1]


def _charts(report: Analysis) -> Iterator[Element]:
    if not report.timeline:
        return
    peak = max(report.timeline, key=lambda event: event.bytes_in_use)
    every = sorted({event.stage for event in report.timeline})
    stages = sorted({peak.stage, *(every[i] for i in _ends(len(every), _MAX_STAGES) if i is not None)})
    yield _node("h2", "Memory of a device")
    yield _memory(report, stages, peak)
    if len(stages) > 1:
        yield _legend({f"stage {stage}": _stage_colour(place) for place, stage in enumerate(stages)})
    yield _node("h2", "Estimated timeline")
    yield _timeline(report, stages)
    transfers = ["host"] if any(_lane(event) == "host" for event in report.timeline) else []
    yield _legend({kind: _COLOURS[kind] for kind in ("compute", *report.counts, *transfers)})


def _stage_colour(place: int) -> str:
    return f"hsl({212 + 137 * place} 65% 50%)"


def _legend(colours: dict[str, str]) -> Element:
    keys = [_node("small", f"\u25a0 {name}", style=f"color: {colour}") for name, colour in colours.items()]
    return _node("div", *keys, class_="row")


def _chart(report: Analysis, height: int, parts: Iterable[Element], label: str) -> Element:
    axis = []
    for share in (0, 0.25, 0.5, 0.75, 1):
        x, text = _LEFT + share * _WIDTH, wording.duration(share * report.estimated_seconds) if share else "0"
        axis += [
            _node("line", x1=x, x2=x, y1=0, y2=height),
            _node("text", text, x=x, y=height + 13, text_anchor="end"),
        ]
    box = f"0 0 {_LEFT + _WIDTH + 4} {height + 18}"
    return _node("svg", *axis, *parts, viewBox=box, class_="wide", role="img", aria_label=label)


def _memory(report: Analysis, stages: list[int], peak: Event) -> Element:
    def y(count: float) -> float:
        return _CURVE_HEIGHT - count / max(peak.bytes_in_use, 1) * (_CURVE_HEIGHT - 18)

    parts = []
    for count in (peak.bytes_in_use / 2, peak.bytes_in_use):
        parts.append(_node("line", x1=_LEFT, x2=_LEFT + _WIDTH, y1=y(count), y2=y(count)))
        parts.append(_node("text", wording.size(count), x=_LEFT - 6, y=y(count) + 4, text_anchor="end"))
    for stage in stages:
        heights = wording.memory_curve(report, stage, _WIDTH // 2)
        path = (
            f"M{_LEFT} {_CURVE_HEIGHT}" + "".join(f"V{y(height):.1f}h2" for height in heights) + f"V{_CURVE_HEIGHT}"
        )
        colour = _stage_colour(stages.index(stage))
        title = _node("title", f"stage {stage}: at most {wording.size(max(heights))}")
        parts.append(
            _node("path", title, d=path, stroke=colour, fill=colour, fill_opacity=f"{0.2 / len(stages):.2f}")
        )
    x = _LEFT + peak.start / report.estimated_seconds * _WIDTH
    parts.append(_node("circle", cx=x, cy=y(peak.bytes_in_use), r=3, fill="#d9482b"))
    anchor = "end" if x > _LEFT + _WIDTH / 2 else "start"
    parts.append(_node("text", f"peak: {_about(peak)}", x=x, y=11, text_anchor=anchor))
    return _chart(report, _CURVE_HEIGHT, parts, "Memory over the step")


def _about(event: Event) -> str:
    module = f" in {wording.brief(event.module)}" if event.module else ""
    return f"{wording.brief(event.name)}{module} at {wording.place(event.line)}"


def _lane(event: Event) -> str:
    if event.name in ("plait::offload", "plait::reload"):
        return "host"
    return "collectives" if event.is_collective else "compute"


def _timeline(report: Analysis, stages: list[int]) -> Element:
    parts = []
    names = dict.fromkeys(["compute", "collectives", *map(_lane, report.timeline)])
    lanes = list(itertools.product(stages, names))
    scale, slots = _WIDTH / report.estimated_seconds, min(_MAX_BARS // len(lanes), _WIDTH)
    for row, (stage, lane) in enumerate(lanes):
        y = row * (_LANE + 2)
        label = (f"{stage}: " if len(stages) > 1 else "") + lane
        parts.append(_node("text", label, x=_LEFT - 6, y=y + 12, text_anchor="end"))
        events = (each for each in report.timeline if each.stage == stage and _lane(each) == lane)
        # Events that start in one slot are one bar, as long as all of them and named for the longest.
        for close in wording.grouped(events, lambda each: int(each.start / report.estimated_seconds * slots)):
            longest, seconds = max(close, key=lambda each: each.seconds), sum(each.seconds for each in close)
            others = f", with {len(close) - 1} more" if close[1:] else ""
            title = _node("title", f"{_about(longest)}{others}: {wording.duration(seconds)}")
            x, colour = _LEFT + close[0].start * scale, _COLOURS.get(longest.name) or _COLOURS[lane]
            parts.append(_node("rect", title, x=x, y=y, width=max(seconds * scale, 0.4), height=_LANE, fill=colour))
    return _chart(report, len(lanes) * (_LANE + 2), parts, "Timeline")


def _grid(shape: Sequence[int], ids: Sequence[int], rows: int, columns: int) -> Element:
    """Cells over two dimensions of a row-major array, at index 0 of the others. Each names its devices."""
    strides = [len(ids) // math.prod(shape[: d + 1]) for d in range(len(shape))]
    down, across = _ends(shape[rows], _MAX_SIDE), _ends(shape[columns], _MAX_SIDE if max(ids) < 100 else 5)
    width, height = 168 / len(across), max(56 / len(down), 13.0)
    cells = []
    for (i, row), (j, column) in itertools.product(enumerate(down), enumerate(across)):
        x, y = j * width, i * height
        if row is None or column is None:
            cells.append(_node("text", "\u2026", x=x + width / 2, y=y + height / 2 + 2, text_anchor="middle"))
            continue
        holders = sorted(ids[(first := row * strides[rows] + column * strides[columns]) : first + strides[-1]])
        named = ", ".join(map(str, holders[:8])) + (f" and {len(holders) - 8:,} more" if holders[8:] else "")
        label = next((text for text in (named, f"{holders[0]}, \u2026") if len(text) * 6 < width), str(holders[0]))
        colour = f"hsl({holders[0] * 137.5 % 360:.0f} 60% 80%)"
        cells.append(
            _node("rect", _node("title", named), x=x, y=y, width=width - 1, height=height - 1, fill=colour)
        )
        cells.append(_node("text", label, x=x + width / 2, y=y + height / 2 + 3, class_="cell"))
    return _node("svg", *cells, width=168, height=height * len(down))


def _drawn(shape: Sequence[int]) -> tuple[int, int]:
    """The two dimensions with the most tiles, or else the last ones."""
    first, second = sorted(sorted(range(len(shape)), key=lambda d: (shape[d], d))[-2:])
    return first, second


def _mesh(mesh: MeshLayout) -> Element:
    axes = [("", 1), ("", 1), *((name, size) for name, size in mesh.axes.items() if size > 1)]
    shape = [size for _, size in axes]
    drawn = _drawn(shape)
    sides = [f"{side}: {axes[d][0]}" for side, d in zip(("rows", "columns"), drawn, strict=True) if d > 1]
    sides += [f"{name} at 0" for d, (name, _) in enumerate(axes) if d > 1 and d not in drawn]
    caption = _node(
        "figcaption", _node("b", f"Mesh {wording.mesh(mesh.axes)}"), _node("span", wording.brief("; ".join(sides)))
    )
    return _node("figure", _grid(shape, mesh.device_ids, *drawn), caption)


def _tiles(alike: list[Parameter], devices: int) -> Element:
    first = alike[0]
    grid = _C.parse_hlo(first.sharding.encode())
    shape = [1] * (2 - len(grid.tiles)) + grid.tiles
    notes = [f"{len(alike):,} x {list(first.shape)}", f"{wording.spec(first.spec)}, {wording.size(first.bytes)}"]
    caption = [_node("span", note) for note in (*notes, wording.stages(alike)) if note]
    name = wording.folded(each.name for each in alike).replace(".", ".\u200b")  # where it may be wrapped
    return _node(
        "figure", _grid(shape, grid.devices or range(devices), *_drawn(shape)), _node("figcaption", name, *caption)
    )


def _layouts(report: Analysis) -> Iterator[Element]:
    groups = wording.like_parameters(report)
    figures = [_mesh(mesh) for mesh in report.meshes[:_MAX_MESHES]]
    figures += [_tiles(alike, report.devices) for alike in groups[:_MAX_PARAMETERS]]
    if figures:
        yield _node("h2", "The mesh, and the devices that hold each tile of a parameter")
        yield _node("div", *figures, class_="row")
    yield from _rest(groups, _MAX_PARAMETERS)


def _table(heading: str, groups: Sequence[_T], row: Callable[[_T], list[str]]) -> Element:
    rows = [_node("tr", *(_node("td", cell) for cell in row(alike))) for alike in groups[:_MAX_ROWS]]
    return _node("details", _node("summary", heading), _node("table", *rows), *_rest(groups, _MAX_ROWS), open="")


def _savings(report: Analysis) -> Iterator[Element]:
    if kinds := wording.savings_by_kind(report):
        yield _node("h2", "How memory is saved")
    for sentence, groups in kinds:
        yield _table(sentence, groups, wording.saving_row)


def _collectives(report: Analysis) -> Iterator[Element]:
    if causes := wording.collectives_by_cause(report):
        yield _node("h2", "Collectives")
    for cause, groups in causes[:_MAX_CAUSES]:
        yield _table(cause, groups, wording.collective_row)
    yield from _rest(causes, _MAX_CAUSES)
