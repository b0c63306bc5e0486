"""A loss over a large vocabulary never holds all the logits, with nothing set about memory."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import plait
from support import in_new_process, llama, relative_error

VOCABULARY, ROWS, LENGTH, WIDTH = 16_003, 10, 661, 16
LOGIT_BYTES = 4 * ROWS * LENGTH * VOCABULARY


def batch():
    ids = torch.randint(VOCABULARY, (ROWS, LENGTH))
    labels = ids.masked_fill(torch.rand(ids.shape) < 0.3, -100)
    labels[:2] = -100  # whole tiles with nothing to count
    return ids, labels


def gradients(model):
    return torch.cat([parameter.grad.cpu().flatten() for parameter in model.parameters()])


def small_llama(**changes):
    return llama(1, hidden_size=WIDTH, intermediate_size=32, vocab_size=VOCABULARY, **changes)


def backpropagate(model, ids, labels, autocast=False):
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        loss = model(input_ids=ids.to(model.device), labels=labels.to(model.device)).loss
    loss.backward()
    return loss.item()


def assert_never_held_the_logits(bytes_of_logits=LOGIT_BYTES):
    peak, share = plait.metrics()["peak_bytes"], bytes_of_logits // plait.global_runtime_device_count()
    assert peak < share / 2, f"a peak of {peak} bytes, where a device's logits are {share}"


def check_llama(axes, tied):
    reference, (ids, labels) = small_llama(tie_word_embeddings=tied), batch()
    model = plait.parallelize(copy.deepcopy(reference), plait.make_mesh(**axes))
    assert backpropagate(model, ids, labels) == pytest.approx(backpropagate(reference, ids, labels), rel=1e-5)
    assert relative_error(gradients(model), gradients(reference)) < 1e-5
    assert_never_held_the_logits()


@pytest.mark.parametrize(
    ("axes", "tied"), [({"dp": 1}, False), ({"fsdp": 2}, True), ({"tp": 2}, False), ({"cp": 2}, False)], ids=str
)
def test_a_language_models_loss_with_ignored_labels(axes, tied):
    in_new_process(math.prod(axes.values()), check_llama, axes, tied)


def check_bfloat16():
    exact, (ids, labels) = small_llama(), batch()
    eager, model = copy.deepcopy(exact), plait.parallelize(copy.deepcopy(exact), plait.make_mesh(fsdp=2))
    backpropagate(exact, ids, labels)
    expected = backpropagate(eager, ids, labels, autocast=True)
    assert backpropagate(model, ids, labels, autocast=True) == pytest.approx(expected, rel=1e-4)
    errors = [relative_error(gradients(each), gradients(exact)) for each in (model, eager)]
    assert errors[0] <= 2 * errors[1]
    assert_never_held_the_logits(LOGIT_BYTES // 2)


def test_under_autocast_it_is_as_accurate_as_eager_pytorch():
    in_new_process(2, check_bfloat16)


def check_kept_logits():
    reference, (ids, labels) = small_llama(), batch()
    model = plait.parallelize(copy.deepcopy(reference), plait.make_mesh(fsdp=2))
    outputs = [side(input_ids=ids.to(side.device), labels=labels.to(side.device)) for side in (model, reference)]
    for output in outputs:
        output.loss.backward()
    plait.sync()
    assert outputs[0].loss.item() == pytest.approx(outputs[1].loss.item(), rel=1e-5)
    assert relative_error(outputs[0].logits, outputs[1].logits) < 1e-5
    assert relative_error(gradients(model), gradients(reference)) < 1e-5


def test_logits_that_the_user_keeps_are_whole():
    in_new_process(2, check_kept_logits)


LOSSES = {
    "weights and smoothing": lambda logits, labels, weights: F.cross_entropy(
        logits, labels, weights, label_smoothing=0.1
    ),
    "a sum, of capped logits": lambda logits, labels, _: F.cross_entropy(
        (logits / 3).tanh() * 3, labels, reduction="sum"
    ),
    "a weight for each token": lambda logits, labels, weights: (
        F.cross_entropy(logits, labels, reduction="none") * weights[: len(labels)]
    ).mean(),
    "a z-loss": lambda logits, labels, _: (
        F.cross_entropy(logits, labels) + 1e-2 * logits.logsumexp(-1).square().mean()
    ),
}


def check_a_loss_written_out(name):
    reference = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY))
    model = plait.parallelize(copy.deepcopy(reference), plait.make_mesh(fsdp=2))
    (ids, labels), weights, losses = batch(), torch.rand(VOCABULARY) + 0.5, []
    for side, device in (model, "plait"), (reference, "cpu"):
        loss = LOSSES[name](side(ids.to(device)).flatten(0, 1), labels.flatten().to(device), weights.to(device))
        (loss / 3).backward()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert relative_error(gradients(model), gradients(reference)) < 1e-5
    assert_never_held_the_logits()


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_that_the_user_writes_out(name):
    in_new_process(2, check_a_loss_written_out, name)


def check_evaluation():
    reference, (ids, labels) = small_llama(), batch()
    model = plait.parallelize(copy.deepcopy(reference), plait.make_mesh(fsdp=2))
    with torch.no_grad():
        loss = model(input_ids=ids.to("plait"), labels=labels.to("plait")).loss
        assert loss.item() == pytest.approx(reference(input_ids=ids, labels=labels).loss.item(), rel=1e-5)
    assert_never_held_the_logits()


def test_a_loss_with_no_backward_pass():
    in_new_process(2, check_evaluation)
