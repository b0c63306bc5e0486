import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import wrap

import plait
from plait import SpmdFullyShardedDataParallel as FSDP
from support import assert_same, in_new_process, llama, put, shard_shapes


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(4, 12), nn.BatchNorm1d(12), nn.Linear(12, 4)

    def forward(self, x):
        return x + self.down(self.norm(self.up(x)))


def two_blocks():
    return nn.Sequential(Block(), Block())


@pytest.fixture
def mesh():
    return plait.make_mesh(fsdp=4)


def test_parameters_are_split_on_their_largest_dimension_unless_annotated(mesh):
    block = Block().to("plait")
    plait.mark_sharding(block.up.bias, mesh, (None,))
    model = FSDP(block, mesh)
    assert [shard_shapes(p)[0] for p in (model.up.weight, model.down.weight, model.up.bias)] == [
        [3, 4],
        [4, 3],
        [12],
    ]


@pytest.mark.parametrize("pack", [lambda y: y, lambda y: (y, None, y.sum()), lambda y: {"y": [y]}])
def test_inputs_and_outputs_are_split_over_the_data_axes(pack):
    plait.set_global_mesh(plait.make_mesh(data=2, fsdp=2))
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(lambda module, args, output: outputs.append(output) or pack(output))
    x, outputs = put(torch.randn(8, 4)), []
    FSDP(layer, extra_data_axis="data")(x)
    assert str(plait.sharding_of(x)) == str(plait.sharding_of(outputs[0])) == "{devices=[4,1]0,1,2,3}"
    assert plait.sharding_of(layer.weight).tiles == (2, 1)


def test_shard_output_takes_over(mesh):
    model = FSDP(nn.Linear(4, 8), mesh, shard_output=lambda y, mesh: plait.mark_sharding(y, mesh, (None, "fsdp")))
    assert shard_shapes(model(put(torch.randn(8, 4)))) == [[8, 2]] * 4


def test_logits_stay_split_over_the_vocabulary_too():
    mesh = plait.make_mesh(fsdp=2, tp=2)
    model = llama(1).to("plait")
    plait.mark_sharding(model.lm_head.weight, mesh, ("tp", "fsdp"))
    assert shard_shapes(FSDP(model, mesh)(input_ids=put(torch.ones(4, 3).long())).logits) == [[2, 3, 64]] * 4


def test_attributes_and_indexing_pass_through(mesh):
    plain = two_blocks().eval()
    model = FSDP(plain, mesh)
    assert (model.module, model[1], len(model), list(model)) == (plain, plain[1], 2, list(plain))
    assert not model.training
    assert model.train().module.training
    with pytest.raises(AttributeError, match="nothing"):
        _ = model.nothing


POLICIES = {
    "classes": functools.partial(plait.transformer_auto_wrap_policy, transformer_layer_cls={Block}),
    "size": functools.partial(plait.size_based_auto_wrap_policy, min_num_params=100),
    "pytorch classes": functools.partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls={Block}),
    "pytorch size": functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=100),
    "pytorch modules": wrap.ModuleWrapPolicy({Block}),
    "pytorch custom": wrap.CustomPolicy(lambda module: isinstance(module, Block)),
}


@pytest.mark.parametrize("policy", POLICIES)
def test_an_auto_wrapped_model_has_the_plain_ones_state(policy):
    reference, x = two_blocks(), torch.randn(8, 4)
    mesh = plait.make_mesh(data=2, fsdp=2)
    model = FSDP(two_blocks(), mesh, auto_wrap_policy=POLICIES[policy], extra_data_axis="data")
    assert [type(child) for child in model.module] == [FSDP, FSDP]
    assert shard_shapes(model[0](put(x))) == [[2, 4]] * 4  # extra_data_axis has reached the child
    assert list(dict(model.named_parameters())) == list(dict(reference.named_parameters()))
    model.load_state_dict(reference.state_dict())
    assert_same(model(put(x)), reference(x))
    fresh = two_blocks()
    fresh.load_state_dict(model.state_dict(), strict=True)
    torch.testing.assert_close(fresh.state_dict(), reference.state_dict())


def test_missing_keys_have_their_plain_names(mesh):
    model = FSDP(nn.Sequential(FSDP(Block(), mesh), Block()), mesh)
    state = two_blocks().state_dict()
    state["0.up.extra"] = state.pop("0.up.bias")
    assert tuple(model.load_state_dict(state, strict=False)) == (["0.up.bias"], ["0.up.extra"])


def test_a_wrapper_callable_can_add_activation_checkpointing(mesh):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    reference, x = two_blocks().eval(), torch.randn(8, 4)
    model = FSDP(
        copy.deepcopy(reference),
        mesh,
        auto_wrap_policy=POLICIES["classes"],
        auto_wrapper_callable=lambda module, **options: FSDP(checkpoint_wrapper(module), **options),
    )
    reference(x).square().sum().backward()
    model(put(x)).square().sum().backward()
    assert_same(model[0].up.weight.grad, reference[0].up.weight.grad)
    model.load_state_dict(reference.state_dict())
    assert list(model.state_dict()) == list(reference.state_dict())


def initialised_from_meta(sizes):
    with torch.device("meta"):
        model = llama(hidden_size=256, tie_word_embeddings=True)
    torch.manual_seed(5)
    before = plait.metrics()["peak_bytes"]
    mesh = plait.make_mesh(**sizes)
    model = plait.parallelize(model, mesh) if "tp" in sizes else FSDP(model, mesh)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert plait.metrics()["peak_bytes"] - before < 1.2 * sum(p.nbytes for p in model.parameters()) / mesh.size()
    assert_same(model.model.rotary_emb.inv_freq, llama(hidden_size=256).model.rotary_emb.inv_freq)
    assert model.lm_head.weight.std().item() == pytest.approx(0.02, rel=0.05)
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def test_a_model_on_meta_gets_the_same_values_on_every_mesh():
    expected = in_new_process(1, initialised_from_meta, {"fsdp": 1})
    assert initialised_from_meta({"fsdp": 4}) == initialised_from_meta({"fsdp": 2, "tp": 2}) == expected


def test_only_what_is_on_meta_is_initialised(mesh):
    model = nn.Sequential(nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 2, device="meta"))
    model.init_weights = lambda: nn.init.zeros_(model[0].weight)
    expected = model[0].weight.detach().clone()
    FSDP(model, mesh)
    assert_same(model[0].weight, expected)
    assert model[1].norm1.weight.tolist() == [1] * 4


def test_a_tensor_left_uninitialised_is_named(mesh):
    block = Block()
    block.scale = nn.Parameter(torch.empty(4, device="meta"))
    with pytest.raises(ValueError, match=r"nothing initialised 0\.scale"):
        FSDP(nn.Sequential(block), mesh)


def test_bad_arguments_leave_the_model_where_it_was(mesh):
    model = Block()
    for options, message in [
        ({}, "set_global_mesh"),
        ({"mesh": plait.make_mesh(x=4)}, "no axis 'fsdp'"),
        ({"mesh": mesh, "extra_data_axis": "data"}, "no axis 'data'"),
    ]:
        with pytest.raises(ValueError, match=message):
            FSDP(model, **options)
    assert model.up.weight.is_cpu
