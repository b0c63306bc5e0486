import copy
import json
import os
import random
import resource
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import plait
from job import Job, run_job
from support import assert_same, in_new_process, put


def plain_model(width=10):
    model = nn.Sequential(nn.Embedding(7, 6), nn.Linear(6, width), nn.BatchNorm1d(width), nn.Linear(width, 6))
    model.append(nn.Linear(6, 7))[4].weight = model[0].weight
    model.unused = nn.Parameter(torch.ones(3))
    return model.double()


class Run:
    def __init__(self, sizes=None, width=10):
        self.model = plait.parallelize(plain_model(width), plait.make_mesh(**sizes or {"fsdp": -1}))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 4])
        self.generator = torch.Generator().manual_seed(1)

    def step(self):
        ids = put(torch.randint(7, (8,), generator=self.generator))
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(nn.functional.dropout(self.model(ids), 0.2), ids)
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        return loss.item()

    def state(self):
        generators = [self.generator.get_state(), torch.plait.get_rng_state()]
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "schedule": self.schedule,
            "generators": generators,
        }

    def restore(self, manager, step):
        manager.restore(step, state := self.state())
        self.optimizer.load_state_dict(state["optimizer"])
        self.generator.set_state(state["generators"][0])
        torch.plait.set_rng_state(state["generators"][1])

    def weights(self):
        return {name: tensor.tolist() for name, tensor in self.model.state_dict().items()}


def save_after_three_steps(folder):
    run = Run()
    for _ in range(3):
        run.step()
    assert plait.CheckpointManager(folder, 3).save(3, run.state())  # the gradients are still set
    Path(folder, "losses.json").write_text(json.dumps([run.step() for _ in range(3)]))


def resume(folder, sizes=None, primed=True):
    torch.manual_seed(99)
    run = Run(sizes)
    if primed:
        plait.prime_optimizer(run.optimizer)
    shardings = [plait.sharding_of(p) for p in run.model.parameters()]
    run.restore(plait.CheckpointManager(folder, 3), 3)
    assert [run.step() for _ in range(3)] == pytest.approx(
        json.loads(Path(folder, "losses.json").read_text()), rel=1e-9
    )
    assert [plait.sharding_of(p) for p in run.model.parameters()] == shardings
    weight = run.model[1].weight
    assert plait.sharding_of(run.optimizer.state[weight]["exp_avg"]) == plait.sharding_of(weight)


def test_a_run_resumes_on_any_mesh_and_process_count(tmp_path):
    in_new_process(2, save_after_three_steps, tmp_path)
    resume(tmp_path)
    resume(tmp_path, {"fsdp": 2, "tp": 2}, primed=False)
    in_new_process(1, resume, tmp_path)
    run_job(resume, 3, 1, tmp_path)
    run_job(save_after_three_steps, 2, 2, tmp_path)
    in_new_process(3, resume, tmp_path)


def test_a_checkpoint_of_format_version_1_still_restores():
    resume(Path(__file__).parents[1] / "data" / "checkpoint_v1")


def test_each_device_writes_its_shards_and_replicas_are_written_once(tmp_path, mesh):
    from safetensors.torch import load_file

    split = put(torch.ones(4, 3), mesh, ("x", None))
    plait.CheckpointManager(tmp_path, 1).save(
        0, {"split": split, "tied": split.detach(), "whole": put(torch.ones(5))}
    )
    written = {
        path.name: [list(t.shape) for t in load_file(path).values()] for path in tmp_path.rglob("*.safetensors")
    }
    assert written == {"device-0.safetensors": [[2, 3], [5]], "device-2.safetensors": [[2, 3]]}
    assert [path.name for path in tmp_path.rglob("*") if path.is_file() and path.name not in written] == [
        "manifest.json"
    ]


def test_values_of_every_kind(tmp_path, mesh):
    values = {1: (None, True, "é\ud800", 2**70, 0.1, float("-inf")), ("a", 2): [b"\xff", {3}], "dtype": torch.half}
    tensors = [torch.randn(5, 2).to(dtype) for dtype in (torch.bfloat16, torch.complex128, torch.bool)]
    tensors += [torch.tensor(3), torch.empty(0, 2)]
    manager = plait.CheckpointManager(tmp_path, 1)
    moved = [put(t, mesh, (("x", "y"), None)[: t.dim()]) for t in tensors]
    manager.save(1, {"values": values, "array": np.arange(3, dtype=np.uint32), "tensors": moved})
    state = {
        "values": {},
        "array": None,
        "tensors": [put(torch.zeros_like(t), mesh, (None, "y")[: t.dim()]) for t in tensors],
    }
    manager.restore(1, state)
    assert (state["values"], state["array"].tolist()) == (values, [0, 1, 2])
    for restored, tensor in zip(state["tensors"], tensors, strict=True):
        assert_same(restored, tensor, rtol=0, atol=0)
    with pytest.raises(TypeError, match=r"'a\.0' is a function"):
        manager.save(2, {"a": [lambda: 0]})


