"""Puts a conversation through a chat template, and finds the tokens that the assistant writes."""

import datetime
import functools
import re
from typing import Any

import jinja2

from plait.trainer.config import InputError
from plait.trainer.records import Conversation

_Messages = list[dict[str, Any]]
_MARKER = re.compile(r"\{%-?\s*generation\s*-?%\}")
_STAND_IN = "\ue000plait\ue001"  # private-use characters, which no template changes
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self._special = tuple(sorted({*added, *tokenizer.all_special_tokens}, key=len, reverse=True))

    @functools.cached_property
    def _template(self) -> str:
        """With a fixed date, since the same data must give the same tokens on the day that a run is resumed."""
        day = datetime.datetime(2025, 1, 1)
        return _TODAY.sub(lambda call: repr(day.strftime(call[2])), self._tokenizer.get_chat_template())

    def prompt(self, question: str) -> str:
        return self._render([{"role": "user", "content": question}], to_answer=True)

    def encode(self, conversation: Conversation) -> tuple[list[int], list[bool]]:
        """The tokens, and for each whether it is the assistant's: its words and the token that ends its turn."""
        messages = conversation.messages
        try:
            if _MARKER.search(self._template):
                marked = self._tokenizer.apply_chat_template(
                    messages,
                    return_dict=True,
                    return_assistant_tokens_mask=True,
                    tokenizer_kwargs={"verbose": False},
                    chat_template=self._template,
                )
                return marked["input_ids"], [bool(flag) for flag in marked["assistant_masks"]]
            text = self._render(messages)
            turns = [self._turn(messages, i, text) for i, m in enumerate(messages) if m["role"] == "assistant"]
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"{conversation.where}: the chat template cannot take this record: {error}") from None
        tokens = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        in_a_turn = bytearray(len(text) + 1)
        for start, end in turns:
            in_a_turn[start:end] = b"\1" * (end - start)
        # A token of spaces may be given no width.
        return tokens["input_ids"], [1 in in_a_turn[a : max(b, a + 1)] for a, b in tokens["offset_mapping"]]

    def _render(self, messages: _Messages, to_answer: bool = False) -> str:
        return str(
            self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=to_answer, chat_template=self._template
            )
        )

    def _turn(self, messages: _Messages, index: int, text: str) -> tuple[int, int]:
        """Where a message lies in the text: it is what follows the prompt that asks for it."""
        if index > 0:
            prompt, answered = self._render(messages[:index], to_answer=True), self._render(messages[: index + 1])
            if (
                text.startswith(answered)
                and answered.startswith(prompt)
                and prompt != self._render(messages[:index])
            ):
                ends_in_a_token = answered.rstrip().endswith(self._special)
                return len(prompt), max(len(answered.rstrip() if ends_in_a_token else answered), len(prompt))
        return self._content(messages, index, text)

    def _content(self, messages: _Messages, index: int, text: str) -> tuple[int, int]:
        """Some templates have no such prompt, or write the last turn differently from the others. There, a message
        is the part of the text that changes with its content."""
        changed = [*messages[:index], messages[index] | {"content": _STAND_IN}, *messages[index + 1 :]]
        before, found, after = self._render(changed).partition(_STAND_IN)
        if not (found and text.startswith(before) and text[len(before) :].endswith(after)):
            raise ValueError(
                f"messages[{index}] cannot be found in its text. Mark the turns with {{% generation %}}."
            )
        rest = after.lstrip()
        closing = next((token for token in self._special if rest.startswith(token)), None)
        return len(before), len(text) - (len(after) if closing is None else len(rest) - len(closing))
