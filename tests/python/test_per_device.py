import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import plait
from support import assert_same, put, shard_shapes

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]
# What the user writes, and the groups that it means on the mesh x 2, y 2.
GROUPS = [
    (None, [[0, 1, 2, 3]]),
    ("x", [[0, 2], [1, 3]]),
    (("y", "x"), [[0, 2, 1, 3]]),
    ([[3, 0], [1, 2]], [[3, 0], [1, 2]]),
]
REDUCTIONS = {
    "sum": torch.add,
    "mul": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
}


def check_collective(mesh, dtype, groups, on_device, by_hand):
    """Row d of the input is device d's tensor. `by_hand` gets a group's tensors and a member's place."""
    differentiable = dtype == torch.float64
    x = (
        torch.rand(4, 4, 8, dtype=dtype) if differentiable else torch.randint(3, (4, 4, 8)).to(dtype)
    ).requires_grad_(differentiable)
    by_device = {d: by_hand([x[m] for m in group], group.index(d)) for group in groups for d in group}
    expected = torch.stack([by_device[d] for d in range(4)])
    spec, moved = (("x", "y"), None, None), put(x)
    actual = plait.shard_map(lambda rows: on_device(rows[0])[None], mesh, [spec], spec)(moved)
    assert_same(actual, expected, rtol=1e-12, atol=0)
    if differentiable:
        weights = torch.randn_like(expected)
        assert_same(
            *(torch.autograd.grad(y, t, weights.to(t.device))[0] for y, t in ((actual, moved), (expected, x)))
        )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("given", "groups"), GROUPS, ids=str)
def test_collectives(mesh, dtype, given, groups):
    check, count = functools.partial(check_collective, mesh, dtype, groups), len(groups[0])
    for dim in (0, -1):
        check(lambda t, dim=dim: plait.all_gather(t, dim, given), lambda ts, i, dim=dim: torch.cat(ts, dim))
        check(
            lambda t, dim=dim: plait.all_to_all(t, -1, dim, count, given),
            lambda ts, i, dim=dim: torch.cat([t.chunk(count, -1)[i] for t in ts], dim),
        )
    for name, combine in REDUCTIONS.items():
        if (name in ("and", "or") and dtype not in DTYPES[:6]) or (name in ("max", "min") and dtype.is_complex):
            with pytest.raises(TypeError, match=name):
                check(lambda t, name=name: plait.all_reduce(name, t), lambda ts, i: ts[i])
            continue
        total = functools.partial(functools.reduce, combine)
        check(lambda t, name=name: plait.all_reduce(name, t, groups=given), lambda ts, i, total=total: total(ts))
        check(
            lambda t, name=name: plait.reduce_scatter(name, t, 1.0, -2, count, given),
            lambda ts, i, total=total: total(ts).chunk(count, -2)[i],
        )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_permute_gives_zeros_to_a_device_that_is_no_target(mesh, dtype):
    def by_hand(tensors, device):
        return tensors[[2, 0, 1][device]] if device < 3 else torch.zeros_like(tensors[0])

    check_collective(
        mesh, dtype, [[0, 1, 2, 3]], lambda t: plait.collective_permute(t, [(0, 1), (1, 2), (2, 0)]), by_hand
    )


def test_gathering_rows_gives_the_original_on_every_device(mesh):
    x = torch.randn(8, 4)
    local = plait.enable_manual_sharding(put(x, mesh, ("x", None)), ("x", None), mesh=mesh)
    output = torch.empty(8, 4, device="plait")
    assert plait.all_gather(local, groups=[[0, 2], [1, 3]], output=output, pin_layout=False) is output
    assert all(torch.equal(shard.data, x) for shard in plait.local_shards(output))
    assert plait.metrics()["collectives"] == {"all_gather": 1}
    assert_same(plait.disable_manual_sharding(output, (None, None), (8, 4), mesh=mesh), x)


def test_lists_are_reduced_in_place_and_in_order(mesh):
    def body(a, b):
        before, view = a.clone(), b[:1]
        both = [a, b]
        assert plait.all_reduce("sum", both, scale=0.5, groups="y") is both
        a += plait.axis_index("x")
        plait.all_reduce("max", both)
        return before, *plait.all_gather([a, view], groups="y"), *plait.reduce_scatter("sum", [b], 2, 0, 2, "x")

    everywhere, nowhere = (("x", "y"),), (None,)
    run = plait.shard_map(body, mesh, [everywhere] * 2, [everywhere, nowhere, nowhere, ("x",)])
    results = run(put(torch.arange(4.0)), put(torch.arange(8.0)))
    assert [result.tolist() for result in results] == [[0, 1, 2, 3], [3.5, 3.5], [5, 5], [20, 24]]


