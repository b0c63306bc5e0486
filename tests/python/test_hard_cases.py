"""Values on which a split or fused op must still give what one device gives."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import plait
from support import assert_same, put

INF = float("inf")
HALVES = [torch.bfloat16, torch.float16]
exactly = {"rtol": 0, "atol": 0, "equal_nan": True}


def cancelling(dtype):
    """They add up to 1, but the first two alone round to the first."""
    large = 2 / torch.finfo(dtype).eps
    return torch.tensor([large, 1, -large, 0], dtype=dtype)


def test_a_float16_sum_whose_parts_overflow(mesh):
    assert put(torch.tensor([60000, 60000, -60000, -59968], dtype=torch.float16), mesh, ("x",)).sum().item() == 32


def ones(x, *shape):
    return x.new_ones(shape)


def gradient(function, *shape):
    """That of a weight of ones, where each row of the result's gradient is one of the numbers."""

    def of(x):
        weight = ones(x, *shape).requires_grad_()
        result = function(x, weight)
        return torch.autograd.grad(result, weight, x.view(-1, *[1] * (result.dim() - 1)).expand_as(result))[0]

    return of


def ids(x, *shape):
    return torch.zeros(shape, dtype=torch.long, device=x.device)


def signs(x):
    return torch.tensor([1.0, -1]).to(x).repeat(4, 1)


def one_group(x, end):
    return torch.tensor([end], dtype=torch.int32, device=x.device)


# Each adds up the four numbers, or twice that, in its first element.
SUMS = {
    "sum": lambda x: x.sum(),
    "sum_with_dtype": lambda x: x.float().sum(dtype=x.dtype),
    "sum_into": lambda x: torch.sum(x, 0, out=x.new_empty(())),
    "sum_of_sums": lambda x: x[None].sum(1) + (x * 0)[None].sum(1),
    "nansum": lambda x: x.nansum(),
    "mean": lambda x: x.mean() * 4,
    "dot": lambda x: x @ ones(x, 4),
    "mv": lambda x: x[None] @ ones(x, 4),
    "mm": lambda x: x[None] @ ones(x, 4, 1),
    "bmm": lambda x: x[None, None].bmm(ones(x, 1, 4, 1)),
    "addmm": lambda x: torch.addmm(x[2], x.clamp(min=0)[None], ones(x, 4, 1)),
    "addmv": lambda x: torch.addmv(x[2], x.clamp(min=0)[None], ones(x, 4)),
    "baddbmm": lambda x: torch.baddbmm(x[2], x.clamp(min=0)[None, None], ones(x, 1, 4, 1)),
    "grouped_mm": lambda x: torch._grouped_mm(
        x.repeat_interleave(8).expand(8, 32) / 8, ones(x, 1, 32, 8), one_group(x, 8)
    ),
    "convolution": lambda x: F.conv1d(x[None, :, None], ones(x, 1, 4, 1)),
    "convolution_with_bias": lambda x: F.conv1d(x.clamp(min=0)[None, :, None], ones(x, 1, 4, 1), x[2:3]),
    "nll_loss": lambda x: F.nll_loss(-x[:, None], ids(x, 4), reduction="sum"),
    "linear_weight": gradient(lambda x, w: F.linear(ones(x, 4, 1), w), 1, 1),
    "linear_bias": gradient(lambda x, b: F.linear(ones(x, 4, 1), ones(x, 1, 1), b), 1),
    "convolution_weight": gradient(lambda x, w: F.conv1d(ones(x, 4, 1, 1).requires_grad_(), w), 1, 1, 1),
    "embedding_weight": gradient(lambda x, w: F.embedding(ids(x, 4), w), 1, 1),
    "layer_norm_weight": gradient(lambda x, w: F.layer_norm(signs(x), (2,), w, eps=0), 2),
    "group_norm_bias": gradient(lambda x, b: F.group_norm(signs(x), 1, ones(x, 2), b), 2),
    "attention_values": gradient(
        lambda x, v: F.scaled_dot_product_attention(x.new_zeros(1, 1, 4, 8), v * 0, v)[0, 0], 1, 1, 1, 8
    ),
    "ring": lambda x: (
        4
        * F.scaled_dot_product_attention(*(factor * x.view(1, 1, 4, 1).repeat(1, 1, 1, 8) for factor in (0, 0, 1)))
    ),
}


def check_sum(name, dtype, mesh, spec):
    result = SUMS[name](put(cancelling(dtype), mesh, spec))
    assert result.dtype == dtype
    assert result.cpu().flatten()[0] == 1, name


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", SUMS)
def test_partial_results_are_rounded_once(mesh, name, dtype):
    for spec in ("x",), (("x", "y"),):
        check_sum(name, dtype, mesh, spec)


def test_a_weights_gradient_under_autocast(mesh):
    layer = nn.Linear(1, 1, bias=False).to("plait")
    with torch.autocast("plait"):
        layer(put(cancelling(torch.bfloat16).float()[:, None], mesh, ("x", None))).sum().backward()
    assert layer.weight.grad.item() == 1


def test_a_float16_result_overflows_before_it_is_added_to_another(mesh):
    x = torch.tensor([60000.0, 60000], dtype=torch.float16)
    moved = put(x, mesh, ("x",))
    assert_same(moved.sum() + (moved * -0.99).sum(), x.sum() + (x * -0.99).sum(), **exactly)


