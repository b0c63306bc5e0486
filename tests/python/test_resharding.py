"""A model that is parallelized again, or changed afterwards, is sharded as a fresh one would be."""

import copy
import pickle

import pytest
import torch
from torch import nn

import plait
from job import run_job
from plait import SpmdFullyShardedDataParallel as FSDP
from support import assert_same, llama, put


def shards(t):
    return [(shard.device, shard.indices) for shard in plait.local_shards(t)]


def layout(model):
    return {name: shards(t) for name, t in model.state_dict().items()}


def hook_counts(model):
    return [(len(m._forward_pre_hooks), len(m._forward_hooks)) for m in model.modules()]


def block():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(4), nn.Linear(16, 8))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([block(), block()])
        self.head = nn.Linear(8, 12)
        self.double()

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x)


X = torch.linspace(-9, 9, 128).double().reshape(4, 4, 8).sin()


def parallelize(model, sizes, **options):
    return plait.parallelize(model, plait.make_mesh(**sizes), sequence_parallel=True, **options)


def train(model, optimizer):
    """Gives the collectives of the step."""
    plait.sync(wait=True)
    plait.reset_metrics()
    model(X.to(model.head.weight.device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    plait.sync()
    return plait.metrics()["collectives"]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


MESHES = [
    {"fsdp": 4},
    {"fsdp": 2, "tp": 2},
    {"pp": 2, "cp": 2},
    {"tp": 4},
    {"pp": 2, "tp": 2},
    {"dp": 4},
    {"dp": 4},
]


def test_each_mesh_in_turn_trains_as_a_fresh_model_does():
    reference = Net()
    model = copy.deepcopy(reference)
    optimizer, reference_optimizer = sgd(model), sgd(reference)
    for sizes in [*MESHES, MESHES[0]]:
        fresh = parallelize(Net(), sizes)
        fresh_optimizer = sgd(fresh)
        parallelize(model, sizes)
        assert hook_counts(model) == hook_counts(fresh)
        for _ in range(2):
            train(reference, reference_optimizer)
            counts = train(model, optimizer), train(fresh, fresh_optimizer)
        assert (counts[0], layout(model)) == (counts[1], layout(fresh)), sizes
        for ours, theirs in zip(model.parameters(), fresh.parameters(), strict=True):
            moments = optimizer.state[ours]["momentum_buffer"], fresh_optimizer.state[theirs]["momentum_buffer"]
            assert shards(moments[0]) == shards(moments[1]), sizes
    for name, t in reference.state_dict().items():
        assert_same(model.state_dict()[name], t)


@pytest.mark.parametrize("between", [lambda m: m, copy.deepcopy, lambda m: m.float()], ids=["same", "copy", "cast"])
def test_the_users_annotations_stay(between):
    first, model = plait.make_mesh(fsdp=4), Net().to("plait")
    plait.mark_sharding(model.head.weight, first, (None, "fsdp"))
    plait.parallelize(model, first)
    plait.mark_sharding(model.layers[0][0].weight.data, first, (None, "fsdp"))
    model = between(model)
    plait.mark_sharding(model.layers[1][0].weight, first, ("fsdp", None))  # as parallelize had it
    marked = {name: layout(model)[name] for name in ("head.weight", "layers.0.0.weight", "layers.1.0.weight")}
    assert layout(parallelize(model, MESHES[1])) == layout(parallelize(Net(), MESHES[1])) | marked


def reshard_between_steps(compiles=False):
    reference = Net()
    model = copy.deepcopy(reference)
    optimizer, reference_optimizer = sgd(model), sgd(reference)
    called = torch.compile(model) if compiles else model
    for sizes in MESHES[4], MESHES[1], MESHES[3]:
        parallelize(model, sizes)
        train(called, optimizer)
        train(reference, reference_optimizer)
    fresh = parallelize(Net(), MESHES[3])
    train(fresh, sgd(fresh))
    assert layout(model) == layout(fresh)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(ours, theirs)


def test_a_compiled_model_takes_another_mesh():
    reshard_between_steps(compiles=True)


def test_several_processes_take_another_mesh():
    run_job(reshard_between_steps, 2, 2)


def test_gradients_and_the_users_hooks_survive():
    reference, calls = Net(), []
    model = parallelize(copy.deepcopy(reference), MESHES[2])
    model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    for sizes in MESHES[:2]:
        reference(X).square().sum().backward()
        model(put(X)).square().sum().backward()
        parallelize(model, sizes)
    assert_same(model.head.weight.grad, reference.head.weight.grad)
    assert (shards(model.head.weight.grad), calls) == (shards(model.head.weight), [1, 1])


def test_parallelize_takes_over_from_a_wrapper_and_a_wrapper_from_another():
    model, hybrid = Net(), plait.make_mesh(dp=2, fsdp=2)
    FSDP(model, plait.make_mesh(fsdp=4))
    wrapper = FSDP(model, hybrid)
    assert layout(wrapper) == layout(FSDP(Net(), hybrid))
    assert layout(parallelize(wrapper, {"tp": 4})) == layout(parallelize(Net(), {"tp": 4}))
    wrapper(x := put(X))
    assert plait.sharding_of(x) is None


def test_a_call_on_a_part_stays_only_on_the_same_mesh():
    model = Net()
    parallelize(model.head, MESHES[1], plan={"weight": (None, "tp")})
    assert plait.sharding_of(parallelize(model, MESHES[1]).head.weight).tiles == (2, 2)
    fresh = parallelize(Net(), MESHES[0])
    assert (layout(parallelize(model, MESHES[0])), hook_counts(model)) == (layout(fresh), hook_counts(fresh))


def test_a_model_on_a_view_of_a_mesh_can_be_pickled():
    reference = Net()
    model = plait.parallelize(copy.deepcopy(reference), plait.make_mesh(dp=2, tp=2)["tp"])
    torch.testing.assert_close(pickle.loads(pickle.dumps(model.cpu()))(X), reference(X))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("sizes", MESHES[:3], ids=str)
def test_resized_embeddings_are_split_as_the_old_were(tied, sizes):
    model = parallelize(llama(tie_word_embeddings=tied), sizes)
    old = model.lm_head.weight.detach().cpu()
    model.resize_token_embeddings(134, mean_resizing=tied)
    assert layout(model) == layout(parallelize(llama(tie_word_embeddings=tied, vocab_size=134), sizes))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert_same(model.lm_head.weight[:128], old)
    reference, ids = llama(tie_word_embeddings=tied, vocab_size=134), torch.randint(120, 134, (4, 8))
    reference.load_state_dict(model.state_dict())
    assert_same(model(put(ids), labels=put(ids)).loss, reference(ids, labels=ids).loss)


def test_resized_embeddings_keep_the_users_spec():
    mesh = plait.make_mesh(fsdp=4)
    model = FSDP(llama(1), mesh)
    for table in model.lm_head, model.model.embed_tokens:
        plait.mark_sharding(table.weight, mesh, (None, "fsdp"))
    model.resize_token_embeddings(132, mean_resizing=False)
    assert {plait.sharding_of(t.weight).tiles for t in (model.lm_head, model.model.embed_tokens)} == {(1, 4)}


def widen_the_head(model, device):
    model.head.weight.data = torch.ones(20, 8).double().to(device)
    model.head.bias = nn.Parameter(torch.ones(20).double().to(device))


CHANGES = {
    "a new head": lambda m, device: setattr(m, "head", nn.Linear(8, 20).double().to(device)),
    "moved afterwards": lambda m, device: (setattr(m, "head", nn.Linear(8, 20).double()), m.to(device)),
    "new data": widen_the_head,
    "a new layer": lambda m, device: m.layers.append(block().double().to(device)),
    "an inserted layer": lambda m, device: m.layers.insert(0, block().double().to(device)),
    "a replaced layer": lambda m, device: m.layers.__setitem__(1, block().double().to(device)),
    "a new tie": lambda m, device: setattr(m.layers[1][0], "weight", m.layers[0][0].weight),
    "by way of the CPU": lambda m, device: m.cpu().to(device),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("sizes", MESHES[1:3], ids=str)
def test_a_changed_model_is_split_as_a_fresh_one(change, sizes):
    reference = Net()
    model = parallelize(copy.deepcopy(reference), sizes)
    for each, device in (reference, "cpu"), (model, "plait"):
        torch.manual_seed(1)
        CHANGES[change](each, device)
    fresh = parallelize(copy.deepcopy(reference), sizes)
    counts = [train(each, sgd(each)) for each in (model, fresh, reference)]
    assert (counts[0], layout(model), hook_counts(model)) == (counts[1], layout(fresh), hook_counts(fresh))
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(ours, theirs)


def test_a_copied_or_reparametrised_weight_is_not_taken_for_one_that_the_user_marked():
    def change(model):
        model.head.weight = nn.Parameter(model.head.weight.detach().clone())
        nn.utils.parametrize.register_parametrization(model.layers[0][0], "weight", nn.Identity())
        nn.utils.spectral_norm(model.layers[1][2])
        return model

    model = parallelize(change(parallelize(Net(), MESHES[1])), MESHES[0])
    assert layout(model) == layout(parallelize(change(Net()), MESHES[0]))


def test_a_lazy_module_is_split_once_it_has_its_shape():
    model = parallelize(nn.Sequential(nn.LazyLinear(8)), {"fsdp": 4})
    for _ in range(2):
        model(put(X.float()))
    assert plait.sharding_of(model[0].weight).tiles == (4, 1)


def test_adapters_are_split_though_the_models_hooks_never_run():
    peft = pytest.importorskip("peft")
    model = parallelize(llama(1), {"fsdp": 4})
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    assert {max(plait.sharding_of(p).tiles) for p in adapted.parameters()} == {4}


def test_an_annotation_that_the_user_cleared_does_not_come_back():
    model = parallelize(Net(), {"fsdp": 4})
    plait.clear_sharding(model.head.weight)
    model(put(X))
    assert plait.sharding_of(model.head.weight) is None
