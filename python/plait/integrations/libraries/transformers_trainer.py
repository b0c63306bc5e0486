"""What transformers' `Trainer`, and those of TRL and sentence-transformers, need beyond Accelerate's changes."""

import copy
import os
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

from plait._nested import map_tensors
from plait.integrations import device_module
from plait.integrations.importing import when_imported
from plait.integrations.libraries import refusals
from plait.integrations.patching import check_fit, patch
from plait.parallel import own_rows

_Original = Callable[..., Any]

_FOREIGN_OPTIMIZER = re.compile("[0-9]bit|bnb|ademamix|apex|xla|npu")


def set_up() -> None:
    when_imported("transformers.training_args", _choose_the_device)
    when_imported("transformers.training_args", _check_the_settings)
    when_imported("transformers.trainer", _split_the_model)
    when_imported("transformers.trainer", _keep_the_random_state)
    when_imported("transformers.trainer", _save_plain_arguments)
    when_imported("transformers.trainer_pt_utils", _collect_on_the_host)


def _is_on_plait(arguments: Any) -> bool:
    return arguments.distributed_state is not None and arguments.distributed_state.device.type == "plait"


def _choose_the_device(module: ModuleType) -> None:
    """`TrainingArguments` knows a fixed list of devices, also for bfloat16, and has no setting for another. It
    counts the visible GPUs, for `Trainer` to multiply the batch by, but those GPUs are one device here."""

    @patch(module.TrainingArguments, "device")
    def _(original: _Original, self: Any) -> Any:
        chosen = original(self)  # this sets up distributed_state
        return self.distributed_state.device if _is_on_plait(self) else chosen

    @patch(module.TrainingArguments, "n_gpu")
    def _(original: _Original, self: Any) -> Any:
        count = original(self)
        return 1 if _is_on_plait(self) else count

    patch(module, "is_torch_bf16_gpu_available")(lambda original: True)


def _check_the_settings(module: ModuleType) -> None:
    """No callback runs before the settings take effect."""

    @patch(module.TrainingArguments, "__post_init__")
    def _(original: _Original, self: Any) -> None:
        if not self.use_cpu:
            if self.deepspeed:
                refusals.refuse_engine("DeepSpeed")
            if self.fsdp:
                refusals.refuse_engine("PyTorch's FSDP")
            if _FOREIGN_OPTIMIZER.search(name := module.OptimizerNames(self.optim).value):
                refusals.refuse_optimizer(name)
            if self.use_liger_kernel:
                raise ValueError(
                    "Liger's kernels cannot run on plait's device, which fuses ops itself. Remove use_liger_kernel."
                )
        original(self)


def _split_the_model(module: ModuleType) -> None:
    """`Trainer` moves the model in its constructor, before any callback runs, and TRL's go on to use it there."""

    @patch(module.Trainer, "__init__", "model", "args")
    def _(original: _Original, self: Any, model: Any = None, args: Any = None, *rest: Any, **options: Any) -> None:
        check_fit("transformers")
        if args is not None and args.device.type != "plait":
            is_asked_for = args.use_cpu or "ACCELERATE_USE_CPU" in os.environ
            refusals.check_other_device(model, args.device, "TrainingArguments", is_asked_for=is_asked_for)
        original(self, model, args, *rest, **options)

    @patch(module.Trainer, "_move_model_to_device", "model", "device")
    def _(original: _Original, self: Any, model: nn.Module, device: torch.device) -> None:
        if device.type == "plait":
            own_rows.share_the_work(model)
        else:
            original(self, model, device)


def _keep_the_random_state(module: ModuleType) -> None:
    """`Trainer` saves the states of a fixed list of devices. A callback would run only after the checkpoint counts
    as complete, and none runs where the states are restored."""

    def path(trainer: Any, folder: str) -> str:
        return os.path.join(folder, f"rng_state_plait_{trainer.args.process_index}.pth")

    @patch(module.Trainer, "_save_rng_state", "output_dir")
    def _(original: _Original, self: Any, output_dir: str) -> None:
        original(self, output_dir)
        if _is_on_plait(self.args):
            torch.save(device_module.get_rng_state(), path(self, output_dir))

    @patch(module.Trainer, "_load_rng_state", "checkpoint")
    def _(original: _Original, self: Any, checkpoint: str | None) -> None:
        original(self, checkpoint)
        if checkpoint is not None and os.path.isfile(path(self, checkpoint)):  # not if it was trained elsewhere
            device_module.set_rng_state(torch.load(path(self, checkpoint), weights_only=True))


def _save_plain_arguments(module: ModuleType) -> None:
    """`training_args.bin` is a pickle of the arguments with their device, which only plait could read."""

    @patch(module.Trainer, "save_model", "output_dir")
    def _(original: _Original, self: Any, *args: Any, **kwargs: Any) -> None:
        arguments = self.args
        if _is_on_plait(arguments):
            self.args = copy.copy(arguments)
            self.args.distributed_state = copy.copy(arguments.distributed_state)
            self.args.distributed_state.device = self.args._setup_devices = torch.device("cpu")
        try:
            original(self, *args, **kwargs)
        finally:
            self.args = arguments


def _collect_on_the_host(module: ModuleType) -> None:
    """An evaluation joins each batch's predictions to those before. On the device that is a new shape, and so a new
    program, for every batch. `eval_accumulation_steps` would do, but is the user's to set."""

    @patch(module.EvalLoopContainer, "add", "tensors")
    def _(original: _Original, self: Any, tensors: Any) -> None:
        original(self, map_tensors(lambda t: t.cpu() if t.device.type == "plait" else t, tensors))
