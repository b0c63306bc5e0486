import copy

import pytest
import torch

import plait
from support import in_new_process, llama, relative_error

PROJECTIONS = {
    "*.[qkv]_proj.weight": ("tp", None),
    "*.gate_proj.weight": ("tp", None),
    "*.up_proj.weight": ("tp", None),
    "*.o_proj.weight": (None, "tp"),
    "*.down_proj.weight": (None, "tp"),
}


class Training:
    def __init__(self, model, clip=True):
        self.model, self.clip = model, clip
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 10)

    def step(self, ids):
        ids = ids.to(next(self.model.parameters()).device)
        self.optimizer.zero_grad()
        loss = self.model(input_ids=ids, labels=ids).loss
        loss.backward()
        if self.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        self.schedule.step()
        return loss.item()


def check_ten_steps(sizes, wrap=False):
    reference = llama()
    model = copy.deepcopy(reference)
    mesh = plait.make_mesh(**sizes)
    model = plait.SpmdFullyShardedDataParallel(model, mesh) if wrap else plait.parallelize(model, mesh)
    expected, actual = Training(reference), Training(model)
    for step, ids in enumerate(torch.randint(128, (10, 8, 16))):
        if step == 3:
            plait.reset_metrics()
        assert actual.step(ids) == pytest.approx(expected.step(ids), rel=1e-4)
    assert plait.metrics()["compiles"] == 0
    assert plait.metrics()["gathered_ops"] == {}
    for name, weight in reference.named_parameters():
        assert relative_error(model.get_parameter(name), weight) < 1e-4, name


@pytest.mark.parametrize(
    "sizes",
    [{"fsdp": 4}, {"tp": 4}, {"fsdp": 2, "tp": 2}, {"dp_replicate": 2, "dp_shard": 2}, {"cp": 2, "tp": 2}],
    ids=str,
)
def test_ten_steps_match_the_cpu(sizes):
    check_ten_steps(sizes)


def test_ten_steps_match_the_cpu_with_the_wrapper():
    check_ten_steps({"fsdp": 4}, wrap=True)


@pytest.mark.parametrize(
    ("devices", "sizes"),
    [(1, {"fsdp": 1}), (3, {"fsdp": 3}), (3, {"tp": 3}), (12, {"dp_replicate": 2, "dp_shard": 3, "tp": 2})],
    ids=str,
)
def test_ten_steps_match_the_cpu_on_other_counts(devices, sizes):
    in_new_process(devices, check_ten_steps, sizes)


def holds_a_quarter(tensor):
    return [shard.data.numel() * 4 for shard in plait.local_shards(tensor)] == [tensor.numel()] * 4


def test_fsdp_splits_weights_gradients_and_moments():
    model = plait.SpmdFullyShardedDataParallel(llama(), plait.make_mesh(fsdp=4))
    training = Training(model, clip=False)
    for ids in torch.randint(128, (2, 8, 16)):
        plait.reset_metrics()
        training.step(ids)
        assert plait.metrics()["collectives"]["reduce_scatter"] == len(list(model.parameters()))
        assert plait.metrics()["gathered_ops"] == {}
    for weight in model.parameters():
        state = training.optimizer.state[weight]
        assert all(holds_a_quarter(t) for t in (weight, weight.grad, state["exp_avg"], state["exp_avg_sq"]))


@pytest.mark.parametrize("cut_after_forward", [False, True])
def test_gradients_are_scattered_when_the_graph_is_cut_before_the_optimizer(cut_after_forward):
    model = plait.SpmdFullyShardedDataParallel(llama(), plait.make_mesh(fsdp=4))
    ids = torch.randint(128, (8, 16)).to("plait")
    loss = model(input_ids=ids, labels=ids).loss
    if cut_after_forward:
        plait.sync()
    loss.backward()
    plait.sync()
    assert all(plait.sharding_of(weight.grad) == plait.sharding_of(weight) for weight in model.parameters())
    collectives = plait.metrics()["collectives"]
    assert collectives["reduce_scatter"] == len(list(model.parameters()))
    assert set(collectives) == {"all_gather", "reduce_scatter", "all_reduce"}


def check_tensor_parallel_collectives(layers):
    training = Training(plait.parallelize(llama(layers), plait.make_mesh(tp=2), PROJECTIONS), clip=False)
    for ids in torch.randint(128, (2, 4, 16)):
        plait.reset_metrics()
        training.step(ids)
        assert plait.metrics()["collectives"] == {"all_reduce": 4 * layers}
        assert plait.metrics()["gathered_ops"] == {}


@pytest.mark.parametrize("layers", [1, 3])
def test_tensor_parallelism_needs_four_all_reduces_a_layer(layers):
    in_new_process(2, check_tensor_parallel_collectives, layers)


def test_a_loop_that_never_syncs_is_cut_between_its_steps():
    model = plait.parallelize(llama(1), plait.make_mesh(fsdp=4))
    optimizer = torch.optim.AdamW(model.parameters())
    batches = torch.randint(128, (8, 4, 16)).to("plait")
    for step, ids in enumerate(batches):
        if step == 4:
            plait.reset_metrics()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert plait.metrics()["compiles"] == 0
    assert plait.metrics()["collectives"]["reduce_scatter"] == 4 * len(list(model.parameters()))


def test_thousands_of_parameters_compile_nothing_after_the_first_steps():
    model = plait.parallelize(torch.nn.ParameterList(torch.ones(4) for _ in range(5000)), plait.make_mesh(fsdp=4))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(4):
        if step == 2:
            plait.reset_metrics()
        torch.stack(list(model)).sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        assert norm.item() == pytest.approx(20_000**0.5)
    assert plait.metrics()["compiles"] == 0
