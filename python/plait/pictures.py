"""Pictures of shardings, for a terminal, a pipe or a notebook."""

import colorsys
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from rich import box
from rich.console import Console, Group, RenderableType
from rich.jupyter import JupyterMixin
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from plait import _C, _arguments, runtime
from plait.sharding import sharding_of

# Beyond these, the middle is left out.
_MAX_CELLS = 64
_MAX_GRIDS = 3
_MAX_LISTED = 8
_GAP = "..."


def visualize_tensor_sharding(t: torch.Tensor, **options: Any) -> RenderableType:
    """Prints and returns a picture of a tensor's sharding. Uneven tiles show their index ranges.

    A tensor that is pending and has no annotation is computed first. The options are `visualize_sharding`'s.
    """
    if _arguments.instance(t, torch.Tensor, "visualize_tensor_sharding: t").device.type != "plait":
        raise ValueError(
            f"visualize_tensor_sharding: the tensor is on {t.device}. Move it with .to(plait.device())."
        )
    if sharding_of(t) is None:
        runtime.sync()
    count = runtime.global_runtime_device_count()
    grid = _C.parse_hlo(str(sharding_of(t) or "{replicated}").encode())
    return _Picture(grid.tiles, grid.devices or range(count), tuple(t.shape), **options).show()


def visualize_sharding(
    text: str,
    use_color: bool = True,
    scale: float = 1.0,
    min_width: int = 9,
    max_width: int = 80,
    *,
    devices_per_host: int | None = None,
) -> RenderableType:
    """Prints and returns a picture of a sharding string: a grid of tiles, each naming the devices that hold it.

    Args:
        text: Such as `{devices=[2,2]0,1,2,3}`, `{devices=[2,4]<=[4,2]T(1,0)}` or `{replicated}`.
        use_color: Whether to colour the tiles, where the output is a terminal or a notebook.
        scale: Enlarges the tiles.
        min_width: The least width of a tile, in characters.
        max_width: The greatest width of the picture. A wider grid continues below.
        devices_per_host: Makes each tile name its hosts too.
    """
    _arguments.instance(text, str, "visualize_sharding: text")
    grid = _C.parse_hlo(text.encode("ascii", "replace"))
    devices = grid.devices or range(runtime.global_runtime_device_count())
    return _Picture(grid.tiles, devices, None, use_color, scale, min_width, max_width, devices_per_host).show()


class _Stack(Group, JupyterMixin):
    """Several tables, which a notebook shows as HTML as it does one."""


def _ends(count: int, most: int) -> list[int | None]:
    """All the indices below `count`, or the first and last few with None for the gap."""
    if count <= most:
        return list(range(count))
    return [*range(max(most - 2, 1)), None, count - 1]


def _listed(ids: Sequence[int]) -> str:
    if len(ids) == 1:
        return str(ids[0])
    shown = _ends(len(ids), _MAX_LISTED if len(ids) <= _MAX_LISTED else 5)
    return "[" + ", ".join(_GAP if i is None else str(ids[i]) for i in shown) + "]"


