"""The meshes that are worth estimating."""

import math
from collections.abc import Iterator
from typing import Any

from plait._hardware.description import Hardware
from plait.parallel.layers import holds_experts
from plait.trainer import limits
from plait.trainer.config import MeshSection, TrainSection
from plait.trainer.devices import microbatch_count

#: A size for every axis of `[mesh]`, outermost first.
Sizes = dict[str, int]

_AXES = list(MeshSection.model_fields)
# A ring of `cp` devices takes that many steps, so long ones must have blocks of at least this many tokens.
_SHORT_RING, _LEAST_BLOCK = 8, 256


def _divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def _products(number: int, allowed: list[set[int]]) -> Iterator[tuple[int, ...]]:
    if len(allowed) == 1:
        yield from [(number,)] if number in allowed[0] else []
        return
    for size in sorted(allowed[0]):
        if number % size == 0:
            yield from ((size, *rest) for rest in _products(number // size, allowed[1:]))


def microbatches(sizes: Sizes, train: TrainSection) -> int:
    return microbatch_count(train, sizes["pp"], sizes["dp_replicate"] * sizes["dp_shard"])


def microbatch_rows(sizes: Sizes, train: TrainSection) -> list[int]:
    count = microbatches(sizes, train)
    return [len(range(first, train.batch_size, count)) for first in range(count)]


def candidates(model: Any, layers: int, train: TrainSection, devices: int, hardware: Hardware) -> list[Sizes]:
    """Every stage has a layer, every device a row, `tp` whole heads within a host, and `ep` whole experts."""
    architecture = model.config.get_text_config()
    heads = getattr(architecture, "num_key_value_heads", None) or getattr(architecture, "num_attention_heads", 1)
    experts = [p.shape[0] for name, p in model.named_parameters() if holds_experts(name)]
    divisors = _divisors(devices)
    longest_ring = min(max(train.seq_len // _LEAST_BLOCK, min(train.seq_len, _SHORT_RING)), limits.RING_DEVICES)
    allowed = {axis: set(divisors) for axis in _AXES} | {
        "pp": {size for size in divisors if size <= min(layers, train.batch_size)},
        "cp": {size for size in divisors if size <= longest_ring},
        "ep": {size for size in divisors if (math.gcd(*experts) or 1) % size == 0},
        "tp": {size for size in divisors if heads % size == 0 and size <= hardware.devices_per_host},
    }
    meshes = (dict(zip(_AXES, sizes, strict=True)) for sizes in _products(devices, list(allowed.values())))
    return [sizes for sizes in meshes if _rows(sizes, train) >= 1 and not _has_needless_ring(sizes, train)]


def _rows(sizes: Sizes, train: TrainSection) -> float:
    return train.batch_size // microbatches(sizes, train) / (sizes["dp_replicate"] * sizes["dp_shard"])


def _has_needless_ring(sizes: Sizes, train: TrainSection) -> bool:
    """`dp_shard` saves the same memory as `cp` and sends less, for as long as there are rows to share out."""
    others = (
        sizes | {"cp": sizes["cp"] // f, "dp_shard": sizes["dp_shard"] * f} for f in _divisors(sizes["cp"])[1:]
    )
    return any(
        _rows(other, train).is_integer() and microbatches(other, train) == microbatches(sizes, train)
        for other in others
    )


def least_bytes(state_bytes: int, sizes: Sizes) -> int:
    """Of a device's memory and its host's together. Only `dp_replicate` is sure to split no parameter."""
    return state_bytes * sizes["dp_replicate"] // math.prod(sizes.values())
