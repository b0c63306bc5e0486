"""Keeps the padding of short rows out of the losses that a model adds to that of its labels."""

import contextlib
from typing import Any
from unittest import mock

import torch


def _drop_the_mask(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
    kwargs["attention_mask"] = None


def loss_without_padding(model: Any, inputs: dict[str, Any], is_token: torch.Tensor) -> Any:
    config = model.config.get_text_config()
    z_coefficient = getattr(model, "z_loss_coefficient", 0)
    with contextlib.ExitStack() as changes:
        if getattr(config, "output_router_logits", False):
            # The routers' loss takes the mask from the outer model. Attention needs none, as the padding is on the
            # right, and given one it would read it in the middle of the step and build a full square.
            inputs = inputs | {"attention_mask": is_token}
            if model.base_model is not model:
                changes.enter_context(model.base_model.register_forward_pre_hook(_drop_the_mask, with_kwargs=True))
        if z_coefficient:  # Bamba's own is a mean over all positions
            changes.enter_context(mock.patch.object(model, "z_loss_coefficient", 0))
        output = model(**inputs)
    if not z_coefficient:
        return output.loss
    squares = output.logits.logsumexp(-1).float().square()
    return output.loss + z_coefficient * (squares * is_token).sum() / is_token.sum()