def test_a_megatron_mlp_has_the_gradients_of_plain_pytorch(mesh):
    def parallel(x, up, up_bias, down, down_bias):
        return plait.all_reduce("sum", F.gelu(F.linear(x, up, up_bias)) @ down.T, groups="y") + down_bias

    tensors = [torch.randn(shape).double().requires_grad_() for shape in ((6, 4), (8, 4), (8,), (4, 8), (4,))]
    moved = [put(tensor) for tensor in tensors]
    specs = [("x", None), ("y", None), ("y",), (None, "y"), (None,)]
    expected = F.linear(F.gelu(F.linear(*tensors[:3])), *tensors[3:])
    actual = plait.shard_map(parallel, mesh, specs, ("x", None))(*moved)
    assert_same(actual, expected)
    assert shard_shapes(actual)[0] == [3, 4]
    for result in (actual, expected):
        result.square().sum().backward()
    for ours, theirs in zip(moved, tensors, strict=True):
        assert_same(ours.grad, theirs.grad)


def test_a_module_that_the_body_closes_over_gets_its_gradients(mesh):
    reference, x = nn.Linear(4, 3), torch.randn(8, 4)
    layer = copy.deepcopy(reference).to("plait")
    reference(x).square().sum().backward()
    plait.shard_map(layer, mesh, [("x", None)], ("x", None))(put(x)).square().sum().backward()
    assert_same(layer.weight.grad, reference.weight.grad)


def test_gradients_within_a_body(mesh):
    weight = put(torch.ones(2, requires_grad=True))

    def body(s):
        own = torch.ones(2, device="plait", requires_grad=True)
        (own * 2 * s).sum().backward()
        return own.grad, torch.autograd.grad((weight * s).sum(), weight)[0]

    results = plait.shard_map(body, mesh, [(("x", "y"),)], [(("x", "y"),), None])(put(torch.arange(8.0)))
    assert [result.tolist() for result in results] == [list(range(0, 16, 2)), [12, 16]]


def test_constants_and_indices(mesh):
    def body(scale):
        return (plait.axis_index(("y", "x")) * scale + plait.all_reduce("sum", torch.ones((), device="plait")))[
            None
        ]

    assert plait.shard_map(body, mesh, [None], (("x", "y"),))(10).tolist() == [4, 24, 14, 34]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda t: plait.all_gather(t, 2), "no dimension 2"),
        (lambda t: plait.all_gather(t, groups=[[0, 1], [1, 2]]), "each device from 0 to 3 once"),
        (lambda t: plait.all_gather(t, groups=[[0], [1, 2, 3]]), "one size"),
        (lambda t: plait.all_gather(t, groups="z"), "no axis 'z'"),
        (lambda t: plait.all_gather(t, output=t), r"shape \[8, 3\]"),
        (lambda t: plait.all_reduce("mean", t), "'sum', 'mul'"),
        (lambda t: plait.reduce_scatter("sum", t, 1, 0, 2), "each group has 4"),
        (lambda t: plait.all_to_all(t, 1, 0, 4), "does not split into 4"),
        (lambda t: plait.collective_permute(t, [(0, 1), (2, 1)]), "repeats"),
        (lambda t: plait.collective_permute(t, [(0, 4)]), "from 0 to 3"),
        (lambda t: torch.poisson(t), "poisson runs on the host"),
        (lambda t: t.sum().item(), "different value on each device"),
        (lambda t: plait.mark_sharding(t, plait.get_1d_mesh(), (0, None)), "per-device tensor has no sharding"),
    ],
)
def test_misuse_inside_a_body(mesh, body, message):
    with pytest.raises(ValueError, match=message):
        plait.shard_map(body, mesh, [("x", None)], ("x", None))(put(torch.ones(4, 3)))


def test_misuse_outside(mesh):
    x = put(torch.ones(5, 4))
    with pytest.raises(ValueError, match="shard_map"):
        plait.all_reduce("sum", x)
    with pytest.raises(ValueError, match="unequal parts"):
        plait.shard_map(torch.neg, mesh, [("x", None)], ("x", None))(x)
    with pytest.raises(ValueError, match="2 arguments, but 1 specs"):
        plait.shard_map(torch.add, mesh, [(None, "x")], (None, "x"))(x, x)
    plait.set_global_mesh(mesh)
    with pytest.raises(ValueError, match=r"make \[5, 4\], but full_shape is \[5, 8\]"):
        plait.disable_manual_sharding(plait.enable_manual_sharding(x, (None, "x")), (None, "x"), (5, 8))