@dataclass
class _Picture:
    tiles: Sequence[int]
    devices: Sequence[int]
    shape: Sequence[int] | None
    use_color: bool = True
    scale: float = 1.0
    min_width: int = 9
    max_width: int = 80
    devices_per_host: int | None = None

    def __post_init__(self) -> None:
        _arguments.integer(self.min_width, "min_width", at_least=1)
        _arguments.integer(self.max_width, "max_width", at_least=self.min_width)
        if not 0 < self.scale <= 10:
            raise ValueError(f"scale must be above 0 and at most 10, but got {self.scale}.")
        if self.devices_per_host is not None:
            _arguments.integer(self.devices_per_host, "devices_per_host", at_least=1)
        elif self.shape is not None and runtime.process_count() > 1:
            self.devices_per_host = runtime.addressable_runtime_device_count()

    def show(self) -> RenderableType:
        # Rows and columns are the last two dimensions that are split. Any others get one grid for each tile.
        rank = len(self.tiles)
        split = [d for d in range(rank) if self.tiles[d] > 1]
        drawn: list[int | None] = [*sorted((split[::-1] + [d for d in range(rank) if d not in split])[:2])]
        rows, columns = [None] * (2 - len(drawn)) + drawn
        outer = split[:-2]
        count = math.prod(self.tiles[d] for d in outer)
        few = math.prod(self.tiles) <= _MAX_CELLS
        grids = _ends(count, _MAX_CELLS if few else _MAX_GRIDS)
        parts: list[RenderableType] = []
        for number in grids:
            if number is None:
                parts.append(Text(_GAP))
                continue
            index = {}
            for d in reversed(outer):
                number, index[d] = divmod(number, self.tiles[d])
            if rank > 2:
                fixed = "".join(f"; tile {index[d]} of dimension {d}" for d in outer)
                parts.append(Text(f"rows: dimension {rows}; columns: dimension {columns}{fixed}"))
            parts += self._tables(index, rows, columns, _MAX_CELLS // len(grids), few)
        picture = parts[0] if len(parts) == 1 else _Stack(*parts)
        Console(width=self.max_width).print(picture)
        return picture

    def _tables(
        self, index: dict[int, int], rows: int | None, columns: int | None, cells: int, few: bool
    ) -> list[Table]:
        height, length = (1 if d is None else self.tiles[d] for d in (rows, columns))

        def label(row: int | None, column: int | None) -> str:
            if row is None or column is None:
                return _GAP
            return self._label(index | {d: i for d, i in ((rows, row), (columns, column)) if d is not None})

        widest = max(len(line) for line in label(height - 1, length - 1).splitlines() + label(0, 0).splitlines())
        width = min(max(round(self.min_width * self.scale), widest + 2), max(self.max_width - 2, 1))
        fitting = max((self.max_width - 1) // (width + 1), 1)
        shown_columns = _ends(length, length if few else max(fitting, 3))
        shown_rows = _ends(height, height if few else min(max(cells // len(shown_columns), 3), 8))
        tables = []
        for start in range(0, len(shown_columns), fitting):
            band = shown_columns[start : start + fitting]
            table = Table(show_header=False, show_lines=True, box=box.SQUARE, padding=0)
            if len(band) < len(shown_columns):
                table.title = Text(f"columns from {band[0] if band[0] is not None else _GAP}")
            for _ in band:
                table.add_column(justify="center", vertical="middle", width=width, overflow="fold")
            for row in shown_rows:
                table.add_row(*(self._cell(label(row, column), row, column, length) for column in band))
            tables.append(table)
        return tables

    def _label(self, index: dict[int, int]) -> str:
        tile = 0
        for d, count in enumerate(self.tiles):
            tile = tile * count + index.get(d, 0)
        replicas = len(self.devices) // math.prod(self.tiles)
        holders = sorted(self.devices[tile * replicas : (tile + 1) * replicas])
        lines = [f"{'GPU' if _C.local_gpus() else 'CPU'} {_listed(holders)}"]
        if per_host := self.devices_per_host:
            lines.append(f"host {_listed([host for host, _ in itertools.groupby(d // per_host for d in holders)])}")
        sizes = list(zip(self.shape or (), self.tiles, strict=False))
        if any(size % count for size, count in sizes):
            ranges = (_C.tile_range(size, count, index.get(d, 0)) for d, (size, count) in enumerate(sizes))
            lines.append("[" + ", ".join(f"{start}:{stop}" for start, stop in ranges) + "]")
        return "\n".join(lines)

    def _cell(self, label: str, row: int | None, column: int | None, length: int) -> RenderableType:
        style = "none"
        if self.use_color and row is not None and column is not None:
            hue = (row * length + column) * 0.618 % 1  # the golden ratio keeps neighbours apart
            red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.35, 0.95))
            style = f"black on rgb({red},{green},{blue})"
        return Padding(Text(label, justify="center"), (int(self.scale / 2), 0), style=style)
