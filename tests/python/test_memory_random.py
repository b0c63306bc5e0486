"""Seeded random training programs under random caps: each gives the uncapped result within its cap, or is refused
before it runs.

As a script, it runs many more, and prints the seed of each failure.
"""

import argparse
import faulthandler
import functools
import gc
import math
import random
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import plait
from job import Job
from plait import _C
from support import in_new_process, random_spec, relative_error
from test_memory_caps import ADAMW, NO_CAP, REFUSAL, assert_same_state, assert_within, peak, set_cap, state_of

STEPS = 3
# A tile rounds its 16-bit results on its own. These are the bounds that test_own_rows.py has for autocast.
BFLOAT16_LOSSES, BFLOAT16_STATE = 1e-2, 3e-2
# All smooth, since a rounding that flips a ReLU changes a gradient by more than rounding.
ACTIVATIONS = [nn.GELU, nn.SiLU, nn.Tanh, nn.Softplus]
OPTIMIZERS = {
    "adamw": ADAMW,
    "fused adamw": functools.partial(ADAMW, fused=True),
    "momentum": functools.partial(torch.optim.SGD, lr=0.02, momentum=0.9, weight_decay=0.01),
    "rmsprop": functools.partial(torch.optim.RMSprop, lr=1e-3, eps=1e-2, momentum=0.5),
}


def dropout(rng):
    return nn.Dropout(rng.choice([0, 0.1, 0.3]))


