"""Reads data files as streams of text and conversations. Nothing here grows with the size of a file."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from plait.trainer import limits, parquet
from plait.trainer.config import InputError
from plait.trainer.conversations import (
    SURROGATE,
    TEMPLATE_FIELDS,
    Conversation,
    checked_text,
    read_conversation,
    shown,
)

MESSAGES = "messages"
_PIECE_CHARACTERS = 16_384
_CONTEXT_CHARACTERS = 64
# A tokenizer takes some hundred bytes for each character that it is given at once.
_WHOLE_CHARACTERS = 2**20
# The best places to cut a text, in order: tokenizers seldom join anything across them.
_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL))


@dataclass(frozen=True)
class Text:
    """A document, or a piece of a long one with the end of the piece before it as `context`."""

    text: str
    context: str = ""
    is_last: bool = True


Record = Text | Conversation


def _open(path: Path) -> TextIO:
    """Bytes that are not UTF-8 become surrogates, so that their line can be named."""
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def _check_encoding(text: str, path: Path, first_line: int) -> None:
    if bad := SURROGATE.search(text):
        line = first_line + text.count("\n", 0, bad.start())
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")


def _pieces(blocks: Iterable[str]) -> Iterator[Text]:
    pending, context = "", ""
    for block in blocks:
        pending += block
        if len(pending) > _PIECE_CHARACTERS:
            cut = next((found.end() for c in _CUTS if (found := c.match(pending))), len(pending.rstrip("\n")))
            cut = cut or _PIECE_CHARACTERS
            yield Text(pending[:cut], context, is_last=False)
            pending, context = pending[cut:], (context + pending[:cut])[-_CONTEXT_CHARACTERS:]
    if pending or context:
        yield Text(pending, context)


def _blocks(path: Path) -> Iterator[str]:
    line = 1
    with _open(path) as file:
        while block := file.read(_PIECE_CHARACTERS):
            _check_encoding(block, path, line)
            line += block.count("\n")
            yield block


def _read_text(path: Path, field: str) -> Iterator[Record]:
    """Line breaks at the start and the end of the file are no part of the document."""
    blocks = itertools.dropwhile(lambda block: not block.strip("\n"), _blocks(path))
    for piece in _pieces(itertools.chain([next(blocks, "").lstrip("\n")], blocks)):
        yield Text(piece.text.rstrip("\n"), piece.context) if piece.is_last else piece


def _read_json_lines(path: Path, field: str) -> Iterator[Record]:
    with _open(path) as file:
        lines = iter(functools.partial(file.readline, limits.RECORD_CHARACTERS + 1), "")
        for number, line in enumerate(lines, start=1):
            where = f"{path}, line {number}"
            if len(line) > limits.RECORD_CHARACTERS and not line.endswith("\n"):
                raise InputError(
                    f"{where}: the line has more than {limits.RECORD_CHARACTERS:,} characters, which is the limit. "
                    "Each line is one object."
                )
            if not line.strip():
                continue
            _check_encoding(line, path, number)
            try:
                fields = json.loads(line.removeprefix("\ufeff"))  # files that were joined keep their marks
            except RecursionError:
                raise InputError(f"{where}: the JSON {limits.TOO_DEEP}.") from None
            except ValueError as error:
                reason = getattr(error, "msg", error)
                raise InputError(f"{where}: not valid JSON ({reason}). Each line is one object.") from None
            if not isinstance(fields, dict) or not {field, MESSAGES} & fields.keys():
                has = f"has the fields {list(fields)!s:.200}" if isinstance(fields, dict) else "is not an object"
                raise InputError(f"{where}: there is no field {field!r}; the line {has}. See data.text_field.")
            yield from _record(fields, field, where)


def _read_parquet(path: Path, field: str) -> Iterator[Record]:
    for fields, where in parquet.read_rows(path, (field, MESSAGES), TEMPLATE_FIELDS):
        for record in _record(fields, field, where):
            if isinstance(record, Conversation):
                parquet.restore_integers(record)
            yield record


def _record(fields: dict[str, Any], field: str, where: str) -> Iterator[Record]:
    if fields.get(field) is None and MESSAGES in fields:
        field = MESSAGES
    value = fields[field]
    if isinstance(value, list):
        yield read_conversation(fields, field, where)
    elif not isinstance(value, str) or field == MESSAGES:
        wanted = "a list of messages" if field == MESSAGES else "a string"
        raise InputError(f"{where}: the field {field!r} must be {wanted}, but is {shown(value)}.")
    elif len(checked_text(value, where)) > _WHOLE_CHARACTERS:
        yield from _pieces(
            value[start : start + _PIECE_CHARACTERS] for start in range(0, len(value), _PIECE_CHARACTERS)
        )
    elif value:
        yield Text(value)


_READERS: dict[str, Callable[[Path, str], Iterator[Record]]] = {
    ".txt": _read_text,
    ".jsonl": _read_json_lines,
    ".parquet": _read_parquet,
}


def check_files(names: Iterable[str]) -> None:
    """What can be known without reading them."""
    for path in map(Path, names):
        if path.exists() and not path.is_file():  # opening a pipe would wait for its writer
            raise InputError(f"cannot read {path}: it is not a regular file.")
        try:
            path.open("rb").close()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}.") from None
        if path.suffix.lower() not in _READERS:
            raise InputError(f"{path}: data files must end in .txt, .jsonl or .parquet.")


def read_records(names: Iterable[str], field: str) -> Iterator[Record]:
    for path in map(Path, names):
        yield from _READERS[path.suffix.lower()](path, field)
