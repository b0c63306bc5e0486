import inspect
import re
from pathlib import Path

import pytest

import plait
from support import run_script

ROOT = Path(__file__).parents[2]
PAGES = [
    page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_print_what_is_shown(page, tmp_path):
    text = page.read_text()
    result = run_script("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for shown in re.findall(r"```text\n(.*?)```", text, re.DOTALL):
        assert shown in result.stdout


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
    from plait.trainer.config import _TYPES

    text = (ROOT / "docs" / "trainer.md").read_text()
    assert [key for key in _TYPES if f"`{key}`" not in text and f"`{key.split('.')[1]}`" not in text] == []
