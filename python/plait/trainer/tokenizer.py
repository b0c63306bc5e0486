"""Text to token ids and back."""

from pathlib import Path

from transformers import AutoTokenizer

from plait.trainer.config import Config, InputError


class ByteTokenizer:
    """UTF-8 bytes. Documents end with a line break."""

    size = 256
    end_of_document = ord("\n")

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def save(self, folder: Path) -> None:
        """It has no files."""


class PretrainedTokenizer:
    def __init__(self, name: str) -> None:
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the tokenizer {name!r}: {error}") from None
        self.size: int = len(self._tokenizer)
        end = self._tokenizer.eos_token_id
        self.end_of_document: int = end if end is not None else self._tokenizer.sep_token_id or 0

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids))

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)


Tokenizer = ByteTokenizer | PretrainedTokenizer


def load_tokenizer(config: Config) -> Tokenizer:
    name = config.data.tokenizer or config.model.name
    if name is None:
        raise InputError(
            "a new model has no tokenizer of its own. Set data.tokenizer to 'bytes', a hub name or a folder."
        )
    return ByteTokenizer() if name == "bytes" else PretrainedTokenizer(name)
