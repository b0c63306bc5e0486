"""What no program could mean is refused at once, under a cap on memory and time."""

import dataclasses
import itertools
import os
import resource
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import plait
from plait import _processes
from plait.mesh import virtual_mesh
from support import in_new_process

SECONDS, SPARE_BYTES = 10, 2**30


def outcomes(cases):
    """By name, the error of each case. One that takes too long kills the process."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES,) * 2)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    errors = dict.fromkeys(cases, "accepted")
    for name, case in cases.items():
        signal.alarm(SECONDS)
        try:
            case()
        except Exception as error:
            errors[name] = f"{type(error).__name__}: {error}"
    signal.alarm(0)
    return errors


JOB = {"WORLD_SIZE": "2", "RANK": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29400"}
LAUNCHES = {
    "RANK=5": "RANK must be a whole number from 0 to 1, since WORLD_SIZE is 2, but is '5'",
    "RANK=2": "RANK must be",
    "RANK=-1": "RANK must be",
    "RANK=one": "RANK must be",
    "RANK=": "WORLD_SIZE is 2, but RANK is not set",
    "WORLD_SIZE=1": "RANK must be",
    "WORLD_SIZE=0": "WORLD_SIZE must be",
    "WORLD_SIZE=-2": "WORLD_SIZE must be",
    "WORLD_SIZE=2.0": "WORLD_SIZE must be",
    "WORLD_SIZE=1025": "WORLD_SIZE must be a whole number from 1 to 1024",
    "WORLD_SIZE=1000000000000": "WORLD_SIZE must be",
    "LOCAL_RANK=2": "LOCAL_RANK must be",
    "LOCAL_RANK=-1": "LOCAL_RANK must be",
    "LOCAL_RANK=1 LOCAL_WORLD_SIZE=1": "LOCAL_RANK must be a whole number from 0 to 0, since LOCAL_WORLD_SIZE is 1",
    "LOCAL_WORLD_SIZE=3": "LOCAL_WORLD_SIZE must be",
    "MASTER_PORT=0": "MASTER_PORT must be",
    "MASTER_PORT=65536": "MASTER_PORT must be",
    "MASTER_PORT=http": "MASTER_PORT must be",
    "MASTER_ADDR=": "WORLD_SIZE is 2, but MASTER_ADDR is not set",
    "WORLD_SIZE=1 RANK=0 PLAIT_DEVICES=1000000000": "use_spmd: the number of devices must be from 1 to 1024",
}


def launch(settings):
    variables = JOB | dict(setting.split("=") for setting in settings.split())
    # If a case were let through, it would fail here and open no socket.
    with mock.patch.dict(os.environ, variables), mock.patch("torch.distributed.rendezvous", None):
        plait.use_spmd()


def try_launches():
    return outcomes({settings: lambda settings=settings: launch(settings) for settings in LAUNCHES})


@pytest.fixture(scope="module")
def launch_errors():
    return in_new_process(None, try_launches)


@pytest.mark.parametrize("settings", LAUNCHES)
def test_a_launch_that_cannot_be_is_refused(launch_errors, settings):
    assert launch_errors[settings].startswith(f"ValueError: {LAUNCHES[settings]}")


@pytest.mark.parametrize(("count", "rank", "name"), [("1", "1", "RANK"), ("9" * 30, "0", "WORLD_SIZE")])
def test_the_check_covers_a_process_that_would_run_alone(count, rank, name):
    with mock.patch.dict(os.environ, WORLD_SIZE=count, RANK=rank), pytest.raises(ValueError, match=f"^{name} must"):
        _processes.check_launch()


def nested(depth, wrap=lambda x: [x], leaf=None):
    for _ in range(depth):
        leaf = wrap(leaf)
    return leaf


def cyclic():
    value = {"x": plait.ShardingSpec(mesh(), ("dp",))}
    value["again"] = value
    return value


@dataclasses.dataclass
class Link:
    rest: object


class Ignoring(torch.nn.Module):
    def forward(self, batch):
        return None


def mesh():
    return plait.make_mesh(dp=4)


def mark(spec):
    plait.mark_sharding(torch.ones(4, device="plait"), mesh(), spec)


def load(batch, **options):
    return list(plait.MpDeviceLoader([batch], plait.device(), **options))


def save(state):
    plait.CheckpointManager("checkpoints", 1).save(0, state)


def restore(state):
    save({"x": {"x": 1, "again": 2}})
    plait.CheckpointManager("checkpoints", 1).restore(0, {"x": state})


DEEP, SHARED = "nested more than 100 levels deep, or contains itself", "more than 100,000 containers"
ARGUMENTS = {
    "devices": (lambda: plait.use_spmd(10**5000), "devices is too large"),
    "a range of ids": (lambda: plait.Mesh(range(10**12), (10**12,)), "at most 1,048,576 entries"),
    "endless ids": (lambda: plait.Mesh(itertools.count(), (4,)), "at most 1,048,576 entries"),
    "an array of ids": (lambda: plait.Mesh(np.broadcast_to(0, (10**6, 10**6)), (4,)), "at most 1,048,576 entries"),
    "a mesh's size": (lambda: plait.make_mesh(x=10**9, y=10**9), "but there are 4"),
    "a planned mesh's size": (lambda: virtual_mesh({"x": 10**10}), "at most 1,048,576 devices"),
    "axes": (lambda: plait.Mesh(range(4), [4] + [1] * 10**5), "at most 64 entries"),
    "named axes": (lambda: plait.make_mesh(x=4, **{f"a{i}": 1 for i in range(10**5)}), "at most 64 entries"),
    "deep names": (lambda: plait.Mesh(range(4), (4,), nested(5000)), "must be a tuple of strings"),
    "a deep shape": (lambda: plait.Mesh(range(4), nested(5000)), "must be an integer"),
    "a long spec": (lambda: mark(range(10**30)), "at most 64 entries"),
    "a deep spec": (lambda: mark(nested(5000, lambda x: (x,))), "must be an axis name"),
    "a spec that shares its parts": (lambda: mark(nested(90, lambda x: [x, x])), "must be an axis name"),
    "a deep batch": (lambda: load(nested(101)), DEEP),
    "a batch of deep records": (lambda: load(nested(5000, Link)), DEEP),
    "a batch that shares its parts": (lambda: load(nested(90, lambda x: [x, x])), SHARED),
    "cyclic shardings": (lambda: load({}, input_sharding=cyclic()), DEEP),
    "a model's cyclic input": (lambda: plait.parallelize(Ignoring(), mesh())(cyclic()), DEEP),
    "a deep input of shard_map": (lambda: plait.shard_map(len, mesh(), [()], ())(nested(5000)), DEEP),
    "a deep state": (lambda: save(nested(5000)), DEEP),
    "a state that shares its parts": (lambda: save(nested(90, lambda x: [x, x])), SHARED),
    "a deep state to restore": (lambda: restore(nested(5000)), DEEP),
}


def try_arguments(folder):
    os.chdir(folder)
    load(torch.ones(1)), save({})  # their threads take address space
    return outcomes({name: case for name, (case, _) in ARGUMENTS.items()})


@pytest.fixture(scope="module")
def argument_errors(tmp_path_factory):
    return in_new_process(4, try_arguments, tmp_path_factory.mktemp("absurd"))


@pytest.mark.parametrize("name", ARGUMENTS)
def test_an_absurd_argument_is_refused(argument_errors, name):
    assert argument_errors[name].startswith(("ValueError", "TypeError", "CheckpointError"))
    assert ARGUMENTS[name][1] in argument_errors[name]
    assert len(argument_errors[name]) < 500


def test_the_deepest_nesting_that_is_allowed_works(tmp_path):
    (batch,) = load(nested(100, leaf=torch.ones(2)))
    manager, state = plait.CheckpointManager(tmp_path, 1), {}
    manager.save(0, {"x": batch[0]})
    manager.restore(0, state)
    assert nested(99, lambda x: x[0], state["x"]).tolist() == [1, 1]
