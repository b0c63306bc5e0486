"""The GPU path against plain PyTorch on the CPU. Without a GPU it runs on a mock (see gpus.py)."""

import contextlib
import io
import signal

import pytest
import torch
import torch.nn.functional as F

import gpus
import plait
import test_failures as failures
import test_hard_cases as hard_cases
import test_hidden_costs as hidden_costs
import test_own_rows
import test_per_device as per_device
from gpus import on_gpus
from job import Job, run_job
from support import assert_same, put

pytestmark = gpus.NEEDED


def describe_the_devices():
    x = put(torch.ones(1000, 100), plait.get_1d_mesh(), (0, None)).sin()
    with contextlib.redirect_stdout(io.StringIO()) as picture:
        plait.visualize_tensor_sharding(x)
    return plait.global_runtime_device_count(), picture.getvalue(), plait.metrics()["peak_bytes"]


def test_there_is_a_device_for_each_gpu_by_default():
    count, picture, peak = on_gpus(describe_the_devices, devices=None)
    assert count == (torch.cuda.device_count() if gpus.REAL else 2)
    assert "GPU 0" in picture
    assert peak >= 400_000 / count


def train_llama():
    from test_llama import check_ten_steps

    for sizes in {"fsdp": 2, "tp": 2}, {"pp": 2, "cp": 2}:
        check_ten_steps(sizes)


def test_llama_with_several_devices_on_a_gpu():
    on_gpus(train_llama)


def run_programs():
    import random_programs

    random_programs.run_programs(0, 40)


def check_models(names):
    from test_models import MODELS, build, check_model, with_fsdp_and_tp

    for class_name, settings, make_inputs in map(MODELS.get, names):
        check_model(build(class_name, settings), make_inputs(), with_fsdp_and_tp)


def test_models():
    on_gpus(check_models, ["gpt2", "mixtral", "resnet"])


def survive_bad_indices():
    table = put(torch.ones(4, 3), plait.make_mesh(x=2, y=2), (None, "x"))
    for use in [
        lambda ids: F.embedding(ids, table),
        lambda ids: F.nll_loss(table[:2], ids),
        lambda ids: table[ids],
        lambda ids: table.index_select(0, ids),
        lambda ids: table.gather(0, ids[:, None]),
        lambda ids: table.scatter(0, ids[:, None], 1.0),
        lambda ids: table.index_put((ids,), table[0]),
        lambda ids: table.take(ids * 3),
    ]:
        ids = put(torch.tensor([0.0, 1])).long()  # of which the host knows nothing
        assert use(ids + 1).isfinite().all()
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            use(ids + 3).cpu()
    assert_same(table, torch.ones(4, 3))


def test_a_bad_index_is_an_error_and_the_gpu_lives_on():
    on_gpus(survive_bad_indices)


def check_hard_cases():
    mesh = plait.make_mesh(x=2, y=2)
    for name in hard_cases.SUMS:
        hard_cases.check_sum(name, torch.bfloat16, mesh, (("x", "y"),))
    hard_cases.test_statistics_of_huge_numbers(mesh)
    hard_cases.test_a_ring_weighs_the_keys_of_a_wholly_masked_row_alike(mesh, torch.bfloat16, "least", "x")
    for name in hidden_costs.READS:
        hidden_costs.test_only_the_rows_of_a_lookup_move(name)
    for write in failures.WRITES:
        failures.test_rows_that_a_failed_step_has_overwritten_are_put_back(mesh, write, ("x", "y"))
        failures.test_a_write_before_a_failure_is_made_once(write)
    for name in per_device.DRAWS:
        per_device.test_shards_draw_other_numbers_and_replicas_the_same(mesh, name)


def test_partial_results_lookups_and_per_device_draws():
    on_gpus(check_hard_cases)


def save_and_restore(folder):
    mesh, values = plait.make_mesh(x=2, y=2), torch.randn(5, 6)
    manager = plait.CheckpointManager(folder, 1)
    manager.save(1, {"t": put(values, mesh, ("x", "y")) * 2})
    target = put(torch.zeros(5, 6), mesh, (None, ("y", "x")))
    manager.restore(1, {"t": target})
    assert_same(target + 1, values * 2 + 1)


def test_checkpoints(tmp_path):
    on_gpus(save_and_restore, tmp_path)


def train_in_a_job(devices, route):
    gpus.start(int(devices), own_gpus=route == "nccl")
    train_llama()
    run_programs()
    test_own_rows.separate()
    test_own_rows.train(test_own_rows.llama(1), {"fsdp": 4})


@pytest.mark.parametrize("route", ["nccl", "host"])
def test_two_processes(route):
    if route == "nccl" and gpus.REAL and torch.cuda.device_count() < 4:
        pytest.skip("needs four GPUs")
    run_job(train_in_a_job, 2, 0, 2, route)


def die_within_a_step():
    gpus.start(1, own_gpus=True)
    x = put(torch.ones(64, 64), plait.get_1d_mesh(), (0, None))
    while True:
        for _ in range(300):
            x = plait.mark_sharding(x @ x / 64, plait.get_1d_mesh(), (0, None))
        plait.sync()
        print("ready", flush=True)


def test_a_dead_peer_ends_a_wait_in_nccl():
    with Job(die_within_a_step, 2, 0) as job:
        job.wait_until_ready()
        job.processes[1].send_signal(signal.SIGKILL)
        ((status, output),) = job.finish([0], seconds=30)
        assert (status, "rank 1 has died" in output) == (1, True), output
