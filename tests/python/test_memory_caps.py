"""Training under `use_spmd(memory_cap=...)`. The oracle is the same training with no cap.

Each case has a process of its own, since the peak counts every live tensor."""

import copy
import functools
import gc
import re
from dataclasses import dataclass

import pytest
import torch
import transformers
from torch import nn

import plait
import test_own_rows
from job import run_job
from plait.parallel import own_rows
from support import in_new_process, llama, relative_error

NO_CAP = 2**50
REFUSAL = "^plait: this step does not fit"
# With the default eps, Adam turns the rounding in a gradient that should be zero into a whole step.
ADAMW = functools.partial(torch.optim.AdamW, lr=1e-3, eps=1e-3)


def set_cap(cap):
    """Also starts a new measurement of the peak."""
    plait.sync(wait=True)
    plait.use_spmd(memory_cap=int(cap))
    plait.reset_metrics()


def peak():
    plait.sync(wait=True)
    return plait.metrics()["peak_bytes"]


def assert_within(most, cap):
    assert most <= cap, f"a peak of {most} bytes under a cap of {int(cap)}"


def state_of(model, optimizer):
    """Copies on the host, by kind and then by name."""
    kinds = {"weights": dict(model.named_parameters()), "buffers": dict(model.named_buffers())}
    states = optimizer.state_dict()["state"]
    for number, state in states.items():
        for kind, value in state.items():
            kinds.setdefault(kind, {})[number] = value
    return {kind: {name: t.detach().to("cpu", copy=True) for name, t in kinds[kind].items()} for kind in kinds}


def assert_same_state(actual, expected, tolerance=1e-5):
    """Each kind is one vector, since a gradient that should be zero is all rounding. Counts must be equal."""
    assert {kind: set(tensors) for kind, tensors in actual.items()} == {
        kind: set(tensors) for kind, tensors in expected.items()
    }
    for kind, tensors in expected.items():
        errors, size = {}, 0.0
        for name, tensor in tensors.items():
            if tensor.is_floating_point():
                errors[name] = float((actual[kind][name].double() - tensor.double()).square().sum())
                size += float(tensor.double().square().sum())
            else:
                assert torch.equal(actual[kind][name], tensor), name
        error, size = sum(errors.values()) ** 0.5, size**0.5
        assert error <= tolerance * size, (
            f"{kind}: off by {error:g} of {size:g}, most in {max(errors, key=errors.get)}"
        )


def step(model, optimizer, inputs):
    loss = model(**{name: tensor.to("plait") for name, tensor in inputs.items()}).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


@dataclass
class Outcome:
    losses: list[float]
    state: dict
    peak: int

    def assert_same(self, expected):
        assert self.losses == pytest.approx(expected.losses, rel=1e-5), (self.losses, expected.losses)
        assert_same_state(self.state, expected.state)


def start(reference, axes):
    set_cap(NO_CAP)
    gc.collect()
    model = plait.parallelize(copy.deepcopy(reference), plait.make_mesh(**axes))
    torch.manual_seed(1)
    return model, ADAMW(model.parameters())


def train(reference, inputs, axes, cap, steps=3):
    model, optimizer = start(reference, axes)
    set_cap(cap)
    losses = [step(model, optimizer, inputs).item() for _ in range(steps)]
    most = peak()
    set_cap(NO_CAP)
    return Outcome(losses, state_of(model, optimizer), most)


def check_cap(reference, inputs, axes, share):
    uncapped = train(reference, inputs, axes, NO_CAP)
    cap = int(share * uncapped.peak)
    capped = train(reference, inputs, axes, cap)
    capped.assert_same(uncapped)
    assert_within(capped.peak, cap)
    return capped


def text(rows=16, length=128):
    ids = torch.randint(128, (rows, length))
    return {"input_ids": ids, "labels": ids}


def images():
    return {"pixel_values": torch.randn(16, 3, 96, 96), "labels": torch.randint(5, (16,))}


SIZES = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 4, "use_cache": False}
LAYERS = SIZES | {"num_attention_heads": 2, "intermediate_size": 96}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [4, 2], "num_labels": 5}
MODELS = {
    "llama": ("LlamaForCausalLM", LAYERS, text),
    "gpt2": ("GPT2LMHeadModel", LAYERS | {"n_positions": 128, "bos_token_id": 0, "eos_token_id": 0}, text),
    "bert": ("BertForMaskedLM", LAYERS | {"max_position_embeddings": 128}, text),
    "mixtral": ("MixtralForCausalLM", LAYERS | {"num_key_value_heads": 1, "num_local_experts": 4}, text),
    "resnet": ("ResNetForImageClassification", RESNET, images),
    "mamba": ("MambaForCausalLM", SIZES, functools.partial(text, 32, 16)),
}


