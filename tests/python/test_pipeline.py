"""Pipeline stages, sequence-parallel norms and split experts."""

import copy

import pytest
import torch
from torch import nn

import plait
from job import run_job
from plait.parallel.layers import stage_numbers
from support import activation_bytes, assert_same, in_new_process, llama, put, relative_error
from test_models import MODELS, build, check_model


def holders(tensor):
    return [shard.device for shard in plait.local_shards(tensor)]


def check_training(sizes, checkpointing=False):
    reference = llama(4, tie_word_embeddings=True)
    model = plait.parallelize(copy.deepcopy(reference), plait.make_mesh(**sizes), sequence_parallel=True)
    if checkpointing:
        model.activation_checkpointing_enable()
    batches, losses = torch.randint(128, (4, 3, 4, 8)), []
    for side in reference, model:
        optimizer = torch.optim.AdamW(side.parameters())
        for step, batch in enumerate(batches.to(side.device)):
            if step == 3:
                plait.reset_metrics()
            parts = []
            for ids in batch:
                parts.append(side(input_ids=ids, labels=ids).loss)
                parts[-1].backward()
            norm = nn.utils.clip_grad_norm_(side.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            losses += [part.item() for part in (*parts, norm)]
    assert losses[16:] == pytest.approx(losses[:16], rel=1e-4)
    assert plait.metrics()["compiles"] == 0
    for name, weight in reference.named_parameters():
        assert relative_error(model.get_parameter(name), weight) < 1e-4, name
    return model, optimizer


@pytest.mark.parametrize(
    "sizes", [{"pp": 4}, {"pp": 2, "fsdp": 2}, {"tp": 2, "pp": 2}, {"pp": 2, "cp": 2}, {"cp": 2, "tp": 2}], ids=str
)
def test_training_matches_the_cpu(sizes):
    check_training(sizes, checkpointing="fsdp" in sizes)


def test_a_stage_holds_its_own_layers_and_their_state():
    model, optimizer = check_training({"pp": 2, "fsdp": 2})
    for name, weight in model.named_parameters():
        is_late = name.startswith(("model.layers.2", "model.layers.3", "model.norm"))
        assert holders(weight) == holders(optimizer.state[weight]["exp_avg"]) == ([2, 3] if is_late else [0, 1]), (
            name
        )
    assert str(plait.sharding_of(model.model.norm.weight)) == "{devices=[2]2,3}"


def test_a_model_on_meta_is_initialised_on_its_stages():
    models = []
    for sizes in {"fsdp": 4}, {"pp": 2, "fsdp": 2}:
        with torch.device("meta"):
            empty = llama(2)
        torch.manual_seed(0)
        models.append(plait.parallelize(empty, plait.make_mesh(**sizes)))
    assert [holders(layer.mlp.up_proj.weight) for layer in models[1].model.layers] == [[0, 1], [2, 3]]
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        assert_same(ours, theirs.cpu())


@pytest.mark.parametrize("compiles", ["nothing", "the model", "each layer"])
def test_only_the_hidden_state_and_its_gradient_cross_between_stages(compiles):
    model = plait.parallelize(llama(4), plait.make_mesh(pp=4))
    torch.compiler.reset()
    for module in {"nothing": [], "the model": [model], "each layer": model.model.layers}[compiles]:
        module.compile(backend="plait")
    ids = put(torch.randint(128, (2, 8)))
    for _ in range(5):
        model(input_ids=ids, labels=ids).loss.backward()
    plait.sync()
    assert plait.metrics()["collectives"] == {"collective_permute": 5 * 3 * 2}
    assert str(plait.sharding_of(model.lm_head.weight.grad)) == "{maximal device=3}"


def activations_with(microbatches):
    model = plait.parallelize(llama(4), plait.make_mesh(pp=2))
    return activation_bytes(model, torch.randint(128, (microbatches, 4, 64)))


def test_activation_memory_does_not_grow_with_the_microbatches():
    one, four, sixteen = (in_new_process(2, activations_with, count) for count in (1, 4, 16))
    assert 1.4 * one < four  # the first stage is one microbatch ahead
    assert sixteen < 1.05 * four


@pytest.mark.parametrize("name", ["gpt2", "t5", "resnet", "bert", "mixtral"])
def test_other_models(name):
    def pipelined(model, inputs, seed):
        return plait.parallelize(model, plait.make_mesh(pp=2, tp=2), sequence_parallel=True)

    class_name, settings, make_inputs = MODELS[name]
    check_model(build(class_name, settings), make_inputs(), pipelined)


class Keeping(nn.Linear):
    """It writes to its input, and keeps its result in a list where the next layer's write must show."""

    def forward(self, x, kept):
        x += self.bias
        kept.append(super().forward(x))
        return kept[-1]


class KeepingLayers(nn.ModuleList):
    def forward(self, x, kept):
        kept.append(x := x * 1)
        for layer in self:
            x = layer(x, kept)
        return sum(kept).square().sum()


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("sizes", [{"pp": 2, "fsdp": 2}, {"tp": 4}], ids=str)
def test_layers_may_write_to_their_arguments(sizes, compiles):
    reference, x = KeepingLayers([Keeping(4, 4), Keeping(4, 4)]), torch.randn(2, 4, 4)
    model = plait.parallelize(copy.deepcopy(reference), plait.make_mesh(**sizes), sequence_parallel=True)
    torch.compiler.reset()
    expected, kept = [x], [put(x)]
    reference(x, expected).backward()
    (torch.compile(model, fullgraph=True) if compiles else model)(kept[0], kept).backward()
    for ours, theirs in zip(kept, expected, strict=True):
        assert_same(ours, theirs)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad)


