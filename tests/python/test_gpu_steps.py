"""Whole training steps under bfloat16 autocast on a GPU: their launches, their waits and their numbers."""

import copy
import dataclasses
import json
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

import gpus
import nvrtc
import plait
from support import relative_error

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "benchmarks"))

from architectures import backpropagate, bert, gpt2, llama, mixtral, update, vit  # noqa: E402

pytestmark = gpus.NEEDED

MODELS = {"llama": llama, "mixtral": mixtral, "gpt2": gpt2, "bert": bert, "vit": vit}
VOCABULARIES = {"llama": 32_000, "mixtral": 32_000, "gpt2": 50_257, "bert": 30_522, "vit": 1000}


def count_a_warm_step(name):
    """The mock runs only a few blocks of each kernel, since no number is read."""
    workload = MODELS[name](768, 2, VOCABULARIES[name], 2, 16)
    if name == "mixtral":
        workload.settings["num_local_experts"] = 3
    if not gpus.REAL:
        gpus.mock().settings.edge_blocks = 1
    model = workload.model().to(plait.device())
    inputs, optimizer = workload.inputs(), torch.optim.AdamW(model.parameters())

    def step():
        loss = backpropagate(model, {key: tensor.to(plait.device()) for key, tensor in inputs.items()})
        update(model, optimizer)
        return loss

    for _ in range(2):
        _loss = step()
        plait.sync(wait=True)
    timeline = [event.name for event in plait.explain(step, hardware="h100").timeline if event.seconds > 0]
    torch.cuda.set_sync_debug_mode("error") if gpus.REAL else gpus.mock().reset()
    _loss = step()
    plait.sync(wait=True)
    if not gpus.REAL:
        # One thread of plait's waits for each step's end, and queues no work.
        assert {thread for _, thread in gpus.mock().waits()} <= {"plait streams"}, gpus.mock().waits()
        launches = [launch for launch in gpus.mock().launches() if launch != "upload"]
        assert len(launches) == len(timeline), (launches, timeline)


@pytest.mark.parametrize("name", MODELS)
def test_a_warm_step_has_the_timelines_launches_and_no_wait(name, tmp_path):
    nvrtc.run_and_compile(tmp_path, count_a_warm_step, name, devices=1)


def compare_gradients(name):
    """Without dropout, since eager PyTorch draws other numbers."""
    workload = MODELS[name](64, 2, 301, 3, 36)
    still = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.0)
    still |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    # With every expert chosen, no rounding changes a token's route.
    workload = dataclasses.replace(workload, settings=workload.settings | still | {"num_local_experts": 2})
    model, inputs = workload.model(), workload.inputs()

    def gradients(device, autocast):
        moved = copy.deepcopy(model).to(device)
        backpropagate(moved, {key: tensor.to(device) for key, tensor in inputs.items()}, autocast)
        return torch.cat([parameter.grad.flatten() for parameter in moved.parameters()]).cpu()

    exact = gradients("cpu", False)
    assert relative_error(gradients("plait", True), exact) <= 2 * relative_error(gradients("cpu", True), exact)


@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_as_accurate_as_eager_pytorchs(name, tmp_path):
    nvrtc.run_and_compile(tmp_path, compare_gradients, name, devices=1)


def train_the_demo(folder):
    from plait.cli import main
    from plait.trainer import loop

    def watch_warm_steps(*arguments, train_step=loop.train_step):
        if arguments[-1] == 4:
            gpus.mock().reset()
        if arguments[-1] == 8:
            assert any(launch.startswith("fused") for launch in gpus.mock().launches())
            # The log reads the loss of the step before, while this one is queued.
            waits = {wait for wait in gpus.mock().waits() if wait[1].startswith("plait device")}
            assert not waits, waits
        return train_step(*arguments)

    if not gpus.REAL:
        loop.train_step = watch_warm_steps
    os.chdir(folder)
    options = {"train.dtype": "bfloat16", "train.steps": 8, "train.warmup_steps": 1, "output.sample_tokens": 1}
    assert main(["train", "demo.toml", *(f"--{key}={value}" for key, value in options.items())]) == 0


def test_the_demo_trains_in_bfloat16(tmp_path):
    pytest.importorskip("pydantic")
    for name in "demo.toml", "write_corpus.py":
        shutil.copy(ROOT / "examples" / name, tmp_path)
    runpy.run_path(str(tmp_path / "write_corpus.py"))
    nvrtc.run_and_compile(tmp_path, train_the_demo, tmp_path)
    lines = (tmp_path / "runs" / "demo" / "metrics.jsonl").read_text().splitlines()
    losses = [json.loads(line)["loss"] for line in lines]
    assert losses[0] > 5 and losses[-1] < 4, losses
