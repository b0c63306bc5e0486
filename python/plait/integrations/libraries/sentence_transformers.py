"""Makes the models of sentence-transformers run split on the device, unless they are told another one."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from plait.integrations.importing import when_imported
from plait.integrations.patching import check_fit, patch
from plait.parallel.by_default import split_by_default


def set_up() -> None:
    when_imported("sentence_transformers.base.model", _choose_the_device)


def _choose_the_device(module: ModuleType) -> None:
    """A model looks for an accelerator in a fixed list. It finds none, and stays on the CPU."""

    @patch(module.BaseModel, "__init__", "device")
    def _(original: Callable[..., None], self: Any, *args: Any, **options: Any) -> None:
        call = inspect.signature(original).bind(self, *args, **options)
        device, backend = call.arguments.get("device"), call.arguments.get("backend", "torch")
        if backend != "torch" or (device is not None and not str(device).startswith("plait")):
            return original(self, *args, **options)
        check_fit("sentence_transformers")
        if not (call.arguments.get("model_kwargs") or {}).get("device_map"):
            call.arguments["device"] = "cpu"
        original(*call.args, **call.kwargs)
        split_by_default(self)
