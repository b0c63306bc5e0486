"""From files to batches. The order of the samples depends on the seed alone."""

import json
from array import array
from collections.abc import Iterator
from pathlib import Path

import torch

from plait.trainer.config import Config, InputError
from plait.trainer.tokenizer import Tokenizer


def _record_text(line: str, field: str, where: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{where}: not valid JSON ({getattr(error, 'msg', error)}). Each line is one object."
        ) from None
    if not isinstance(record, dict) or field not in record:
        has = f"has the fields {list(record)}" if isinstance(record, dict) else "is not an object"
        raise InputError(f"{where}: there is no field {field!r}; the line {has}. See data.text_field.")
    text = record[field]
    if not isinstance(text, str):
        raise InputError(f"{where}: the field {field!r} must be a string, but is {json.dumps(text)[:40]}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: the text has half of a surrogate pair, which is no character.") from None
    return text


def _documents(path: Path, field: str) -> Iterator[str]:
    kind = path.suffix.lower()
    if kind not in (".txt", ".jsonl"):
        raise InputError(f"{path}: data files must end in .txt or .jsonl.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            if kind == ".txt":
                yield file.read().strip("\n")
                return
            for number, line in enumerate(file, start=1):
                if line.strip():
                    yield _record_text(line, field, f"{path}, line {number}")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_samples(config: Config, tokenizer: Tokenizer) -> torch.Tensor:
    """All the documents end to end, cut into rows of `seq_len` tokens."""
    tokens = array("i")
    for name in config.data.files:
        for document in _documents(Path(name), config.data.text_field):
            if document:
                tokens.extend([*tokenizer.encode(document), tokenizer.end_of_document])
    length = config.train.seq_len
    if len(tokens) < length:
        raise InputError(
            f"the data has {len(tokens)} tokens, but train.seq_len is {length}. Add text, or lower it."
        )
    return torch.frombuffer(tokens, dtype=torch.int32)[: len(tokens) // length * length].view(-1, length)


def batches(samples: torch.Tensor, config: Config) -> Iterator[tuple[torch.Tensor, ...]]:
    """Each step's microbatches, going through the samples in a new order each epoch."""
    generator = torch.Generator().manual_seed(config.train.seed)
    size = config.train.batch_size
    order = torch.empty(0, dtype=torch.long)
    for _ in range(config.train.steps):
        while len(order) < size:
            order = torch.cat([order, torch.randperm(len(samples), generator=generator)])
        yield samples[order[:size]].long().tensor_split(config.train.microbatches)
        order = order[size:]
