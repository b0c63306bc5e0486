"""An accelerator and a strategy for Lightning, under either of its names, which its `Trainer` takes by default."""

import functools
import importlib
import os
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from plait import _C, runtime
from plait.integrations import device_module
from plait.integrations.importing import when_imported
from plait.integrations.libraries import refusals
from plait.integrations.patching import check_fit, patch
from plait.parallel import own_rows

_Original = Callable[..., Any]

_MIXED = {"16": "16-mixed", "16-mixed": "16-mixed", "bf16": "bf16-mixed", "bf16-mixed": "bf16-mixed"}
_MAPPED_STRATEGIES = ("auto", "ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false", "fsdp")
_BEFORE_THE_UPDATE = (
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
)
_RANDOM_STATES = "plait_rng_states"


def set_up() -> None:
    for package, fabric in ("lightning.pytorch", "lightning.fabric"), ("pytorch_lightning", "lightning_fabric"):
        when_imported(package, _be_the_default)
        when_imported(fabric, _refuse_fabric)


def _be_the_default(pl: ModuleType) -> None:
    """Lightning takes any accelerator and strategy that it is given, but "auto" chooses from a fixed list. No
    hook of a model runs before a strategy for another device has moved it."""
    library = pl.__name__.partition(".")[0]
    made_since_the_start: weakref.WeakSet[Any] = weakref.WeakSet()

    @patch(pl.trainer.connectors.accelerator_connector._AcceleratorConnector, "__init__", "accelerator", "strategy")
    def _(original: _Original, self: Any, **options: Any) -> None:
        check_fit(library)
        if options["accelerator"] in ("auto", "gpu", "cuda", "plait"):
            options |= _for_plait(pl, **options)
        original(self, **options)
        made_since_the_start.add(self.strategy)

    @patch(pl.strategies.Strategy, "connect", "model")
    def _(original: _Original, self: Any, model: Any) -> None:
        check_fit(library)
        if (device := self.root_device).type != "plait":
            refusals.check_other_device(model, device, "Trainer", is_asked_for=self in made_since_the_start)
        original(self, model)


def _refuse_fabric(fabric: ModuleType) -> None:
    """It would train on another device without a word."""

    @patch(fabric.Fabric, "__init__", "accelerator")
    def _(original: _Original, self: Any, **options: Any) -> None:
        if options.get("accelerator") != "cpu":
            raise ValueError(
                "plait has no strategy for Lightning Fabric. Use Lightning's Trainer, Accelerate, or "
                "plait.parallelize in your own loop."
            )
        original(self, **options)


def _for_plait(
    pl: ModuleType, *, strategy: Any, devices: Any, precision: Any, plugins: Any, sync_batchnorm: bool, **_: Any
) -> dict[str, Any]:
    """The arguments of `Trainer` that change."""
    if strategy not in _MAPPED_STRATEGIES and type(strategy) is not pl.strategies.DDPStrategy:
        refusals.refuse_engine(f"the strategy {strategy if isinstance(strategy, str) else type(strategy).__name__}")
    count = runtime.process_count()
    on_this_host = int(os.environ.get("LOCAL_WORLD_SIZE", count))
    if str(devices) not in ("auto", "-1", "1", "[0]", str(on_this_host)):
        raise ValueError(
            f"The Trainer has devices={devices!r}, but on plait it starts no processes. Remove that setting, and "
            "call plait.use_spmd(devices=...) or start the script with torchrun."
        )
    if sync_batchnorm and count > 1:
        raise ValueError(
            "plait has no SyncBatchNorm between processes. Remove sync_batchnorm. In one process with several "
            "devices, a batch norm sees the whole batch."
        )
    plugins = [] if plugins is None else list(plugins) if isinstance(plugins, list | tuple) else [plugins]
    if mixed := _MIXED.get(str(precision)):
        precision, plugins = None, [*plugins, pl.plugins.MixedPrecision(mixed, "plait")]
    return {
        "accelerator": _accelerator(pl)(),
        "strategy": _alone(pl)(runtime.device()) if count == 1 else _together(pl)(),
        "devices": on_this_host,
        "num_nodes": count // on_this_host,
        "precision": precision,
        "plugins": plugins,
    }


