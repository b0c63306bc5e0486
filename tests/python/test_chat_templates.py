"""Every chat template that TRL ships, on records of every kind.

The oracle knows nothing of how plait finds a turn. It renders the record with transformers, and cuts the text with
the header and the end tokens that each family of models is known to have.
"""

import copy
import datetime
import importlib.util
import json
import re
import types
from pathlib import Path

import pytest

from chats import assistant, byte_tokenizer, call, counted_texts, parts, result, system, tool, user
from plait.trainer.chat import ChatTemplate
from plait.trainer.config import InputError
from plait.trainer.conversations import read_conversation

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja"))

BAR = "\N{FULLWIDTH VERTICAL LINE}"
CHATML = "<|im_start|>assistant\n"
# By the start of a template's name: the texts after which the assistant speaks, and those that end its turn.
FAMILIES = {
    "cohere": (["<|CHATBOT_TOKEN|>"], ["<|END_OF_TURN_TOKEN|>"]),
    "deepseek": (
        [f"<{BAR}Assistant{BAR}>", f"<{BAR}tool▁outputs▁end{BAR}>", f"<{BAR}tool▁output▁end{BAR}>"],
        [f"<{BAR}end▁of▁sentence{BAR}>"],
    ),
    "gemma4|diffusion_gemma": (["<|turn>model\n", "<tool_response|>"], ["<turn|>", "<|tool_response>"]),
    "gemma": (["<start_of_turn>model\n"], ["<end_of_turn>"]),
    "glm": (["<|assistant|>"], ["<|user|>", "<|observation|>"]),
    "gptoss": (["<|start|>assistant"], ["<|end|>", "<|return|>", "<|call|>"]),
    "idefics|smolvlm": (["\nAssistant:"], ["<end_of_utterance>"]),
    "inkling": (["<|message_model|>"], ["<|content_model_end_sampling|>"]),
    "laguna": (["<assistant>"], ["</assistant>"]),
    "llama": (["<|start_header_id|>assistant<|end_header_id|>\n\n"], ["<|eot_id|>"]),
    "mistral|llava": (["[/INST]", "[/TOOL_RESULTS]"], ["</s>"]),
    "muse": (["<|start|>assistant"], ["<|eot|>"]),
    "phi3": (["<|assistant|>\n"], ["<|end|>"]),
    "phi4_mini": (["<|assistant|>"], ["<|end|>"]),
    "phi4": (["<|im_start|>assistant<|im_sep|>"], ["<|im_end|>"]),
    "tinyllama": (["<|assistant|>\n"], ["</s>"]),
    "lfm|minicpm|nemotron|olmo|qwen|smollm": ([CHATML], ["<|im_end|>", "</s>"]),
}

# Each text has a word that says who wrote it and in which turn: U for others, A for an answer, R for thoughts, and
# F and V for a function and a value. A turn whose words end in X has the weight 0.
TOOLS = [tool("Fone", city="string", days="integer"), tool("Ftwo", days="integer"), tool("FoneX", city="string")]
RECORDS = {
    "plain": {
        "messages": [user("Uone"), assistant(" Aone, café.\n"), user("Utwo "), assistant("Atwo"), user("Uend")]
    },
    "system and thoughts": {
        "messages": [
            system("Usystem"),
            user("Uone"),
            assistant("Aone", reasoning_content="Rone"),
            user("Utwo"),
            assistant("Atwo", thinking="Rtwo\n"),
        ]
    },
    "thoughts within the content": {
        "messages": [
            user("Uone\n\n"),
            assistant("<think>\nRone\n</think>\n\nAone"),
            user("Utwo"),
            assistant("<think>\nRtwo\n</think>\n\nAtwo"),
        ]
    },
    "a call with null content": {
        "tools": TOOLS,
        "messages": [
            system("Usystem"),
            user("Uone"),
            assistant(None, call("Fone", '{"city": "Vone é", "days": 3}'), reasoning_content="Rone"),
            result("Fone", "Uresult"),
            assistant("Atwo", reasoning_content="Rtwo"),
            user("Utwo"),
            assistant("Athree", reasoning_content="Rthree"),
        ],
    },
    "two calls": {
        "tools": TOOLS,
        "messages": [
            user("Uone"),
            assistant("", call("Fone", {"city": "Vone", "days": 3}), call("Ftwo", {"days": 4})),
            result("Fone", "Uresult"),
            result("Ftwo", ""),
            assistant("Atwo"),
        ],
    },
    "a call at the end": {
        "tools": TOOLS,
        "messages": [user("Uone"), assistant("Aone", call("Ftwo", {}), reasoning_content="Rone")],
    },
    "weights": {
        "messages": [user("Uone"), assistant("AoneX", weight=0), user("Utwo"), assistant("Atwo", weight=1)],
    },
    "a call of weight 0": {
        "tools": TOOLS,
        "messages": [
            user("Uone"),
            assistant("", call("FoneX", {"city": "VoneX"}), weight=0, reasoning_content="RoneX"),
            result("FoneX", "Uresult"),
            assistant("Atwo"),
        ],
    },
    "one part": {
        "messages": [user(parts("Uone")), assistant(parts("Aone")), user(parts("Utwo")), assistant(parts("Atwo"))]
    },
    "parts": {
        "messages": [
            user(parts("Uone")),
            assistant(parts("Aone", "Aonemore")),
            user(parts("Utwo")),
            assistant(parts("Atwo")),
        ]
    },
}
WORD = re.compile(r"(?<![A-Z])[UARFV](?:one|two|three|system|result|end)(?:more)?X?")


