import contextlib
import io
import json
import os
import types
from pathlib import Path

import pytest
import torch

import plait
from job import run_job
from plait.cli import main
from plait.trainer.config import InputError, load_config
from plait.trainer.data import read_samples
from plait.trainer.loop import accumulate
from plait.trainer.tokenizer import ByteTokenizer
from support import in_new_process, put

CONFIG = """
[model.config]
model_type = "llama"
hidden_size = 32
intermediate_size = 64
num_hidden_layers = 1
num_attention_heads = 4
vocab_size = 256
tie_word_embeddings = true
[data]
files = ["corpus.jsonl"]
tokenizer = "bytes"
[train]
steps = 12
batch_size = 4
seq_len = 16
lr = 1e-2
[output]
save_every = 5
sample_tokens = 5
"""
LINES = [
    json.dumps({"text": f"Line {number} says that the café is open."}, ensure_ascii=False) for number in range(20)
]


@pytest.fixture
def config(tmp_path):
    (tmp_path / "corpus.jsonl").write_text("\n".join(LINES))
    (tmp_path / "run.toml").write_text(CONFIG)
    return tmp_path / "run.toml"


def command(config, *options):
    os.chdir(config.parent)
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        return main(["train", str(config), *options]), output.getvalue()


def losses(folder):
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records] == list(range(1, 13))
    return [record["loss"] for record in records]


def test_training_gives_the_same_losses_on_any_mesh_and_keeps_earlier_results(config):
    from transformers import AutoModelForCausalLM

    for mesh in ([], ["--mesh.dp_shard", "2", "--mesh.tp=2", "--train.microbatches=3"]):
        status, output = in_new_process(None, command, config, *mesh)
        assert status == 0, output
    assert "step 12/12" in output
    assert "A sample:" in output
    folder = config.parent / "runs" / "default"
    assert losses(folder) == pytest.approx(losses(folder / "earlier-1"), rel=1e-4)
    assert losses(folder)[-1] < 0.7 * losses(folder)[0]
    ids = torch.tensor([list(b"says that the")])
    assert AutoModelForCausalLM.from_pretrained(folder / "model")(ids, labels=ids).loss < 0.7 * losses(folder)[0]


def test_a_loss_that_is_not_finite_stops_the_run_before_it_saves(config):
    status, output = in_new_process(None, command, config, "--train.lr", "1e30")
    assert (status, "lower train.lr" in output) == (2, True)
    assert not (config.parent / "runs" / "default" / "model").exists()


def test_microbatches_are_weighted_by_their_tokens():
    def model(input_ids, labels, use_cache):
        loss = torch.nn.functional.nll_loss(-(input_ids[:, 1:] * scale).reshape(-1, 1), labels[:, 1:].reshape(-1))
        return types.SimpleNamespace(loss=loss)

    def microbatch(loss, labels):
        rows = plait.get_1d_mesh(), (0, None)
        return {"input_ids": put(torch.full((2, 3), loss), *rows), "labels": put(torch.tensor(labels), *rows)}

    scale = put(torch.ones((), requires_grad=True))
    one, three = microbatch(8.0, [[0, 0, -100], [0, -100, -100]]), microbatch(4.0, [[0, 0, 0], [0, 0, -100]])
    assert (accumulate(model, [one, three]).item(), scale.grad.item()) == (5, 5)


def train_as_one_of_two(config):
    status, output = command(Path(config), "--mesh.dp_shard=4")
    assert (status, "A sample:" in output) == (0, plait.process_index() == 0), output


def test_several_processes_train_as_one(config):
    in_new_process(None, command, config)
    run_job(train_as_one_of_two, 2, 0, config)
    folder = config.parent / "runs" / "default"
    assert losses(folder) == pytest.approx(losses(folder / "earlier-1"), rel=1e-4)
    assert (folder / "model" / "model.safetensors").exists()


def samples_of(config):
    return read_samples(load_config(config), ByteTokenizer()).tolist()


def test_files_as_people_save_them_give_the_same_samples(config):
    expected = samples_of(config)
    messy = "\ufeff" + "\r\n\r\n".join(line[:-1] + ', "id": 1}' for line in LINES) + "\r\n  \r\n"
    (config.parent / "corpus.jsonl").write_bytes(messy.encode())
    config.write_bytes(("\ufeff" + CONFIG.replace("\n", "\r\n")).encode())
    assert samples_of(config) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n\n{"text": ', "line 3: not valid JSON"),
        (b'{"body": "a"}', r"line 1: there is no field 'text'; the line has the fields \['body'\]"),
        (b'{"text": null}', "must be a string, but is null"),
        ('{"text": "é"}'.encode("utf-16"), "not UTF-8"),
        (b'{"text": "short"}', "6 tokens, but train.seq_len is 16"),
    ],
)
def test_bad_data_is_named(config, content, message):
    (config.parent / "corpus.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        samples_of(config)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--train.stpes", "3"], "Did you mean train.steps?"),
        (["--train.steps", "many"], "train.steps: Input should be a valid integer, but is 'many'"),
        (["--train.steps"], "An override reads like"),
        (["--mesh.tp", "0"], "mesh.tp: Input should be greater than 0"),
        (["--model.name", "gpt2"], "either name"),
        (["--model.config.hiden_size", "8"], "Did you mean hidden_size?"),
        (["--model.config.vocab_size", "100"], "the tokenizer has 256 tokens"),
        (["--data.files", "missing.txt"], "missing.txt: No such file"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_bad_settings_are_named_before_any_work(config, monkeypatch, options, message):
    monkeypatch.chdir(config.parent)
    status, output = command(config, *options)
    assert (status, message in output) == (2, True), output
    assert not Path("runs").exists()
