"""Lets safetensors load onto the device, and makes the files of `torch.save` load without plait."""

import io
import sys
from types import ModuleType
from typing import Any, Self

import torch

from plait.integrations.importing import when_imported
from plait.integrations.patching import patch

_BEFORE_ALL_DEVICES = 9  # PyTorch asks for a storage's tag in this order, and its own numbers start at 10


def set_up() -> None:
    _save_as_the_hosts()
    when_imported("safetensors", _open_on_the_device)


def _save_as_the_hosts() -> None:
    """A file names each tensor's device, and `torch.load` refuses a name that it does not know."""

    def tag(storage: Any) -> str | None:
        return "cpu" if storage.device.type == "plait" else None

    torch.serialization.register_package(_BEFORE_ALL_DEVICES, tag, lambda storage, location: None)

    # `pickle` writes a storage with `torch.save` too, and a tagger is not told who asks.
    @patch(torch.TypedStorage, "__reduce__")
    def stay_on_the_device(original: Any, storage: Any) -> Any:
        load, arguments = original(storage)
        return _unpickle_on_the_device if storage._untyped_storage.device.type == "plait" else load, arguments


def _unpickle_on_the_device(saved: bytes) -> Any:
    return torch.load(io.BytesIO(saved), map_location="plait", weights_only=False)


class _Uploading:
    """An open file or one of its slices, whose tensors go to the device."""

    def __init__(self, on_host: Any) -> None:
        self._on_host = on_host

    def __getattr__(self, name: str) -> Any:
        return getattr(self._on_host, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._on_host.__exit__(*error)

    def __getitem__(self, index: Any) -> Any:
        return self._on_host[index].to("plait")

    def get_tensor(self, name: str) -> Any:
        return self._on_host.get_tensor(name).to("plait")

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: t.to("plait") for name, t in self._on_host.get_tensors().items()}

    def get_slice(self, name: str) -> "_Uploading":
        return _Uploading(self._on_host.get_slice(name))


def _open_on_the_device(safetensors: ModuleType) -> None:
    """`safe_open`, which all of safetensors' loading goes through, has a fixed list of devices in compiled code."""
    compiled = safetensors.safe_open

    @patch(safetensors, "safe_open")
    def safe_open(original: Any, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if isinstance(device, int) or str(device).partition(":")[0] == "plait":
            return _Uploading(original(filename, framework, "cpu", **options))
        return original(filename, framework, device, **options)

    for module in list(sys.modules.values()):
        # Any other way to look would wake a lazy module.
        names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        if names.get("safe_open") is compiled and not names["__name__"].endswith("_safetensors_rust"):
            names["safe_open"] = safetensors.safe_open
