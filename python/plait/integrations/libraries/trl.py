"""Gives TRL's trainers a language-model head that stays split."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from plait.integrations.importing import when_imported
from plait.integrations.patching import patch


def set_up() -> None:
    when_imported("trl.kernels.chunked_logprob", _take_all_tokens_at_once)


def _take_all_tokens_at_once(module: ModuleType) -> None:
    """TRL's head loops over runs of tokens and of the vocabulary. Those cut across the devices' shards, so each run
    would be gathered. No setting turns the loop off."""

    @patch(module.ChunkedLogProbFunction, "apply")
    def _(original: Callable[..., Any], cls: type, hidden: Tensor, *args: Any) -> Any:
        if hidden.device.type != "plait" or len(args) != 11:
            return original(cls, hidden, *args)
        weight, bias, targets, temperature, _, cap, scale, outputs, support_ids, score_ids, vocabulary = args
        if support_ids is not None or score_ids is not None:
            return original(cls, hidden, *args)
        if not torch.is_autocast_enabled("plait"):
            weight, bias = (None if t is None else t.to(hidden.dtype) for t in (weight, bias))
        logits = torch.nn.functional.linear(hidden, weight, bias)[:, :vocabulary].float() * scale
        if cap is not None:
            logits = cap * torch.tanh(logits / cap)
        return _statistics(logits / temperature, targets, outputs)


def _statistics(logits: Tensor, targets: Tensor, outputs: tuple[str, ...]) -> tuple[Tensor | None, ...]:
    logs = logits.log_softmax(-1)
    optional: dict[str, Callable[[], Tensor]] = {
        "entropy": lambda: -(logs.exp() * logs).sum(-1),
        "log_sum_sq_probs": lambda: (2 * logs.detach()).logsumexp(-1),
        "mean_logits": lambda: logits.detach().mean(-1),
        "is_top1": lambda: logits.detach().argmax(-1) == targets,
    }
    chosen = -torch.nn.functional.nll_loss(logs, targets, reduction="none")
    return chosen, *(make() if name in outputs else None for name, make in optional.items()), None
