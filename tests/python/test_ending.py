"""How a program ends: its exit status, Ctrl-C, and a limit on address space."""

import os
import resource
import signal
import threading
import time

import pytest
import torch

import plait
from job import Job
from support import in_new_process, put, run_script


def test_a_step_that_fails_after_the_last_sync_is_no_success():
    ended = run_script("""
        import torch, plait
        picked = torch.ones(3).to(plait.device())[torch.tensor([7.0]).to("plait").long()]
        plait.sync()
        print("the end")
    """)
    assert (ended.returncode, ended.stdout) == (1, "the end\n")
    assert "out of bounds" in ended.stderr


def test_a_last_background_save_that_fails_is_no_success(tmp_path):
    ended = run_script(f"""
        import resource, signal, torch, plait
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        plait.CheckpointManager({str(tmp_path)!r}, 1).save_async(1, {{"t": torch.ones(99_999).to(plait.device())}})
    """)
    assert (ended.returncode, "cannot write" in ended.stderr) == (1, True)


def long_step(x):
    """It takes a minute or more."""
    for _ in range(2000):
        x = x @ x
    return x


def run_until_interrupted(has_committed):
    weight = torch.nn.Parameter(put(torch.eye(1536).double()))
    with torch.no_grad():
        result = long_step(weight.mul_(1) if has_committed == "True" else weight)
    plait.sync()
    print("ready", flush=True)
    result.sum().item()


@pytest.mark.parametrize(("processes", "has_committed"), [(1, False), (1, True), (2, True)])
def test_ctrl_c_ends_a_long_step(processes, has_committed):
    with Job(run_until_interrupted, processes, 1, has_committed) as job:
        job.wait_until_ready()
        for process in job.processes:
            process.send_signal(signal.SIGINT)
        for status, output in job.finish(seconds=30):
            assert status != 0 and "KeyboardInterrupt" in output


def go_on_after_an_interrupt():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    counter = put(torch.zeros(1))
    counter += 1
    result = long_step(put(torch.eye(1536).double()))
    plait.sync()
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        result.cpu()
    del result
    return counter.item(), time.monotonic() - start


def test_an_interrupted_step_loses_nothing_and_is_not_waited_for():
    count, seconds = in_new_process(1, go_on_after_an_interrupt)
    assert count == 1 and seconds < 30


def train_within_eight_gigabytes():
    resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
    plait.use_spmd(8)
    model = plait.parallelize(torch.nn.Linear(2048, 2048), plait.make_mesh(fsdp=8))
    model(torch.ones(8, 2048, device="plait")).sum().backward()
    return model.bias.grad.mean().item()


def test_eight_devices_under_a_limit_on_address_space():
    assert in_new_process(None, train_within_eight_gigabytes) == 8
