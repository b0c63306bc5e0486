"""Errors that are found only when a step runs."""

import contextlib
import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import plait
from support import assert_same, in_new_process, llama, put, relative_error

OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=1e-3),
    "fused": lambda parameters: torch.optim.AdamW(parameters, lr=1e-3, fused=True),
    "momentum": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
}


def step(model, optimizer, ids, shift=0):
    ids = ids.to(model.device)
    ids = (ids.float() + shift).long() if shift else ids
    optimizer.zero_grad()
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    return loss


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("good_steps", [0, 2])
@pytest.mark.parametrize("sizes", [{"fsdp": 4}, {"fsdp": 2, "tp": 2}], ids=str)
def test_training_goes_on_as_on_the_cpu_after_a_bad_token(sizes, good_steps, optimizer):
    reference = llama(1)
    model = plait.parallelize(copy.deepcopy(reference), plait.make_mesh(**sizes))
    batches = torch.randint(128, (good_steps + 3, 4, 8))
    batches[good_steps, 3, 2] = 128
    for side in (reference, model):
        updater = OPTIMIZERS[optimizer](side.parameters())
        for index, ids in enumerate(batches):
            if index != good_steps:
                step(side, updater, ids).item()
                continue
            with pytest.raises(IndexError, match="index out of range in self"):
                step(side, updater, ids).item()
    for name, weight in reference.named_parameters():
        assert relative_error(model.get_parameter(name), weight) < 1e-4


@pytest.mark.parametrize("good_steps", [0, 2])
@pytest.mark.parametrize("sizes", [{"fsdp": 4}, {"tp": 4}], ids=str)
def test_weights_survive_a_bad_token_that_was_computed_on_the_device(sizes, good_steps):
    model = plait.parallelize(llama(1), plait.make_mesh(**sizes))
    optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(128, (4, 8))
    for _ in range(good_steps):
        step(model, optimizer, ids).item()
    before = [weight.detach().cpu() for weight in model.parameters()]

    loss = step(model, optimizer, ids, shift=100)
    with pytest.raises(IndexError, match=r"index out of range in self[\s\S]*test_failures.py:\d+"):
        plait.sync()
        step(model, optimizer, ids)  # queued behind the failure, and dropped
        plait.sync(wait=True)
    with pytest.raises(IndexError):
        loss.item()
    assert all(torch.equal(weight.cpu(), old) for weight, old in zip(model.parameters(), before, strict=True))
    losses = [step(model, optimizer, ids).item() for _ in range(3)]
    assert losses[2] < losses[0]


def test_a_failure_undoes_what_eager_pytorch_would_not_have_reached(mesh):
    counter, table = put(torch.zeros(4), mesh, ("x",)), put(torch.ones(3))
    counter += 1
    picked = table[put(torch.tensor([6.0])).long()]
    counter += 10
    unrelated = table * 2
    with pytest.raises(IndexError, match="out of bounds"):
        picked.cpu()
    assert_same(counter, torch.ones(4))
    assert_same(unrelated, torch.full((3,), 2.0))
    with pytest.raises(IndexError, match="out of bounds"):
        picked + 1
    assert_same(picked.zero_(), torch.zeros(1))


def test_a_target_beyond_a_split_vocabulary(mesh):
    scores = put(torch.randn(2, 5), mesh, (None, ("x", "y")))
    with pytest.raises(IndexError, match="Target 5 is out of bounds"):
        F.cross_entropy(scores, put(torch.tensor([1.0, 5])).long()).item()


def test_assertions_are_not_dropped():
    torch._assert_async(put(torch.tensor(1.0)) > 2, "too small")
    with pytest.raises(RuntimeError, match="too small"):
        plait.sync(wait=True)


def test_a_wrong_shape_is_raised_at_the_call_in_pytorchs_words():
    with pytest.raises(RuntimeError, match=r"mat1 and mat2 shapes cannot be multiplied \(2x3 and 2x3\)"):
        put(torch.ones(2, 3)) @ put(torch.ones(2, 3))
    with pytest.raises(RuntimeError, match="same device"):
        put(torch.ones(3)) + torch.ones(3)


def test_a_kernel_that_refuses_its_dtypes_costs_no_weights():
    layer = torch.nn.Linear(3, 3, bias=False).to("plait")
    before = layer.weight.detach().cpu()
    with pytest.raises(RuntimeError, match="dtype"):
        loss = layer(put(torch.ones(2, 3).double())).sum()
        layer.weight.data.add_(1)
        loss.item()
    assert_same(layer.weight, before)


def test_a_step_that_will_run_out_of_memory_overwrites_nothing():
    weight = torch.nn.Parameter(put(torch.ones(1)))
    with torch.no_grad():
        weight.add_(1)
        huge = weight.expand(1 << 50).sin()
    with pytest.raises(torch.OutOfMemoryError, match=r"test_failures.py:\d+"):
        huge.sum().item()
    assert weight.item() == 2


def test_a_kernel_whose_own_workspace_does_not_fit_says_what_is_lost():
    in_new_process(1, run_out_of_workspace)


