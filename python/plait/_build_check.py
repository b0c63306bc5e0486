"""Refuses a PyTorch other than the one that the extension was built against, which could crash the process."""

import importlib.util
from pathlib import Path

import torch


def _check() -> None:
    extension = importlib.util.find_spec("plait._C")
    if extension is None or extension.origin is None:
        raise ImportError("plait's extension has not been built. In the checkout, run: make build")
    built_for = Path(extension.origin).with_name("torch_version.txt").read_text().strip()
    if built_for != str(torch.__version__):
        raise ImportError(
            f"plait was built against PyTorch {built_for}, but {torch.__version__} is installed. In the checkout, "
            "rebuild it with: pip install --no-build-isolation --no-deps --force-reinstall ."
        )


_check()
