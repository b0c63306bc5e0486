"""The examples in the docs. test_packaging.py has the C++ ones; the commands that build and install are what
`make test` and `make installs` run."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import plait
from plait.trainer.config import _TYPES
from plait.trainer.records import Conversation, read_records

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMAND = re.compile(r"^(?:\.venv/bin/)?((?:plait|python|torchrun) .*)", re.MULTILINE)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    return COMMAND.findall("".join(blocks(page, "sh")))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") or commands(page)], ids=lambda page: page.name
)
def test_the_examples_run_and_print_what_is_shown(page, tmp_path):
    for folder in "examples", "benchmarks", "tests/python":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    script = blocks(page, "python")
    (tmp_path / "train.py").write_text("".join(script))
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
    options = {"cwd": tmp_path, "env": os.environ | variables, "capture_output": True, "text": True, "timeout": 400}
    output = ""
    for command in ["python train.py"] * bool(script) + commands(page):
        result = subprocess.run(command, shell=True, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        output += result.stdout
    for shown in blocks(page, "text"):
        assert shown in output
    # These leave lines out, and the time on this machine, which also spaces the curve, varies.
    lines = [" ".join(line.split()) for line in "".join(blocks(page, "console")).splitlines()]
    varying = ("...", "Estimated time on", "Memory over")
    assert [line for line in lines if line not in " ".join(output.split()) and not line.startswith(varying)] == []


def test_the_example_files_are_read(tmp_path):
    (tmp_path / "cluster.toml").write_text(*blocks(ROOT / "docs/planning.md", "toml"))
    assert plait.Hardware.load(tmp_path / "cluster.toml").devices_per_host == 4
    (tmp_path / "chat.jsonl").write_text(*blocks(ROOT / "docs/trainer.md", "json"))
    assert [type(record) for record in read_records([str(tmp_path / "chat.jsonl")], "text")] == [Conversation]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if heading else [""]
        assert heading in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]


@pytest.mark.parametrize("name", plait.__all__)
def test_every_public_name_has_a_docstring_and_types(name):
    value = getattr(plait, name)
    methods = [
        method for key, method in vars(value).items() if not key.startswith("_") and inspect.isfunction(method)
    ]
    for function in [value] if inspect.isfunction(value) else methods:
        assert function.__doc__
        assert "return" in function.__annotations__
    assert value.__doc__


def test_every_setting_of_the_trainer_is_described():
    table = (ROOT / "docs" / "trainer.md").read_text().partition("## Settings")[2].partition("##")[0]
    assert [key for key in _TYPES if f"`{key}`" not in table] == []