def test_intervals_and_the_number_kept(tmp_path):
    (tmp_path / "7").mkdir()
    (tmp_path / "7" / "notes.txt").write_text("the user's")
    manager = plait.CheckpointManager(tmp_path, 2, max_to_keep=2)
    assert [manager.save(step, {"step": step}) for step in range(1, 7)] == [False, True] * 3
    assert manager.save(11, {"step": 0}, force=True)
    assert manager.save(11, {"step": 11}, force=True)
    assert plait.CheckpointManager(tmp_path, 2).all_steps() == [6, 11]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["11", "6", "7"]
    assert len(list((tmp_path / "11").iterdir())) == 2
    manager.restore(11, state := {"step": None})
    assert state == {"step": 11}
    with pytest.raises(plait.CheckpointError, match=r"saved steps are \[6, 11\]"):
        manager.restore(2, state)


def test_a_background_save_is_of_the_moment_of_its_call(tmp_path):
    run, manager = Run(), plait.CheckpointManager(tmp_path, 1)
    run.step()
    expected = run.weights()
    manager.save_async(1, run.state())
    run.step()
    run.restore(manager, 1)
    assert run.weights() == expected


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD])
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_priming_changes_nothing_that_follows(kind):
    results = []
    for primed in (False, True):
        torch.manual_seed(0)
        run = Run()
        run.optimizer = kind(
            run.model.parameters(),
            lr=0.1,
            weight_decay=0.1,
            **({"momentum": 0.9} if kind is torch.optim.SGD else {}),
        )
        before = run.weights()
        if primed:
            plait.prime_optimizer(run.optimizer)
            assert len(run.optimizer.state) == len(list(run.model.parameters()))
        assert (run.weights(), run.model[1].weight.grad) == (before, None)
        results.append([run.step() for _ in range(3)])
    assert results[0] == pytest.approx(results[1], rel=1e-12)


def save_on_a_full_disk(folder):
    run, manager = Run(width=4000), plait.CheckpointManager(folder, 1, max_to_keep=1)
    manager.save(1, run.state())
    expected = run.weights()
    run.step()
    # The kernel then refuses to write more, as it does on a full disk.
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    for step in (1, 2):
        manager.save_async(step, run.state())
        with pytest.raises(plait.CheckpointError, match=r"cannot write .*device-0\.safetensors"):
            manager.save(3, run.state())
    assert manager.all_steps() == [1]
    manager.restore(1, {"model": run.model})
    assert run.weights() == expected


def test_a_failed_save_leaves_the_earlier_checkpoint(tmp_path):
    in_new_process(4, save_on_a_full_disk, tmp_path)


def test_any_damage_is_named_and_leaves_the_model_as_it_was(tmp_path):
    run, manager, rng = Run(), plait.CheckpointManager(tmp_path, 1), random.Random(0)
    run.step()
    manager.save(1, run.state())
    run.step()
    expected = run.weights()
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        good = path.read_bytes()
        flips = [0, 7, len(good) - 1, *rng.sample(range(len(good)), 10)]
        for bad in [good[:-1], good[:9], b"", *(good[:i] + bytes([good[i] ^ 4]) + good[i + 1 :] for i in flips)]:
            path.write_bytes(bad)
            with pytest.raises(plait.CheckpointError, match=path.name):
                run.restore(manager, 1)
        path.write_bytes(good)
    with pytest.raises(plait.CheckpointError, match="has no 'extra'"):
        manager.restore(1, run.state() | {"extra": 0})
    assert run.weights() == expected

    wider = Run(width=11)
    expected = wider.weights()
    with pytest.raises(
        plait.CheckpointError, match=r"'model\.1\.weight' has shape \[11, 6\], but was saved as \[10, 6\]"
    ):
        wider.restore(manager, 1)
    assert wider.weights() == expected


def numbered(step):
    return {"step": step, "values": put(torch.arange(40_000) + step, plait.get_1d_mesh(), (0,))}


