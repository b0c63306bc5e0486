"""The training loop. It uses nothing that a user's own script could not."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import plait
from plait.trainer import data, report
from plait.trainer.config import Config, InputError, TrainSection
from plait.trainer.model import export, load_model, sample
from plait.trainer.tokenizer import load_tokenizer


def _lr_factor(train: TrainSection, steps_done: int) -> float:
    """A linear warm-up, then a cosine."""
    if steps_done < train.warmup_steps:
        return (steps_done + 1) / train.warmup_steps
    progress = (steps_done - train.warmup_steps) / max(train.steps - train.warmup_steps, 1)
    return train.final_lr_fraction + (1 - train.final_lr_fraction) * (1 + math.cos(math.pi * progress)) / 2


def _optimizer(model: Any, train: TrainSection) -> torch.optim.Optimizer:
    matrices = [p for p in model.parameters() if p.dim() >= 2]
    others = [p for p in model.parameters() if p.dim() < 2]
    groups = [{"params": matrices, "weight_decay": train.weight_decay}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=train.lr)


def accumulate(model: Any, microbatches: Sequence[dict[str, torch.Tensor]]) -> torch.Tensor:
    """Adds up the gradients of the mean loss over all their counted tokens, and gives that loss."""
    counts = [(batch["labels"][:, 1:] != -100).sum() for batch in microbatches]
    total, losses = torch.stack(counts).sum(), []
    for batch, count in zip(microbatches, counts, strict=True):
        loss = model(**batch, use_cache=False).loss * (count / total)
        loss.backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()


def train_model(config: Config) -> None:
    train = config.train
    tokenizer = load_tokenizer(config)
    samples = data.read_samples(config, tokenizer)
    torch.manual_seed(train.seed)
    model = load_model(config, tokenizer)
    folder = Path(config.output.dir).expanduser()
    try:
        devices, rest = divmod(config.mesh.device_count(), int(os.environ.get("WORLD_SIZE") or 1))
        if rest:
            raise InputError(
                f"the mesh's {config.mesh.device_count()} devices cannot be shared equally by the processes."
            )
        plait.use_spmd(devices)
        mesh = plait.make_mesh(**config.mesh.sizes())
        plait.parallelize(model, mesh)
        if plait.process_index() == 0:
            report.prepare_folder(folder)
    except (ValueError, OSError) as error:
        raise InputError(str(error)) from None

    optimizer = _optimizer(model, train)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: _lr_factor(train, done))
    parameters = sum(p.numel() for p in model.parameters())
    report.say(
        f"Training {type(model).__name__} ({parameters:,} parameters) on {samples.numel():,} tokens, on {mesh}."
    )
    with report.step_log(folder, config) as log:
        for step, microbatches in enumerate(
            plait.MpDeviceLoader(data.batches(samples, config), plait.device()), start=1
        ):
            loss = accumulate(model, [{"input_ids": ids, "labels": ids} for ids in microbatches])
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), train.max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
            if not math.isfinite(loss.item() + norm.item()):
                raise InputError(
                    f"step {step} has loss {loss.item()} and gradient norm {norm.item()}. Try a lower train.lr."
                )
            log(step, loss.item(), float(schedule.get_last_lr()[0]))
            schedule.step()
            saves = step == train.steps or (config.output.save_every and step % config.output.save_every == 0)
            if saves and plait.process_index() == 0:
                export(model, tokenizer, folder / report.MODEL)
    report.say(f"The model is in {folder / report.MODEL}, and the losses are in {folder / report.METRICS}.")
    if config.output.sample_tokens:
        report.say(f"\nA sample:\n{sample(model, tokenizer, config)}")
