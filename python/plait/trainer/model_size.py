"""Refuses a model or a batch that is too large, before anything of that size is made."""

import contextlib
import json
import math
import os
import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers.utils import CONFIG_NAME, cached_file

import plait
from plait._hardware.machine import host_memory_of_a_device, memory_of_a_device
from plait.explain import wording
from plait.trainer import limits
from plait.trainer.config import InputError, ModelSection, TrainSection

_COUNTS_LAYERS = re.compile(r"(^|[._])(n_layer|num_layer|layers|blocks|depths?)$")


def check_architecture(model: ModelSection) -> None:
    """A configuration's constructor makes lists with an entry for each layer or label, so this comes before it."""
    if model.name is None:
        _check_counts(model.config, "model.config.")
        return
    try:
        path = cached_file(model.name, CONFIG_NAME, _raise_exceptions_for_missing_entries=False)
        if path is None:
            return
        if os.path.getsize(path) > limits.ARCHITECTURE_BYTES:
            raise InputError(f"{path} has more than {limits.ARCHITECTURE_BYTES:,} bytes, which is the limit.")
        with open(path, encoding="utf-8") as file:
            settings = json.load(file)
    except RecursionError:
        raise InputError(f"{path} {limits.TOO_DEEP}.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot make the model: {error}") from None
    if limits.is_too_deep(settings):
        raise InputError(f"{path} {limits.TOO_DEEP}.")
    _check_counts(settings, f"{path}: ")


def _check_counts(settings: Any, source: str) -> None:
    for key, count in limits.integers(settings):
        if _COUNTS_LAYERS.search(key) and count > limits.LAYERS:
            raise InputError(f"{source}{key} is {count:,}, but the limit is {limits.LAYERS:,}.")
        if key.endswith(("experts", "num_labels")) and count > limits.EXPERTS:
            raise InputError(f"{source}{key} is {count:,}, but the limit is {limits.EXPERTS:,}.")


@contextlib.contextmanager
def counting_modules() -> Iterator[None]:
    """Stops a model that grows by a setting of any other name."""
    count = 0

    def add(*_: Any) -> None:
        nonlocal count
        if (count := count + 1) > limits.MODULES:
            raise InputError(f"the model has more than {limits.MODULES:,} modules, which is the limit.")

    with nn.modules.module.register_module_module_registration_hook(add):
        yield


def state_bytes(module: nn.Module) -> int:
    """The bytes of weights, gradients and AdamW's two moments."""
    return sum(p.nbytes * (4 if p.requires_grad else 1) for p in module.parameters())


def check_memory(model: Any, train: TrainSection, microbatches: int) -> None:
    """It counts only what no mesh can do without, so it refuses no run that could fit."""
    devices = plait.global_runtime_device_count()
    available = max(memory_of_a_device(), train.memory_cap or 0) * devices
    have, on_hosts = f"but the devices have {wording.size(available)} in all", host_memory_of_a_device() * devices
    if (state := state_bytes(model) + sum(buffer.nbytes for buffer in model.buffers())) > available + on_hosts:
        have += f", and their hosts {wording.size(on_hosts)}" if on_hosts else ""
        raise InputError(
            f"the model's weights, gradients and optimizer state need {wording.size(state)}, {have}. Use a smaller "
            "model, or more devices."
        )
    tokens = math.ceil(train.batch_size / microbatches) * train.seq_len
    logits = tokens * model.config.get_text_config().vocab_size * (2 if train.dtype == "bfloat16" else 4)
    if logits > available * limits.LOGIT_TILES:
        raise InputError(
            f"the logits of a microbatch of {tokens:,} tokens need {wording.size(logits)}, {have}, and the limit "
            f"is {limits.LOGIT_TILES:,} times that. Lower train.batch_size or train.seq_len, or raise "
            "train.microbatches."
        )


def memory_advice(train: TrainSection) -> str:
    """A sentence with the trainer's settings that would help a step that does not fit."""
    remedies = ["a higher train.memory_cap"] if train.memory_cap else []
    remedies += ["more devices along mesh.dp_shard or mesh.tp", "a smaller train.batch_size or train.seq_len"]
    remedies += [] if train.dtype == "bfloat16" else ['train.dtype = "bfloat16"']
    return f"In the trainer's settings, try {'; '.join(remedies)}; or fewer weights to train, with model.freeze."
