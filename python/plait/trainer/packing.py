"""Turns a stream of records into a stream of rows of at most `seq_len` tokens.

A token that the loss does not count is written as `~id`, which is negative.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from plait.trainer.config import InputError
from plait.trainer.conversations import Conversation, is_counted
from plait.trainer.records import Record, Text
from plait.trainer.tokenizer import Tokenizer

_GROUP_CHARACTERS = 1 << 17


@dataclass
class Counts:
    rows: int = 0
    tokens: int = 0
    text_tokens: int = 0
    largest_token: int = 0
    conversations: int = 0
    #: Conversations that are longer than a row.
    cut: int = 0
    #: Those of them that have none of the assistant's tokens within it.
    left_out: int = 0
    #: Conversations that are left out because all the assistant's turns have the weight 0.
    weightless: int = 0


def _groups(records: Iterable[Record]) -> Iterator[list[Text] | Conversation]:
    """A tokenizer spreads a list of texts over the cores."""
    group: list[Text] = []
    size = 0
    for record in records:
        if isinstance(record, Text):
            group.append(record)
            size += len(record.text)
        if group and (size >= _GROUP_CHARACTERS or isinstance(record, Conversation)):
            yield group
            group, size = [], 0
        if isinstance(record, Conversation):
            yield record
    yield group


def _text_tokens(texts: list[Text], tokenizer: Tokenizer) -> Iterator[int]:
    for text, ids in zip(texts, tokenizer.encode([text.context + text.text for text in texts]), strict=True):
        if text.context:  # it keeps a tokenizer from treating the piece as the start of a text
            (known,) = tokenizer.encode([text.context])
            ids = ids[len(known) :] if ids[: len(known)] == known else tokenizer.encode([text.text])[0]
        else:
            yield from tokenizer.start_of_document
        yield from ids
        if text.is_last:
            yield tokenizer.end_of_document


def _chat_row(conversation: Conversation, tokenizer: Tokenizer, length: int, counts: Counts) -> Iterator[list[int]]:
    if tokenizer.chat is None:
        raise InputError(
            f"{conversation.where}: this is a chat record, but the tokenizer has no chat template. Set "
            "data.tokenizer to a fast tokenizer that has one."
        )
    if not any(map(is_counted, conversation.messages)):
        counts.weightless += 1
        return
    ids, counted = tokenizer.chat.encode(conversation)
    if not any(counted[1:]):
        raise InputError(f"{conversation.where}: the chat template gives the assistant no tokens to learn from.")
    counts.conversations += 1
    counts.cut += len(ids) > length
    if any(counted[1:length]):
        yield [token if flag else ~token for token, flag in zip(ids[:length], counted, strict=False)]
    else:
        counts.left_out += 1


def pack(
    records: Iterable[Record], tokenizer: Tokenizer, length: int, counts: Counts, keep_rest: bool
) -> Iterator[list[int]]:
    """Documents are joined and cut into rows. A conversation has a row to itself, so that it attends to no other.
    With `keep_rest`, the text that fills no last row is a short one."""
    rest: list[int] = []
    for group in _groups(records):
        if isinstance(group, Conversation):
            yield from _chat_row(group, tokenizer, length, counts)
            continue
        tokens = [*rest, *_text_tokens(group, tokenizer)]
        counts.text_tokens += len(tokens) - len(rest)
        whole = len(tokens) // length * length
        yield from (tokens[start : start + length] for start in range(0, whole, length))
        rest = tokens[whole:]
    if keep_rest and len(rest) >= 2:
        yield rest