@pytest.mark.parametrize(
    ("body", "axes"),
    [
        (lambda s: s.sum(), "'x'"),
        (lambda s: plait.all_reduce("sum", s.sum(), groups="y"), "'x'"),
        (lambda s: plait.all_reduce("sum", s.sum(), groups="x") + plait.axis_index("y"), "'y'"),
        (lambda s: plait.reduce_scatter("sum", s, 1, 0, 2, "x")[0], "'x'"),
        (lambda s: plait.collective_permute(plait.all_reduce("sum", s.sum()), [(0, 1)]), "'x', 'y'"),
        (
            lambda s: torch.zeros(2, device="plait").index_copy_(0, torch.tensor([0], device="plait"), s[:1])[0],
            "'x'",
        ),
        (lambda s: torch.rand((), device="plait"), "'x'"),
    ],
)
def test_a_result_that_varies_along_an_omitted_axis_is_refused(mesh, body, axes):
    with pytest.raises(ValueError, match=f"varies along {axes}, which its spec"):
        plait.shard_map(body, mesh, [("x",)], ())(put(torch.arange(4.0)))


def test_results_that_are_the_same_on_every_device(mesh):
    def body(s):
        total = torch.zeros_like(s).add_(plait.all_reduce("sum", s, groups="x"))
        by_ids = plait.all_reduce("sum", s, groups=[[0, 3], [1, 2]])
        return total, plait.all_gather(s, groups="x"), by_ids, plait.collective_permute(total, ring)

    ring = [(d, (d + 1) % 4) for d in range(4)]
    results = plait.shard_map(body, mesh, [("x",)], [None] * 4)(put(torch.arange(4.0)))
    assert [result.tolist() for result in results] == [[2, 4], [0, 1, 2, 3], [2, 4], [2, 4]]
    shard = plait.enable_manual_sharding(put(torch.arange(4.0)), ("x",), mesh=mesh)
    with pytest.raises(ValueError, match="varies along 'x'"):
        plait.disable_manual_sharding(shard, ("y",), (4,), mesh=mesh)


DRAWS = {
    "dropout": lambda s: F.dropout(s, 0.5),
    "in_place": lambda s: F.dropout(s * 1, 0.5, inplace=True),
    "channels": lambda s: F.dropout1d(s.reshape(1, -1, 1), 0.5).view_as(s),
    "like": torch.randn_like,
    "zeros_like": lambda s: torch.zeros_like(s).uniform_(),
    "bernoulli": lambda s: torch.bernoulli(s / 2),
    "randperm": lambda s: torch.randperm(s.shape[1], device=s.device)[None],
    "factory": lambda s: torch.rand(s.shape, device=s.device),
    "attention": lambda s: F.scaled_dot_product_attention(*[s.view(1, 1, -1, 8)] * 3, dropout_p=0.5).view_as(s),
}


@pytest.mark.parametrize("name", DRAWS)
def test_shards_draw_other_numbers_and_replicas_the_same(mesh, name):
    drawn = plait.shard_map(DRAWS[name], mesh, [("x", None)], ("x", "y"))(put(torch.ones(2, 256))).cpu()
    assert torch.equal(drawn[:, :256], drawn[:, 256:])
    assert not torch.equal(drawn[0], drawn[1])


def test_dropout_on_a_replicated_tensor_beside_a_split_one(mesh):
    run = plait.shard_map(lambda split, whole: F.dropout(whole, 0.5), mesh, [("x",), None], (None,))
    assert set(run(put(torch.ones(2)), put(torch.ones(256))).tolist()) == {0, 2}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_in_a_body_draws_the_same_numbers_again(mesh, reentrant):
    def noisy(s):
        return F.dropout(s, 0.5) * torch.rand(s.shape, device=s.device)

    x = put(torch.ones(2, 64, requires_grad=True))
    spec = ("x", None)
    y = plait.shard_map(lambda s: checkpoint(noisy, s, use_reentrant=reentrant), mesh, [spec], spec)(x)
    y.sum().backward()
    assert_same(x.grad, y.detach().cpu())
