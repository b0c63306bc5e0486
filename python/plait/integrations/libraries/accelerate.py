"""Makes Accelerate, and so every trainer that is built on it, split its models on the device.

Accelerate has a fixed list of the kinds of distributed job, and takes no plug-in for another.
"""

import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torch import nn

from plait import _C, runtime
from plait.integrations.importing import when_imported
from plait.integrations.libraries import refusals
from plait.integrations.patching import check_fit, patch
from plait.parallel import own_rows

_Original = Callable[..., Any]

# By Accelerator's argument: what it asks for, and the variable by which `accelerate launch` asks for it.
_OTHER_ENGINES = {
    "deepspeed_plugin": ("DeepSpeed", "ACCELERATE_USE_DEEPSPEED"),
    "deepspeed_plugins": ("DeepSpeed", "ACCELERATE_USE_DEEPSPEED"),
    "fsdp_plugin": ("PyTorch's FSDP", "ACCELERATE_USE_FSDP"),
    "megatron_lm_plugin": ("Megatron-LM", "ACCELERATE_USE_MEGATRON_LM"),
    "parallelism_config": ("a ParallelismConfig", "ACCELERATE_USE_PARALLELISM_CONFIG"),
}


def set_up() -> None:
    when_imported("accelerate.state", _join_the_job)
    when_imported("accelerate.accelerator", _split_models)
    when_imported("accelerate.accelerator", _launch_between_phases)
    when_imported("accelerate.data_loader", _sync_between_batches)


def _join_the_job(module: ModuleType) -> None:
    """To Accelerate the job is one of CPU processes, whose collectives go over Gloo, but with another device."""

    @patch(module.PartialState, "_prepare_backend", "cpu")
    def _(original: _Original, self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        if cpu:
            return original(self, cpu, *args, **kwargs)
        self.device = runtime.device()
        if runtime.process_count() == 1:
            return None, module.DistributedType.NO
        _C.separate_processes()
        return "gloo", module.DistributedType.MULTI_CPU


def _split_models(module: ModuleType) -> None:
    @patch(module.Accelerator, "__init__", "cpu", "mixed_precision")
    def _(original: _Original, self: Any, *args: Any, **options: Any) -> None:
        if not options.get("cpu") and not module.PartialState._shared_state.get("_cpu"):
            check_fit("accelerate")
            for argument, (name, variable) in _OTHER_ENGINES.items():
                if options.get(argument) is not None or os.environ.get(variable, "").lower() == "true":
                    refusals.refuse_engine(name)
            if (options.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION")) == "fp8":
                raise ValueError('plait has no fp8 training. Use mixed_precision="bf16".')
        original(self, *args, **options)

    @patch(module.Accelerator, "prepare_model", "device_placement", "evaluation_mode")
    def _(original: _Original, self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self.device.type != "plait":
            refusals.check_other_device(model, self.device, "Accelerator", is_asked_for=self.state._cpu)
            return original(self, model, *args, **kwargs)
        own_rows.share_the_work(model)
        # That mode only leaves out the wrapping in DDP.
        return original(self, model, device_placement=False, evaluation_mode=True)

    @patch(module.Accelerator, "prepare_optimizer", "optimizer")
    def _(original: _Original, self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self.device.type == "plait":
            refusals.check_optimizer(optimizer)
        return original(self, optimizer, *args, **kwargs)


def _launch_between_phases(module: ModuleType) -> None:
    @patch(module.Accelerator, "backward")
    def _(original: _Original, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        own_rows.let_peers_catch_up()
        for model in self._models if self.sync_gradients and self.device.type == "plait" else ():
            own_rows.share_buffers(model)

    @patch(module.AcceleratedOptimizer, "step")
    def _(original: _Original, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        own_rows.let_peers_catch_up()


def _sync_between_batches(module: ModuleType) -> None:
    """Each step is then a program of its own, also in a loop that reads nothing."""

    def synced(original: _Original, self: Any) -> Iterator[Any]:
        on_device = module.PartialState._shared_state.get("device") == runtime.device()
        for batch in original(self):
            yield batch
            if on_device:
                runtime.sync()

    patch(module.DataLoaderShard, "__iter__")(synced)
    patch(module.DataLoaderDispatcher, "__iter__")(synced)