def build(name):
    class_name, settings, make_inputs = MODELS[name]
    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**settings)).train(), make_inputs()


def check_architecture(name):
    check_cap(*build(name), {"fsdp": 2}, 0.35)


@pytest.mark.parametrize("name", MODELS)
def test_an_unmodified_model_trains_in_35_percent_of_its_memory(name):
    in_new_process(2, check_architecture, name)


def check_mesh(axes, checkpointing):
    model = llama(4, hidden_size=32, intermediate_size=96)
    if checkpointing:
        model.activation_checkpointing_enable()
    check_cap(model, text(15, 97), axes, 0.7 if checkpointing else 0.6 if "pp" in axes else 0.5)


@pytest.mark.parametrize("axes", [{"fsdp": 2, "tp": 2}, {"dp": 2, "cp": 2}, {"pp": 2, "fsdp": 2}], ids=str)
def test_a_cap_holds_on_other_meshes_and_uneven_shards(axes):
    in_new_process(4, check_mesh, axes, False)


def test_a_cap_goes_below_the_users_own_checkpointing():
    in_new_process(2, check_mesh, {"fsdp": 2}, True)


def check_dropout():
    """The output is the masks times scale ** 13, so at a scale of one its gradient is 13 times itself."""

    def run(cap):
        set_cap(NO_CAP)
        scale = nn.Parameter(torch.ones(1, 64, device="plait"))
        set_cap(cap)
        torch.manual_seed(1)
        x = scale.expand(4096, 64)
        for _ in range(12):
            x = nn.functional.dropout(x, 0.1) @ torch.eye(64, device="plait") * scale
        columns = x.sum(0, keepdim=True)
        columns.sum().backward()
        del x
        most = peak()
        return columns.detach().cpu(), scale.grad.cpu(), torch.rand(4, device="plait").cpu(), most

    *expected, uncapped = run(NO_CAP)
    columns, gradient, next_draws, capped = run(0.4 * uncapped)
    assert_within(capped, 0.4 * uncapped)
    assert columns.mean() == pytest.approx(4096, rel=0.05) and columns.std() > 10
    assert relative_error(columns, expected[0]) < 1e-5
    assert relative_error(gradient, 13 * columns) < 1e-5
    assert torch.equal(next_draws, expected[2])


def test_backward_sees_the_dropout_masks_of_forward():
    in_new_process(1, check_dropout)


def check_batch_norm():
    reference, inputs = build("resnet")
    uncapped = train(reference, inputs, {"fsdp": 2}, NO_CAP, steps=1)
    capped = train(reference, inputs, {"fsdp": 2}, 0.5 * uncapped.peak, steps=1)
    assert_within(capped.peak, 0.5 * uncapped.peak)
    assert capped.losses == pytest.approx([reference(**inputs).loss.item()], rel=1e-5)
    torch.testing.assert_close(capped.state["buffers"], dict(reference.named_buffers()))


def test_batch_norm_takes_the_whole_batchs_statistics_once():
    in_new_process(2, check_batch_norm)


def check_failed_step(bad):
    reference, inputs = build("llama")
    uncapped = train(reference, inputs, {"fsdp": 2}, NO_CAP)
    model, optimizer = start(reference, {"fsdp": 2})
    set_cap(cap := 0.35 * uncapped.peak)
    losses = [step(model, optimizer, inputs).item() for _ in range(2)]
    before = state_of(model, optimizer)

    wrong = inputs[bad].float()  # so that only the device can find it, and in the last tile
    wrong[-1, -1] = 128
    with pytest.raises(IndexError, match="out of"):
        step(model, optimizer, inputs | {bad: wrong.to("plait").long()})
        plait.sync(wait=True)
    optimizer.zero_grad()
    assert_same_state(state_of(model, optimizer), before, tolerance=0)

    plait.reset_metrics()
    losses.append(step(model, optimizer, inputs).item())
    assert_within(peak(), cap)
    Outcome(losses, state_of(model, optimizer), 0).assert_same(uncapped)


@pytest.mark.parametrize("bad", ["input_ids", "labels"])
def test_a_step_that_fails_under_a_cap_is_undone(bad):
    in_new_process(2, check_failed_step, bad)


