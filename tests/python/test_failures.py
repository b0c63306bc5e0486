"""Errors that are found only when a step runs."""

import copy

import pytest
import torch
import torch.nn.functional as F

import plait
from support import assert_same, llama, put, relative_error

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


def test_running_out_of_memory_after_the_commit_says_what_is_lost():
    weight = torch.nn.Parameter(put(torch.ones(1)))
    with torch.no_grad():
        weight.add_(1)
        huge = weight.expand(1 << 50).sin()
    with pytest.raises(torch.OutOfMemoryError, match="no value any more"):
        huge.sum().item()
    with pytest.raises(torch.OutOfMemoryError):
        weight.cpu()
    weight.data.copy_(torch.ones(1))
    assert weight.item() == 1
