"""use_spmd(auto=True). It lasts as long as the process, so each test has its own."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import plait
from job import run_job
from random_programs import run_programs
from support import in_new_process, llama, put, relative_error
from test_llama import Training
from test_models import MODELS, build, check_model


def start(memory_cap=None, **sizes):
    plait.use_spmd(auto=True, memory_cap=memory_cap)
    plait.set_global_mesh(plait.make_mesh(**sizes) if sizes else None)


def check_models():
    start(x=2, y=2)
    for name in "llama", "gpt2", "vit":
        class_name, settings, make_inputs = MODELS[name]
        plait.reset_metrics()
        wide = {"n_embd": 256} if name == "gpt2" else {"hidden_size": 256, "intermediate_size": 512}
        check_model(build(class_name, settings | wide), make_inputs(), lambda model, *_: model.to("plait"))
        assert plait.metrics()["collectives"]


def test_models_give_the_cpus_numbers():
    in_new_process(4, check_models)


def train(reference, model, shape):
    expected, actual = Training(reference), Training(model)
    for step, ids in enumerate(torch.randint(128, (6, *shape))):
        compiles = plait.metrics()["compiles"]
        assert actual.step(ids) == pytest.approx(expected.step(ids), rel=1e-4)
        assert step < 3 or plait.metrics()["compiles"] == compiles
    for name, weight in reference.named_parameters():
        assert relative_error(model.get_parameter(name), weight) < 1e-4, name


def tiles(model, name):
    return plait.sharding_of(model.get_parameter(f"model.layers.1.{name}.weight")).tiles


def wide_llama():
    return llama(3, hidden_size=256, intermediate_size=768, num_key_value_heads=4)


def choose_for(shape, memory_cap=None):
    start(memory_cap)
    reference = wide_llama()
    model = copy.deepcopy(reference).to("plait")
    train(reference, model, shape)
    logits = model(input_ids=put(torch.randint(128, shape))).logits
    plait.sync()
    weights = [tiles(model, name) for name in ("mlp.up_proj", "mlp.down_proj", "self_attn.o_proj")]
    return weights, plait.sharding_of(logits).tiles, plait.metrics()["peak_bytes"]


def test_a_small_batch_splits_the_weights_and_a_large_one_the_rows():
    weights, logits, _ = in_new_process(4, choose_for, (1, 8))
    assert (weights, logits[0]) == ([(4, 1), (1, 4), (1, 4)], 1)
    assert in_new_process(4, choose_for, (16, 64))[1] == (4, 1, 1)


def test_it_keeps_under_the_cap_or_says_by_how_much_it_cannot():
    state = 4 * sum(p.nbytes for p in wide_llama().parameters())
    assert in_new_process(4, choose_for, (4, 16), state // 3)[2] < state // 3
    with pytest.raises(torch.OutOfMemoryError, match=r"needs \d+\.\d MiB on a device, which is \d\.\d MiB over"):
        in_new_process(4, choose_for, (4, 16), state // 8)


def keep_annotations():
    start(x=2, y=2)
    reference = wide_llama()
    model = copy.deepcopy(reference).to("plait")
    plait.mark_sharding(model.model.layers[1].mlp.up_proj.weight, plait.get_global_mesh(), (None, "y"))
    train(reference, model, (4, 8))
    assert tiles(model, "mlp.up_proj") == (1, 2)


def test_annotations_hold():
    in_new_process(4, keep_annotations)


def train_what_was_made_on_the_device():
    start()
    with torch.device("plait"):
        model = wide_llama()
    model.model.embed_tokens.requires_grad_(False)
    reference = copy.deepcopy(model).cpu()
    plait.sync()
    train(reference, model, (1, 8))
    assert tiles(model, "mlp.up_proj") == (plait.global_runtime_device_count(), 1)


def test_weights_that_were_computed_before_training_are_chosen_for_too():
    in_new_process(4, train_what_was_made_on_the_device)


def with_and_without_annotations():
    assert choose_for((16, 64))[1] == (4, 1, 1)
    bias = nn.Linear(4, 4).to("plait").bias
    loss = (put(torch.ones(8, 4)) + bias).sum()
    plait.sync()
    if plait.process_index() == 0:
        assert (loss / 8 - bias.sum()).item() == pytest.approx(4)
    keep_annotations()


def test_several_processes_choose_alike():
    run_job(with_and_without_annotations, 2, 2)


class Layers(nn.Module):
    """Its weights, gradients and moments take 4.2 MB."""

    def __init__(self, reentrant=False):
        super().__init__()
        self.layers = nn.Sequential(nn.RMSNorm(256), *(nn.Linear(256, 256) for _ in range(4))).to("plait")
        self.optimizer, self.reentrant = torch.optim.AdamW(self.parameters()), reentrant

    def step(self, rows=16):
        self.optimizer.zero_grad()
        x = self.layers[0](put(torch.randn(rows, 256)))
        x = checkpoint(self.layers[1:], x, use_reentrant=True) if self.reentrant else self.layers[1:](x)
        x.square().mean().backward()
        self.optimizer.step()

    def peak(self):
        for _ in range(2):
            self.step()
            plait.sync()
        return plait.metrics()["peak_bytes"]


def keep_under_the_cap(folder):
    start(cap := 2_000_000)
    run, manager = Layers(), plait.CheckpointManager(folder, 1)
    for _ in range(2):  # as the first step, and as a later one
        with pytest.raises(torch.OutOfMemoryError, match="over the cap"):
            run.step(rows=8192)
            plait.sync()
        assert run.peak() < cap
    manager.save(1, {"model": run, "optimizer": run.optimizer})

    run = Layers()
    plait.prime_optimizer(run.optimizer)
    manager.restore(1, {"model": run, "optimizer": run.optimizer})
    run.peak()
    plait.reset_metrics()
    assert run.peak() < cap

    run = Layers(reentrant=True)
    run.peak()
    report = plait.explain(run.step)
    plait.reset_metrics()
    run.step()
    plait.sync()
    assert (plait.metrics()["executions"], plait.metrics()["collectives"]) == (1, report.counts)


def test_the_cap_holds_in_every_step_and_after_a_restore(tmp_path):
    in_new_process(4, keep_under_the_cap, tmp_path)


@pytest.mark.parametrize(
    ("cap", "error"), [(0, ValueError), (2**63, ValueError), (1e9, TypeError), ("1GB", TypeError)]
)
def test_a_cap_is_a_positive_integer(cap, error):
    with pytest.raises(error, match="use_spmd: memory_cap"):
        plait.use_spmd(memory_cap=cap)


def lower_the_cap_later():
    start()
    plait.use_spmd(memory_cap=2_000_000)
    return Layers().peak()


def test_a_cap_that_is_set_later_bounds_the_choice_too():
    assert in_new_process(4, lower_the_cap_later) < 2_000_000


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.convolution = nn.Embedding(10, 8), nn.Conv2d(3, 8, 3)

    def forward(self, labels, images):
        return self.table(labels)[:, :, None, None] + self.convolution(images)


def train_on_data_of_two_ranks():
    start()
    reference, batch = Conditioned(), (torch.randint(10, (8,)), torch.randn(8, 3, 6, 6))
    model = copy.deepcopy(reference).to("plait")
    for side, inputs in (reference, batch), (model, [put(t) for t in batch]):
        for _ in range(3):
            side(*inputs).square().mean().backward()
            torch.optim.SGD(side.parameters(), 0.1).step()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert relative_error(ours, theirs) < 1e-5


def test_data_of_different_ranks_meets_the_weights():
    in_new_process(4, train_on_data_of_two_ranks)


def keep_clones_on_rank_0():
    """Near the cap, what fits depends on whether the old weights are kept."""
    reference = wide_llama()
    state = 4 * sum(p.nbytes for p in reference.parameters())
    for cap in 5 * state // 8, 7 * state // 8, 9 * state // 8, 3 * state // 2:
        start(cap)
        sides = copy.deepcopy(reference), copy.deepcopy(reference).to("plait")
        expected, actual = map(Training, sides)
        for ids in torch.randint(128, (2, 8, 32)):
            kept = [p.detach().clone() for p in sides[1].parameters() if plait.process_index() == 0]
            assert actual.step(ids) == pytest.approx(expected.step(ids), rel=1e-4)
            del kept


def test_what_one_process_keeps_does_not_change_its_choice():
    run_job(keep_clones_on_rank_0, 2, 2)


def check_every_model():
    start(x=2, y=2)
    for class_name, settings, make_inputs in MODELS.values():
        check_model(build(class_name, settings), make_inputs(), lambda model, *_: model.to("plait"))


def test_every_model_in_one_process_and_in_two():
    in_new_process(4, check_every_model)
    run_job(check_every_model, 2, 2)


def test_random_programs_in_one_process_and_in_two():
    assert in_new_process(6, run_programs, 0, 80, "auto") == 80
    run_job(run_programs, 2, 2, 100, 60, "auto")
