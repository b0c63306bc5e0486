"""Keeps PEFT's adapters split, and equal in all processes.

PEFT makes an adapter on the host and then moves it. PyTorch's registration hooks come before that move, and PEFT
has no hook of its own.
"""

import copy
from collections.abc import Callable
from typing import Any

from torch import nn

from plait.integrations.importing import when_imported
from plait.integrations.libraries.first_process import random_state_of_the_first_process
from plait.integrations.patching import check_fit, patch
from plait.parallel import changes


def set_up() -> None:
    when_imported("peft.tuners.tuners_utils", _adapt_tuners)
    when_imported("peft.peft_model", _adapt_models)


def _adapt_tuners(module: Any) -> None:
    @patch(module.BaseTuner, "inject_adapter", "model")
    def inject_adapter(original: Any, tuner: Any, model: nn.Module, *args: Any, **options: Any) -> Any:
        result = _make(model, lambda: original(tuner, model, *args, **options))
        changes.shard_additions(model)
        return result

    @patch(module.BaseTuner, "_unload_and_optionally_merge")
    def unload(original: Any, *args: Any, **options: Any) -> Any:
        model = original(*args, **options)
        changes.unwrap(model)
        return model


def _adapt_models(module: Any) -> None:
    @patch(module.PeftModel, "_setup_prompt_encoder", "adapter_name")
    def set_up_prompts(original: Any, wrapper: Any, adapter_name: str) -> None:
        _make(wrapper, lambda: original(wrapper, adapter_name))
        changes.shard_as_part_of(wrapper.base_model, wrapper.prompt_encoder)

    @patch(module.PeftModel, "get_prompt_embedding_to_save", "adapter_name")
    def prompts_to_save(original: Any, wrapper: Any, adapter_name: str) -> Any:
        """Saving runs the prompt encoder. The one process that writes can do that only with a whole copy."""
        encoder = wrapper.prompt_encoder[adapter_name]
        wrapper.prompt_encoder._modules[adapter_name] = copy.deepcopy(encoder).cpu()
        try:
            return original(wrapper, adapter_name)
        finally:
            wrapper.prompt_encoder._modules[adapter_name] = encoder


def _make(model: nn.Module, add_adapter: Callable[[], Any]) -> Any:
    if not any(parameter.device.type == "plait" for parameter in model.parameters()):
        return add_adapter()
    check_fit("peft")
    with random_state_of_the_first_process():
        return add_adapter()
