import io
import re

import pytest
import torch
from rich.console import Console

import plait
from support import put


def cells(output):
    """The text of the cells, line by line."""
    return [[cell.strip() for cell in line.split("│")[1:-1]] for line in output.splitlines() if "│" in line]


def draw(capsys, text, **options):
    plait.visualize_sharding(text, **options)
    return capsys.readouterr().out


def names(rows):
    return [[f"CPU {device}" for device in row] for row in rows]


def test_every_device_is_in_its_place(capsys):
    grid = torch.arange(16).view(4, 4)
    assert cells(draw(capsys, "{devices=[4,4]<=[16]}")) == names(grid.tolist())
    assert cells(draw(capsys, "{devices=[4,4]<=[4,4]T(1,0)}")) == names(grid.T.tolist())
    assert cells(draw(capsys, "{devices=[4]3,1,2,0}")) == names([[3, 1, 2, 0]])
    assert cells(draw(capsys, "{devices=[4,1]3,1,2,0}")) == names([[3], [1], [2], [0]])
    assert cells(draw(capsys, "{maximal device=2}")) == names([[2]])


def test_a_wide_grid_continues_below(capsys):
    output = draw(capsys, "{devices=[16]<=[16]}")
    assert [cell for row in cells(output) for cell in row] == names([range(16)])[0]
    assert max(map(len, output.splitlines())) <= 80


def test_higher_ranks(capsys):
    output = draw(capsys, "{devices=[1,1,4]0,1,2,3}")
    assert (cells(output), "columns: dimension 2" in output) == (names([range(4)]), True)
    output = draw(capsys, "{devices=[2,1,2,2]<=[8]}")
    assert cells(output) == names([[0, 1], [2, 3], [4, 5], [6, 7]])
    assert "tile 1 of dimension 0" in output


def test_replicas_and_hosts(capsys):
    text = "{devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}"
    assert cells(draw(capsys, text)) == [["CPU [0, 2]"], ["CPU [1, 3]"]]
    assert cells(draw(capsys, "{replicated}")) == [["CPU [0, 1, 2, 3]"]]
    assert cells(draw(capsys, "{devices=[4]<=[4]}", devices_per_host=2))[1] == [
        "host 0",
        "host 0",
        "host 1",
        "host 1",
    ]


def test_uneven_tiles_show_their_ranges(capsys):
    plait.visualize_tensor_sharding(put(torch.zeros(5), plait.get_1d_mesh(), (0,)) + 1)
    assert cells(capsys.readouterr().out) == [*names([range(4)]), ["[0:2]", "[2:4]", "[4:5]", "[5:5]"]]


@pytest.mark.parametrize("tiles", ["256", "256,1", "16,16", "4,4,4,4", "2,128] last", "2,2,2,2,2,2,2,2"])
def test_many_devices_do_not_flood_the_terminal(capsys, tiles):
    tiles, _, last = tiles.partition("] ")
    output = draw(capsys, f"{{devices=[{tiles}]<=[256]{' last_tile_dim_replicate' * bool(last)}}}")
    assert len(output.splitlines()) <= 30
    assert max(map(len, output.splitlines())) <= 80
    assert all(re.search(word, output) for word in (r"\b0\b", r"\b255\b", r"\.\.\."))


def test_colour_in_a_terminal_plain_text_in_a_pipe_and_html_in_a_notebook(capsys):
    def in_a_terminal(picture):
        console = Console(file=io.StringIO(), force_terminal=True, color_system="truecolor")
        console.print(picture)
        return console.file.getvalue()

    picture = plait.visualize_sharding("{devices=[2,2]<=[4]}")
    assert "\x1b" not in capsys.readouterr().out
    assert "48;2;" in in_a_terminal(picture)
    assert "48;2;" not in in_a_terminal(plait.visualize_sharding("{devices=[2,2]<=[4]}", use_color=False))
    for text in ("{devices=[2,2]<=[4]}", "{devices=[2,2,2]<=[8]}"):
        assert "background-color" in plait.visualize_sharding(text)._repr_mimebundle_([], [])["text/html"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "position 0"),
        ("{devices=[2,2]0,1,2}", "position 19.*needs 4 devices, but lists 3"),
        ("{devices=[2]0,0}", "position 14.*listed twice"),
        ("{devices=[99999,99999]<=[4]}", "position 9.*more than 1048576 devices"),
        ("{devices=[" + "9" * 500 + "]0}", "position 10"),
        ("{devices=[4]<=[2,2]T(0,0)}", "position 19"),
        ("{replicated}é\ud800", "position 12"),
    ],
    ids=range(7),
)
def test_bad_strings_are_refused_with_the_position(text, message):
    with pytest.raises(ValueError, match=message):
        plait.visualize_sharding(text)
