"""The limits of size and nesting in docs/limits.md. The cases share a process with caps on memory and time."""

import contextlib
import io
import json
import os
import re
import resource
import signal
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch

from chats import CHATML, assistant, byte_tokenizer, call, user
from plait.cli import main
from plait.trainer import limits
from plait.trainer.config import InputError, load_config
from plait.trainer.model_size import counting_modules
from support import in_new_process
from test_trainer import CONFIG, write_project

# Beyond what the imports take. The first is address space, much of which is reserved and never touched.
MORE_DATA, MORE_RESIDENT, SECONDS = 4 * 2**30, 500e6, 20
DEEP = "[" * 5000 + "]" * 5000
TOO_DEEP = "is nested more than 100 deep"
NAMED = 'model.name = "{}"\n' + CONFIG[CONFIG.index("[data]") :]
CHAT = "--data.tokenizer=tokenizer --data.files="

# Each is a command line after the command and its file, and a part of the refusal.
SETTINGS = {
    "--train.batch_size=1000000000": "train.batch_size is 1,000,000,000, but the limit is 1,048,576",
    "--train.seq_len=1000000000": "train.seq_len is 1,000,000,000, but the limit is 16,777,216",
    "--train.batch_size=1000000 --train.seq_len=1000": "is 1,000,000,000, but the limit is 268,435,456",
    "--train.batch_size=100000 --train.microbatches=100000": "is 100,000, but the limit is 16,384",
    "--train.steps=1000000001": "but the limit is 1,000,000,000",
    "--train.warmup_steps=1000000001": "but the limit is 1,000,000,000",
    "--train.steps=0x" + "f" * 5000: "has an integer of more than 64 bits",
    "--train.steps=" + "9" * 5000: "train.steps: Input should be a valid integer",
    "--output.sample_tokens=1000000000": "but the limit is 65,536",
    "--mesh.tp=1000000000": "it has 1,000,000,000 devices, but the limit is 1,048,576",
    "--mesh.tp=2000 --mesh.ep=2000 --mesh.dp_shard=-1": "it has 4,000,000 devices",
    "--mesh.cp=65536": "mesh.cp is 65,536, but the limit is 1,024",
    "--model.config.num_hidden_layers=1000000": "num_hidden_layers is 1,000,000, but the limit is 2,048",
    "--model.config.model_type=qwen3 --model.config.num_hidden_layers=10000000000": "but the limit is 2,048",
    "--model.config.text_config.n_layer=1000000": "text_config.n_layer is 1,000,000",
    "--model.config.num_local_experts=1000000000": "but the limit is 1,048,576",
    "--model.config.num_labels=1000000000": "but the limit is 1,048,576",
    "--model.config.vocab_size=9000000000000000000": "cannot make the model",
    "--model.freeze=" + DEEP: TOO_DEEP,
    "--model.config" + ".a" * 5000 + "=1": TOO_DEEP,
}
FILES = {
    "arrays.toml": TOO_DEEP,
    "tables.toml": TOO_DEEP,
    "keys.toml": TOO_DEEP,
    "headers.toml": TOO_DEEP,
    "101.toml": TOO_DEEP,
    "huge.toml": "huge.toml has more than 1,048,576 bytes",
    "layers.toml": "config.json: n_layer is 1,000,000, but the limit is 2,048",
    "deep-model.toml": f"config.json {TOO_DEEP}",
    "huge-model.toml": "config.json has more than 16,777,216 bytes",
}
TRAINING = {
    "--mesh.tp=1000000": "the number of devices must be from 1 to 1024",
    "--model.config.max_position_embeddings=0 --train.batch_size=1 --train.seq_len=1000000": "the data has 7",
    "--model.config.vocab_size=1000000000000": "optimizer state need 512.0 TB, but the devices have",
    "--model.config.vocab_size=200000 --train.batch_size=1000000 --train.seq_len=256": "the logits of a microbatch",
    "--data.files=huge.jsonl": "huge.jsonl, line 2: the line has more than 67,108,864 characters",
    "--data.files=deep.jsonl": f"deep.jsonl, line 1: the JSON {TOO_DEEP}",
    "--data.files=huge.parquet": "huge.parquet, row 1: from here the rows have",
    "--data.files=pipe.jsonl": "pipe.jsonl: it is not a regular file",
    "--data.tokenizer=deep-tokenizer": "cannot load the tokenizer",
    CHAT + "tools.jsonl": f"tools.jsonl, line 1: the JSON {TOO_DEEP}",
    CHAT + "arguments.jsonl": f"arguments.jsonl, line 1: messages[1].tool_calls: the JSON {TOO_DEEP}",
    CHAT + "turns.jsonl": "has 10,001 turns. The limit is 10,000",
    CHAT + "chat.jsonl": "chat.jsonl, line 1: the chat has more than 8,388,608 characters",
}
PLANNING = {
    "--devices=1000000000": "it must be a whole number from 1 to 1048576",
    "--hardware=arrays.toml": TOO_DEEP,
    "--hardware=huge.toml": "huge.toml has more than 1,048,576 bytes",
    "--configured --model.config.num_hidden_layers=5 --train.batch_size=16384 --train.microbatches=16384": "65,536",
}
CASES = {
    **{f"{command} run.toml {line}": SETTINGS[line] for command in ("train", "plan") for line in SETTINGS},
    **{f"{command} {name}": FILES[name] for command in ("train", "plan") for name in FILES},
    **{f"train run.toml --model.config.vocab_size=300 {line}": TRAINING[line] for line in TRAINING},
    **{f"plan run.toml {line}": PLANNING[line] for line in PLANNING},
}


