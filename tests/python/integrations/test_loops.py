"""Other libraries' loops give on plait what they give on the CPU: alone, and as DDP in two processes."""

import json
import shutil

import pytest

import loops
from job import Job

NAMES = [loop.__name__ for loop in loops.LOOPS]


def run(folder, processes, devices, *phases):
    with Job(loops.run_loops, processes, devices, folder, *phases, as_torchrun=True) as job:
        results = job.finish(seconds=400)
    assert all(status == 0 for status, _ in results), "\n".join(output for _, output in results)


def logged(folder, phase, name, rank):
    return json.loads((folder / f"{phase}-{name}-{rank}.json").read_text())


def assert_same_lines(actual, expected):
    assert len(actual) == len(expected) > 0
    for line, wanted in zip(actual, expected, strict=True):
        assert line.keys() == wanted.keys()
        for key, value in wanted.items():
            assert line[key] == pytest.approx(value, rel=2e-4, abs=1e-6), (key, line, wanted)


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("ddp"), 2, 0, "plain")
    return folder


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("plait"), 2, 2, "plain", "dropout")
    return folder


@pytest.fixture(scope="module")
def resumed(unbroken, tmp_path_factory):
    """New processes, with only the first checkpoint of each loop."""
    folder = tmp_path_factory.mktemp("resumed")
    later = shutil.ignore_patterns("checkpoint-[!3]*", "1", "epoch=1.ckpt")
    shutil.copytree(unbroken / "dropout", folder / "dropout", ignore=later)
    run(folder, 2, 2, "resumed")
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_two_processes_give_ddps_steps_losses_and_metrics(ddp, unbroken, name):
    for rank in range(2):
        assert_same_lines(logged(unbroken, "plain", name, rank), logged(ddp, "plain", name, rank))


@pytest.mark.parametrize("name", [loop.__name__ for loop in loops.RESUMING])
def test_a_resumed_run_with_dropout_goes_on_as_the_unbroken_one(unbroken, resumed, name):
    def losses(folder, phase, rank):
        return [line["loss"] for line in logged(folder, phase, name, rank) if "loss" in line]

    for rank in range(2):
        rest = losses(resumed, "resumed", rank)
        assert len(rest) >= 4
        assert rest == pytest.approx(losses(unbroken, "dropout", rank)[-len(rest) :], rel=1e-6)
        assert rest != pytest.approx(losses(unbroken, "plain", rank)[-len(rest) :], rel=1e-4)


def test_a_job_writes_the_files_that_ddp_writes(ddp, unbroken):
    def files(folder):
        return {str(path.relative_to(folder)) for path in folder.rglob("*") if "rng_state_plait" not in path.name}

    assert files(unbroken / "plain") == files(ddp / "plain")
