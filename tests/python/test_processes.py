"""Several processes over Gloo, on loopback."""

import contextlib
import io
import os
import signal
import subprocess
import sys
import time
import unittest.mock
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import plait
from job import Job, run_job
from support import assert_same, llama, put


def train_llama():
    from test_llama import check_ten_steps

    for sizes in {"fsdp": 4}, {"tp": 2, "fsdp": 2}:
        check_ten_steps(sizes)


def test_llama_as_four_processes():
    run_job(train_llama, 4, 1)


def test_llama_under_torchrun_with_two_devices_a_process():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "job.py", __name__, "train_llama", "2"]
    options = {"cwd": Path(__file__).parent, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "timeout": 300}
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr


def exchange_everything():
    from random_programs import run_programs
    from test_per_device import GROUPS, test_a_megatron_mlp_has_the_gradients_of_plain_pytorch, test_collectives

    mesh = plait.make_mesh(x=2, y=2)
    run_programs(0, 150)
    for given, groups in GROUPS:
        test_collectives(mesh, torch.float64, given, groups)
    test_a_megatron_mlp_has_the_gradients_of_plain_pytorch(mesh)
    large = torch.randn(700, 901).double()
    moved = put(large, mesh, (("y", "x"), None))
    assert_same(moved.T @ moved, large.T @ large)


def test_collectives_and_random_programs():
    run_job(exchange_everything, 2, 2)


def use_the_layout():
    rank = plait.process_index()
    assert (plait.process_count(), plait.addressable_runtime_device_count()) == (2, 2)
    hybrid = plait.HybridMesh(ici_mesh_shape=(2, 1), dcn_mesh_shape=(1, 2), axis_names=("tp", "fsdp"))
    assert hybrid.get_logical_mesh().tolist() == [[0, 2], [1, 3]]
    with pytest.raises(ValueError, match="a host's 2 devices"):
        plait.HybridMesh(ici_mesh_shape=(4,))
    with unittest.mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2"):  # both processes are on one host
        assert plait.HybridMesh(ici_mesh_shape=(4,)).size() == 4
    whole = torch.arange(24.0).view(8, 3)
    for mesh, own in (hybrid, whole.chunk(2)[rank]), (plait.make_mesh(tp=2, fsdp=2), whole):
        rows = plait.ShardingSpec(mesh, ("fsdp", None), minibatch=True)
        (batch,) = plait.MpDeviceLoader([own], plait.device(), input_sharding=rows)
        assert [shard.device for shard in plait.local_shards(batch)] == [2 * rank, 2 * rank + 1]
        assert_same(batch, whole)
        assert_same(batch.sum(0), whole.sum(0))
    with contextlib.redirect_stdout(io.StringIO()) as picture:
        plait.visualize_tensor_sharding(put(whole, hybrid, ("fsdp", None)))
    assert "host 1" in picture.getvalue()

    dist.init_process_group("gloo")  # the user's own
    dist.barrier()
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == 2
    dist.destroy_process_group()

    with pytest.raises(dist.DistError, match="ranks 0 and 1 hold the same part"):
        plait.ShardingSpec(plait.make_mesh(tp=2, fsdp=2), ("fsdp",), minibatch=True).apply(torch.ones(2))
        shards = [torch.full((1,), rank), torch.ones(1).long()]
        plait.from_local_shards(shards, plait.make_mesh(tp=2, fsdp=2), ("fsdp",), (2,)).sum().item()


def test_hosts_minibatches_and_a_group_of_the_users():
    run_job(use_the_layout, 2, 2)


class Training:
    def __init__(self):
        self.model = plait.parallelize(nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8)), plait.make_mesh(fsdp=-1))
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def step(self, shift=0):
        self.output = self.model(put(torch.arange(8)) + shift)
        loss = self.output.square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss


def be_asymmetric(folder):
    training, first, kept = Training(), plait.process_index() == 0, []
    total, shift = torch.zeros((), device="plait"), 0
    for step in range(6):
        loss = training.step(shift)
        if first:
            kept.append((loss, training.output, training.model[1].weight.detach().clone()))
        training.output = None
        if first and step == 4:
            loss.item()  # with no sync
        plait.sync()
        shift = torch.zeros(8, dtype=torch.long, device="plait")  # pending while rank 0 reads
        if first:
            total += loss.detach()
            print(loss / 2)
    if first:
        assert_same(total, sum(loss.detach().cpu() for loss, _, _ in kept))
        assert_same(kept[1][0], kept[1][1].cpu().square().mean())
        assert not torch.equal(kept[0][2].cpu(), kept[1][2].cpu())

    reference = llama(1)
    model = plait.parallelize(type(reference)(reference.config), plait.make_mesh(fsdp=-1))
    model.load_state_dict(reference.state_dict())
    with torch.no_grad():
        model.lm_head.weight.mul_(2)
    plait.sync()
    if first:  # the other is already on its way out
        model.save_pretrained(folder)
        assert torch.equal(type(reference).from_pretrained(folder).lm_head.weight, 2 * reference.lm_head.weight)


