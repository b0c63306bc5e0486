"""Small programs of the kinds that have broken other sharded tensors."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import plait
from op_sweep import entries, sweep
from random_programs import run_programs
from support import assert_same, in_new_process, put, shard_shapes


def test_operands_with_transposed_specs():
    mesh, (a, b) = plait.Mesh(range(4), (1, 4)), torch.rand(2, 8, 12) + 1
    for spec, shape in ((0, 1), [8, 3]), ((1, 0), [2, 12]):
        x, y = put(a, mesh, spec), put(b, mesh, spec)
        assert shard_shapes(x) == [shape] * 4
        assert_same(x - y, a - b)
        assert_same(x / put(b, mesh, spec[::-1]), a / b)


def test_reductions_over_ragged_and_empty_shards(mesh):
    assert put(torch.arange(1.0, 6), mesh, ("x",)).mean().item() == 3
    one = put(torch.tensor([-7.0]), mesh, (("x", "y"),))
    assert [float(f(one)) for f in (torch.mean, torch.max, torch.min, torch.prod, torch.argmax)] == [-7] * 4 + [0]
    assert put(torch.tensor([-3, -9], dtype=torch.int8), mesh, (("x", "y"),)).max().item() == -3


def test_gradient_of_row_norms(mesh):
    x = put(torch.tensor([[3.0, 4], [0, 2]], requires_grad=True), mesh, ("x", None))
    x.norm(dim=1).sum().backward()
    assert_same(x.grad, torch.tensor([[0.6, 0.8], [0, 1]]))


def test_clipping_over_gradients_with_different_shardings(mesh):
    parameters = []
    for values, spec in ([3.0, 0], ("x",)), ([0.0, 4], ("y",)), ([12.0], (None,)):
        parameters.append(nn.Parameter(put(torch.zeros(len(values)), mesh, spec)))
        parameters[-1].grad = put(torch.tensor(values), mesh, spec)
    assert nn.utils.clip_grad_norm_(parameters, 1).item() == 13


def test_a_mean_loss_weighs_tokens_not_devices(mesh):
    scores = put(-torch.tensor([[8.0], [0], [0], [4], [4], [4]]), mesh, ("x", None))
    assert F.nll_loss(scores, put(torch.tensor([0, -100, -100, 0, 0, 0]), mesh, ("x",))).item() == 5


def test_a_bias_goes_in_once(mesh):
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)
    expected = layer(x) + 1
    plait.mark_sharding(layer.to("plait").weight, mesh, (None, ("x", "y")))
    assert_same(layer(put(x)) + 1, expected)


def test_tied_embedding_and_head():
    reference = nn.Sequential(nn.Embedding(11, 8), nn.Tanh(), nn.Linear(8, 11, bias=False))
    reference[2].weight = reference[0].weight
    model = plait.parallelize(copy.deepcopy(reference), plait.make_mesh(dp=2, tp=2), {"2.weight": ("tp", None)})
    ids = torch.randint(11, (3, 6))
    for side in (reference, model):
        optimizer = torch.optim.AdamW(side.parameters(), lr=0.1)
        for batch in ids.to(side[0].weight.device):
            F.cross_entropy(side(batch), batch.roll(1)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert model[2].weight is model[0].weight
    assert shard_shapes(model[0].weight) == [[6, 8], [5, 8]] * 2
    assert_same(model[0].weight, reference[0].weight)


def check_with_gradients(function, tensors, mesh, specs):
    moved = [put(tensor.requires_grad_(), mesh, spec) for tensor, spec in zip(tensors, specs, strict=True)]
    expected, actual = function(*tensors), function(*moved)
    assert_same(actual, expected)
    theirs = torch.autograd.grad(expected.square().sum(), tensors)
    for ours, gradient in zip(torch.autograd.grad(actual.square().sum(), moved), theirs, strict=True):
        assert_same(ours, gradient)
    assert plait.metrics()["gathered_ops"] == {}


@pytest.mark.parametrize("dim", range(3))
@pytest.mark.parametrize(
    ("channels", "groups", "outputs"), [(8, 8, 8), (6, 6, 12), (6, 3, 9), (10, 2, 6), (5, 1, 7)]
)
def test_grouped_convolution_with_a_split_weight(channels, groups, outputs, dim):
    tensors = [torch.randn(2, channels, 9), torch.randn(outputs, channels // groups, 3), torch.randn(outputs)]
    specs = [(None,) * 3, tuple(0 if d == dim else None for d in range(3)), (None,)]
    check_with_gradients(
        lambda *args: F.conv1d(*args, groups=groups), [t.double() for t in tensors], plait.get_1d_mesh(), specs
    )


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("spec", [(0, None, None), (None, 0, None), (None, None, 0)])
def test_batch_norm(spec, training):
    statistics = {"cpu": torch.rand(2, 5).double() + 0.5}
    statistics["plait"] = put(statistics["cpu"])

    def normalize(x, weight, bias):
        mean, variance = statistics[x.device.type].data
        return F.batch_norm(x, mean, variance, weight, bias, training).sin()

    tensors = [torch.randn(shape).double() for shape in ((6, 5, 3), (5,), (5,))]
    check_with_gradients(normalize, tensors, plait.get_1d_mesh(), [spec, (None,), (None,)])
    assert_same(statistics["plait"], statistics["cpu"])


@pytest.mark.parametrize("spec", [("x", "y", None, None), (None, ("x", "y"), None, None), (None, "x", "y", None)])
@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.rand(3, 1, 5, 5) > 0.3}], ids=len)
def test_attention_with_grouped_heads(mesh, spec, options):
    def attend(q, k, v):
        moved = {key: value.to(q.device) if torch.is_tensor(value) else value for key, value in options.items()}
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **moved)

    tensors = [torch.randn(3, heads, 5, 4).double() for heads in (8, 2, 2)]
    check_with_gradients(attend, tensors, mesh, [spec] * 3)


def test_cross_entropy_over_a_split_vocabulary_gathers_nothing(mesh):
    target = torch.tensor([0, 10, -100, 5, 6, 3])

    def loss(scores, table):
        ids = target.to(scores.device)
        return F.cross_entropy(scores + F.embedding(ids.clamp(min=0), table, padding_idx=6).sum(1, True), ids)

    check_with_gradients(loss, [torch.randn(6, 11), torch.randn(11, 3)], mesh, [(None, "y"), ("y", None)])
    assert set(plait.metrics()["collectives"]) == {"all_reduce"}


@pytest.mark.parametrize("specs", [[(None, "x"), (None, "x", "y")], [("x", None), ("y", None, None)]])
def test_grouped_products(mesh, specs):
    def products(rows, weights):
        return torch._grouped_mm(rows, weights, torch.tensor([2, 2, 8], dtype=torch.int32, device=rows.device))

    check_with_gradients(products, [torch.randn(8, 4), torch.randn(3, 4, 12)], mesh, specs)


def test_an_expert_that_only_one_devices_rows_reach():
    def mixture(x, first, second):
        chosen = torch.nonzero(x[:, 0] > 5)[:, 0]
        return (x @ first).index_add(0, chosen, x[chosen] @ second)

    x = torch.randn(8, 4).double()
    x[1, 0] = 9
    tensors = [x, *(torch.randn(4, 4).double().requires_grad_() for _ in range(2))]
    moved = [put(tensor, plait.get_1d_mesh(), (0, None)) for tensor in tensors]
    for side in (tensors, moved):
        mixture(*side).sum().backward()
    assert_same(moved[1].grad, tensors[1].grad)
    assert_same(moved[2].grad, tensors[2].grad)


@pytest.mark.parametrize(("devices", "first_seed"), [(4, 0), (6, 1000)])
def test_random_programs(devices, first_seed):
    assert in_new_process(devices, run_programs, first_seed, 500) == 500


@pytest.mark.filterwarnings("ignore")
def test_a_slice_of_pytorchs_op_samples():
    results = sweep(list(entries())[::3], seed=1, most_samples=3)
    assert {name: why for name, (kind, why) in results.items() if kind == "wrong"} == {}
    assert sum(kind in ("split", "gathered") for kind, _ in results.values()) >= 0.97 * len(results)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dtype", "first"), [(torch.bfloat16, 1), (torch.float16, 2)])
def test_a_slice_of_the_op_samples_on_hard_values(dtype, first):
    results = sweep(list(entries())[first::3], seed=1, most_samples=3, dtype=dtype)
    assert {name: why for name, (kind, why) in results.items() if kind == "wrong"} == {}
    assert sum(kind in ("split", "gathered") for kind, _ in results.values()) >= 0.75 * len(results)


@pytest.mark.parametrize(("devices", "first_seed"), [(4, 0), (6, 1000)])
def test_random_programs_on_hard_values(devices, first_seed):
    assert in_new_process(devices, run_programs, first_seed, 200, "hard") == 200


def test_the_audit_finds_partial_results_that_are_rounded():
    try:
        plait.use_spmd(round_partials=True)
        with pytest.raises(AssertionError, match="hard seed") as caught:
            run_programs(0, 200, "hard")
    finally:
        plait.use_spmd(round_partials=False)
    assert str(caught.value.__cause__).startswith("result 0 of aten.")


@pytest.mark.parametrize("rows", [("x",), (None,)])
@pytest.mark.parametrize("count", [512, 515])
def test_replicas_share_a_large_product(mesh, rows, count):
    a, b = torch.randn(count, 300).double(), torch.randn(300, 400).double()
    assert_same(put(a, mesh, (*rows, None)) @ put(b), a @ b)
    assert plait.metrics()["collectives"] == {}
