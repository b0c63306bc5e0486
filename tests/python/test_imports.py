"""The shape of the Python package."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

import plait
from support import run_script

ROOT = Path(plait.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imports_of(path):
    """Wherever they stand: also in functions, and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES or name == "plait._C" else node.module


@pytest.mark.parametrize("depth", [None, 2], ids=["modules", "packages"])
def test_there_is_no_circle_of_imports(depth):
    def unit(name):
        is_top_layer = depth is not None and name.startswith("plait.integrations.libraries")
        return ".".join(name.split(".")[: 3 if is_top_layer else depth])

    graph = defaultdict(set)
    for name, path in MODULES.items():
        graph[unit(name)] |= {unit(each) for each in imports_of(path) if each in MODULES} - {unit(name)}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("plait.runtime") < order.index("plait") < order.index("plait.cli")


def test_no_module_takes_the_place_of_a_public_name():
    result = run_script(f"""
        import importlib, inspect
        import plait.explain.report
        for name in {sorted(MODULES.keys() - {"plait.__main__"})}:
            importlib.import_module(name)
        from plait import explain
        print(inspect.isfunction(explain), [name for name in plait.__all__ if not callable(getattr(plait, name))])
    """)
    assert result.stdout == "True []\n", result.stderr


def test_one_module_asks_whether_the_devices_are_gpus():
    asking = {name for name, path in MODULES.items() if re.search(r"local_gpus|torch\.cuda\.\w", path.read_text())}
    assert asking == {"plait._hardware.machine", "plait._processes"}
