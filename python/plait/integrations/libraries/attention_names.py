"""Maps the attention kernels that transformers knows by name to the device's, which gives the same results."""

from typing import Any

from torch import nn

from plait.integrations.importing import when_imported
from plait.integrations.patching import patch


def set_up() -> None:
    when_imported("transformers.modeling_utils", _choose_an_equal)


def _choose_an_equal(module: Any) -> None:
    """`AttentionInterface` can replace a name's function, but transformers first looks for the name's package or
    downloads its kernel, and models choose their masks by the name."""

    @patch(module.PreTrainedModel, "_check_and_adjust_attn_implementation", "attn_implementation")
    def choose(original: Any, model: Any, attn_implementation: str | None, *args: Any, **options: Any) -> Any:
        name = (attn_implementation or "").removeprefix("paged|")
        if name.startswith("flash_attention_") or name == "flex_attention" or ("/" in name and "flash" in name):
            # transformers' sdpa leaves out a cap on the scores. None stands for sdpa if the model has it.
            is_capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
            attn_implementation = "eager" if is_capped else None
            if "flash" in name and _keep_packed_sequences_apart not in model._forward_pre_hooks.values():
                model.register_forward_pre_hook(_keep_packed_sequences_apart, with_kwargs=True)
        elif "/" in name:
            raise ValueError(f'plait cannot run the kernel {name!r}. Use attn_implementation="sdpa".')
        return original(model, attn_implementation, *args, **options)


def _keep_packed_sequences_apart(model: nn.Module, args: Any, options: dict[str, Any]) -> Any:
    """FlashAttention finds the sequences of a row from its positions. The masks do so only if there is no cache."""
    given = {name for name, value in options.items() if value is not None}
    is_packed = "position_ids" in given and not given & {"attention_mask", "past_key_values", "use_cache"}
    makes_cache = getattr(model.config.get_text_config(), "use_cache", False)  # type: ignore[union-attr,operator]
    return (args, options | {"use_cache": False}) if is_packed and makes_cache else None