@functools.cache
def _accelerator(pl: ModuleType) -> Any:
    class PlaitAccelerator(pl.accelerators.Accelerator):  # type: ignore[misc, name-defined]
        def setup_device(self, device: torch.device) -> None:
            """There is one device, and it is always current."""

        def teardown(self) -> None:
            runtime.sync(wait=True)

        def get_device_stats(self, device: torch.device) -> dict[str, Any]:
            return {"peak_bytes": _C.peak_bytes()}

        parse_devices = staticmethod(int)
        get_parallel_devices = staticmethod(lambda count: [runtime.device()] * count)
        auto_device_count = staticmethod(device_module.device_count)
        is_available = staticmethod(device_module.is_available)
        name = staticmethod(lambda: "plait")

    return PlaitAccelerator


@functools.cache
def _alone(pl: ModuleType) -> Any:
    class PlaitStrategy(_steps(pl), pl.strategies.SingleDeviceStrategy):  # type: ignore[misc, name-defined]
        pass

    return PlaitStrategy


@functools.cache
def _together(pl: ModuleType) -> Any:
    environments = importlib.import_module(f"{pl.__name__}.plugins.environments")

    class PlaitStrategy(_steps(pl), pl.strategies.DDPStrategy):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            super().__init__(
                cluster_environment=environments.TorchElasticEnvironment(), process_group_backend="gloo"
            )

        def setup_distributed(self) -> None:
            _C.separate_processes()
            if not dist.is_initialized():
                dist.init_process_group("gloo")
            super().setup_distributed()

        def setup(self, trainer: Any) -> None:
            pl.strategies.Strategy.setup(self, trainer)

        def _setup_model(self, model: Any) -> Any:
            return model

    return PlaitStrategy


@functools.cache
def _steps(pl: ModuleType) -> Any:
    class Steps(pl.strategies.Strategy):  # type: ignore[misc, name-defined]
        """What is the same for one process and for several."""

        _random_states: list[torch.Tensor] | None = None

        def model_to_device(self) -> None:
            own_rows.share_the_work(self.model)

        def setup_optimizers(self, trainer: Any) -> None:
            super().setup_optimizers(trainer)
            for optimizer in self.optimizers:
                refusals.check_optimizer(optimizer)

        def batch_to_device(self, *args: Any, **kwargs: Any) -> Any:
            runtime.sync()
            return super().batch_to_device(*args, **kwargs)

        def post_backward(self, closure_loss: torch.Tensor) -> None:
            """The step stays one program, unless the user's code runs before the update."""
            module = self.lightning_module
            owners = [(module, pl.LightningModule), *((each, pl.Callback) for each in module.trainer.callbacks)]
            if not module.automatic_optimization or any(
                getattr(type(owner), name, None) is not getattr(base, name, None)
                for owner, base in owners
                for name in _BEFORE_THE_UPDATE
            ):
                own_rows.let_peers_catch_up()

        def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
            result = super().optimizer_step(*args, **kwargs)
            own_rows.let_peers_catch_up()
            own_rows.share_buffers(self.model)
            return result

        def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            states = [
                self.broadcast(device_module.get_rng_state(), rank) for rank in range(runtime.process_count())
            ]
            super().save_checkpoint(checkpoint | {_RANDOM_STATES: states}, *args, **kwargs)

        def load_optimizer_state_dict(self, checkpoint: dict[str, Any]) -> None:
            super().load_optimizer_state_dict(checkpoint)
            self._random_states = checkpoint.get(_RANDOM_STATES)

        def on_train_start(self) -> None:
            if self._random_states:
                device_module.set_rng_state(self._random_states[runtime.process_index() % len(self._random_states)])
            self._random_states = None

        def teardown(self) -> None:
            """Lightning's own would move the model and the optimizers to the CPU, and so off their mesh."""
            for part in self.precision_plugin, self.accelerator, self.checkpoint_io:
                part.teardown()

    return Steps