def run_out_of_workspace():
    plait.use_spmd(memory_cap=1 << 60)  # or the step would be refused
    weight = torch.nn.Parameter(put(torch.ones(1)))
    with torch.no_grad():
        middle = weight.add_(1).expand(1 << 50).median()
    with pytest.raises(torch.OutOfMemoryError, match="no value any more"):
        middle.item()
    with pytest.raises(torch.OutOfMemoryError):
        weight.cpu()
    weight.data.copy_(torch.ones(1))
    assert weight.item() == 1


def computed_ids(device, *ids):
    """The host cannot check these."""
    return torch.tensor(ids, dtype=torch.float32).to(device).long()


@pytest.mark.parametrize("bad_step", [0, 2])
@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, "nadam"])
def test_an_optimizer_forgets_a_step_that_was_undone(optimizer, bad_step):
    reference = torch.nn.Embedding(4, 2)
    table = copy.deepcopy(reference).to("plait")
    for side in (reference, table):
        updater = OPTIMIZERS.get(optimizer, torch.optim.NAdam)(side.parameters())
        for index in range(5):
            with pytest.raises(IndexError) if index == bad_step else contextlib.nullcontext():
                updater.zero_grad()
                side(computed_ids(side.weight.device, 1, 9 if index == bad_step else 2)).square().sum().backward()
                updater.step()
                plait.sync(wait=True)
    assert_same(table.weight, reference.weight, rtol=1e-6, atol=0)


WRITES = {
    "index_copy": lambda t, i: t.index_copy_(0, i, t.new_ones(1, 8)),
    "index_add": lambda t, i: t.index_add_(0, i, t.new_ones(1, 8)),
    "index_put": lambda t, i: t.index_put_((i,), t.new_ones(8)),
    "scatter": lambda t, i: t.scatter_(0, i[None], 7.0),
    "slice": lambda t, i: t[5].add_(1),
}


@pytest.mark.parametrize("spec", [(None, None), ("x", "y")], ids=str)
@pytest.mark.parametrize("write", WRITES)
def test_rows_that_a_failed_step_has_overwritten_are_put_back(mesh, write, spec):
    expected = torch.randn(16, 8)
    cache = put(expected, mesh, spec) * 1
    plait.sync()
    for ids, is_bad in ((1,), False), ((99,), True), ((2,), False), ((99,), True):
        # The write is recorded after the bad lookup, and the check runs after the write.
        picked = put(torch.ones(4))[computed_ids("plait", *ids)]
        for _ in range(2):
            WRITES[write](cache, computed_ids("plait", 5))
            if not is_bad:
                WRITES[write](expected, torch.tensor([5]))
        with pytest.raises(IndexError) if is_bad else contextlib.nullcontext():
            plait.sync(wait=True)
        assert_same(cache, expected)
        del picked


@pytest.mark.parametrize("write", WRITES)
def test_a_write_before_a_failure_is_made_once(write):
    expected = torch.randn(16, 8)
    cache = put(expected) * 1
    plait.sync()
    WRITES[write](expected, torch.tensor([5]))
    WRITES[write](cache, computed_ids("plait", 5))
    picked = cache[computed_ids("plait", 99)]
    with pytest.raises(IndexError):
        picked.cpu()
    assert_same(cache, expected)


def test_a_refusal_that_depends_on_a_number_is_not_remembered():
    x = torch.randn(8)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="lambda must be"):
            F.softshrink(put(x), -1.0)
        assert_same(F.softshrink(put(x), 0.5), F.softshrink(x, 0.5))
        assert_same(put(x).half().masked_fill(put(x) > 0, -1e4), x.half().masked_fill(x > 0, -1e4))
        with pytest.raises(RuntimeError, match="without overflow"):
            put(x).half().masked_fill(put(x) > 0, -1e9)
    assert plait.metrics()["host_ops"] == {}


def test_a_bad_id_is_raised_in_its_own_thread():
    reference = torch.nn.Embedding(4, 2)
    tables = [copy.deepcopy(reference).to("plait") for _ in range(2)]

    def train(table, *ids):
        table.zero_grad()
        table(computed_ids(table.weight.device, *ids)).square().sum().backward()
        with torch.no_grad():
            table.weight -= 0.1 * table.weight.grad

    with ThreadPoolExecutor(1) as unlucky, ThreadPoolExecutor(1) as other:
        unlucky.submit(train, tables[0], 1, 9).result()
        for _ in range(2):
            other.submit(train, tables[1], 1, 2).result()
            other.submit(plait.sync, True).result()
        with pytest.raises(IndexError, match="index out of range"):
            unlucky.submit(plait.sync).result()
        assert_same(tables[0].weight, reference.weight)
        for _ in range(2):
            unlucky.submit(train, tables[0], 1, 2).result()
            train(reference, 1, 2)
    for table in tables:
        assert_same(table.weight, reference.weight)


def test_the_main_thread_gets_the_error_of_one_that_has_ended():
    thread = threading.Thread(target=lambda: torch._assert_async(put(torch.tensor(1.0)) > 2, "too small"))
    thread.start()
    thread.join()
    with pytest.raises(RuntimeError, match="too small"):
        for _ in range(100):  # the thread's own storage outlives `join` for a moment
            plait.sync(wait=True)
            time.sleep(0.01)
