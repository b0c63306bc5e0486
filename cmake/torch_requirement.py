"""Tells scikit-build-core the wheel's requirements: the PyTorch release that it is built against, and the rest."""

from importlib.metadata import version


def dynamic_metadata(field: str, settings: dict[str, list[str]]) -> list[str]:
    return [f"torch=={version('torch').partition('+')[0]}", *settings["others"]]
