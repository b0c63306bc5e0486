"""A primed optimizer steps as plain PyTorch's does unprimed, and takes a checkpoint."""

import functools

import pytest
import torch
from torch import nn, optim

import plait
from support import assert_same

pytestmark = pytest.mark.filterwarnings("error:Detected call of")


class Homemade(optim.Optimizer):
    """It has state in its group, and a first step unlike the others."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for group in self.param_groups:
            group["count"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                if not self.state[p]:
                    self.state[p]["mean"] = p.grad.clone()
                p.mul_(0.99).sub_(self.state[p]["mean"].lerp_(p.grad, 0.5), alpha=group["lr"] / group["count"])


def variant(kind, **options):
    return pytest.param(functools.partial(kind, **options), id=" ".join([kind.__name__, *options]))


DAMPENED = {"momentum": 0.9, "dampening": 0.5}
KINDS = [getattr(optim, name) for name in optim.__all__ if name[0].isupper()]
OPTIMIZERS = [
    *(variant(kind) for kind in KINDS if kind not in (optim.Optimizer, optim.SparseAdam, optim.LBFGS)),
    *(variant(kind, foreach=True) for kind in (optim.NAdam, optim.ASGD, optim.Rprop, optim.Adafactor)),
    variant(optim.LBFGS, max_iter=2),
    variant(optim.SGD, **DAMPENED),
    variant(optim.SGD, **DAMPENED, foreach=True),
    variant(optim.SGD, **DAMPENED, fused=True),
    variant(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    variant(optim.AdamW, fused=True, amsgrad=True),
    variant(optim.Adagrad, initial_accumulator_value=0.5, lr_decay=0.1),
    variant(optim.RMSprop, centered=True, momentum=0.5),
    variant(Homemade),
]


class Run:
    def __init__(self, make, device="plait", primed=True, seed=0):
        torch.manual_seed(seed)
        self.model = nn.Sequential(*(nn.Linear(*sizes, bias=False) for sizes in [(4, 8), (8, 4), (4, 4)])).double()
        if device == "plait":
            plait.parallelize(self.model, plait.make_mesh(fsdp=4))
        self.x = torch.linspace(-1, 2, 32).double().reshape(8, 4).sin().to(device)
        self.optimizer, self.calls = make(self.model.parameters(), lr=0.1), []
        self.optimizer.register_step_pre_hook(lambda *_: self.calls.append("before"))
        self.optimizer.register_step_post_hook(lambda *_: self.calls.append("after"))
        if primed:
            plait.prime_optimizer(self.optimizer)
        self.schedule = optim.lr_scheduler.LinearLR(self.optimizer, 0.25)  # the rate changes after priming

    def backward(self):
        self.optimizer.zero_grad()
        loss = self.model[:2](self.x).sub(1).square().mean()  # the last layer gets no gradient
        loss.backward()
        return loss

    def step(self, count=1):
        for _ in range(count):
            if isinstance(self.optimizer, optim.LBFGS | Homemade):
                self.optimizer.step(self.backward)
            else:
                self.backward()
                self.optimizer.step()
            self.schedule.step()
        return self

    def state(self):
        return {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule}

    def weights(self):
        return [p.detach().cpu() for p in self.model.parameters()]


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_steps_after_priming_and_after_a_restore_are_those_of_an_unprimed_optimizer(make, tmp_path):
    # Muon computes in bfloat16, where a split matrix multiplication rounds differently.
    reference = Run(make, "plait" if make.func is optim.Muon else "cpu", primed=False).step(2)
    run, manager = Run(make).step(2), plait.CheckpointManager(tmp_path, 1)
    torch.testing.assert_close(run.weights(), reference.weights())
    assert run.calls == reference.calls
    assert run.optimizer.state_dict()["state"].keys() == reference.optimizer.state_dict()["state"].keys()
    manager.save(2, run.state())
    resumed = Run(make, seed=1)
    manager.restore(2, resumed.state())
    torch.testing.assert_close(resumed.step().weights(), reference.step().weights())


@pytest.mark.parametrize(
    "make", [variant(optim.AdamW), variant(optim.Adagrad), variant(optim.SGD, **DAMPENED), variant(Homemade)]
)
@pytest.mark.parametrize("sizes", [{"fsdp": 2, "tp": 2}, {"pp": 2, "fsdp": 2}], ids=str)
def test_primed_state_is_sharded_like_its_parameter(make, sizes):
    model = plait.parallelize(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)), plait.make_mesh(**sizes))
    optimizer = make(model.parameters(), lr=0.1)
    plait.prime_optimizer(optimizer)
    for p in model.parameters():
        moment = list(optimizer.state[p].values())[-1]
        assert_same(moment, torch.zeros(p.shape))
        ours, theirs = ([(s.device, s.indices) for s in plait.local_shards(t)] for t in (moment, p))
        assert (ours, p.grad) == (theirs, None)


def test_a_checkpoint_of_a_primed_optimizer_is_that_of_an_unprimed_one(tmp_path):
    make, manager = functools.partial(optim.SGD, **DAMPENED), plait.CheckpointManager(tmp_path, 1)
    manager.save(0, Run(make).state())
    for primed in (False, True):
        run = Run(make, primed=primed, seed=1)
        manager.restore(0, run.state())
        torch.testing.assert_close(run.step().weights(), Run(make, "cpu", primed=False).step().weights())


@pytest.mark.parametrize("kind", [optim.NAdam, optim.ASGD, optim.Rprop])
def test_a_capturable_optimizer_is_primed_too(kind):
    make = functools.partial(kind, capturable=True)  # the CPU does not take it
    torch.testing.assert_close(Run(make).step(2).weights(), Run(make, primed=False).step(2).weights())


def test_accelerates_wrapper_is_primed_through():
    from accelerate.optimizer import AcceleratedOptimizer

    make = functools.partial(optim.SGD, **DAMPENED)
    run, wrapper = Run(make, primed=False), object.__new__(AcceleratedOptimizer)
    wrapper.optimizer = run.optimizer
    plait.prime_optimizer(wrapper)
    assert len(run.optimizer.state) == 3
    torch.testing.assert_close(run.step().weights(), Run(make, "cpu", primed=False).step().weights())


def test_state_that_is_written_in_place_is_kept():
    make = functools.partial(optim.SGD, **DAMPENED)
    reference, run = Run(make, "cpu", primed=False), Run(make)
    for theirs, ours in zip(reference.model.parameters(), run.model.parameters(), strict=True):
        reference.optimizer.state[theirs]["momentum_buffer"] = torch.ones_like(theirs)
        run.optimizer.state[ours]["momentum_buffer"].fill_(1)
    torch.testing.assert_close(run.step().weights(), reference.step().weights())


def test_explaining_the_first_step_does_not_change_it():
    make = functools.partial(optim.SGD, **DAMPENED)
    run = Run(make)
    plait.explain(run.step)
    torch.testing.assert_close(run.step().weights(), Run(make, "cpu", primed=False).step().weights())
