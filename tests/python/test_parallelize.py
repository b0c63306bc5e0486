import pytest
import torch
from torch import nn

import plait
from support import llama, put
from test_models import MODELS, build


def tiles(model):
    shardings = {name: plait.sharding_of(p) for name, p in model.named_parameters()}
    return {name: sharding.tiles for name, sharding in shardings.items() if sharding is not None}


def test_a_hugging_face_models_own_plan_is_used():
    split = tiles(plait.parallelize(llama(1), plait.make_mesh(tp=4)))
    assert split["model.layers.0.self_attn.q_proj.weight"] == split["lm_head.weight"] == (4, 1)
    assert split["model.layers.0.mlp.down_proj.weight"] == (1, 4)
    assert "model.norm.weight" not in split


def test_fsdp_is_added_to_what_tp_has_split():
    model = plait.parallelize(nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 4)), plait.make_mesh(dp_shard=2, tp=2))
    assert tiles(model) == {"0.weight": (2, 2), "0.bias": (4,), "1.weight": (2, 2), "1.bias": (2,)}


@pytest.mark.parametrize(
    ("name", "columns", "rows"),
    [
        ("bert", ["self.query", "self.value", "intermediate.dense"], ["attention.output.dense", "0.output.dense"]),
        ("t5", ["SelfAttention.q", "EncDecAttention.k", "DenseReluDense.wi"], ["Attention.o", "DenseReluDense.wo"]),
        ("whisper", ["k_proj", "q_proj", "fc1"], ["out_proj", "fc2"]),
        ("gpt2", ["attn.c_proj", "mlp.c_proj"], ["c_attn", "c_fc"]),  # its weights are transposed
    ],
)
def test_pairs_are_derived_without_a_plan(name, columns, rows):
    split = tiles(plait.parallelize(build(*MODELS[name][:2]), plait.make_mesh(tp=4)))
    for endings, expected in (columns, (4, 1)), (rows, (1, 4)):
        for ending in endings:
            assert {found for key, found in split.items() if key.endswith(f"{ending}.weight")} == {expected}, ending


def test_pairs_are_derived_from_a_models_own_linear_class():
    class Projection(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            self.in_features, self.out_features = inputs, outputs
            self.weight = nn.Parameter(torch.randn(outputs, inputs))

    model = plait.parallelize(nn.Sequential(Projection(8, 32), Projection(32, 8)), plait.make_mesh(tp=4))
    assert tiles(model) == {"0.weight": (4, 1), "1.weight": (1, 4)}


def test_inputs_are_split_over_the_data_axes_and_the_sequence():
    ids = put(torch.ones(4, 6).long())
    plait.parallelize(nn.Embedding(3, 2), plait.make_mesh(dp_replicate=2, cp=2))(ids)
    assert plait.sharding_of(ids).tiles == (2, 2)


def test_sequence_parallel_activations_do_not_move_the_weights():
    mesh = plait.make_mesh(dp_replicate=2, tp=2)
    model = plait.parallelize(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 32), nn.Linear(32, 8, bias=False)), mesh)
    spec = ("dp_replicate", "tp", None)
    result = plait.mark_sharding(model(put(torch.randn(4, 6, 8), mesh, spec)), mesh, spec)
    plait.sync()
    assert plait.metrics()["collectives"] == {"all_gather": 1, "reduce_scatter": 1}
    assert plait.metrics()["bytes_received"] == result.nbytes // 2


@pytest.mark.parametrize(
    ("sizes", "plan", "message"),
    [
        ({"model": 4}, None, "nothing would use axis 'model'"),
        ({"tp": 4}, {"*.wieght": ("tp", None)}, r"matches no parameter.*0\.weight"),
        ({"tp": 4}, {"0.*": ("tp", None)}, r"0\.bias: spec \('tp', None\) has 2 entries"),
        ({"tp": 4}, {"0.weight": ("ep", None)}, "no axis 'ep'"),
    ],
)
def test_a_bad_plan_changes_nothing(sizes, plan, message):
    model = nn.Sequential(nn.Linear(4, 4))
    with pytest.raises(ValueError, match=message):
        plait.parallelize(model, plait.make_mesh(**sizes), plan)
    assert model[0].weight.is_cpu
