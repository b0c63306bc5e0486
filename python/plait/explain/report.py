"""What `explain` returns, and the forms that it is written in."""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path

from plait.explain import page, terminal
from plait.explain.records import Analysis, Collective, Event, Finding, MeshLayout, Parameter, Saving


@dataclass(frozen=True, repr=False)
class Report(Analysis):
    """The plan of a step. Print it, or use `to_json` or `write_html`."""

    def to_json(self) -> str:
        """Every field, and `counts`."""
        return json.dumps(vars(self) | {"counts": self.counts}, default=_fields_of)

    def to_html(self) -> str:
        """One page that needs no network and no script."""
        return page.render(self)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_html()` to a file."""
        Path(path).write_text(self.to_html(), encoding="utf-8")

    def __repr__(self) -> str:
        return terminal.render(self)


def _fields_of(record: Finding | Collective | Parameter | Event | MeshLayout | Saving) -> dict[str, object]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
