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
from plait._hardware import measuring
from plait._hardware.machine import this_machine
from plait.cli import main
from plait.trainer.config import MeshSection, load_config
from plait.trainer.planner import search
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
    assert run("train", config, *options, "--data.files=corpus.txt", "--data.tokenizer=bytes")[0] == 0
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
    ("sizes", "options", "closeness"),
    [
        ({"dp_replicate": 2, "dp_shard": 4, "tp": 2}, [], 0.99),
        ({"dp_shard": 8}, ["--model.freeze=['*.embed_tokens.*', '*.layers.[01].*']"], 0.9),
        ({"pp": 2, "dp_shard": 2}, ["--train.microbatches=3"], 0.7),
    ],
    ids=["one stage", "frozen", "pipeline"],
)
def test_a_few_layers_bound_the_whole_steps_time(config, sizes, options, closeness):
    layers = ["--model.config.num_hidden_layers", "8" if "pp" in sizes else "17", "--train.batch_size", "24"]
    settings = load_config(config, [*LARGE, *layers, *options])
    forecaster = Forecaster(empty_model(settings), settings.train, plait.Hardware.load("h100"))
    samples, mesh = search.Samples(forecaster), MeshSection(**sizes).model_dump()
    whole = forecaster.forecast(mesh).step_seconds
    assert samples.ideal_seconds(mesh) < whole
    assert closeness * whole < samples.least_seconds(mesh) < 1.02 * whole


def test_the_search_finds_the_best_mesh_without_compiling_all(config, monkeypatch):
    options = [
        *LARGE,
        "--model.config.num_hidden_layers=5",
        "--devices=4",
        "--hardware=h100",
        "--train.batch_size=4",
    ]
    monkeypatch.setattr(search, "_SHORT_STEP", 0)
    monkeypatch.setattr(search, "_BUDGET_TO_LIST", 5)
    every, some = planned(config, *options, "--all"), planned(config, *options)
    assert some[0] == every[0]
    assert len(some) < len(every)
    monkeypatch.setattr(search, "_BUDGET_TO_SEARCH", 5)
    status, _, errors = run("plan", config, *options)
    assert (status, "that were not compiled could be faster" in errors) == (0, True)


def test_the_cap_is_paid_for_in_time_and_host_memory(config):
    options = [*LARGE, "--model.config.num_hidden_layers=2", "--hardware=h100", "--configured"]
    (free,) = planned(config, *options)
    (capped,) = planned(config, *options, "--train.memory_cap=12GiB")
    assert capped["peak_bytes"] <= 12 * 2**30 < free["peak_bytes"]
    assert capped["host_bytes"] > free["host_bytes"] == 0
    assert capped["step_seconds"] > free["step_seconds"]
    assert "Host memory  Received" in run("plan", config, *options, "--train.memory_cap=12GiB")[1]
    assert "Host memory" not in run("plan", config, *options)[1]


def test_what_neither_the_device_nor_its_host_can_hold_is_refused_with_the_shortfall(config, tmp_path):
    (tmp_path / "cluster.toml").write_text('base = "a100"\nmemory_bytes = 6e9\nhost_memory_bytes = 1e8')
    options = [*LARGE, "--devices", 2, "--hardware", tmp_path / "cluster.toml", "--train.batch_size=2"]
    options += ["--model.config.num_hidden_layers=2"]
    status, output, errors = run("plan", config, "--json", *options)
    assert (status, json.loads(output)) == (1, [])
    assert "no mesh fits" in errors
    assert "GB more than the 6.0 GB that one may use" in errors
    assert "mesh.dp_shard" in errors
    assert "the mesh does not fit" in run("plan", config, *options, "--configured", "--mesh.tp=2")[2]


@pytest.mark.parametrize(("devices", "rows", "length"), [(1, 16, 4096), (2, 32, 4096), (8, 8, 131072)])
def test_an_8b_model_fits_on_h100s_with_nothing_set_about_memory(config, devices, rows, length):
    sizes = WIDE | {"num_hidden_layers": 32, "vocab_size": 128256, "max_position_embeddings": 131072}
    options = [f"--model.config.{key}={value}" for key, value in sizes.items()]
    options += [f"--train.batch_size={rows}", f"--train.seq_len={length}", "--train.dtype=bfloat16"]
    (plan,) = planned(config, *options, f"--mesh.dp_shard={devices}", "--configured", "--hardware=h100")
    assert plan["peak_bytes"] <= 0.9 * 80 * 2**30
    assert plan["host_bytes"] <= 128 * 2**30


def test_a_step_that_is_several_programs_holds_the_optimizers_state_in_each(config):
    settings = load_config(config, [*LARGE, "--train.activation_checkpointing=true"])
    forecaster = Forecaster(empty_model(settings), settings.train, plait.Hardware.load("h100"))
    report = forecaster.report(MeshSection().model_dump())
    assert min(event.bytes_in_use for event in report.timeline) >= forecaster.state_bytes / 2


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
    config.write_text(f"model.config = {{ {sizes} }}\nmesh.dp_shard = 8")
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
        ("--configured --all", None, "not allowed with"),
        ("--train.memory_cap 0", None, "train.memory_cap: Input should be greater than 0"),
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
        ("", 'base = "h100"\nhost_memory_bytes = -1', "host_memory_bytes must be at least 0"),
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


def test_a_description_may_leave_out_the_host(tmp_path):
    rates = ["flops", "half_flops", "memory_bandwidth", "link_bandwidth", "network_bandwidth"]
    lines = ["memory_bytes = 8e9", "devices_per_host = 2", *(f"{rate} = 1e12" for rate in rates)]
    (tmp_path / "cluster.toml").write_text("\n".join(lines))
    hardware = plait.Hardware.load(tmp_path / "cluster.toml")
    assert (hardware.host_memory_bytes, hardware.host_bandwidth) == (128 * 2**30, 25.6e9)
    assert plait.Hardware.load("h100").host_bandwidth == 0.8 * 64e9


def test_a_containers_limit_bounds_the_hosts_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "_CGROUP_LIMITS", (tmp_path / "absent", limit := tmp_path / "memory.max"))
    limit.write_text("max\n")
    assert measuring.share_of_the_host(1) > 2**28
    limit.write_text("4000\n")
    assert measuring.share_of_the_host(4) == 900


def hardware_before_the_runtime_starts(platform):
    os.environ["PLAIT_PLATFORM"] = platform
    torch.cuda.is_available, torch.cuda.get_device_name = lambda: True, lambda: "NVIDIA A100-SXM4-40GB"
    torch.cuda.device_count = lambda: 2
    torch.cuda.get_device_properties = lambda: types.SimpleNamespace(total_memory=1000)
    hardware = this_machine(2)
    return hardware.name, hardware.has_gpus


@pytest.mark.parametrize(
    ("platform", "expected"), [("", ("this machine, taken for a100-40gb", True)), ("cpu", ("this machine", False))]
)
def test_the_default_hardware_is_what_training_would_use(platform, expected):
    assert in_new_process(None, hardware_before_the_runtime_starts, platform) == expected
