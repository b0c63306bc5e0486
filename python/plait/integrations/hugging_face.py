"""Makes transformers and its Trainer work on the device."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

from torch import nn

from plait.integrations.importing import when_imported

_REFUSAL = """The model is on the plait device, but the Trainer would move it to {device}. Call plait.use_spmd
before making the TrainingArguments, and leave use_cpu off. Or write the loop yourself:

    optimizer = torch.optim.AdamW(model.parameters())
    for batch in plait.MpDeviceLoader(loader, plait.device()):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def set_up() -> None:
    when_imported("kernels._internals.layer.kernelize", _accept_the_device_for_hub_kernels)
    when_imported("transformers.training_args", _choose_the_device)
    when_imported("transformers.trainer", _refuse_to_move_the_model)


def _accept_the_device_for_hub_kernels(module: Any) -> None:
    """A model from `from_pretrained` looks for hub kernels again at each `train()` or `eval()`, and `kernels`
    refuses a device outside a fixed list. Once accepted, the device has no kernels, so layers keep their `forward`.

    `model.use_kernels = False` would have to come before the move, and nothing is told of `model.to("plait")`.
    """
    if validate := getattr(module, "_validate_device_type", None):
        module._validate_device_type = lambda device_type: device_type == "plait" or validate(device_type)


def _choose_the_device(module: ModuleType) -> None:
    """Accelerate finds plait as PyTorch's accelerator, but `TrainingArguments` knows only a fixed list, and has no
    setting for the device. It also counts the visible GPUs, for `Trainer` to multiply the batch by and to wrap the
    model in `DataParallel`, but those GPUs are one device here."""
    arguments = module.TrainingArguments
    own_device, own_count = arguments.device.fget, arguments.n_gpu.fget

    def on_plait(self: Any) -> bool:
        return self.distributed_state is not None and self.distributed_state.device.type == "plait"

    def device(self: Any) -> Any:
        chosen = own_device(self)  # this sets up distributed_state
        return self.distributed_state.device if on_plait(self) else chosen

    def n_gpu(self: Any) -> Any:
        count = own_count(self)
        return 1 if on_plait(self) else count

    arguments.device, arguments.n_gpu = property(device), property(n_gpu)


def _refuse_to_move_the_model(module: ModuleType) -> None:
    """`Trainer` moves the model in its constructor, which would drop the shardings, before any callback runs."""
    original = module.Trainer.__init__

    @functools.wraps(original)
    def checked(self: Any, model: Any = None, args: Any = None, *rest: Any, **options: Any) -> None:
        on_device = isinstance(model, nn.Module) and any(p.device.type == "plait" for p in model.parameters())
        if on_device and args is not None and args.device.type != "plait":
            raise RuntimeError(_REFUSAL.format(device=args.device))
        original(self, model, args, *rest, **options)

    module.Trainer.__init__ = checked


def after_resizing(callback: Callable[[nn.Module], None]) -> None:
    """`resize_token_embeddings` assigns to the `data` of the embedding's weight. No hook of transformers or of
    PyTorch is told of that."""

    def adapt(module: ModuleType) -> None:
        original = module.PreTrainedModel.resize_token_embeddings

        @functools.wraps(original)
        def resize(self: Any, *args: Any, **kwargs: Any) -> Any:
            embeddings = original(self, *args, **kwargs)
            callback(self)
            return embeddings

        module.PreTrainedModel.resize_token_embeddings = resize

    when_imported("transformers.modeling_utils", adapt)


@contextlib.contextmanager
def plain_rows() -> Iterator[None]:
    """Within it, models take each row for one sequence that needs no mask, and do not read the batch to check.

    A read in the middle of a step waits for the step before. transformers skips these two only while it is being
    traced, and then builds a full mask. Given an `attention_mask`, it reads that instead.
    """
    with (
        mock.patch("transformers.masking_utils.find_packed_sequence_indices", lambda *_: None, create=True),
        mock.patch(
            "transformers.PreTrainedModel.warn_if_padding_and_no_attention_mask", lambda *_: None, create=True
        ),
    ):
        yield
