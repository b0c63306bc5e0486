"""The benchmark of `make gpu-check`, at toy sizes."""

import dataclasses
import functools
import math
import os
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest

import gpus

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
sys.path.insert(0, str(BENCHMARKS))

import gpu  # noqa: E402
import gpu_report  # noqa: E402
import kernel_profile  # noqa: E402
from gpu_contenders import Timing  # noqa: E402
from supervision import ProcessFailure, Supervised  # noqa: E402
from workloads import Llama  # noqa: E402

TIMING = Timing(0.2, 3.0, 0.01, 2**30, first_loss=10.0, last_loss=8.0, flops=989 * 10**11)


@pytest.mark.skipif(not gpus.AVAILABLE, reason="needs a GPU, or the mock that `make test` builds")
def test_a_failed_contender_fails_the_run_but_the_others_are_reported(tmp_path):
    def run(*arguments, **variables):
        command = [sys.executable, BENCHMARKS / "gpu.py", "--toy", "--steps", "1", "--contenders", "plait", "eager"]
        result = subprocess.run([*command, *arguments], env=os.environ | variables, capture_output=True, text=True)
        rows = [line.split("|")[1:3] for line in result.stdout.splitlines() if line.startswith("|")]
        return result, {name.strip(): cell.strip() for name, cell in rows[2:]}

    result, times = run("--profiles", tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(times) == len(list(tmp_path.iterdir())) == 6

    result, times = run("--models", "vit", WORLD_SIZE="nonsense", RANK="0")
    assert (result.returncode, times["vit, plait"]) == (1, "failed"), result.stdout + result.stderr
    assert float(times["vit, eager"]) > 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (functools.partial(time.sleep, 60), "took more than 3 s"),
        (functools.partial(os._exit, 7), "with status 7"),
        (functools.partial(int, "x"), "ValueError"),
    ],
    ids=["hang", "crash", "error"],
)
def test_a_process_that_fails_is_an_exception(function, message):
    process = Supervised(functools.partial(types.SimpleNamespace, start=int, work=function), "forkserver")
    assert process.call("start", 60) == 0
    with pytest.raises(ProcessFailure, match=message):
        process.call("work", 3)


def results(**changes):
    timings = {"plait": dataclasses.replace(TIMING, **changes), "eager": TIMING}
    return [gpu_report.Result("llama", name, timing) for name, timing in timings.items()]


def test_losses_must_be_finite_and_close():
    assert gpu_report.problems(results(first_loss=10.05, last_loss=8.2)) == []
    for changes in {"first_loss": 10.2}, {"last_loss": 9.0}, {"last_loss": math.nan}:
        (problem,) = gpu_report.problems(results(**changes))
        assert problem.startswith("llama, plait: the loss")


def test_a_row_has_the_ratios_and_the_profiles_sums():
    name = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float> >(int)"
    events = [{"cat": "kernel", "name": name, "dur": 1000}] * 2 + [{"cat": "cuda_runtime", "name": "x", "dur": 9}]
    both = results(step_seconds=0.1)
    both[1].kernels = kernel_profile.by_kernel(events)
    row = gpu_report.row(both[1], both, "NVIDIA H100 80GB HBM3")
    columns = ("plait's speed over it", "Share of peak", "Launches", "Kernels, ms")
    assert [row[column] for column in columns] == ["2.00x", "50.0%", "2", "2.0"]
    assert kernel_profile.short_name(name) == "vectorized_elementwise_kernel CUDAFunctor_add float int"


def test_flops_are_counted_as_in_the_cpu_benchmark():
    assert gpu.MODELS["llama"].flops() == Llama(2048, 16, 32, 8, 8192, 128_256, 4, 2048).flops()
