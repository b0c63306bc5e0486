"""Finds where a template puts each message's own text, by rendering a copy of the record with marks in it.

A mark is a run of digits, so it survives trimming, a change of case and JSON. With [0] and [1] for marks:

    <user>[0]Why?[0]<end><bot>[1]So.[1]<end>    the copy
    <user>Why?<end><bot>So.<end>                the row, in which message 0 has 6 to 10 and message 1 has 20 to 23
"""

import bisect
import difflib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from plait.trainer.conversations import PART_FIELDS, REASONING_FIELDS, Message, ParsedArguments

#: The owner of text that is no message's, such as a tool's description.
NOBODY = -1
_DIGITS = 7
# A template may drop all that precedes `</think>` or the like, and the first mark with it.
_AFTER_A_BLOCK = re.compile(r"</\w+>\s*+(?!<|\Z)")
# Into tags and lines, and into words.
_CUTS = (re.compile(r"(?=<|\[[/A-Z])|(?<=\n)"), re.compile(r"(?=\W)|(?<=\W)"))


class NotShown(Exception):
    """The template leaves out or garbles a part of the record."""


@dataclass
class Stretch:
    """From the first to the last of a message's own text, with no other message's in between."""

    owner: int
    start: int
    end: int


class MarkedRecord:
    def __init__(self, messages: list[Message], variables: dict[str, Any], text: str) -> None:
        """`text` is the rendering of the record without marks."""
        self._text = text
        # With a 9 only at its start, the prefix cannot overlap itself, whatever digits precede it.
        self._prefix = next(p for n in itertools.count(0o5172603) if (p := f"9{n:o}") not in text)
        self._owners: list[int] = []
        #: Of these marks only the first place counts: templates repeat a function's name above its result.
        self._once: set[int] = set()
        #: What the rendering must have and must not have, each with what is wrong otherwise.
        self._required: list[tuple[str, str]] = []
        self._forbidden: list[tuple[str, str]] = []
        self.messages = [self._message(message, index) for index, message in enumerate(messages)]
        self.variables = variables | {
            name: self._descriptions(variables[name]) for name in ("tools", "documents") if variables.get(name)
        }

    def stretches(self, rendering: str) -> list[Stretch]:
        """Their places are in the text without marks. `rendering` is that of the marked record."""
        pieces = re.split(rf"({self._prefix}[0-9]{{{_DIGITS}}})", rendering)
        marks, plain = pieces[1::2], pieces[::2]
        self._check(rendering, set(marks))
        places = list(itertools.accumulate(map(len, plain[:-1])))
        if (unmarked := "".join(plain)) != self._text:  # the template looked at the edge of some text
            places = _moved(places, unmarked, self._text)
        stretches: list[Stretch] = []
        seen: set[int] = set()
        for mark, place in zip(marks, places, strict=True):
            number = int(mark[-_DIGITS:])
            if number in self._once and number in seen:
                continue
            seen.add(number)
            if stretches and stretches[-1].owner == self._owners[number]:
                stretches[-1].end = place
            else:
                stretches.append(Stretch(self._owners[number], place, place))
        return stretches

    def _check(self, rendering: str, marks: set[str]) -> None:
        for text, problem in self._required:
            if text not in marks and text not in rendering:
                raise NotShown(problem)
        for text, problem in self._forbidden:
            if text in rendering:
                raise NotShown(problem)

    def _mark(self, owner: int, required_as: str = "") -> str:
        mark = f"{self._prefix}{len(self._owners):0{_DIGITS}}"
        self._owners.append(owner)
        if required_as:
            self._required.append((mark, f"it leaves out {required_as}"))
        return mark

    def _around(self, text: str, owner: int, required_as: str = "") -> str:
        """The marks go inside the white space, which a template may trim."""
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        mark = self._mark(owner, required_as if end else "")
        if not end:
            return text + mark
        return text[:start] + mark + _AFTER_A_BLOCK.sub(rf"\g<0>{mark}", text[start:end]) + mark + text[end:]

    def _strings(self, value: Any, owner: int, required_as: str = "") -> Any:
        if isinstance(value, dict):
            return {key: self._strings(item, owner, required_as) for key, item in value.items()}
        if isinstance(value, list):
            return [self._strings(item, owner, required_as) for item in value]
        return self._around(value, owner, required_as) if isinstance(value, str) and value.strip() else value

    def _descriptions(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._descriptions(item) for item in value]
        if not isinstance(value, dict):
            return value
        return {
            key: self._strings(item, NOBODY)
            if key in ("description", "title", "text") and isinstance(item, str)
            else self._descriptions(item)
            for key, item in value.items()
        }

    def _message(self, message: Message, index: int) -> Message:
        marked, name = dict(message), f"messages[{index}]"
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [self._call(c, index, f"{name}.tool_calls[{n}]") for n, c in enumerate(calls)]
        if call := message.get("function_call"):
            marked["function_call"] = self._call(call, index, f"{name}.function_call")
        for field in message.keys() & REASONING_FIELDS:
            marked[field] = self._strings(message[field], index)
        if "tool_responses" in message:  # Gemma keeps the tools' results in the assistant's message
            marked["tool_responses"] = self._strings(message["tool_responses"], NOBODY)

        content = message.get("content", "")
        # Some formats have no place for a system turn, or for words beside a call.
        is_optional = calls or call or (message["role"] == "system" and isinstance(content, str))
        required_as = "" if is_optional else f"the content of {name}"
        if isinstance(content, str):
            if content.strip() or not is_optional:
                marked["content"] = self._around(content, index, required_as)
        elif message["role"] == "tool":
            marked["content"] = self._result(content, index, required_as)
        elif content:
            marked["content"] = [self._part(part, index, required_as) for part in content]
        elif not is_optional:
            marked["content"] = [{"type": "text", "text": self._mark(index)}]
        return marked

    def _result(self, content: Any, owner: int, required_as: str) -> Any:
        """A tool's result that is no string: a list of parts, or any other JSON."""
        if content and isinstance(content, list) and all(_is_text_part(part) for part in content):
            return [part | {"text": self._around(part["text"], owner, required_as)} for part in content]
        if (marked := self._strings(content, owner, required_as)) != content:
            return marked
        if content and isinstance(content, dict):
            return self._first_key(content, owner, required_as)
        return self._around(json.dumps(content, default=str), owner)

    def _first_key(self, fields: dict[str, Any], owner: int, required_as: str) -> dict[str, Any]:
        (key, value), *others = fields.items()
        return dict([(f"{key}{self._mark(owner, required_as)}", value), *others])

    def _part(self, part: dict[str, Any], owner: int, required_as: str) -> dict[str, Any]:
        marked = dict(part)
        for field in PART_FIELDS:
            if isinstance(part.get(field), str):
                what = f"{required_as}, which is a list of parts" if required_as and field == "text" else ""
                marked[field] = self._around(part[field], owner, what)
        # No template knows this field, so only one that prints the list as it is will show it.
        marked["unknown"] = self._mark(owner)
        self._forbidden.append(
            (marked["unknown"], f"it prints the parts of messages[{owner}] as a list, not as text")
        )
        return marked

    def _call(self, call: dict[str, Any], owner: int, name: str) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": self._call(call["function"], owner, name)}
        self._once.add(len(self._owners))
        marked = call | {"name": call["name"] + self._mark(owner, f"the call {name}")}
        arguments, what = call.get("arguments"), f"the arguments of {name}"
        if isinstance(arguments, str):
            marked["arguments"] = self._around(arguments, owner, what)
            if arguments.lstrip().startswith("{") and arguments.rstrip().endswith("}"):
                self._required.append((marked["arguments"].strip(), f"it does not write {what} as they are"))
        elif isinstance(arguments, dict) and arguments:
            marked["arguments"] = self._first_key(self._strings(arguments, owner), owner, what)
            if isinstance(arguments, ParsedArguments):
                self._forbidden.append((repr(marked["arguments"]), f"it writes {what} in Python's syntax"))
        return marked


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def shared_length(one: Sequence[str], other: Sequence[str]) -> int:
    """Of their common prefix."""
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _equal_runs(source: str, target: str, cuts: Sequence[re.Pattern[str]]) -> Iterator[tuple[int, int, int]]:
    """The start in each text, and the length. What differs in large pieces is compared again in smaller ones."""
    ours, theirs = cuts[0].split(source), cuts[0].split(target)
    our_starts, their_starts = ([0, *itertools.accumulate(map(len, pieces))] for pieces in (ours, theirs))
    # Taking frequent pieces for junk loses matches, but only so is the time not quadratic.
    for kind, a, b, c, d in difflib.SequenceMatcher(None, ours, theirs, autojunk=len(ours) > 2000).get_opcodes():
        start, end, new_start, new_end = our_starts[a], our_starts[b], their_starts[c], their_starts[d]
        if kind == "equal":
            yield start, new_start, end - start
        elif kind == "replace" and cuts[1:]:
            for i, j, length in _equal_runs(source[start:end], target[new_start:new_end], cuts[1:]):
                yield start + i, new_start + j, length


def _moved(places: list[int], source: str, target: str) -> list[int]:
    """The places in `target` that match those in `source`, which is nearly the same text."""
    runs = [(0, 0, 0), *_equal_runs(source, target, _CUTS)]
    before = (runs[max(bisect.bisect_left(runs, (place,)) - 1, 0)] for place in places)
    return [new + min(place - old, length) for place, (old, new, length) in zip(places, before, strict=True)]
