"""A training step on an H100 takes at most half of eager PyTorch's launches, and of its bytes outside matmuls."""

import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

import plait
from support import in_new_process

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))

from architectures import backpropagate, gpt2, update
from eager_calls import Counting, eager_launches
from launches import WORKLOADS, bytes_outside_matmuls, launches_in, plait_launches


@pytest.fixture(scope="module", params=WORKLOADS)
def ours_and_eager(request):
    workload = WORKLOADS[request.param]
    return in_new_process(1, plait_launches, workload), eager_launches(workload)


def test_at_most_half_the_launches(ours_and_eager):
    ours, eager = ours_and_eager
    assert 0 < len(ours) <= len(eager) / 2, Counter(launch.name for launch in ours).most_common(10)


def test_at_most_half_the_bytes_outside_matmuls(ours_and_eager):
    ours, eager = map(bytes_outside_matmuls, ours_and_eager)
    assert 0 < ours <= eager / 2


def explain_a_warm_step(workload):
    model = workload.model().to(plait.device())
    inputs = {name: tensor.to(plait.device()) for name, tensor in workload.inputs().items()}
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        loss = backpropagate(model, inputs)
        update(model, optimizer)
        return loss

    step()
    plait.sync(wait=True)
    return launches_in(plait.explain(step, hardware="h100")), plait_launches(workload)


def test_the_launches_are_those_that_explain_gives_for_a_real_model():
    explained, counted = in_new_process(1, explain_a_warm_step, gpt2(64, 2, 128, 2, 16))
    assert Counter(counted) == Counter(explained)


def test_eager_makes_cudas_calls():
    calls = Counter(launch.name.removeprefix("aten::") for launch in eager_launches(gpt2(64, 2, 128, 2, 16)))
    assert calls["_scaled_dot_product_flash_attention"] == 2
    assert calls["native_dropout"] == 5
    assert calls["_foreach_norm"] == calls["_fused_adamw_"] == 1
    assert not {"view", "t", "detach", "empty", "bernoulli_", "bmm", "where"} & set(calls)


def test_eager_is_charged_only_for_the_bytes_that_it_needs():
    x, row, ids = torch.ones(100, 10), torch.ones(10), torch.tensor([1, 2])
    with Counting() as counting:
        x * x
        x + row.expand(100, 10)
        x.mul_(2)
        x.zero_()
        torch.nn.functional.embedding(ids, x)
        torch.empty_like(x.t())
    assert [launch.bytes_moved for launch in counting.launches] == [8000, 8040, 8000, 4000, 16 + 80 + 80]