def save_for_ever(folder):
    manager = plait.CheckpointManager(folder, 1, max_to_keep=1)
    first = max(manager.all_steps(), default=0)
    for count in range(10**9):
        manager.save(first + count // 2, numbered(first + count // 2))  # each step twice, to replace it too
        if count == 0:
            print("ready", flush=True)


def test_being_killed_leaves_the_newest_checkpoint_exact(tmp_path):
    """`make kill-saves` sets the number to 100."""
    rng = random.Random(0)
    for kill in range(int(os.environ.get("PLAIT_TEST_KILLS", "4"))):
        with Job(save_for_ever, 1 + kill % 2, 2, tmp_path) as job:
            job.wait_until_ready()
            time.sleep(rng.uniform(0, 0.2))
            rng.choice(job.processes).kill()
            job.finish(seconds=30)
        manager = plait.CheckpointManager(tmp_path, 1)
        step = manager.all_steps()[-1]
        manager.restore(step, state := numbered(-1))
        assert state["step"] == step
        assert_same(state["values"], torch.arange(40_000) + step)


def mlp(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 9), nn.LayerNorm(9), nn.Linear(9, 1))


def exchange_with_fsdp2(folder):
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def trained(model):
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(4, 5, device=model[0].weight.device)).sum().backward()
        optimizer.step()
        return optimizer

    dist.init_process_group("gloo")
    theirs = fully_shard(mlp(1), mesh=init_device_mesh("cpu", (2,)))
    their_optimizer = trained(theirs)
    dcp.save(dict(enumerate(get_state_dict(theirs, their_optimizer))), checkpoint_id=f"{folder}/fsdp2")

    plait.use_spmd(2)
    ours = plait.parallelize(mlp(2), plait.make_mesh(fsdp=2, tp=2))
    optimizer = torch.optim.AdamW(ours.parameters())
    plait.prime_optimizer(optimizer)
    state = dict(enumerate(get_state_dict(ours, optimizer)))
    dcp.load(state, checkpoint_id=f"{folder}/fsdp2", planner=plait.SPMDLoadPlanner())
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_same(a, b.full_tensor(), rtol=0, atol=0)
        assert_same(
            optimizer.state[a]["exp_avg"], their_optimizer.state[b]["exp_avg"].full_tensor(), rtol=0, atol=0
        )

    trained(ours)
    dcp.save(ours.state_dict(), checkpoint_id=f"{folder}/plait", planner=plait.SPMDSavePlanner())
    dcp.load(theirs.state_dict(), checkpoint_id=f"{folder}/plait")
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_same(a, b.full_tensor(), rtol=0, atol=0)
    dist.destroy_process_group()


def test_checkpoints_go_between_fsdp2_and_plait(tmp_path):
    run_job(exchange_with_fsdp2, 2, 0, tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_planners_in_one_process(tmp_path):
    reference = mlp(1)
    model = plait.parallelize(copy.deepcopy(reference), plait.make_mesh(fsdp=4))
    dcp.save({"model": model, "step": 3}, checkpoint_id=tmp_path, planner=plait.SPMDSavePlanner())
    plain, other = mlp(2), plait.parallelize(mlp(3), plait.make_mesh(tp=4))
    dcp.load({"model": plain}, checkpoint_id=tmp_path)
    dcp.load(state := {"model": other, "step": 0}, checkpoint_id=tmp_path, planner=plait.SPMDLoadPlanner())
    assert state["step"] == 3
    for loaded in (plain, other.cpu()):
        torch.testing.assert_close(loaded.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_what_load_state_dict_would_refuse_changes_nothing(tmp_path):
    def layers(count):
        return nn.Sequential(*(nn.Linear(2, 2) for _ in range(count))).to("plait")

    manager, saved, model = plait.CheckpointManager(tmp_path, 1), layers(3), layers(2)
    optimizer = torch.optim.SGD(saved.parameters())
    manager.save(1, {"model": saved, "first": saved[0], "optimizer": optimizer, "own": {"state": {"a": 1}}})
    before, own = model[0].weight.cpu(), {"state": {"a": 0, "b": 0}}
    for state, message in [
        ({"model": model}, "no place for the checkpoint's 'model.2.weight'"),
        ({"first": model[0], "optimizer": torch.optim.SGD(model.parameters())}, r"groups of \[4\] parameters"),
        ({"first": model[0], "own": own}, "has no 'own.state.b'"),
    ]:
        with pytest.raises(plait.CheckpointError, match=message):
            manager.restore(1, state)
        assert_same(model[0].weight, before)
    assert own == {"state": {"a": 0, "b": 0}}
