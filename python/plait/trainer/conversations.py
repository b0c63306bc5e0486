"""Checks a chat record, and gives it in the form that chat templates take."""

import json
import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any

from plait.trainer import limits
from plait.trainer.config import InputError

Message = dict[str, Any]

#: A record's fields that go to the template beside its messages.
TEMPLATE_FIELDS = ("tools", "documents", "chat_template_kwargs")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
#: The fields in which a part of a message's content has its text.
PART_FIELDS = ("text", "thinking")
SURROGATE = re.compile("[\ud800-\udfff]")
_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    where: str
    #: Keyword arguments for the template, such as `tools`.
    variables: dict[str, Any] = field(default_factory=dict)


class ParsedArguments(dict[str, Any]):
    """A call's arguments that the record has as a string of JSON, which is `source`."""

    source: str


def is_counted(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def functions_of(message: Message) -> list[dict[str, Any]]:
    """The dicts that have the `name` and the `arguments` of a message's calls."""
    calls = [*message.get("tool_calls", ()), *filter(None, [message.get("function_call")])]
    return [call.get("function", call) for call in calls]


def read_conversation(fields: dict[str, Any], name: str, where: str) -> Conversation:
    """`name` is the field that has the messages."""
    _check_depth([fields[name], *map(fields.get, TEMPLATE_FIELDS)], where)
    if len(fields[name]) > limits.CHAT_MESSAGES:
        raise InputError(f"{where}: {name} has {len(fields[name]):,} turns. The limit is {limits.CHAT_MESSAGES:,}.")
    messages = [_message(message, f"{where}: {name}[{index}]") for index, message in enumerate(fields[name])]
    if "assistant" not in (roles := [message["role"] for message in messages]):
        raise InputError(
            f"{where}: {name} has no turn of the role 'assistant' to learn from. Its roles are {roles}."
        )
    variables = _variables(fields, where)
    text = checked_text(json.dumps([messages, variables], ensure_ascii=False, default=str), where)
    if len(text) > limits.CHAT_CHARACTERS:
        raise InputError(
            f"{where}: the chat has more than {limits.CHAT_CHARACTERS:,} characters, which is the limit."
        )
    return Conversation(messages, where, variables)


def checked_text(text: str, where: str) -> str:
    if SURROGATE.search(text):
        raise InputError(f"{where}: the text has half of a surrogate pair, which is no character.")
    return text


def shown(value: Any) -> str:
    return f"a value that {limits.TOO_DEEP}" if limits.is_too_deep(value) else json.dumps(value, default=repr)[:60]


def _check_depth(values: list[Any], where: str) -> None:
    if any(map(limits.is_too_deep, values)):
        raise InputError(f"{where}: the JSON {limits.TOO_DEEP}.")


def _parsed(value: Any, where: str) -> Any:
    """What a string of JSON stands for. Any other value stays as it is."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value
    except RecursionError:
        raise InputError(f"{where}: the JSON {limits.TOO_DEEP}.") from None
    if parsed is not value:
        _check_depth([parsed], where)
    return parsed


def _objects(value: Any, where: str) -> list[dict[str, Any]]:
    """Tables often keep a list of unlike objects as one string of JSON, or as one for each."""
    if isinstance(items := _parsed(value, where), list):
        items = [_parsed(item, where) for item in items]
        if all(isinstance(item, dict) for item in items):
            return items
    raise InputError(f"{where} must be a list of objects, but is {shown(value)}.")


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _variables(fields: dict[str, Any], where: str) -> dict[str, Any]:
    variables = _parsed(fields.get("chat_template_kwargs"), where) or {}
    if not isinstance(variables, dict):
        raise InputError(f"{where}: chat_template_kwargs must be an object, but is {shown(variables)}.")
    if _parsed(fields.get("tools"), where) not in (None, ""):
        variables = variables | {"tools": fields["tools"]}
    if variables.get("tools") is not None:
        variables = variables | {"tools": _objects(variables["tools"], f"{where}: tools")}
    documents = fields.get("documents")  # of any other shape, it is some field of the user's own
    if isinstance(documents, list) and documents and all(isinstance(each, dict) for each in documents):
        variables = variables | {"documents": documents}
    return variables


def _message(given: Any, where: str) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise InputError(f"{where} must have a 'role' and a 'content', but is {shown(given)}.")
    role = "assistant" if given["role"] == "model" else given["role"]  # as Gemini's records name it
    message = _without_nulls(given) | {"role": role}
    # A template may know other roles, but takes a misspelt one for a new speaker whom the loss does not count.
    if role not in _ROLES and re.sub(r"\W", "", unicodedata.normalize("NFKC", role)).lower() in (*_ROLES, ""):
        raise InputError(f"{where} has the role {role!r}. Write exactly one of {', '.join(_ROLES)}.")
    if role == "assistant" and message.get("weight", 1) not in (0, 1):
        raise InputError(f"{where} has the weight {shown(message['weight'])}. It must be 0 or 1.")
    # Templates take a message that has the field at all for one that calls a tool.
    if calls := _objects(message.pop("tool_calls", None) or [], f"{where}.tool_calls"):
        message["tool_calls"] = [_call(call, f"{where}.tool_calls") for call in calls]
    if "function_call" in message:
        message["function_call"] = _call(message["function_call"], f"{where}.function_call")
    if role == "tool":  # its result may be any JSON
        message.setdefault("content", "")
    else:
        _check_content(message, where)
    return message


def _call(given: Any, where: str) -> dict[str, Any]:
    call = _without_nulls(given) if isinstance(given, dict) else {}
    if "function" in call:
        return call | {"function": _call(call["function"], where)}
    if not isinstance(call.get("name"), str):
        raise InputError(f"{where} needs a function with a 'name', but has {shown(given)}.")
    if isinstance(source := call.get("arguments"), str):
        source = source if source.strip() else "{}"
        if isinstance(arguments := _parsed(source, where), dict):
            call["arguments"] = ParsedArguments(arguments)
            call["arguments"].source = source
    return call


def _check_content(message: Message, where: str) -> None:
    content = message.get("content")
    if isinstance(content, str):
        return
    if isinstance(content, list):
        for part in content:
            if not isinstance(part, dict) or not any(isinstance(part.get(name), str) for name in PART_FIELDS):
                raise InputError(f"{where} has a part with no 'text', {shown(part)}. The trainer reads only text.")
    elif content is not None or not (functions_of(message) or any(map(message.get, REASONING_FIELDS))):
        raise InputError(f"{where} needs a string as its 'content', or a list of parts, but has {shown(content)}.")
