"""The arithmetic of training: a step of the optimizer, and a loss without one."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from plait.trainer.config import TrainSection
from plait.trainer.data import Batch
from plait.trainer.padding import loss_without_padding
from plait.trainer.rows import IGNORED


def learning_rate(train: TrainSection, step: int) -> float:
    """A linear warm-up, then a cosine. Steps count from 1."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    progress = (step - 1 - train.warmup_steps) / max(train.steps - train.warmup_steps, 1)
    floor = train.final_lr_fraction
    return train.lr * (floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2)


def make_optimizer(model: Any) -> torch.optim.Optimizer:
    trained = [p for p in model.parameters() if p.requires_grad]
    matrices, others = [p for p in trained if p.dim() >= 2], [p for p in trained if p.dim() < 2]
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups)


def _counted_tokens(microbatch: dict[str, torch.Tensor]) -> torch.Tensor:
    return (microbatch["labels"][:, 1:] != IGNORED).sum()


def _loss(model: Any, microbatch: dict[str, torch.Tensor], dtype: str) -> Any:
    inputs = {"input_ids": microbatch["input_ids"], "labels": microbatch["labels"], "use_cache": False}
    with torch.autocast("plait", torch.bfloat16, enabled=dtype == "bfloat16"):
        if "attention_mask" in microbatch:
            return loss_without_padding(model, inputs, microbatch["attention_mask"])
        return model(**inputs).loss


def accumulate(model: Any, batch: Batch, dtype: str = "float32") -> torch.Tensor:
    """Adds up the gradients of the mean loss over all the counted tokens, and gives that loss. Nothing is read
    between the microbatches, so that a pipeline can overlap them."""
    counts = [_counted_tokens(microbatch) for microbatch in batch]
    total, losses = torch.stack(counts).sum(), []
    for microbatch, count in zip(batch, counts, strict=True):
        loss = _loss(model, microbatch, dtype) * (count / total)
        loss.backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()


def train_step(
    model: Any, optimizer: torch.optim.Optimizer, batch: Batch, train: TrainSection, step: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives the loss and the gradient's norm. The rate and the decay come from the settings each time, so a run
    that resumes follows new ones."""
    lr = learning_rate(train, step)
    matrices, others = optimizer.param_groups
    matrices.update(lr=lr, weight_decay=train.weight_decay)
    others.update(lr=lr)
    loss = accumulate(model, batch, train.dtype)
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), train.max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()
    return loss, norm


def trial_gradient_norm(model: Any, batch: Batch, dtype: str) -> float:
    """The norm that a step would have. It changes nothing, not even the random numbers."""
    with torch.random.fork_rng([0], device_type="plait"):
        accumulate(model, batch, dtype)
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    model.zero_grad()
    return norm.item()


@torch.no_grad()
def evaluate(model: Any, batches: Iterable[Batch], dtype: str) -> float:
    """The mean loss of a counted token, without dropout. It leaves the random numbers of training as they were."""
    total, tokens = 0.0, 0
    model.eval()
    with torch.random.fork_rng([0], device_type="plait"):
        for batch in batches:
            parts = [(_loss(model, microbatch, dtype), _counted_tokens(microbatch)) for microbatch in batch]
            for loss, count in parts:
                total += loss.item() * int(count)
                tokens += int(count)
    model.train()
    return total / tokens
