"""Offloading to the host's memory. Without a GPU it runs on the mock, which ends the process on a race."""

import copy
import functools
import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import gpus
import plait
from gpus import on_gpus
from support import relative_error
from test_memory_caps import (
    ADAMW,
    NO_CAP,
    REFUSAL,
    Outcome,
    assert_same_state,
    assert_within,
    peak,
    set_cap,
    state_of,
)

pytestmark = gpus.NEEDED

STEPS = 4


class Case:
    """Residual layers, trained on one batch. A cap is set before the first weight reaches the device."""

    # On a real GPU the peak also has the libraries' workspaces, which must be small beside the tensors.
    layers, width, rows = 16, (2048 if gpus.REAL else 192), 8
    clips = False

    def __init__(self, devices=1):
        self.devices = devices
        self.reference = nn.ModuleList(self.layer() for _ in range(self.layers))
        self.inputs = torch.randn(self.rows, self.width)
        self.weight_bytes = sum(weight.nbytes for weight in self.reference.parameters()) // devices
        # What kernels and libraries keep for themselves once they have run.
        self.start(NO_CAP)
        self.train(1)
        self.drop(NO_CAP)
        self.scratch_bytes = peak()

    def cap(self):
        return self.scratch_bytes + self.room()

    def layer(self):
        return nn.Sequential(nn.Linear(self.width, self.width), nn.Tanh(), nn.Dropout(0.1))

    def drop(self, cap):
        self.model = self.optimizer = None
        gc.collect()
        set_cap(cap)

    def start(self, cap):
        self.drop(cap)
        self.model = plait.parallelize(copy.deepcopy(self.reference), plait.make_mesh(fsdp=self.devices))
        self.optimizer = ADAMW(self.model.parameters())
        torch.manual_seed(1)

    def step(self, order=None):
        x = self.inputs.to("plait")
        x = x if order is None else x[order]
        for layer in self.model:
            x = x + layer(x) / 4
        loss = x.square().mean()
        loss.backward()
        del x
        if self.clips:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        plait.sync()
        return loss.detach()

    def train(self, steps=STEPS):
        """No loss is read until the end, so that the steps' copies overlap."""
        return [loss.item() for loss in [self.step() for _ in range(steps)]]

    def state(self):
        return state_of(self.model, self.optimizer)

    def run(self, cap):
        self.start(cap)
        losses, most = self.train(), peak()
        return Outcome(losses, self.state(), most)


class OptimizerState(Case):
    """Clipping needs all the gradients, and beside them and the weights there is no room for both moments."""

    clips = True

    def room(self):
        return int(2.75 * self.weight_bytes)

    def least_on_host(self):
        return self.weight_bytes / 4


class Weights(Case):
    def room(self):
        return int(0.75 * self.weight_bytes)

    def least_on_host(self):
        return 2.25 * self.weight_bytes


class Activations(Case):
    """Batch norm rules out tiles of the batch, and there is no room for every fourth layer's input."""

    layers, width, rows = (48, 256, 16_384) if gpus.REAL else (48, 16, 1024)

    def layer(self):
        return nn.Sequential(nn.Linear(self.width, self.width), nn.BatchNorm1d(self.width), nn.Tanh())

    def room(self):
        return 4 * self.weight_bytes + 10 * self.inputs.nbytes // self.devices

    def least_on_host(self):
        return 4 * self.weight_bytes


CASES = {"optimizer state": OptimizerState, "activations": Activations, "weights": Weights}


def check_offloading(name, devices):
    case = CASES[name](devices)
    uncapped, capped = case.run(NO_CAP), case.run(case.cap())
    capped.assert_same(uncapped)
    assert_within(capped.peak, case.cap())
    assert case.cap() < uncapped.peak
    report = plait.explain(case.step)
    assert "offloaded" in {saving.kind for saving in report.savings}
    assert report.host_bytes >= case.least_on_host(), report.savings
    plait.reset_metrics()
    case.train(2)
    assert plait.metrics()["compiles"] == 0


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_offloading_gives_the_uncapped_result_within_the_cap(name, devices):
    if gpus.REAL and torch.cuda.device_count() < devices:
        pytest.skip("needs two GPUs, since the peak is a whole GPU's")
    on_gpus(check_offloading, name, devices, devices=devices)