def write_inputs(folder):
    write_project(folder)
    answer = [user("Why?"), assistant("So.")]
    texts = {
        "arrays.toml": f"a = {DEEP}",
        "tables.toml": "a = " + "{a = " * 5000 + "1" + "}" * 5000,
        "keys.toml": "a" + '.a . "b"' * 100_000 + " = 1",
        "headers.toml": "[a" + ".a" * 5000 + "]",
        "101.toml": "a = " + "[" * 100 + "]" * 100,
        "layers.toml": NAMED.format("layers"),
        "layers/config.json": json.dumps({"model_type": "gpt2", "n_layer": 10**6}),
        "deep-model.toml": NAMED.format("deep-model"),
        "deep-model/config.json": DEEP,
        "deep-tokenizer/tokenizer_config.json": DEEP,
        "huge-model.toml": NAMED.format("huge-model"),
        "huge-model/config.json": "{",
        "huge.toml": "#",
        "huge.jsonl": '{"text": "Short."}\n{"text": "',
        "deep.jsonl": f'{{"text": {DEEP}}}',
        "tools.jsonl": json.dumps({"messages": answer, "tools": json.loads("[" * 101 + "]" * 101)}),
        "arguments.jsonl": json.dumps({"messages": [user("Why?"), assistant(None, call("f", DEEP))]}),
        "turns.jsonl": json.dumps({"messages": [user("Why?")] * 10_000 + [assistant("So.")]}),
        "chat.jsonl": json.dumps({"messages": [user("a" * limits.CHAT_CHARACTERS), assistant("So.")]}),
    }
    for name, text in texts.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    for name in ("huge.toml", "huge.jsonl", "huge-model/config.json"):
        os.truncate(folder / name, 10**9)  # sparse
    table = pyarrow.table({"text": ["a" * limits.RECORD_CHARACTERS + "a"]})
    pyarrow.parquet.write_table(table, folder / "huge.parquet", compression="zstd", write_statistics=False)
    os.mkfifo(folder / "pipe.jsonl")
    byte_tokenizer(chat_template=CHATML).save_pretrained(folder / "tokenizer")


class TooSlow(BaseException):
    pass


def too_slow(*_):
    raise TooSlow


def outcome(line):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        signal.alarm(SECONDS)
        try:
            return main(line.split()), errors.getvalue()
        except SystemExit as error:
            return error.code, errors.getvalue()
        except BaseException as error:
            return None, repr(error)
        finally:
            signal.alarm(0)


def kilobytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def run_capped(folder):
    import plait.trainer.loop
    import plait.trainer.planner.ranking  # noqa: F401

    os.chdir(folder)
    signal.signal(signal.SIGALRM, too_slow)
    cap = kilobytes("VmData") * 1024 + MORE_DATA
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    before, found = kilobytes("VmRSS"), {}
    for line in CASES:
        found[line] = *outcome(line), (kilobytes("VmHWM") - before) * 1024
    return found


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    write_inputs(folder := tmp_path_factory.mktemp("limits"))
    return in_new_process(None, run_capped, folder)


@pytest.mark.parametrize("line", CASES, ids=lambda line: line.replace("--model.config.vocab_size=300 ", "")[:70])
def test_what_is_beyond_a_limit_is_refused_quickly_and_briefly(outcomes, line):
    status, errors, grown = outcomes[line]
    assert (status, CASES[line] in errors) == (2, True), errors[:1000]
    assert len(errors) < 2000
    assert grown < MORE_RESIDENT


def test_a_model_of_too_many_modules_is_stopped_as_it_grows(monkeypatch):
    monkeypatch.setattr(limits, "MODULES", 100)
    with pytest.raises(InputError, match="more than 100 modules"), counting_modules():
        torch.nn.ModuleList(torch.nn.Identity() for _ in range(10**9))


def test_the_largest_real_runs_are_within_the_limits(tmp_path):
    sizes = {"train.batch_size": 16_384, "train.seq_len": 8192, "train.steps": 10**7, "mesh.dp_shard": 2**17}
    files = [f"data/part.{number}.of.many.jsonl" for number in range(1000)]
    options = [f"--{key}={value}" for key, value in (sizes | {"data.files": files}).items()]
    config = load_config(write_project(tmp_path), options)
    assert (config.train.batch_size * config.train.seq_len, len(config.data.files)) == (2**27, 1000)
