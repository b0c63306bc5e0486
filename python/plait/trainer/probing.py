"""Tries the model on a few tokens. Not all that transformers calls causal language models behave like one."""

import math
from typing import Any

import torch

import plait
from plait.trainer.config import InputError
from plait.trainer.rows import IGNORED

_LENGTH = 8
# Far above the rounding that another order of a mixture's tokens brings, and far below what attention passes on.
_LEAK = 1e-4


def _shift_labels(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if (labels := kwargs.get("labels")) is not None:
        kwargs["labels"] = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


def _try(model: Any, ids: list[int], keeps_logits: bool = True) -> tuple[Any, float]:
    """The logits, and the loss of a row whose only label is its first."""
    row, labels = (
        torch.tensor([each], device=plait.device()) for each in (ids, ids[:1] + [IGNORED] * len(ids[1:]))
    )
    try:
        output = model(input_ids=row, labels=labels, use_cache=False)
        logits, loss = output.logits if keeps_logits else None, output.loss
        del output  # a long row's logits need not fit, unless they are still alive at the read
        return logits, loss.item()
    except (torch.OutOfMemoryError, torch.distributed.DistError):
        raise
    except Exception as error:  # models have no common class for theirs
        raise InputError(
            f"the model fails on a row of {len(ids)} tokens. Check its settings and train.seq_len. {error}"
        ) from None


@torch.no_grad()
def make_causal(model: Any, seq_len: int) -> None:
    """Afterwards the model's loss is that of predicting each next label. A model that cannot run, or that sees the
    tokens that it is to predict, is refused."""
    size, length = model.config.get_text_config().vocab_size, min(seq_len, _LENGTH)
    model.eval()
    (logits, loss), (other, _) = (
        _try(model, [size // 2, *[rest] * (length - 1)]) for rest in (size // 3, size - 1)
    )
    logits, other = logits.cpu()[0, 0], other.cpu()[0, 0]
    model.train()
    if logits.isnan().any():
        raise InputError("the model's logits are not numbers, before any training. Check its weights and settings.")
    if (logits - other).abs().max() > _LEAK * logits.abs().max():
        raise InputError(f"{type(model).__name__} attends to later tokens, so it would only learn to copy them.")
    if not math.isnan(loss):  # BART's kin take a label to belong to its own position
        model.register_forward_pre_hook(_shift_labels, with_kwargs=True)


@torch.no_grad()
def check_a_whole_row(model: Any, seq_len: int) -> None:
    """Some models have a limit on the length that their configuration does not show."""
    model.eval()
    _try(model, [model.config.get_text_config().vocab_size // 2] * seq_len, keeps_logits=False)
    model.train()
