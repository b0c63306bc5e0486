"""Reads data files as streams of text and conversations. Nothing here grows with the size of a file."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import pyarrow
import pyarrow.parquet

from plait.trainer.config import InputError

MESSAGES = "messages"
_ROLES = ("system", "user", "assistant", "tool")
_PIECE_CHARACTERS = 16_384
_CONTEXT_CHARACTERS = 64
# The best places to cut a text, in order: tokenizers seldom join anything across them.
_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL))
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Text:
    """A document, or a piece of a long one with the end of the piece before it as `context`."""

    text: str
    context: str = ""
    is_last: bool = True


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    where: str


Record = Text | Conversation


def _open(path: Path) -> TextIO:
    """Bytes that are not UTF-8 become surrogates, so that their line can be named."""
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


def _check_encoding(text: str, path: Path, first_line: int) -> None:
    if bad := _SURROGATE.search(text):
        line = first_line + text.count("\n", 0, bad.start())
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")


def _read_text(path: Path, field: str) -> Iterator[Record]:
    pending, context, line = "", "", 1
    with _open(path) as file:
        while block := file.read(_PIECE_CHARACTERS):
            _check_encoding(block, path, line)
            line += block.count("\n")
            pending = pending + block if context else (pending + block).lstrip("\n")
            if len(pending) > _PIECE_CHARACTERS:
                cut = next((found.end() for c in _CUTS if (found := c.match(pending))), len(pending.rstrip("\n")))
                yield Text(pending[:cut], context, is_last=False)
                pending, context = pending[cut:], (context + pending[:cut])[-_CONTEXT_CHARACTERS:]
    if pending or context:
        yield Text(pending.rstrip("\n"), context)


def _read_json_lines(path: Path, field: str) -> Iterator[Record]:
    with _open(path) as file:
        for number, line in enumerate(file, start=1):
            if not line.strip():
                continue
            _check_encoding(line, path, number)
            where = f"{path}, line {number}"
            try:
                fields = json.loads(line.removeprefix("\ufeff"))  # files that were joined keep their marks
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise InputError(f"{where}: not valid JSON ({reason}). Each line is one object.") from None
            if not isinstance(fields, dict) or not {field, MESSAGES} & fields.keys():
                has = f"has the fields {list(fields)}" if isinstance(fields, dict) else "is not an object"
                raise InputError(f"{where}: there is no field {field!r}; the line {has}. See data.text_field.")
            yield from _record(fields, field, where)


def _read_parquet(path: Path, field: str) -> Iterator[Record]:
    try:
        # With a buffer and no read-ahead, not even a row group is held whole.
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
            names = file.schema_arrow.names
            if not (columns := [name for name in names if name in (field, MESSAGES)]):
                raise InputError(f"{path}: there is no column {field!r}; it has {names}. See data.text_field.")
            batches = file.iter_batches(batch_size=64, columns=columns, use_threads=False)
            for number, fields in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield from _record(fields, field, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None


def _record(fields: dict[str, Any], field: str, where: str) -> Iterator[Record]:
    if fields.get(field) is None and MESSAGES in fields:
        field = MESSAGES
    value = fields[field]
    if isinstance(value, list):
        yield Conversation(_messages(value, f"{where}: {field}"), where)
    elif not isinstance(value, str) or field == MESSAGES:
        wanted = "a list of messages" if field == MESSAGES else "a string"
        raise InputError(f"{where}: the field {field!r} must be {wanted}, but is {_shown(value)}.")
    elif value:
        yield Text(_checked(value, where))


def _messages(messages: list[Any], where: str) -> list[dict[str, Any]]:
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise InputError(f"{where}[{index}] must have a 'role' and a 'content', but is {_shown(message)}.")
        role, content = message["role"], message.get("content")
        # A template may know other roles, but takes a misspelt one for a new speaker whom the loss does not count.
        if role not in _ROLES and re.sub(r"\W", "", unicodedata.normalize("NFKC", role)).lower() in (*_ROLES, ""):
            raise InputError(f"{where}[{index}] has the role {role!r}. Write exactly one of {', '.join(_ROLES)}.")
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise InputError(f"{where}[{index}] needs a string as its 'content', but has {_shown(content)}.")
    _checked(json.dumps(messages, ensure_ascii=False, default=str), where)
    if not any(message["role"] == "assistant" for message in messages):
        roles = [message["role"] for message in messages]
        raise InputError(f"{where} has no turn of the role 'assistant' to learn from. Its roles are {roles}.")
    # Parquet gives every message the fields of all the others, as nulls.
    return [{"content": ""} | {key: value for key, value in m.items() if value is not None} for m in messages]


def _checked(text: str, where: str) -> str:
    if _SURROGATE.search(text):
        raise InputError(f"{where}: the text has half of a surrogate pair, which is no character.")
    return text


def _shown(value: Any) -> str:
    return json.dumps(value, default=repr)[:60]


_READERS: dict[str, Callable[[Path, str], Iterator[Record]]] = {
    ".txt": _read_text,
    ".jsonl": _read_json_lines,
    ".parquet": _read_parquet,
}


def check_files(names: Iterable[str]) -> None:
    """What can be known without reading them."""
    for path in map(Path, names):
        try:
            path.open("rb").close()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}.") from None
        if path.suffix.lower() not in _READERS:
            raise InputError(f"{path}: data files must end in .txt, .jsonl or .parquet.")


def read_records(names: Iterable[str], field: str) -> Iterator[Record]:
    for path in map(Path, names):
        yield from _READERS[path.suffix.lower()](path, field)
