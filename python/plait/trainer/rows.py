"""The tokenized data, on disk. One pass checks and writes it, and from then on any row is two reads away.

KEY.tokens has the rows end to end as int32, and KEY.ends has where each ends, as int64 after a 0. KEY.json is
written last. The key stands for the files, the tokenizer and the settings, so a resumed run finds its rows again.
"""

import dataclasses
import fcntl
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from plait.trainer.config import Config, InputError
from plait.trainer.packing import Counts, pack
from plait.trainer.records import read_records
from plait.trainer.tokenizer import Tokenizer

#: It rises whenever the same files give other rows.
RULES_VERSION = 3
_SUFFIXES = (".json", ".tokens", ".ends")
IGNORED = -100


@dataclasses.dataclass(frozen=True)
class Rows:
    stem: Path
    length: int
    counts: Counts
    #: The same for the same rows, whatever files they came from.
    digest: str

    def __len__(self) -> int:
        return self.counts.rows

    def read(self, numbers: Sequence[int]) -> dict[str, torch.Tensor]:
        """Short rows are padded on the right, where a causal model's other tokens cannot see it. If the data has
        any, every batch also has an `attention_mask`."""
        batch = np.full((len(numbers), self.length), ~0, dtype=np.int64)
        sizes = []
        with self.stem.with_suffix(".ends").open("rb") as ends, self.stem.with_suffix(".tokens").open("rb") as file:
            for row, number in zip(batch, numbers, strict=True):
                start, end = np.frombuffer(os.pread(ends.fileno(), 16, 8 * number), "<i8")
                row[: end - start] = np.frombuffer(os.pread(file.fileno(), 4 * (end - start), 4 * start), "<i4")
                sizes.append(int(end - start))
        tokens = torch.from_numpy(batch)
        read = {"input_ids": tokens.where(tokens >= 0, ~tokens), "labels": tokens.where(tokens >= 0, IGNORED)}
        if self.counts.tokens < len(self) * self.length:
            read["attention_mask"] = torch.arange(self.length) < torch.tensor(sizes)[:, None]
        return read


def _write(rows: Iterable[list[int]], stem: Path, counts: Counts) -> None:
    digest = hashlib.sha256()
    with stem.with_suffix(".ends").open("wb") as ends, stem.with_suffix(".tokens").open("wb") as tokens:
        ends.write(bytes(8))
        for row in rows:
            counts.rows += 1
            counts.tokens += len(row)
            counts.largest_token = max(counts.largest_token, max(row), ~min(row))
            for file, data in (
                (tokens, np.array(row, "<i4").tobytes()),
                (ends, counts.tokens.to_bytes(8, "little")),
            ):
                file.write(data)
                digest.update(data)
        for file in (ends, tokens):
            file.flush()
            os.fsync(file.fileno())
    stem.with_suffix(".json").write_text(json.dumps([dataclasses.asdict(counts), digest.hexdigest()]))


def _find(stem: Path, length: int) -> Rows | None:
    try:
        counts, digest = json.loads(stem.with_suffix(".json").read_text())
        rows = Rows(stem, length, Counts(**counts), digest)
        sizes = [stem.with_suffix(suffix).stat().st_size for suffix in (".tokens", ".ends")]
    except (FileNotFoundError, ValueError, TypeError, RecursionError):
        return None
    return rows if sizes == [4 * rows.counts.tokens, 8 * (len(rows) + 1)] else None


def _remove(stem: Path) -> None:
    for suffix in _SUFFIXES:
        stem.with_suffix(suffix).unlink(missing_ok=True)


def prepare_rows(config: Config, tokenizer: Tokenizer, folder: Path, validation: bool = False) -> Rows:
    """Of several processes, the first one writes the rows and the others wait for it."""
    names = config.data.validation_files if validation else config.data.files
    length, field = config.train.seq_len, config.data.text_field
    files = [(os.path.realpath(name), os.stat(name).st_size, os.stat(name).st_mtime_ns) for name in names]
    key = json.dumps([RULES_VERSION, files, field, length, validation, tokenizer.rules()])
    stem = folder / hashlib.sha256(key.encode()).hexdigest()[:32]
    folder.resolve().mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        while (rows := _find(stem, length)) is None:
            _remove(stem)
            counts = Counts()
            try:
                _write(pack(read_records(names, field), tokenizer, length, counts, validation), stem, counts)
                _check_there_are_rows(counts, length, validation)
            except BaseException:
                _remove(stem)
                raise
    return rows


def _check_there_are_rows(counts: Counts, length: int, validation: bool) -> None:
    if counts.rows:
        return
    data = "the validation data" if validation else "the data"
    if counts.left_out:
        raise InputError(
            f"no record of {data} gets to the assistant's turn in {length} tokens. Raise train.seq_len."
        )
    if counts.weightless:
        raise InputError(f"every assistant's turn in {data} has the weight 0, so there is nothing to learn.")
    raise InputError(
        f"{data} has {counts.text_tokens} tokens, but train.seq_len is {length}. Add text, or lower it."
    )


def _stems(folder: Path) -> set[Path]:
    return {path.with_suffix("") for path in folder.glob("[0-9a-f]" * 32 + ".*")}


def counts_of(folder: Path, digest: str) -> Counts | None:
    """Those of the rows whose digest starts so, if the folder still has them."""
    found = (rows for stem in _stems(folder) if (rows := _find(stem, 0)) and rows.digest.startswith(digest))
    return next((rows.counts for rows in found), None)


def remove_other_rows(folder: Path, wanted: Sequence[Rows], also: str | None = None) -> None:
    """Clears away what was made for other files or settings. Equal rows stay, as another host may be using them,
    and so do those whose digest starts with `also`."""
    digests = tuple(filter(None, [also, *(kept.digest for kept in wanted)]))
    for stem in _stems(folder):
        rows = _find(stem, wanted[0].length)
        if rows is None or not rows.digest.startswith(digests):
            _remove(stem)
