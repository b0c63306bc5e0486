"""A report as plain text."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from plait.explain import wording
from plait.explain.records import Analysis

_MAX_FINDINGS, _MAX_CAUSES, _MAX_ROWS, _MAX_PARAMETERS, _MAX_SAVINGS = 10, 12, 6, 20, 12
_CURVE_WIDTH = 60
_LEVELS = "_.:-=+*#"


def table(rows: Sequence[Sequence[str]], align: str, indent: str = "  ") -> Iterator[str]:
    """`align` has < or > for each column. Nothing is wrapped, so that paths stay whole."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        padded = [(cell, " " * (width - cell_len(cell))) for cell, width in zip(row, widths, strict=True)]
        cells = [cell + gap if side == "<" else gap + cell for (cell, gap), side in zip(padded, align, strict=True)]
        yield (indent + "  ".join(cells)).rstrip()


def render(report: Analysis) -> str:
    sections = (wording.refusal_lines, _findings, _summary, _savings, _collectives, _parameters)
    return "\n\n".join(text for section in sections if (text := "\n".join(section(report))))


def _rest(items: Sequence[object], shown: int, indent: str = "  ") -> list[str]:
    return [f"{indent}and {len(items) - shown:,} more"] if len(items) > shown else []


def _findings(report: Analysis) -> Iterator[str]:
    for finding in report.findings[:_MAX_FINDINGS]:
        yield f"{wording.place(finding.line)}: {wording.plain(finding.message)}"
    yield from _rest(report.findings, _MAX_FINDINGS, "")


def _summary(report: Analysis) -> Iterator[str]:
    yield wording.heading(report)
    rows = list(wording.figures(report).items())
    if report.timeline:
        rows.insert(1, ("Memory over the step", _curve(report)))
    yield from table(rows, "<<")


def _curve(report: Analysis) -> str:
    fullest = max(report.timeline, key=lambda event: event.bytes_in_use)
    heights = wording.memory_curve(report, fullest.stage, _CURVE_WIDTH)
    top = max(fullest.bytes_in_use, 1)
    return "".join(_LEVELS[round(height / top * (len(_LEVELS) - 1))] for height in heights)


def _savings(report: Analysis) -> Iterator[str]:
    for sentence, groups in wording.savings_by_kind(report):
        yield sentence
        yield from table([wording.saving_row(alike) for alike in groups[:_MAX_SAVINGS]], ">>><<<")
        yield from _rest(groups, _MAX_SAVINGS)


def _collectives(report: Analysis) -> Iterator[str]:
    causes = wording.collectives_by_cause(report)
    for cause, groups in causes[:_MAX_CAUSES]:
        yield cause
        yield from table([wording.collective_row(alike) for alike in groups[:_MAX_ROWS]], ">><<<")
        yield from _rest(groups, _MAX_ROWS)
    yield from _rest(causes, _MAX_CAUSES, "")


def _parameters(report: Analysis) -> Iterator[str]:
    if groups := wording.like_parameters(report):
        yield "Parameters, with the bytes of each on a device"
    rows = []
    for alike in groups[:_MAX_PARAMETERS]:
        first, name = alike[0], wording.folded(each.name for each in alike)
        where = f"{wording.spec(first.spec)} {wording.stages(alike)}".strip()
        rows.append([f"{len(alike):,} x", wording.size(first.bytes), str(list(first.shape)), where, name])
    yield from table(rows, ">><<<")
    yield from _rest(groups, _MAX_PARAMETERS)