def test_rank_0_alone_may_keep_print_and_save(tmp_path):
    run_job(be_asymmetric, 2, 1, tmp_path)


def read_alone(folder):
    mesh, values, first = plait.make_mesh(fsdp=-1), torch.randn(6, 4), plait.process_index() == 0
    manager = plait.CheckpointManager(folder, 1)
    manager.save(1, {"weight": put(values, mesh, ("fsdp", None))})
    weight = put(torch.zeros(6, 4), mesh, (None, "fsdp"))
    manager.restore(1, {"weight": weight})
    if first:
        assert_same(weight, values)
    joined = plait.from_local_shards([values.chunk(2)[plait.process_index()]], mesh, ("fsdp", None), (6, 4))
    plait.sync()
    if first:
        time.sleep(2)  # the other has finished by now
        assert_same(joined, values)


def test_rank_0_alone_may_read_what_each_process_brought(tmp_path):
    run_job(read_alone, 2, 1, tmp_path)


def make_mistakes():
    rank, mesh = plait.process_index(), plait.make_mesh(fsdp=-1)

    def differing(message):
        return pytest.raises(dist.DistError, match=message)

    x = put(torch.ones(6), mesh, ("fsdp",))
    with differing(r"different programs.*\n  ranks 0, 2: aten::sin.*test_processes.py:\d+\n  rank 1: aten::cos"):
        (x.cos() if rank == 1 else x.sin()).sum().item()
    with differing("A number that is passed to the op"):
        (x * (0.1 + rank)).sum().item()
    plait.use_spmd(round_partials=rank == 1)
    with differing("different settings"):
        x.sum().item()
    plait.use_spmd(round_partials=False)
    torch.manual_seed(rank)
    with differing(r"ranks? 0: version 0[\s\S]*CPU tensor that is moved.*same seed"):
        Training().step().item()
    with differing("random numbers differ"):
        (x + torch.rand(6, device="plait")).sum().item()

    torch.manual_seed(0)
    training = Training()
    training.step().item()
    before = training.model[1].weight.cpu()
    with pytest.raises(IndexError, match="index out of range"):  # only the last rank's id is
        training.step(shift=2).item()
    assert_same(training.model[1].weight, before)
    assert training.step().item() > 0


def test_different_programs_seeds_and_bad_ids_are_errors_on_every_rank():
    run_job(make_mistakes, 3, 1)


def train_until_something_happens(event):
    training = Training()
    for step in range(10**9):
        training.step().item()
        if step == 2:
            print("ready", flush=True)
        if step == 5 and plait.process_index() == 1:
            if event == "raise":
                raise KeyError("a bug of the user's")
            if event == "return":
                return
            if event == "stall":
                time.sleep(1000)


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ("raise", 'rank 1 has failed with KeyError("a bug of the user\'s")'),
        ("return", "rank 1 has exited"),
        ("stall", "rank 1 did not get to the same point in 3 s"),
        ("SIGKILL", "rank 1 has died"),
        ("SIGSTOP", "rank 1 gave no sign of life for 3 s"),
    ],
    ids=lambda value: value.split()[0],
)
def test_the_others_end_with_an_error_when_a_peer_does_not_go_on(event, message):
    waits = {"PLAIT_TIMEOUT": "3"} if event in ("stall", "SIGSTOP") else {}
    with Job(train_until_something_happens, 3 if event == "SIGKILL" else 2, 1, event, **waits) as job:
        job.wait_until_ready()
        if event.startswith("SIG"):
            job.processes[1].send_signal(getattr(signal, event))
        for status, output in job.finish([rank for rank in range(len(job.processes)) if rank != 1], seconds=30):
            assert (status, message in output) == (1, True), output
        if event in ("raise", "return"):
            assert job.finish([1], seconds=30)[0][0] == (event == "raise")


def test_ctrl_c_ends_a_wait_for_a_peer():
    with Job(train_until_something_happens, 2, 1, "stall") as job:
        job.wait_until_ready()
        time.sleep(1)
        job.processes[0].send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in job.finish([0], seconds=30)[0][1]


def count_sockets():
    Training().step().item()
    links = [os.path.realpath(f"/proc/self/fd/{descriptor}") for descriptor in range(3, 256)]
    assert [link for link in links if "socket:" in link] == []


def test_one_process_opens_no_socket():
    run_job(count_sockets, 1, 2)
