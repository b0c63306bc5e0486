import re
from email import message_from_string
from pathlib import Path

import pytest
import torch

from support import run_script

ROOT = Path(__file__).parents[2]


def test_another_pytorch_is_refused_before_the_extension_is_loaded():
    result = run_script("""
        import sys, torch
        torch.__version__ = "2.0.1"
        try:
            import plait
        except ImportError as error:
            print(error, "plait._C" in sys.modules)
    """)
    assert f"built against PyTorch {torch.__version__}, but 2.0.1 is installed" in result.stdout
    assert result.stdout.endswith("pip install --no-build-isolation --no-deps --force-reinstall . False\n")


def test_a_wheel_requires_the_release_that_it_is_built_against(tmp_path, monkeypatch):
    backend = pytest.importorskip("scikit_build_core.build")
    (tmp_path / "torch-2.99.1+cu999.dist-info").mkdir()
    (tmp_path / "torch-2.99.1+cu999.dist-info/METADATA").write_text("Name: torch\nVersion: 2.99.1+cu999\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(ROOT)
    folder = tmp_path / backend.prepare_metadata_for_build_wheel(str(tmp_path))
    required = message_from_string((folder / "METADATA").read_text()).get_all("Requires-Dist")
    assert required[:2] == ["torch==2.99.1", "numpy>=1.26"]


@pytest.mark.parametrize("page", ["docs/cpp.md", "CONTRIBUTING.md"])
def test_the_cpp_in_the_docs_is_quoted_from_code_that_the_tests_run(page):
    def words(text):
        return " ".join(text.split())

    folders = ("examples/cpp", "tests/cpp/api", "src/compiler/ops")
    code = [words(file.read_text()) for folder in folders for file in (ROOT / folder).iterdir() if file.is_file()]
    blocks = re.findall(r"```(?:cpp|cmake)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    assert [block for block in blocks if not any(words(block) in text for text in code)] == []