class Attention(nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        self.heads, self.groups = rng.choice([(1, 1), (2, 2), (2, 1), (4, 2)])
        self.mask, self.p = rng.choice(["none", "causal", "causal", "window"]), rng.choice([0, 0, 0.1])
        self.by_formula = self.heads == self.groups and rng.random() < 0.3
        shared = width // self.heads * self.groups
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(width, size) for size in (width, shared, shared))
        self.o_proj = nn.Linear(width, width)

    def extra_repr(self):
        return f"heads={self.heads}, groups={self.groups}, {self.mask}, p={self.p}, by_formula={self.by_formula}"

    def forward(self, x):
        q = self.q_proj(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
        k, v = (each(x).unflatten(2, (self.groups, -1)).transpose(1, 2) for each in (self.k_proj, self.v_proj))
        positions = torch.arange(x.shape[1], device=x.device)
        distances = positions[:, None] - positions
        seen = distances.abs() < 9 if self.mask == "window" else distances >= 0
        if self.by_formula:
            scores = q @ k.mT / math.sqrt(q.shape[-1])
            scores = scores if self.mask == "none" else scores.masked_fill(~seen, -math.inf)
            mixed = F.dropout(scores.softmax(-1), self.p) @ v
        else:
            mask = seen if self.mask == "window" else None
            mixed = F.scaled_dot_product_attention(q, k, v, mask, self.p, self.mask == "causal", enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        inner, bias = rng.randint(width, 4 * width), rng.random() < 0.5
        self.gate_proj = nn.Linear(width, inner, bias) if rng.random() < 0.5 else None
        self.up_proj, self.down_proj = nn.Linear(width, inner, bias), nn.Linear(inner, width, bias)
        self.activation, self.dropout = rng.choice(ACTIVATIONS)(), dropout(rng)

    def forward(self, x):
        inner = self.activation(self.up_proj(x))
        return self.down_proj(self.dropout(inner if self.gate_proj is None else inner * self.gate_proj(x)))


class Convolution(nn.Sequential):
    """Along the sequence."""

    def __init__(self, rng, width):
        size, groups = rng.choice([1, 3, 5]), rng.choice([1, 2, width])
        norm = rng.choice([nn.BatchNorm1d(width), nn.GroupNorm(2, width), nn.Identity(), nn.Identity()])
        super().__init__(
            nn.Conv1d(width, width, size, padding=size // 2, groups=groups), norm, rng.choice(ACTIVATIONS)()
        )

    def forward(self, x):
        return super().forward(x.mT).mT


class Mixing(nn.Linear):
    """Ties tokens or rows together, so that tiles of them would be wrong; or writes in place, or draws noise."""

    FORMULAS = (
        "x.cumsum(1) / x.shape[1]",
        "x * x.mean(1, keepdim=True).sigmoid()",
        "x * x.softmax(1)",
        "x - x.mean(0)",
        "x.roll(1, 0) * x.flip(1)",
        "x / (1 + x.square().mean())",
        "torch.cat([x[:, :1], x[:, :-1]], 1).tanh()",
        "x.mul_(0.5).add_(1).sin()",
        "x * torch.rand_like(x)",
        "x * (torch.rand(len(x), 1, 1, device=x.device) > 0.3)",
        "x * torch.arange(len(x), device=x.device).cos()[:, None, None]",
    )

    def __init__(self, rng, width):
        super().__init__(width, width)
        self.formula = rng.choice(self.FORMULAS)

    def extra_repr(self):
        return self.formula

    def forward(self, x):
        return eval(self.formula, {"torch": torch, "x": super().forward(x)})


class Block(nn.Module):
    def __init__(self, rng, width, kinds, checkpointed):
        super().__init__()
        self.norm = rng.choice([nn.LayerNorm, nn.RMSNorm])(width)
        self.body, self.dropout = rng.choice(kinds)(rng, width), dropout(rng)
        self.norm_first, self.checkpointed = rng.random() < 0.7, rng.random() < checkpointed

    def extra_repr(self):
        return f"norm_first={self.norm_first}, checkpointed={self.checkpointed}"

    def residual(self, x):
        if self.norm_first:
            return x + self.dropout(self.body(self.norm(x)))
        return self.norm(x + self.dropout(self.body(x)))

    def forward(self, x):
        return checkpoint(self.residual, x, use_reentrant=False) if self.checkpointed else self.residual(x)


class Patches(nn.Sequential):
    """From images to a sequence."""

    def __init__(self, rng, width):
        norm = rng.choice([nn.BatchNorm2d(8), nn.BatchNorm2d(8, affine=False), nn.GroupNorm(2, 8)])
        super().__init__(nn.Conv2d(3, 8, 3, padding=1), norm, nn.SiLU(), nn.Conv2d(8, width, 2, stride=2))

    def forward(self, images):
        return super().forward(images).flatten(2).mT


class Model(nn.Module):
    def __init__(self, rng, mesh, classes, takes_images):
        super().__init__()
        width = rng.choice([16, 24, 32, 40])
        self.stem = Patches(rng, width) if takes_images else nn.Embedding(classes, width, rng.choice([None, 0]))
        kinds = [Attention, Mlp, Mlp, *rng.choice([[], [], [Convolution], [Mixing], [Convolution, Mixing]])]
        checkpointed = rng.choice([0, 0, 0, 0.5, 1])
        self.layers = nn.ModuleList(Block(rng, width, kinds, checkpointed) for _ in range(rng.randint(2, 7)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, classes, rng.random() < 0.5)
        if not takes_images and rng.random() < 0.3:
            self.head.weight = self.stem.weight
            nn.init.normal_(self.stem.weight, std=0.2)
        if rng.random() < 0.2:
            rng.choice([self.layers[0], self.layers[-1], self.head]).requires_grad_(False)

        #: A layer may run twice, and one's result may skip to the end or be annotated.
        self.order = list(range(len(self.layers))) + [0] * (rng.random() < 0.15)
        self.skipping = rng.choice(self.order) if rng.random() < 0.2 else None
        self.marked = rng.choice(self.order) if rng.random() < 0.2 and "pp" not in mesh else None
        self.mesh, self.spec = mesh, random_spec(rng, mesh, 3)

    def extra_repr(self):
        return f"order={self.order}, skipping={self.skipping}, marked={self.marked} with {self.spec}"

    def forward(self, inputs):
        x, skipped = self.stem(inputs), 0
        for index in self.order:
            x = self.layers[index](x)
            if index == self.skipping:
                skipped = x
            if index == self.marked:
                x = plait.mark_sharding(x * 1, self.mesh, self.spec)
        return self.head(self.norm(x + skipped))


def random_axes(rng):
    left, axes = plait.global_runtime_device_count(), {}
    while left > 1:
        name = rng.choice(["fsdp"] * 4 + ["tp"] * 3 + ["dp", "dp", "cp", "pp"])
        size = rng.choice([n for n in range(2, left + 1) if left % n == 0])
        if name != "pp" or (size == 2 and "pp" not in axes):  # a model may have only two layers
            axes[name] = axes.get(name, 1) * size
            left //= size
    return axes or {"dp": 1}


class Training:
    """A few steps of a random model and loop. The seed decides all of it."""

    def __init__(self, seed):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.axes, self.sequence_parallel = random_axes(rng), rng.random() < 0.3
        self.takes_images, self.classes = rng.random() < 0.25, rng.choice([7, 50, 131, 600, 2500])
        self.rows, self.sides = rng.randint(2, 12), (rng.randint(4, 11), rng.randint(5, 11))
        self.loss_kind = rng.choice(["tokens"] * 4 + ["channels first", "pooled", "z-loss", "squares"])
        self.ignored, self.smoothing = rng.choice([0, 0.3]), rng.choice([0, 0, 0.1])
        self.has_class_weights, self.autocast = rng.random() < 0.3, rng.random() < 0.2
        self.microbatches, self.clipping = rng.choice([1, 1, 1, 2, 3]), rng.choice([None, None, "norm", "value"])
        self.optimizer_name, self.set_to_none = rng.choice(list(OPTIMIZERS)), rng.random() < 0.8
        self.keeps_predictions, self.waits = rng.random() < 0.2, rng.random() < 0.5
        self.description = str(vars(self))

        mesh = plait.make_mesh(**self.axes)
        model = Model(rng, mesh, self.classes, self.takes_images)
        self.description += f"\n{model}"
        self.class_weights = torch.rand(self.classes) + 0.5
        self.batches = [[self.batch() for _ in range(self.microbatches)] for _ in range(STEPS)]
        self.model = plait.parallelize(model, mesh, sequence_parallel=self.sequence_parallel)
        self.trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = OPTIMIZERS[self.optimizer_name](self.trained)

    def batch(self):
        labels = torch.randint(self.classes, (self.rows, math.prod(self.sides)))
        labels[:, 1:].masked_fill_(torch.rand(labels[:, 1:].shape) < self.ignored, -100)
        if self.takes_images:
            return torch.randn(self.rows, 3, 2 * self.sides[0], 2 * self.sides[1]), labels
        return torch.randint(self.classes, labels.shape), labels

    def loss(self, logits, labels):
        weights = self.class_weights.to("plait") if self.has_class_weights else None
        cross_entropy = functools.partial(F.cross_entropy, weight=weights, label_smoothing=self.smoothing)
        if self.loss_kind == "squares":
            return (logits - labels.sign()[..., None]).square().mean()
        if self.loss_kind == "pooled":
            return cross_entropy(logits.mean(1), labels[:, 0])
        if self.loss_kind == "channels first":
            return cross_entropy(logits.mT, labels)
        loss = cross_entropy(logits.flatten(0, 1), labels.flatten())
        return loss + 0.01 * logits.logsumexp(-1).square().mean() if self.loss_kind == "z-loss" else loss

    def backpropagate(self, inputs, labels):
        """Gives the numbers that the loop would log."""
        with torch.autocast("plait", torch.bfloat16, enabled=self.autocast):
            logits = self.model(inputs.to("plait")).float()
            loss = self.loss(logits, labels.to("plait"))
        (loss / self.microbatches).backward()
        return [loss.detach(), *([logits.detach().amax(-1)] if self.keeps_predictions else [])]

    def step(self, index):
        logged = [each for batch in self.batches[index] for each in self.backpropagate(*batch)]
        if self.clipping == "norm":
            logged.append(nn.utils.clip_grad_norm_(self.trained, 0.5))
        elif self.clipping == "value":
            nn.utils.clip_grad_value_(self.trained, 0.01)
        self.optimizer.step()
        self.optimizer.zero_grad(self.set_to_none)
        plait.sync(wait=self.waits)
        return logged

    def state(self):
        return state_of(self.model, self.optimizer)


def fresh(seed):
    plait.use_spmd(memory_cap=NO_CAP)
    gc.collect()
    training = Training(seed)
    plait.sync(wait=True)
    return training


def in_any_process(number):
    """The largest, so that all processes set the same cap."""
    return max(map(int, _C.share_text("agreeing on a peak", str(number))))


def run_uncapped(seed):
    """What each step logs, the state before each step and after the last, and the peak."""
    training, logs, most = fresh(seed), [], 0
    states = [training.state()]
    for index in range(STEPS):
        set_cap(NO_CAP)
        logs.append(training.step(index))
        most = max(most, peak())
        logs[-1] = [each.cpu() for each in logs[-1]]
        states.append(training.state())
    return logs, states, in_any_process(most)


def check_program(seed):
    """After each refusal the cap grows by a fifth and the step is tried again, so many end near their limit.

    Gives whether the cap at which all steps had run is below the uncapped peak."""
    expected_logs, states, uncapped = run_uncapped(seed)
    training, logs = fresh(seed), []
    losses_tolerance, tolerance = (BFLOAT16_LOSSES, BFLOAT16_STATE) if training.autocast else (1e-5, 1e-5)
    set_cap(cap := int(uncapped * random.Random(f"cap {seed}").uniform(0.2, 1.05)))
    try:
        held = peak()  # before the cap was set, so it is no step's doing
        while len(logs) < STEPS:
            draws = torch.plait.get_rng_state()
            try:
                logs.append(training.step(len(logs)))
                continue
            except torch.OutOfMemoryError as error:
                if not re.match(REFUSAL, str(error)):
                    raise
            training.optimizer.zero_grad()
            torch.plait.set_rng_state(draws)
            assert_within(plait.metrics()["peak_bytes"], max(cap, held))
            plait.use_spmd(memory_cap=NO_CAP)
            assert_same_state(training.state(), states[len(logs)], tolerance if logs else 0)
            set_cap(cap := int(1.2 * cap))
        assert_within(peak(), cap)

        plait.use_spmd(memory_cap=NO_CAP)
        for ours, theirs in zip(logs, expected_logs, strict=True):
            for actual, expected in zip(ours, theirs, strict=True):
                assert relative_error(actual, expected) <= losses_tolerance, (actual.cpu(), expected)
        assert_same_state(training.state(), states[-1], tolerance)
    except Exception as error:
        error.add_note(f"Seed {seed}, capped at {cap} of {uncapped} bytes, after {len(logs)} steps")
        error.add_note(training.description)
        raise
    return cap < uncapped


def run_programs(first_seed, count):
    """Stops at the first failure. It prints each seed that passes, so that a crash too has a known seed."""
    warnings.simplefilter("ignore")
    faulthandler.enable()
    gc.freeze()  # makes each collection quick
    below = []
    for seed in range(int(first_seed), int(first_seed) + int(count)):
        below.append(check_program(seed))
        print(f"Seed {seed} passed {'below' if below[-1] else 'above'} its uncapped peak.", flush=True)
    return below


def run_in_a_job(processes, devices, first_seed, count):
    """Gives `check_program`'s result for each seed before the first failure, and that failure's text or None."""
    import test_memory_random as module  # as a script, this module has no name that a job could import

    with Job(module.run_programs, processes, devices // processes, first_seed, count, PLAIT_TIMEOUT="60") as job:
        results = job.finish(seconds=200 + 5 * count)
    passed = r"(?m)^Seed \d+ passed (\w+).*\n"
    below = [word == "below" for word in min((re.findall(passed, output) for _, output in results), key=len)]
    if all(status == 0 for status, _ in results):
        return below, None
    outputs = "".join(f"Exit status {status}:\n{re.sub(passed, '', output)}" for status, output in results)
    return below, f"FAILED --processes {processes} --devices {devices} --seed {first_seed + len(below)}\n{outputs}"


@pytest.mark.parametrize(("devices", "first_seed"), [(1, 0), (2, 100), (4, 200)])
def test_a_program_keeps_its_result_and_its_cap_or_is_refused(devices, first_seed):
    below = in_new_process(devices, run_programs, first_seed, 10)
    assert sum(below) >= 5, below


def test_the_same_holds_in_two_processes():
    below, failure = run_in_a_job(2, 2, 300, 6)
    assert failure is None, failure
    assert sum(below) >= 3, below


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, nargs="+", choices=[1, 2], default=[1, 2])
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 2, 3, 4], help="in all processes together")
    parser.add_argument("--count", type=int, default=200, help="for each number of processes and of devices")
    parser.add_argument("--seed", type=int, default=0)
    options, status = parser.parse_args(), 0
    for processes in options.processes:
        for devices in (each for each in options.devices if each % processes == 0):
            passed, failed = [], []
            while (done := len(passed) + len(failed)) < options.count:
                below, failure = run_in_a_job(processes, devices, options.seed + done, options.count - done)
                passed += below
                if failure:
                    print(failure, flush=True)
                    failed.append(options.seed + done + len(below))
                    status = 1
            print(
                f"--processes {processes} --devices {devices}: {len(passed)} passed, {sum(passed)} of them below "
                f"their uncapped peak. Failed seeds: {failed}",
                flush=True,
            )
    raise SystemExit(status)


if __name__ == "__main__":
    main()
