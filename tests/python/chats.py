"""Chat records and small tokenizers for the trainer's tests."""

import itertools

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(added=(), merges=(), **options):
    """A token for each byte, from 0 to 255, then one for each merge, and then the added ones."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(added))
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def counted_texts(tokenizer, ids, counted):
    runs = itertools.groupby(zip(ids, counted, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for flag, run in runs if flag]


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, *calls, **fields):
    return {"role": "assistant", "content": content} | ({"tool_calls": list(calls)} if calls else {}) | fields


def call(name, arguments):
    return {"id": f"{name:0>9}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(name, content):
    return {"role": "tool", "content": content, "name": name, "tool_call_id": f"{name:0>9}"}


def tool(name, **types):
    properties = {key: {"type": kind, "description": f"The {key}."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": "It helps.", "parameters": parameters}}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]