def test_bfloat16_on_the_wire_is_a_choice(mesh):
    def run():
        plait.reset_metrics()
        x = put(cancelling(torch.bfloat16), mesh, ("x",))
        return (x[None] @ ones(x, 4, 1)).item(), plait.metrics()["bytes_received"]

    try:
        plait.use_spmd(round_partials=True)
        assert run() == (0, 2)
    finally:
        plait.use_spmd(round_partials=False)
    assert run() == (1, 4)


def test_tensor_parallel_bfloat16_still_adds_its_partial_sums_first(mesh):
    x = put(torch.ones(4, 8, dtype=torch.bfloat16), mesh, (None, "x"))
    assert_same(x @ ones(x, 8, 2) + (x * 2) @ ones(x, 8, 2), torch.full((4, 2), 24, dtype=torch.bfloat16))
    assert plait.metrics()["collectives"] == {"all_reduce": 1}


@pytest.mark.parametrize("value", [12345.67, -1e30, 3e38, 1e-30])
@pytest.mark.parametrize("axes", [None, ("x", "y")], ids=["fused", "split"])
def test_the_norm_of_a_constant_row_is_zero(mesh, value, axes):
    x = put(torch.full((2, 768), value), mesh, (None, axes))
    assert_same(F.layer_norm(x, (768,)), torch.zeros(2, 768), **exactly)
    if axes:  # otherwise it is ATen's kernel
        assert_same(F.batch_norm(x.T, None, None, training=True), torch.zeros(768, 2), **exactly)
    assert_same(x.std(1), torch.zeros(2), **exactly)


def test_statistics_of_huge_numbers(mesh):
    x = torch.tensor([1e20, -1e20, 1e20, -1e20])
    moved = put(x, mesh, ("x",))
    assert moved.std().item() == pytest.approx(1.1547e20, rel=1e-4)
    assert moved.var().item() == INF
    assert_same(F.batch_norm(moved[:, None], None, None, training=True), x.sign()[:, None])


def test_a_variance_beside_a_large_offset(mesh):
    x = 1e7 + torch.arange(1001.0) % 3
    assert_same(put(x, mesh, (("x", "y"),)).var(), x.double().var().float(), rtol=1e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("bias", ["least", -1e9, -1e7, -1e4, 1e4])
@pytest.mark.parametrize("axes", ["x", ("x", "y")])
def test_a_ring_weighs_the_keys_of_a_wholly_masked_row_alike(mesh, dtype, bias, axes):
    zeros, values = torch.zeros(1, 1, 3, 8, dtype=dtype), torch.tensor([0, 6, 12]).to(dtype)
    mask = torch.zeros(3, 3, dtype=dtype)
    mask[0] = torch.finfo(dtype).min if bias == "least" else max(bias, torch.finfo(dtype).min)
    tensors = [put(t, mesh, (None, None, axes, None)) for t in (zeros, zeros, zeros + values[:, None])]
    assert_same(F.scaled_dot_product_attention(*tensors, put(mask)), zeros + 6)
    assert "collective_permute" in plait.metrics()["collectives"]


EDGES = {
    "lerp": (lambda a, b: torch.lerp(a * 1, b, 1.0), 1e8, 1),
    "lerp_from_infinity": (lambda a, b: torch.lerp(a * 1, b, 0.0), 1, INF),
    "sub": (lambda a, b: torch.sub(a * 1, b, alpha=3), INF, 3e38),
    "relu": (lambda a, b: (a * 1).relu(), -0.0, 0),
    "clamp": (lambda a, b: (a * 1).clamp(min=0), -0.0, 0),
    "addmm": (lambda a, b: torch.addmm(b, a, a.T @ b, alpha=0), INF, 2),
    "lookup": (lambda a, b: F.embedding(ids(a, 1), a), -0.0, 0),
}


@pytest.mark.parametrize("name", EDGES)
def test_formulas_have_atens_edges(mesh, name):
    function, *values = EDGES[name]
    a, b = (torch.full((32, 32), float(value)) for value in values)
    expected = function(a, b)
    for spec in (None, None), ("x", "y"), (None, "x"):
        actual = function(put(a, mesh, spec), put(b)).cpu()
        torch.testing.assert_close(actual, expected, **exactly)
        assert torch.equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())


@pytest.mark.parametrize(
    "function",
    [
        lambda a: torch.div(a, a * 0 + 3, out=torch.empty(1, dtype=torch.float64, device=a.device)),
        lambda a: torch.add(a, 0.5, out=torch.empty(1, dtype=torch.float64, device=a.device)),
        lambda a: torch.add(a, a, out=torch.empty(1, dtype=torch.float64, device=a.device)),
        lambda a: a > 2**24 + 0.5,
        lambda a: a.sqrt(),
    ],
)
def test_integers_become_the_default_dtype_of_the_call(function):
    a = torch.tensor([2**24 + 1])
    expected, actual = function(a), function(put(a))
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(actual, expected, **exactly)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("sizes", [{"fsdp": 4}, {"fsdp": 2, "tp": 2}], ids=str)
def test_a_bfloat16_models_gradients_are_as_accurate_on_a_mesh(sizes):
    reference = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64), nn.LayerNorm(64)).bfloat16()
    x = torch.randn(128, 64).bfloat16()
    plan = {"0.weight": ("tp", None), "2.weight": (None, "tp")} if "tp" in sizes else None
    models = [plait.parallelize(copy.deepcopy(reference), plait.make_mesh(**sizes), plan), reference]
    models.append(copy.deepcopy(reference).double())
    for model in models:
        model(x.to(model[0].weight)).sin().sum().backward()
    for ours, eager, exact in zip(*(model.parameters() for model in models), strict=True):
        assert (ours.grad.cpu() - exact.grad).norm() <= 1.1 * (eager.grad - exact.grad).norm()
