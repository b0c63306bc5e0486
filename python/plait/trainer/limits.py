"""The largest inputs that the trainer takes. docs/limits.md lists them."""

from collections.abc import Iterator
from typing import Any

SETTINGS_BYTES = 2**20
#: Of a pretrained model's config.json.
ARCHITECTURE_BYTES = 2**24
NESTING = 100

STEPS = 10**9
BATCH_ROWS = 2**20
ROW_TOKENS = 2**24
BATCH_TOKENS = 2**28
MICROBATCHES = 2**14
SAMPLE_TOKENS = 2**16
DEVICES = 2**20
MEMORY_BYTES = 2**62
#: The devices of `cp`. Attention takes a step for each.
RING_DEVICES = 2**10

LAYERS = 2**11
EXPERTS = 2**20
MODULES = 2**18
#: The logits of a microbatch are made a tile at a time, and may be this many times the devices' memory.
LOGIT_TILES = 2**10
#: Layers times microbatches, in a step that a plan compiles whole.
PLANNED_LAYERS = 2**16

RECORD_CHARACTERS = 2**26
#: A chat is tokenized in one piece, which takes some hundred bytes a character.
CHAT_CHARACTERS = 2**23
CHAT_MESSAGES = 10_000

TOO_DEEP = f"is nested more than {NESTING} deep"


def is_too_deep(value: Any) -> bool:
    """Whether lists and dicts are nested beyond the limit. It does not recurse."""
    level = [value]
    for _ in range(NESTING + 1):
        containers = [
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        ]
        if not containers:
            return False
        level = [item for container in containers for item in container]
    return True


def integers(value: Any, key: str = "") -> Iterator[tuple[str, int]]:
    """Every integer within settings that are not too deep, with its dotted key."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from integers(item, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for item in value:
            yield from integers(item, key)
    elif isinstance(value, int):
        yield key, value