@pytest.mark.parametrize(
    ("sizes", "stages"), [([1, 1, 1, 1, 6, 6], [0, 0, 0, 0, 0, 1]), ([9, 1, 1], [0, 1, 2]), ([1, 1, 9], [0, 1, 2])]
)
def test_stages_are_balanced_by_size_and_each_has_a_layer(sizes, stages):
    assert stage_numbers(sizes, stages[-1] + 1) == stages


def test_gradients_by_sample_and_in_batches():
    def gradients(model, x):
        leaf = x.clone().requires_grad_()
        batched = torch.autograd.grad(model(leaf), leaf, x.expand(2, *x.shape), is_grads_batched=True)
        return torch.vmap(torch.func.grad(lambda row: model(row).sum()))(x), *batched

    reference, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), torch.randn(6, 4)
    model = plait.parallelize(copy.deepcopy(reference), plait.make_mesh(pp=2, fsdp=2))
    for ours, theirs in zip(gradients(model, put(x)), gradients(reference, x), strict=True):
        assert_same(ours, theirs)


def test_too_few_layers():
    with pytest.raises(ValueError, match="pp is 4, but the model has only 2 layers"):
        plait.parallelize(llama(2), plait.make_mesh(pp=4))


def train_save_and_restore(folder):
    model, _ = check_training({"pp": 2, "fsdp": 2})
    manager = plait.CheckpointManager(folder, 1)
    manager.save(1, {"model": model})
    other = plait.parallelize(llama(4, tie_word_embeddings=True), plait.make_mesh(fsdp=2, pp=2))
    last = plait.parallelize(llama(4, tie_word_embeddings=True), plait.make_mesh(pp=4))
    for restored in other, last:
        manager.restore(1, {"model": restored})
        for ours, theirs in zip(restored.parameters(), model.parameters(), strict=True):
            assert_same(ours, theirs.cpu())


def test_stages_in_processes_of_their_own(tmp_path):
    run_job(train_save_and_restore, 2, 2, tmp_path)


def test_sequence_parallel_norms_scatter_and_gather_in_place_of_all_reduces():
    model = plait.parallelize(llama(3, num_key_value_heads=4), plait.make_mesh(tp=4), sequence_parallel=True)
    seen = []
    model.model.layers[1].post_attention_layernorm.register_forward_hook(lambda _, args, __: seen.append(args[0]))
    ids = put(torch.randint(128, (2, 8)))
    output = model(input_ids=ids, labels=ids)
    output.loss.backward()
    plait.sync()
    assert plait.sharding_of(seen[0]).tiles == (1, 4, 1)
    assert plait.sharding_of(output.logits).tiles == (1, 1, 4)
    assert plait.metrics()["collectives"]["reduce_scatter"] == 4 * 3 + 2


@pytest.mark.parametrize("sizes", [{"ep": 4}, {"fsdp": 2, "ep": 2}, {"ep": 2, "tp": 2}], ids=str)
def test_experts_stay_where_they_are(sizes):
    def with_experts(model, inputs, seed):
        models.append(plait.parallelize(model, plait.make_mesh(**sizes)))
        return models[0]

    models = []
    class_name, settings, make_inputs = MODELS["mixtral"]
    check_model(
        build(class_name, settings | {"num_local_experts": 6, "intermediate_size": 1024}),
        make_inputs(),
        with_experts,
    )
    weights = models[0].model.layers[0].mlp.experts.down_proj
    assert plait.sharding_of(weights).tiles[0] == plait.sharding_of(weights.grad).tiles[0] == sizes["ep"]
    if len(sizes) == 1:
        plait.reset_metrics()
        models[0](input_ids=put(torch.tensor([[3, 4]]))).logits.sum().backward()
        plait.sync()
        assert plait.metrics()["bytes_received"] < weights.nbytes / 2


def test_an_expert_axis_needs_experts():
    with pytest.raises(ValueError, match="no experts"):
        plait.parallelize(llama(1), plait.make_mesh(ep=4))