def check_refusal(good_steps):
    reference, inputs = build("llama")
    uncapped = train(reference, inputs, {"fsdp": 2}, NO_CAP)
    model, optimizer = start(reference, {"fsdp": 2})
    losses = [step(model, optimizer, inputs).item() for _ in range(good_steps)]
    before = state_of(model, optimizer)

    set_cap(NO_CAP)
    set_cap(cap := peak() + 1000)
    report = plait.explain(step, model, optimizer, inputs)
    with pytest.raises(torch.OutOfMemoryError, match=REFUSAL) as refusal:
        step(model, optimizer, inputs)
        plait.sync(wait=True)
    assert_within(plait.metrics()["peak_bytes"], cap)
    assert re.search(r"\d [KkMG]i?B", str(refusal.value)), refusal.value
    assert re.search(r"\.py:\d+", str(refusal.value)), refusal.value
    assert "does not fit" in report.refusal

    optimizer.zero_grad()
    plait.use_spmd(memory_cap=NO_CAP)
    assert_same_state(state_of(model, optimizer), before, tolerance=0)
    losses += [step(model, optimizer, inputs).item() for _ in range(3 - good_steps)]
    Outcome(losses, state_of(model, optimizer), 0).assert_same(uncapped)


@pytest.mark.parametrize("good_steps", [0, 2])
def test_what_cannot_fit_is_refused_with_sizes_and_lines_and_changes_nothing(good_steps):
    in_new_process(2, check_refusal, good_steps)


def check_changing_caps():
    reference, inputs = build("llama")
    uncapped = train(reference, inputs, {"fsdp": 2}, NO_CAP, steps=6)
    model, optimizer = start(reference, {"fsdp": 2})
    losses = []
    for share in 2, 0.6, 0.35:
        set_cap(cap := share * uncapped.peak)
        losses += [step(model, optimizer, inputs).item() for _ in range(2)]
        assert_within(peak(), cap)
        report = plait.explain(step, model, optimizer, inputs)
        assert not report.refusal and report.host_bytes == 0
        if share < 1:
            assert_within(report.peak_bytes, cap)
            assert report.savings and {saving.kind for saving in report.savings} <= {"recomputed", "tiled"}
            assert all(saving.bytes > 0 and saving.seconds >= 0 and saving.line for saving in report.savings)
    Outcome(losses, state_of(model, optimizer), 0).assert_same(uncapped)
    plait.reset_metrics()
    step(model, optimizer, inputs).item()
    assert (plait.metrics()["compiles"], plait.metrics()["executions"]) == (0, 1)


def test_the_cap_can_change_between_steps_and_explain_lists_what_it_costs():
    in_new_process(2, check_changing_caps)


def train_on_own_rows():
    """One process needs much of its memory saved, the other little, and then they change places."""
    rank = test_own_rows.separate()
    reference = llama(4, hidden_size=32, intermediate_size=96)
    shapes = [[(16, 128), (5, 75)], [(3, 40), (15, 120)], [(16, 99), (13, 128)]]
    batches = [[text(*shape) for shape in everyones][rank] for everyones in shapes]
    padded = batches[rank]  # so that the processes record other ops too
    padded["attention_mask"] = torch.ones_like(padded["input_ids"])
    padded["attention_mask"][0, -7:] = 0

    def run(cap):
        gc.collect()
        model = copy.deepcopy(reference)
        own_rows.share_the_work(model)
        optimizer = ADAMW(model.parameters())
        set_cap(cap)
        losses = [step(model, optimizer, inputs).item() for inputs in batches]
        most = peak()
        set_cap(NO_CAP)
        return Outcome(losses, state_of(model, optimizer), most)

    uncapped = run(NO_CAP)
    least = torch.tensor(uncapped.peak)
    torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN)
    capped = run(cap := 0.4 * least.item())
    capped.assert_same(uncapped)
    assert_within(capped.peak, cap)


def test_processes_with_rows_of_their_own_each_keep_to_the_cap():
    run_job(train_on_own_rows, 2, 1)


def refuse_one_processs_rows():
    rank = test_own_rows.separate()
    model = llama(2, hidden_size=32, intermediate_size=96)
    own_rows.share_the_work(model)
    optimizer = ADAMW(model.parameters())
    step(model, optimizer, text(1, 8)).item()
    before = state_of(model, optimizer)
    set_cap(2**20)
    with pytest.raises(torch.OutOfMemoryError, match="does not fit"):
        step(model, optimizer, text(1, 8) if rank == 0 else text(2, 4096))
        plait.sync(wait=True)
    optimizer.zero_grad()
    assert_same_state(state_of(model, optimizer), before, tolerance=0)
    assert step(model, optimizer, text(1, 8 + rank)).isfinite().item()


def test_a_step_that_one_process_cannot_fit_is_refused_in_all():
    run_job(refuse_one_processs_rows, 2, 1)
