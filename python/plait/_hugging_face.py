"""Makes Hugging Face's Trainer use the device."""

import functools
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from torch import nn

_MODULE = "transformers.trainer"
_REFUSAL = """The model is on the plait device, but the Trainer would move it to {device}. Call plait.use_spmd
before making the TrainingArguments, and leave use_cpu off. Or write the loop yourself:

    optimizer = torch.optim.AdamW(model.parameters())
    for batch in plait.MpDeviceLoader(loader, plait.device()):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def _adapt(module: ModuleType) -> None:
    own_choice, original = module.TrainingArguments.device.fget, module.Trainer.__init__

    def device(self: Any) -> Any:
        """Accelerate finds plait as PyTorch's accelerator, but TrainingArguments knows only a fixed list."""
        chosen, state = own_choice(self), self.distributed_state
        return state.device if state is not None and state.device.type == "plait" else chosen

    @functools.wraps(original)
    def checked(self: Any, model: Any = None, args: Any = None, *rest: Any, **options: Any) -> None:
        on_device = isinstance(model, nn.Module) and any(p.device.type == "plait" for p in model.parameters())
        if on_device and args is not None and args.device.type != "plait":
            raise RuntimeError(_REFUSAL.format(device=args.device))
        original(self, model, args, *rest, **options)

    module.TrainingArguments.device = property(device)
    module.Trainer.__init__ = checked


class _AdaptOnImport(importlib.abc.MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(fullname, path) if fullname == _MODULE else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                _adapt(module)

            loader.exec_module = execute_and_adapt
        return spec


def set_up() -> None:
    """Importing the Trainer takes seconds, so this waits for the user to do that."""
    if _MODULE in sys.modules:
        _adapt(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _AdaptOnImport())
