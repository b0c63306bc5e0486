"""Puts a conversation through a chat template, and finds the tokens that the assistant writes."""

import bisect
import contextlib
import datetime
import difflib
import functools
import inspect
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import jinja2

from plait.trainer.chat_frame import TOOL, Frame
from plait.trainer.chat_marks import MarkedRecord, NotShown, Stretch
from plait.trainer.config import InputError
from plait.trainer.conversations import Conversation, Message, ParsedArguments, functions_of

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_Variables = dict[str, Any]


@functools.lru_cache(8)
def _with_a_fixed_date(template: str) -> str:
    """The same data must give the same tokens on the day that a run is resumed."""
    return _TODAY.sub(lambda call: repr(datetime.datetime(2025, 1, 1).strftime(call[2])), template)


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = {
            n: token.content for n, token in tokenizer.added_tokens_decoder.items() if token.content.strip()
        }
        self._reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"tools", "documents"}
        self._frames = functools.lru_cache(64)(self._learn_frame)

    def prompt(self, question: str) -> str:
        """The question as it is, if the template takes no such chat."""
        plain: Message = {"role": "user", "content": question}
        for message in (plain, _in_parts(plain)):
            with contextlib.suppress(NotShown):
                return self._show([message], {}, to_answer=True)[0]
        with contextlib.suppress(NotShown):
            return str(self._apply([plain], {}, tokenize=False, add_generation_prompt=True))
        return question

    def stop_tokens(self) -> list[int]:
        """The tokens with which the assistant hands over to the user or to a tool."""
        ids = {text: number for number, text in self._added.items()}
        texts = [text for tools in (None, [TOOL]) for text in self._frame({"tools": tools}).stop_texts()]
        return [ids[text] for text in dict.fromkeys(texts) if text in ids]

    def encode(self, conversation: Conversation) -> tuple[list[int], list[bool]]:
        """The tokens, and for each whether it is in a counted turn of the assistant, up to and with its end."""
        variables = conversation.variables
        if reserved := self._reserved & variables.keys():
            raise InputError(f"{conversation.where}: chat_template_kwargs cannot set {min(reserved)}.")
        try:
            text, stretches, messages = self._show(conversation.messages, variables)
        except NotShown as error:
            raise InputError(f"{conversation.where}: the chat template cannot show this record: {error}") from None
        tokens = self._tokenizer(
            text, add_special_tokens=False, return_attention_mask=False, return_offsets_mapping=True, verbose=False
        )
        ids, spans = tokens["input_ids"], self._frame(variables).counted(messages, text, stretches)
        counted = self._tokens_within(spans, text, ids, tokens["offset_mapping"])
        if getattr(self._tokenizer, "sanitize_control_tokens", False):  # it spells out those that the record has
            spelt = self._apply(messages, variables, return_dict=False, tokenizer_kwargs={"verbose": False})
            return spelt, _carried_over(counted, ids, spelt)
        return ids, counted

    def _tokens_within(
        self, spans: Iterable[tuple[int, int]], text: str, ids: list[int], offsets: list[tuple[int, int]]
    ) -> list[bool]:
        """A token counts if any of its characters do, since the assistant cannot write those without it."""
        counted = [False] * len(ids)
        for start, end in spans:
            first = bisect.bisect_right(offsets, start, key=lambda offset: offset[1])
            # A token of spaces may be given no width, and then lies at the end of its spaces.
            last = bisect.bisect_right(offsets, (end, end))
            if first < last and ids[first] in self._added and not text[start : offsets[first][1]].strip():
                first += 1  # a header's token that has swallowed the white space after it
            if first < last and ids[last - 1] in self._added and not text[offsets[last - 1][0] : end].strip():
                last -= 1
            if start < end:
                counted[first:last] = [True] * (last - first)
        return counted

    def _apply(self, messages: list[Message], variables: _Variables, **options: Any) -> Any:
        try:
            template = _with_a_fixed_date(self._tokenizer.get_chat_template(tools=variables.get("tools")))
            return self._tokenizer.apply_chat_template(messages, chat_template=template, **options, **variables)
        except Exception as error:  # a template is a program, and may fail in any way
            raise NotShown(error) from error

    def _show(
        self, messages: list[Message], variables: _Variables, to_answer: bool = False
    ) -> tuple[str, list[Stretch], list[Message]]:
        """The rendering of the first spelling that the template shows in full, and that spelling."""
        options, problems = {"tokenize": False, "add_generation_prompt": to_answer}, []
        for spelling in _spellings(messages):
            try:
                text = self._apply(spelling, variables, **options)
                marked = MarkedRecord(spelling, variables, text)
                return text, marked.stretches(self._apply(marked.messages, marked.variables, **options)), spelling
            except NotShown as error:
                problems.append(error)
        # A refusal in the template's words, or a part that it leaves out, says more than a crash.
        raise min(problems, key=lambda error: type(error.__cause__) not in (type(None), jinja2.TemplateError))

    def _frame(self, variables: _Variables) -> Frame:
        """Records that differ only in which tools and documents they have share a frame."""
        settings = {name: value for name, value in variables.items() if name != "documents"}
        tools = None if variables.get("tools") is None else [TOOL]
        return self._frames(json.dumps(settings | {"tools": tools}, default=str))

    def _learn_frame(self, variables: str) -> Frame:
        def render(messages: list[Message], to_answer: bool) -> tuple[str, list[Stretch]] | None:
            """Some templates take content only in parts, and some insist on a system turn."""
            for system, in_parts in itertools.product(([], [{"role": "system", "content": "Be"}]), (False, True)):
                whole = [_in_parts(message) if in_parts else message for message in [*system, *messages]]
                try:
                    text, stretches, _ = self._show(whole, json.loads(variables), to_answer)
                except NotShown:
                    continue
                return text, [Stretch(each.owner - len(system), each.start, each.end) for each in stretches]
            return None

        return Frame(render, list(self._added.values()))


def _in_parts(message: Message) -> Message:
    return (
        message | {"content": [{"type": "text", "text": message["content"]}]} if "content" in message else message
    )


def _spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """The record as it is, and then the same record for a template that needs every message to have content, or a
    call's arguments as a string of JSON."""
    yield messages
    filled = [{"content": ""} | message for message in messages]
    if filled != messages:
        yield filled
    if any(map(functions_of, messages)):
        yield [_with_arguments_as_text(message) for message in messages]
        if filled != messages:
            yield [_with_arguments_as_text(message) for message in filled]


def _with_arguments_as_text(message: Message) -> Message:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": as_text(call["function"])}
        arguments = call.get("arguments", {})
        if isinstance(arguments, ParsedArguments):
            return call | {"arguments": arguments.source}
        if isinstance(arguments, str):
            return call
        return call | {"arguments": json.dumps(arguments, ensure_ascii=False, default=str)}

    calls = {"tool_calls": [as_text(call) for call in message["tool_calls"]]} if "tool_calls" in message else {}
    return (
        message
        | calls
        | ({"function_call": as_text(message["function_call"])} if "function_call" in message else {})
    )


def _carried_over(counted: list[bool], ids: list[int], others: list[int]) -> list[bool]:
    """The flags of `ids`, for other tokens of the same text."""
    if others == ids:
        return counted
    flags: list[bool] = []
    for kind, a, b, c, d in difflib.SequenceMatcher(None, ids, others, autojunk=False).get_opcodes():
        flags += counted[a:b] if kind == "equal" else [any(counted[a : max(b, a + 1)])] * (d - c)
    return flags