def use_state_on_the_host(folder):
    case = Weights()

    def run(cap):
        case.start(cap)
        losses = case.train(2)
        first, last = case.model[0][0].weight, case.model[-1][0].weight
        with torch.no_grad():
            read = [
                case.model[3](case.inputs.to("plait")).cpu(),
                first[5:9].cpu(),
                plait.local_shards(last)[0].data.cpu(),
                sum(state["exp_avg"].square().sum() for state in case.optimizer.state.values()).cpu(),
            ]
            first.mul_(0.5)
            last[2] = 0
        losses += case.train(1)

        manager = plait.CheckpointManager(folder / str(cap), 1)
        manager.save(1, {"model": case.model, "optimizer": case.optimizer})
        torch.save(case.model.state_dict(), folder / "weights.pt")
        saved = case.state()
        case.train(1)
        manager.restore(1, {"model": case.model, "optimizer": case.optimizer})
        assert_same_state(case.state(), saved, tolerance=0)
        loaded = torch.load(folder / "weights.pt", map_location="cpu")
        torch.testing.assert_close(dict(loaded), saved["weights"], rtol=0, atol=0)
        losses += case.train(1)
        most = peak()

        set_cap(NO_CAP)
        losses += case.train(2)
        return Outcome(losses, case.state(), most), read

    (uncapped, expected), (capped, read) = run(NO_CAP), run(case.cap())
    capped.assert_same(uncapped)
    assert_within(capped.peak, case.cap())
    assert all(relative_error(ours, theirs) < 1e-5 for ours, theirs in zip(read, expected, strict=True))


def test_state_on_the_host_can_be_read_written_saved_restored_and_brought_back(tmp_path):
    on_gpus(use_state_on_the_host, tmp_path, devices=1)


def fail_with_state_on_the_host():
    case = Weights()
    uncapped = case.run(NO_CAP)
    case.start(case.cap())
    losses = case.train(2)
    before, draws = case.state(), torch.plait.get_rng_state()
    with pytest.raises(IndexError, match="out of"):
        case.step(torch.arange(1.0, case.rows + 1).to("plait").long())
        plait.sync(wait=True)
    case.optimizer.zero_grad()
    assert_same_state(case.state(), before, tolerance=0)
    torch.plait.set_rng_state(draws)
    losses += case.train(STEPS - 2)
    assert_within(peak(), case.cap())
    Outcome(losses, case.state(), 0).assert_same(uncapped)


def test_a_failed_step_leaves_the_state_on_the_host_as_it_was():
    on_gpus(fail_with_state_on_the_host, devices=1)


def run_out_of_the_hosts_memory():
    case = OptimizerState()
    case.start(NO_CAP)
    before = case.state()
    limit = functools.partial(plait._C.limit_memory, case.cap())
    limit(case.weight_bytes // 16)
    with pytest.raises(torch.OutOfMemoryError, match=f"(?s){REFUSAL}.*host"):
        case.train(1)
    case.optimizer.zero_grad()
    assert_same_state(case.state(), before, tolerance=0)
    limit(4 * case.weight_bytes)
    losses = case.train(3)
    assert losses[-1] < losses[0]


def test_the_hosts_memory_is_a_limit_too():
    on_gpus(run_out_of_the_hosts_memory, devices=1)


def test_the_one_card_case_trains_at_a_toy_size():
    command = [sys.executable, Path(__file__).parents[2] / "benchmarks" / "one_card.py", "--toy"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("tokens a second") == 3
