"""From rows to batches. The order depends on the seed alone, and is computed rather than stored."""

import hashlib
from collections.abc import Iterator, Sequence

import torch

from plait.trainer.config import TrainSection
from plait.trainer.rows import Rows

Batch = list[dict[str, torch.Tensor]]


def row_at(position: int, count: int, seed: int) -> int:
    """The row at a position of an endless run, in which each epoch has all `count` rows in an order of its own.

    A Feistel network permutes the numbers of an even count of bits. Applying it again until the result is below
    `count` permutes those.
    """
    epoch, number = divmod(position, count)
    bits = (max(count - 1, 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = number >> bits, number & mask
        for turn in range(8):
            noise = hashlib.blake2b(f"{seed} {epoch} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise, "little")) & mask
        number = left << bits | right
        if number < count:
            return number


def _batch(rows: Rows, positions: Sequence[int], seed: int, microbatches: int) -> Batch:
    numbers = torch.tensor([row_at(position, len(rows), seed) for position in positions])
    return [rows.read(part.tolist()) for part in numbers.tensor_split(microbatches) if len(part)]


def training_batches(rows: Rows, train: TrainSection, microbatches: int, start: int, steps: int) -> Iterator[Batch]:
    """The microbatches of that many steps, after `start` rows have been used."""
    for first in range(start, start + steps * train.batch_size, train.batch_size):
        yield _batch(rows, range(first, first + train.batch_size), train.seed, microbatches)


def validation_batches(rows: Rows, train: TrainSection, microbatches: int) -> Iterator[Batch]:
    """Every row once, or a sample of them that is the same each time and for every seed."""
    count = min(train.validation_batches * train.batch_size or len(rows), len(rows))
    for first in range(0, count, train.batch_size):
        yield _batch(rows, range(first, min(first + train.batch_size, count)), 0, microbatches)
