"""Makes transformers' models work on the device."""

import contextlib
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

from torch import nn

from plait import _C
from plait.integrations.importing import when_imported
from plait.integrations.patching import patch


def set_up() -> None:
    when_imported("kernels._internals.layer.kernelize", _accept_the_device_for_hub_kernels)
    when_imported("transformers.modeling_utils", _convert_saved_weights_on_the_host)
    when_imported("transformers.generation.utils", _generate_together)


def _accept_the_device_for_hub_kernels(module: Any) -> None:
    """A model from `from_pretrained` looks for hub kernels again at each `train()` or `eval()`, and `kernels`
    refuses a device outside a fixed list. Once accepted, the device has no kernels, so layers keep their `forward`.

    `model.use_kernels = False` would have to come before the move, and nothing is told of `model.to("plait")`.
    """
    if validate := getattr(module, "_validate_device_type", None):
        module._validate_device_type = lambda device_type: device_type == "plait" or validate(device_type)


def _convert_saved_weights_on_the_host(module: ModuleType) -> None:
    """`save_pretrained` cuts some weights, such as a mixture's experts, into those of the model's original format.
    The one process that writes can read split weights alone, but cannot compute with them."""

    @patch(module, "revert_weight_conversion", "model", "state_dict")
    def _(original: Callable[..., Any], model: Any, state_dict: dict[str, Any]) -> Any:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        may_write_alone = _C.process_count() > 1 and os.environ.get("LOCAL_RANK", "0") == "0"
        if may_write_alone and any(
            isinstance(each, WeightConverter) for each in get_model_conversion_mapping(model)
        ):
            state_dict = {name: t.cpu() if t.device.type == "plait" else t for name, t in state_dict.items()}
        return original(model, state_dict)


def _generate_together(module: ModuleType) -> None:
    """A process that has finished its rows must go on gathering weights for the others. transformers does so only
    for DeepSpeed and FSDP, and its trainers pass `synced_gpus=False` for anything else."""

    @patch(module.GenerationMixin, "_extract_generation_mode_kwargs", "synced_gpus")
    def _(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        options = original(self, *args, **kwargs)
        if _C.are_processes_separate() and self.device.type == "plait":
            options["synced_gpus"] = True
        return options


def after_resizing(callback: Callable[[nn.Module], None]) -> None:
    """`resize_token_embeddings` assigns to the `data` of the embedding's weight. No hook of transformers or of
    PyTorch is told of that."""

    def adapt(module: ModuleType) -> None:
        @patch(module.PreTrainedModel, "resize_token_embeddings")
        def _(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
            embeddings = original(self, *args, **kwargs)
            callback(self)
            return embeddings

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
