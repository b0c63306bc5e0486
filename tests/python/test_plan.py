import contextlib
import io
import json
import math
import os
import tomllib
import types

import pytest
import torch
from transformers import GPT2Model, LlamaConfig

import plait
from plait._hardware.machine import this_machine
from plait.cli import main
from plait.trainer.config import MeshSection, load_config
from plait.trainer.planner.forecast import Forecaster
from plait.trainer.planner.warm_step import empty_model
from support import in_new_process

SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL = f"""
[model.config]
model_type = "llama"
{chr(10).join(f"{key} = {value}" for key, value in SIZES.items())}
num_hidden_layers = 1
vocab_size = 256
[data]
files = ["corpus.txt"]
tokenizer = "bytes"
[train]
seq_len = 32
"""
WIDE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LARGE = [f"--model.config.{key}={value}" for key, value in (WIDE | {"vocab_size": 65536}).items()]
LARGE += ["--train.seq_len=2048", "--train.dtype=bfloat16"]


@pytest.fixture
def config(tmp_path):
    (tmp_path / "run.toml").write_text(SMALL)
    return tmp_path / "run.toml"


def run(*arguments):
    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    return status, output.getvalue(), errors.getvalue()


def planned(config, *options):
    status, output, errors = run("plan", config, "--json", *options)
    assert status == 0, errors
    return json.loads(output)


def test_it_ranks_the_meshes_and_prints_the_best_to_paste(config, tmp_path):
    options = "--devices", 4, "--hardware", "h100"
    ranked = planned(config, *options)
    assert [each["step_seconds"] for each in ranked] == sorted(each["step_seconds"] for each in ranked)
    # The model has one layer and two key heads, and there are rows enough to do without cp.
    used = [{axis: size for axis, size in each["mesh"].items() if size > 1} for each in ranked]
    expected = [{"dp_replicate": 4}, {"dp_shard": 4}, {"dp_replicate": 2, "dp_shard": 2}]
    assert sorted(used, key=str) == sorted(
        [*expected, {"dp_replicate": 2, "tp": 2}, {"dp_shard": 2, "tp": 2}], key=str
    )
    status, output, _ = run("plan", config, *options, "--html", tmp_path / "plan.html")
    assert status == 0
    assert output.startswith("Estimates for LlamaForCausalLM")
    assert tomllib.loads(output[output.rindex("[mesh]") :]) == {"mesh": ranked[0]["mesh"]}
    assert "model.layers.0.mlp" in (tmp_path / "plan.html").read_text()


def plan_and_train(config, *options):
    (plan,) = planned(config, "--configured", *options)
    assert run("train", config, *options)[0] == 0
    return plan


@pytest.mark.parametrize("axis", ["tp", "pp"])
def test_it_foretells_the_trainers_memory(config, tmp_path, axis):
    (tmp_path / "corpus.txt").write_text("Some words to learn. " * 100)
    options = ["--mesh.dp_shard=2", f"--mesh.{axis}=2", "--model.config.num_hidden_layers=4"]
    options += ["--train.steps=2", "--train.microbatches=2", "--output.sample_tokens=0"]
    plan = in_new_process(4, plan_and_train, config, *options, "--output.dir", tmp_path / "out")
    last = json.loads((tmp_path / "out" / "metrics.jsonl").read_text().splitlines()[-1])
    assert plan["peak_bytes"] == pytest.approx(last["peak_bytes"], rel=0.1)


def test_a_pretrained_model_needs_no_weights_and_a_large_cluster_no_devices(config, tmp_path):
    LlamaConfig(**SIZES, num_hidden_layers=1, vocab_size=256).save_pretrained(tmp_path / "model")
    config.write_text('[model]\nname = "model"\n[data]\nfiles = ["absent.txt"]\n[mesh]\ndp_shard = -1\ntp = 2')
    options = [
        "--devices",
        "16384",
        "--hardware",
        "h100",
        "--train.batch_size=8192",
        "--train.seq_len=8",
        "--configured",
    ]
    status, output, _ = run("plan", config, *options, "--html", tmp_path / "plan.html")
    assert status == 0
    assert "on 16,384 devices (dp_shard=8192, tp=2)" in output
    assert "all_gather over dp_shard" in output
    assert (tmp_path / "plan.html").stat().st_size < 500_000


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"dp_replicate": 2, "dp_shard": 4, "tp": 2}, []),
        ({"dp_shard": 8}, ["--model.freeze=['*.embed_tokens.*', '*.layers.[01].*']"]),
        ({"pp": 2, "dp_shard": 2}, ["--train.microbatches=3"]),
        ({"pp": 2, "tp": 2}, ["--train.microbatches=6", "--model.config.tie_word_embeddings=true"]),
    ],
    ids=["one stage", "frozen", "pipeline", "tied"],
)
def test_a_shortened_model_gives_nearly_the_whole_ones_figures(config, sizes, options):
    layers = ["--model.config.num_hidden_layers", "8" if "pp" in sizes else "17", "--train.batch_size", "24"]
    settings = load_config(config, [*LARGE, *layers, *options])
    forecaster = Forecaster(empty_model(settings), settings.train, plait.Hardware.load("h100"))
    short, whole = (forecaster.forecast(MeshSection(**sizes).model_dump(), whole) for whole in (False, True))
    assert (short.extrapolated, whole.extrapolated) == (True, False)
    for figure in ("step_seconds", "peak_bytes", "bytes_received"):
        assert getattr(short, figure) == pytest.approx(getattr(whole, figure), rel=0.1)