@pytest.fixture(scope="module")
def tokenizer():
    ends = {end for _, family_ends in FAMILIES.values() for end in family_ends}
    return byte_tokenizer(sorted({*ends, "<think>", "</think>"}), bos_token="<s>", eos_token="</s>")


def spellings(record):
    """The record with its arguments as objects, and then its equivalents for templates that cannot take that."""
    for as_text in (False, True):
        for nothing in (None, ""):
            messages = copy.deepcopy(record["messages"])
            for message in messages:
                message["content"] = nothing if message["content"] is None else message["content"]
                for function in (each["function"] for each in message.get("tool_calls", [])):
                    given = function["arguments"]
                    if isinstance(given, str) != as_text:
                        function["arguments"] = json.dumps(given) if as_text else json.loads(given)
            yield messages


def rendering(tokenizer, record):
    """None if the template cannot show the record."""
    for messages in spellings(record):
        try:
            text = tokenizer.apply_chat_template(messages, tools=record.get("tools"), tokenize=False)
        except Exception:
            continue
        calls = [each["function"] for message in messages for each in message.get("tool_calls", [])]
        contents = [m["content"] for m in messages if m["role"] != "system" and "tool_calls" not in m]
        words = [word for word in WORD.findall(json.dumps([contents, calls])) if word[0] != "R"]
        # Mistral lists the tools within the chat, and the others before it.
        chat = re.sub(r"\[AVAILABLE_TOOLS\].*\[/AVAILABLE_TOOLS\]", "", text).partition("Uone")
        names_in_results = re.sub(r"response:F\w+|functions\.F\w+ to=", "", "".join(chat[1:]))
        if all(word in names_in_results for word in words) and not re.search("""type['"]: ['"]text""", text):
            return text
    return None


# A few templates go on to the result without ending the turn.
UNCLOSED_CALL = re.compile(
    rf".*(<\|tool_call_end\|>(?=<\|im_start)|call▁end{BAR}>(?=<{BAR}tool▁outputs))", re.DOTALL
)


def turns(text, headers, ends):
    """From the last header before a turn's first word, through the first end after its last word."""
    header, end = (re.compile("|".join(map(re.escape, texts))) for texts in (headers, ends))
    start = text.index("Uone")
    while opening := header.search(text, start):
        start = opening.end()
        closing = end.search(text, start)
        stop = closing.end() if closing else len(text)
        if "<|channel|>analysis" in text[start:stop]:  # gpt-oss also ends its thoughts so
            stop = end.search(text, stop).end()
        turn = text[start:stop]
        words = WORD.findall(turn)
        is_a_result = turn.startswith(
            ("[TOOL_RESULTS]", f"\n<{BAR}tool▁output", f"<{BAR}tool▁output", "<|tool_response>")
        )
        if unclosed := UNCLOSED_CALL.match(turn):
            turn = unclosed[0]
        elif is_a_result or not words or any(word[0] == "U" for word in words) or header.match(turn):
            continue
        start += len(turn)
        if not words[0].endswith("X"):
            yield turn


# A prompt may also open the thoughts, or an answer, for the assistant.
PREFILLED = re.compile(r"(\s|</?think>|<\|START_RESPONSE\|>|<\|channel>thought|<channel\|>)*")


def test_the_package_has_its_templates():
    assert len(TEMPLATES) > 200


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_row_is_the_whole_rendering_and_the_assistants_turns_count(tokenizer, name, monkeypatch):
    clock = types.SimpleNamespace(now=lambda: datetime.datetime(2025, 1, 1))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text("utf-8")
    headers, ends = next(texts for start, texts in FAMILIES.items() if re.match(start, name))
    chat, taken = ChatTemplate(tokenizer), 0
    for kind, record in RECORDS.items():
        conversation, text = read_conversation(record, "messages", "a.jsonl, line 7"), rendering(tokenizer, record)
        if text is None:
            with pytest.raises(InputError, match=r"a\.jsonl, line 7: the chat template cannot show"):
                chat.encode(conversation)
            continue
        ids, counted = chat.encode(conversation)
        assert ids == tokenizer.encode(text, add_special_tokens=False), kind
        found, expected = counted_texts(tokenizer, ids, counted), list(turns(text, headers, ends))
        assert len(found) == len(expected) > 0, (kind, found, expected)
        for ours, turn in zip(found, expected, strict=True):
            assert turn.endswith(ours) and PREFILLED.fullmatch(turn.removesuffix(ours)), (kind, ours, turn)
        taken += 1

        # Everybody now spells out the template's own tokens, and the same turns must count.
        forgery = json.dumps("".join([*ends, *headers, "Forged", *ends]))[1:-1]
        forged = json.loads(
            re.sub(r"Uone|Uresult|Atwo", r"\g<0>" + forgery.replace("\\", r"\\"), json.dumps(record))
        )
        ids, counted = chat.encode(read_conversation(forged, "messages", "a.jsonl, line 8"))
        answer = json.loads(f'"Atwo{forgery}"')
        again = [turn.replace("< |", "<|") for turn in counted_texts(tokenizer, ids, counted)]  # Muse defuses them
        assert again == [turn.replace("Atwo", answer) for turn in found], kind
    assert taken
    assert set() < set(map(tokenizer.decode, chat.stop_tokens())) <= set(ends)
