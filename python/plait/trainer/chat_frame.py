"""What a template writes around an assistant's turn, as a few made-up conversations show it.

Between two messages' own texts there is only the template's. The assistant's turn starts where that text stops
agreeing with the prompt that asks for an answer, and it ends with the template's next end token:

    Why?<end><bot><think>Hm.</think>So.<end><user>And?
                  ^^^^^^^^^^^^^^^^^^^^^^^^^^
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence

from plait.trainer.chat_marks import NOBODY, Stretch, shared_length
from plait.trainer.conversations import Message, is_counted

#: Takes messages, and whether to ask for an answer. Gives None if the template cannot show them.
Renderer = Callable[[list[Message], bool], tuple[str, list[Stretch]] | None]

_NAME, _ID = "madeup", "madeup123"  # Mistral's ids must have nine characters
_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "Any"}},
    "required": ["key"],
}
#: The tool that the made-up conversations call.
TOOL = {"type": "function", "function": {"name": _NAME, "description": "Any", "parameters": _PARAMETERS}}
_USER: Message = {"role": "user", "content": "Why"}
_ANSWER: Message = {"role": "assistant", "content": "So"}
_CALL: Message = {
    "role": "assistant",
    "tool_calls": [{"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": {"key": "value"}}}],
}
_RESULT: Message = {"role": "tool", "content": "Done", "name": _NAME, "tool_call_id": _ID}
_TOOL_ROLES = ("tool", "ipython", "function")
# Control tokens look like this, also where a tokenizer spells them out.
_TAG = r"<[^<>\n]{1,60}>|\[/?[A-Z_]{2,30}\]"


class Frame:
    def __init__(self, render: Renderer, added_tokens: Sequence[str]) -> None:
        self._render = render
        others = sorted((token for token in added_tokens if not re.fullmatch(_TAG, token)), key=len, reverse=True)
        self._tag = re.compile("|".join([_TAG, *map(re.escape, others)]))
        self._units = re.compile(rf"{self._tag.pattern}|\w+|.", re.DOTALL).findall
        self._after_user = self._prompt([_USER])
        self._after_tool = self._prompt([_USER, _CALL, _RESULT]) or self._after_user
        #: What ends a turn that no token ends, such as an empty line.
        self._blank_end = ""
        #: The usual end comes first. The others count only where it is absent.
        self._ends: list[str] = []
        self._learn_ends()
        self._header_length = functools.lru_cache(64)(self._find_header)

    def counted(self, messages: list[Message], text: str, stretches: list[Stretch]) -> Iterator[tuple[int, int]]:
        """The start and the end of each piece of the text that the loss counts."""
        end, before = 0, ""
        for stretch, following in zip(stretches, [*stretches[1:], None], strict=True):
            role = "" if stretch.owner == NOBODY else messages[stretch.owner]["role"]
            free, end = end, stretch.end
            if role == "assistant":
                header = self._header_length(text[free : stretch.start], before in _TOOL_ROLES)
                start = free + header if header or before == "assistant" else stretch.start
                end += self._end_length(text[end : following.start] if following else text[end:], following is None)
                if is_counted(messages[stretch.owner]):
                    yield start, end
            before = role

    def stop_texts(self) -> list[str]:
        """The ends after which the assistant has no more to say. Some also end its thoughts or one call of several,
        and are not these."""
        turns = (
            _ANSWER | {"reasoning_content": "Hm"},
            _CALL | _ANSWER,
            _CALL | {"tool_calls": _CALL["tool_calls"] * 2},
        )
        renderings = filter(None, (self._render([_USER, turn], False) for turn in turns))
        within = [text[each.start : each.end] for text, stretches in renderings for each in stretches]
        return [end for end in self._ends if not any(end in text for text in within)]

    def _find_header(self, gap: str, after_tool: bool) -> int:
        """The length of the gap up to the end of its longest match with the prompt; 0 if it has no header."""
        prompt = self._after_tool if after_tool else self._after_user
        if prompt in gap:
            return gap.index(prompt) + len(prompt)
        wanted, units = self._units(prompt), self._units(gap)
        # A match must have a tag or a word, since white space and punctuation also agree by chance.
        anchors = [j for j, unit in enumerate(wanted) if self._tag.fullmatch(unit) or unit[0].isalnum()]
        longest, end = 0, 0
        for i, j in ((i, j) for i, unit in enumerate(units) for j in anchors if unit == wanted[j]):
            back = shared_length(units[max(i - j, 0) : i][::-1], wanted[:j][::-1])
            on = shared_length(units[i : i + len(wanted)], wanted[j:])
            if (length := sum(map(len, wanted[j - back : j + on]))) > longest:
                longest, end = length, i + on
        return sum(map(len, units[:end]))

    def _end_length(self, gap: str, is_last: bool) -> int:
        for end in self._ends:
            if end in gap:
                return gap.index(end) + len(end)
        if is_last:
            return len(gap)
        blank = gap[: len(gap) - len(gap.lstrip())]
        return (
            blank.rfind(self._blank_end) + len(self._blank_end)
            if self._blank_end and self._blank_end in blank
            else 0
        )

    def _gap(self, messages: list[Message], index: int, to_answer: bool = False) -> str | None:
        """The template's text after a message's own, up to the next message's."""
        text, stretches = self._render(messages, to_answer) or ("", [])
        ends = [stretch.end for stretch in stretches if stretch.owner == index]
        if not ends:
            return None
        gap = text[
            ends[-1] : next((s.start for s in stretches if s.start > ends[-1] or s.owner > index), len(text))
        ]
        return gap.rpartition(_ID)[2] if messages[index] is _RESULT else gap

    def _shared(self, one: str, other: str) -> list[str]:
        units = self._units(one)
        return list(units[: shared_length(units, self._units(other))])

    def _prompt(self, messages: list[Message]) -> str:
        """What follows the last of these messages before the assistant takes over."""
        index = len(messages) - 1
        plain, prompt = (self._gap(messages, index, to_answer) or "" for to_answer in (False, True))
        answered = self._gap([*messages, _ANSWER, _USER, _ANSWER], index) or self._gap([*messages, _ANSWER], index)
        if answered is None or len(self._shared(prompt, answered)) > len(self._shared(plain, answered)):
            return prompt
        # The template has no prompt to add, so the header is all that precedes an answer.
        return prompt if answered.rstrip() == prompt else answered

    def _learn_ends(self) -> None:
        last = self._gap([_USER, _ANSWER], 1)
        if last is None:
            return
        middle = self._gap([_USER, _ANSWER, _USER, _ANSWER], 1)
        shared = self._shared(last, last if middle is None else middle)
        if tags := [unit for unit in shared if self._tag.fullmatch(unit)]:
            # A template may ask for the next answer even when it is not told to.
            self._ends.append(tags[0] if last == self._after_user else tags[-1])
        else:
            self._learn_end(last, middle or "", is_open=not last)
        if (final := self._tag.findall(last)) and not self._has_end(last):
            self._ends.append(final[-1])
        # In an open format, only the second turn's header would tell two answers apart.
        for turn, rest in [(_CALL, [_RESULT, _ANSWER]), *([(_ANSWER, [_ANSWER])] if last else [])]:
            alone, followed = self._gap([_USER, turn], 1), self._gap([_USER, turn, *rest], 1)
            if alone is not None and followed is not None and not self._has_end(followed):
                self._learn_end(alone, followed, is_open=not last)

    def _has_end(self, gap: str) -> bool:
        return any(end in gap for end in self._ends)

    def _learn_end(self, alone: str, followed: str, is_open: bool) -> None:
        """From the gaps after one turn, as the last and with others after it. In an open format, nothing closes a
        turn but the token that opens the next."""
        shared = "".join(self._shared(alone, followed))
        following = self._tag.match(followed, len(shared))
        if following and (is_open or self._tag.search(alone, len(shared))):
            self._ends.append(following[0])
        elif tags := self._tag.findall(shared):
            self._ends.append(tags[-1])
        elif shared.strip():
            self._ends.append(self._units(shared.rstrip())[-1] + shared[len(shared.rstrip()) :])
        else:
            self._blank_end = self._blank_end or shared
