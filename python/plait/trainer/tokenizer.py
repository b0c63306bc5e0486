"""Text to token ids and back."""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoTokenizer

from plait.trainer.chat import ChatTemplate
from plait.trainer.config import Config, InputError


@dataclass(frozen=True)
class SpecialIds:
    start: int | None
    end: int
    padding: int | None
    #: The tokens with which the chat template ends an assistant's turn.
    turn_ends: Sequence[int]


class ByteTokenizer:
    """UTF-8 bytes. Documents end with a line break."""

    size = base_size = 256
    start_of_document: Sequence[int] = ()
    end_of_document = ord("\n")
    chat = None

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def rules(self) -> str:
        return "bytes"

    def special_ids(self, as_chat: bool) -> SpecialIds | None:
        return None

    def save(self, folder: Path) -> None:
        """It has no files."""


class PretrainedTokenizer:
    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
        except Exception as error:  # tokenizers, transformers and the hub have no common class for theirs
            raise InputError(f"cannot load the tokenizer {name!r}: {error}") from None
        if not any(self.encode(["A text."])):  # a folder with only a model's configuration gives an empty one
            raise InputError(f"{name!r} has no tokenizer. Set data.tokenizer to 'bytes', a hub name or a folder.")
        self.size: int = len(self._tokenizer)
        self.base_size: int = self._tokenizer.vocab_size  # without the added tokens
        first = self._tokenizer.encode("A text.")[:1]
        self.start_of_document: Sequence[int] = first if first == [self._tokenizer.bos_token_id] else ()
        end = self._tokenizer.eos_token_id
        self.end_of_document: int = end if end is not None else self._tokenizer.sep_token_id or 0

    @functools.cached_property
    def chat(self) -> ChatTemplate | None:
        """Finding the assistant's turns takes the offsets that only a fast tokenizer gives."""
        return ChatTemplate(self._tokenizer) if self._tokenizer.chat_template and self._tokenizer.is_fast else None

    def encode(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return list(self._tokenizer(texts, **options)["input_ids"]) if texts else []

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids))

    def rules(self) -> str:
        """Everything that decides which tokens a record becomes."""
        tokenizer = self._tokenizer
        vocabulary = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        chat = tokenizer.chat_template, getattr(tokenizer, "sanitize_control_tokens", False)
        return json.dumps([vocabulary, chat, tokenizer.special_tokens_map], sort_keys=True)

    def special_ids(self, as_chat: bool) -> SpecialIds | None:
        turn_ends = self.chat.stop_tokens() if as_chat and self.chat else []
        return SpecialIds(
            self._tokenizer.bos_token_id, self.end_of_document, self._tokenizer.pad_token_id, turn_ends
        )

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)


Tokenizer = ByteTokenizer | PretrainedTokenizer


def load_tokenizer(config: Config) -> Tokenizer:
    name = config.data.tokenizer or config.model.name
    if name is None:
        raise InputError(
            "a new model has no tokenizer of its own. Set data.tokenizer to 'bytes', a hub name or a folder."
        )
    return ByteTokenizer() if name == "bytes" else PretrainedTokenizer(name, config.model.trust_remote_code)
