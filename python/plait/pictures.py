"""Pictures of shardings, for a terminal, a pipe or a notebook."""

import colorsys
from collections.abc import Callable
from typing import Any

import torch
from rich import box
from rich.console import Console, Group, RenderableType
from rich.jupyter import JupyterMixin
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from plait import _C, _arguments, runtime

_SCALE, _MIN_WIDTH, _MAX_WIDTH = 1.0, 9, 80


def visualize_tensor_sharding(t: torch.Tensor, **options: Any) -> RenderableType:
    """Prints and returns a picture of a tensor's sharding. Uneven tiles show their index ranges.

    A tensor that is pending and has no annotation is computed first. The options are `visualize_sharding`'s.
    """
    _arguments.instance(t, torch.Tensor, "visualize_tensor_sharding: t")
    return _show(lambda layout: _C.picture_of_tensor(t, layout), **options)


def visualize_sharding(
    text: str,
    use_color: bool = True,
    scale: float = _SCALE,
    min_width: int = _MIN_WIDTH,
    max_width: int = _MAX_WIDTH,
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

    def lay_out(layout: _C.PictureOptions) -> list[str | _C.PictureTable]:
        if "replicated" in text:  # the one form that names no devices, and so starts the runtime
            runtime.use_spmd()
        return _C.picture_of_text(text.encode("ascii", "replace"), layout)

    return _show(lay_out, use_color, scale, min_width, max_width, devices_per_host)


class _Stack(Group, JupyterMixin):
    """Several tables, which a notebook shows as HTML as it does one."""


def _show(
    lay_out: Callable[[_C.PictureOptions], list[str | _C.PictureTable]],
    use_color: bool = True,
    scale: float = _SCALE,
    min_width: int = _MIN_WIDTH,
    max_width: int = _MAX_WIDTH,
    devices_per_host: int | None = None,
) -> RenderableType:
    layout = _C.PictureOptions(
        float(scale),
        _arguments.integer(min_width, "min_width"),
        _arguments.integer(max_width, "max_width"),
        None if devices_per_host is None else _arguments.integer(devices_per_host, "devices_per_host"),
    )
    parts = [Text(part) if isinstance(part, str) else _table(part, use_color) for part in lay_out(layout)]
    picture = parts[0] if len(parts) == 1 else _Stack(*parts)
    Console(width=max_width).print(picture)
    return picture


def _table(part: _C.PictureTable, use_color: bool) -> Table:
    title = Text(part.title) if part.title else None
    table = Table(title=title, show_header=False, show_lines=True, box=box.SQUARE, padding=0)
    for _ in part.rows[0]:
        table.add_column(justify="center", vertical="middle", width=part.width, overflow="fold")
    for row in part.rows:
        table.add_row(*(_cell(cell, part.margin, use_color) for cell in row))
    return table


def _cell(cell: _C.PictureCell, margin: int, use_color: bool) -> RenderableType:
    style = "none"
    if use_color and cell.tile is not None:
        hue = cell.tile * 0.618 % 1  # the golden ratio keeps neighbours apart
        red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.35, 0.95))
        style = f"black on rgb({red},{green},{blue})"
    return Padding(Text("\n".join(cell.lines), justify="center"), (margin, 0), style=style)
