"""Makes transformers' `pipeline` run split on the device, unless it is told another one."""

import inspect
from typing import Any

import torch

from plait.integrations.importing import when_imported
from plait.integrations.patching import check_fit, patch
from plait.parallel.by_default import split_by_default


def set_up() -> None:
    when_imported("transformers.pipelines.base", _choose_the_device)


def _choose_the_device(module: Any) -> None:
    """A pipeline looks for an accelerator in a fixed list. It finds none, and moves the model to the CPU."""

    @patch(module.Pipeline, "__init__", "model", "device")
    def initialise(original: Any, self: Any, *args: Any, **options: Any) -> None:
        call = inspect.signature(original).bind(self, *args, **options)
        model, device = call.arguments["model"], call.arguments.get("device")
        if device is None:
            on_device = getattr(model, "hf_device_map", None) is None
        elif isinstance(device, int):
            on_device = device >= 0
        else:
            on_device = torch.device(device).type == "plait"
        if not on_device:
            return original(self, *args, **options)  # type: ignore[no-any-return]
        check_fit("transformers")
        split_by_default(model)
        call.arguments["device"] = torch.device("plait", 0)
        original(*call.args, **call.kwargs)
        if (assistant := getattr(self, "assistant_model", None)) is not None:
            split_by_default(assistant)