def test_memory_decides_what_is_listed_and_a_miss_is_measured(config, tmp_path):
    def with_memory(count):
        (tmp_path / "cluster.toml").write_text(f'base = "a100"\nmemory_bytes = {count}')
        return "--devices", 2, "--hardware", tmp_path / "cluster.toml"

    peaks = sorted(each["peak_bytes"] for each in planned(config, *with_memory("80e9")))
    assert len(peaks) == 3
    assert [each["peak_bytes"] for each in planned(config, *with_memory(peaks[0]))] == peaks[:1]
    status, output, errors = run("plan", config, "--json", *with_memory(peaks[0] - 700))
    assert (status, json.loads(output)) == (1, [])
    assert "no mesh fits" in errors
    assert "700 B more than" in errors
    assert "no mesh fits" in run("plan", config, *with_memory(1))[2]


def test_a_slow_network_is_crossed_by_the_axis_that_sends_least(config, tmp_path):
    (tmp_path / "cluster.toml").write_text('base = "h100"\ndevices_per_host = 2\nnetwork_bandwidth = 1e9')
    options = [
        "--devices",
        "4",
        "--train.batch_size=4",
        "--model.config.num_hidden_layers=2",
        "--train.microbatches=2",
    ]
    best = planned(config, *LARGE, *options, "--hardware", tmp_path / "cluster.toml")[0]
    assert best["mesh"]["pp"] == 2
    assert math.prod(best["mesh"].values()) == 4


def test_a_model_that_looks_at_its_batch(config, monkeypatch):
    sizes = 'model_type = "gpt2", n_embd = 16, n_layer = 1, n_head = 2, vocab_size = 256, pad_token_id = 0'
    config.write_text(f'model.config = {{ {sizes} }}\ndata.files = ["absent.txt"]\nmesh.dp_shard = 8')
    assert len(planned(config, "--configured")) == 1
    monkeypatch.setattr(GPT2Model, "warn_if_padding_and_no_attention_mask", lambda _, ids, mask: ids.max().item())
    status, _, errors = run("plan", config, "--configured")
    assert status == 2
    assert "reads a value that is split over devices that are not there" in errors


def test_experts_are_shared_out(config):
    options = ["--model.config.model_type=mixtral", "--model.config.num_local_experts=2", "--devices", "2"]
    assert {each["mesh"]["ep"] for each in planned(config, *options)} == {1, 2}


@pytest.mark.parametrize(
    ("options", "cluster", "message"),
    [
        ("--devices 0", None, "whole number from 1"),
        ("--hardware h10", None, "neither a file nor one of the presets"),
        ("--devices 4 --configured", None, "[mesh] has 1 device, but --devices is 4"),
        ("--mesh.dp_shard -1", None, "Give --devices"),
        ("--devices 1009", None, "no mesh of 1,009 devices"),
        ("--html absent/plan.html", None, "a folder that exists"),
        ("--configured --mesh.pp 2", None, "only 1 layers"),
        ("--train.batch 4", None, "Did you mean train.batch_size?"),
        ("", "flops = 1e12", "it lacks memory_bytes, devices_per_host"),
        ("", 'base = "h10"', "base is 'h10', but the presets are"),
        ("", 'base = "h100"\nflop = 1', "flop is not a setting"),
        ("", 'base = "h100"\nflops = 0', "flops must be positive"),
        ("", 'base = "h100"\nflops = "fast"', "flops must be a number"),
        ("", "base = ", "cluster.toml: Invalid value"),
    ],
)
def test_bad_input_is_named(config, tmp_path, options, cluster, message):
    if cluster:
        (tmp_path / "cluster.toml").write_text(cluster)
        options = f"--hardware {tmp_path / 'cluster.toml'}"
    status, output, errors = run("plan", config, *options.split())
    assert (status, output) == (2, "")
    assert message in errors


def hardware_before_the_runtime_starts(platform):
    os.environ["PLAIT_PLATFORM"] = platform
    torch.cuda.is_available, torch.cuda.get_device_name = lambda: True, lambda: "NVIDIA A100-SXM4-40GB"
    torch.cuda.get_device_properties = lambda: types.SimpleNamespace(total_memory=1000)
    hardware = this_machine(2)
    return hardware.name, hardware.has_gpus


@pytest.mark.parametrize(
    ("platform", "expected"), [("", ("this machine, taken for a100-40gb", True)), ("cpu", ("this machine", False))]
)
def test_the_default_hardware_is_what_training_would_use(platform, expected):
    assert in_new_process(None, hardware_before_the_runtime_starts, platform) == expected
