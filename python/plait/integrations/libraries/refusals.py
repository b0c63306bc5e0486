"""The errors for what a library's user has asked for and plait cannot honour."""

from typing import NoReturn

import torch
from torch import nn

# Their kernels address the tensors' memory.
_FOREIGN_OPTIMIZERS = ("apex", "bitsandbytes", "deepspeed", "torchao")


def refuse_engine(name: str) -> NoReturn:
    raise ValueError(
        f"plait splits the model itself, and cannot do so together with {name}. Remove that setting. The default "
        "mesh splits weights, gradients and optimizer state over all devices; choose another with "
        "plait.set_global_mesh."
    )


def refuse_optimizer(name: str) -> NoReturn:
    raise ValueError(
        f"The optimizer {name} has kernels of its own, which cannot run on plait's device. Use torch.optim.AdamW "
        '(optim="adamw_torch_fused"), whose state plait splits over the devices, or Adafactor for less state.'
    )


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    kind = type(optimizer)
    if kind.__module__.partition(".")[0] in _FOREIGN_OPTIMIZERS:
        refuse_optimizer(f"{kind.__module__}.{kind.__name__}")


def check_other_device(model: object, device: torch.device, owner: str, *, is_asked_for: bool) -> None:
    """For a library's object that has chosen a device other than plait's."""
    if not is_asked_for:
        raise RuntimeError(
            f"The {owner} has chosen the device {device}, so plait would not be used. Call plait.use_spmd() before "
            f"making the {owner}."
        )
    if isinstance(model, nn.Module) and any(p.device.type == "plait" for p in model.parameters()):
        raise RuntimeError(
            f"The model is on the plait device, but the {owner} is set to the CPU, and would move it there. Remove "
            "that setting, or call model.cpu() first."
        )
