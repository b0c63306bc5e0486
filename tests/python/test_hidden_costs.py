"""Ops that could take far more memory or traffic than their work needs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import plait
from support import assert_same, put


def measured(function):
    """The function's result, the metrics of running it, and its peak above what was in use."""
    plait.sync(wait=True)
    plait.reset_metrics()
    before = plait.metrics()["peak_bytes"]
    result = function()
    plait.sync(wait=True)
    metrics = plait.metrics()
    return result, metrics, metrics["peak_bytes"] - before


def on_devices(tensor, spec):
    moved = put(tensor, plait.get_1d_mesh(), spec)
    with torch.no_grad():
        moved.mul_(1)
    return moved


def indices(t, *values):
    return torch.tensor(values).to(t.device)


WRITES = {
    "index_copy": lambda t: t.index_copy_(1, indices(t, 700), t.new_ones(4, 1, 64)),
    "index_add": lambda t: t.index_add_(1, indices(t, 700, 3, 700), t.new_ones(4, 3, 64)),
    "index_fill": lambda t: t.index_fill_(1, indices(t, -1), 2),
    "index_put": lambda t: t.__setitem__((indices(t, 0, 3), indices(t, 700, -2)), 5.0),
    "scatter_add": lambda t: t.scatter_add_(1, indices(t, 700).expand(4, 1, 64), t.new_ones(4, 1, 64)),
    "scatter": lambda t: t.scatter_(1, indices(t, 3, 700)[:, None].expand(4, 2, 64), 5.0),
    "scatter_reduce": lambda t: t.scatter_reduce_(
        1, indices(t, 700).expand(4, 1, 64), t.new_ones(4, 1, 64), "amax"
    ),
    "slice": lambda t: t[:, 510:514].fill_(3),
    "select": lambda t: t[:, 700].copy_(t.new_ones(64)),
}


@pytest.mark.parametrize("spec", [(None, None, None), (0, None, None), (None, 0, None)], ids=str)
@pytest.mark.parametrize("name", WRITES)
def test_writing_a_row_of_a_cache_copies_nothing(name, spec):
    expected = torch.randn(4, 1024, 64)
    cache = on_devices(expected, spec)
    for _ in range(2):
        _, metrics, growth = measured(lambda: WRITES[name](cache))
        WRITES[name](expected)
        assert max(growth, metrics["bytes_received"]) < expected.nbytes / 40
    assert_same(cache, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize(
    "reduce",
    [lambda t: t.argmax(1), lambda t: t.argmin(), lambda t: t.max(1).indices, lambda t: t.flatten().argmax(0)],
)
def test_argmax_along_a_split_dimension_takes_no_memory(reduce, dtype):
    x = torch.randint(-99, 99, (8, 65536)).to(dtype)
    moved = on_devices(x, (None, 0))
    result, metrics, growth = measured(lambda: reduce(moved))
    assert_same(result, reduce(x))
    assert max(growth, metrics["bytes_received"]) < x.nbytes / 40


def test_a_split_variance_takes_no_memory():
    x = torch.randn(8, 65536)
    moved = on_devices(x, (None, 0))
    result, _, growth = measured(lambda: moved.var(1))
    assert_same(result, x.var(1))
    assert growth < x.nbytes / 40


@pytest.mark.parametrize("reduce", [lambda t: t.sum(1), lambda t: F.linear(t.new_ones(8, 4096), t)])
def test_a_float32_partial_result_needs_no_copy_of_its_operand(reduce):
    x = torch.randint(-4, 4, (512, 4096)).bfloat16()
    moved = on_devices(x, (None, 0))
    result, _, growth = measured(lambda: reduce(moved))
    assert_same(result, reduce(x), rtol=0, atol=0)
    assert growth < x.nbytes / 4 / 3


READS = {
    "index": lambda t: t[torch.tensor([5])],
    "negative": lambda t: t[indices(t, -1, 5, 5)],
    "two_indices": lambda t: t[indices(t, 5, 4000)[:, None], indices(t, 0, 63)],
    "index_select": lambda t: t.index_select(0, indices(t, 4000, 5)),
    "gather": lambda t: t.gather(0, indices(t, 5, 4000)[:, None].expand(2, 64)),
    "max": lambda t: t.max(0).values,
    "select": lambda t: t[5] * 1,
    "slice": lambda t: t[1020:1030:2, 3:9] * 1,
    **{
        f"bag_{mode}": lambda t, mode=mode: F.embedding_bag(
            indices(t, 5, 4000, 7, 7, 9), t, indices(t, 0, 2, 2), mode=mode, padding_idx=9
        )
        for mode in ("sum", "mean", "max")
    },
}


@pytest.mark.parametrize("name", READS)
def test_only_the_rows_of_a_lookup_move(name):
    table = torch.randn(4096, 64, requires_grad=True)
    moved = on_devices(table, (0, None))

    def run(t):
        rows = READS[name](t)
        rows.square().sum().backward()
        return rows

    rows, metrics, _ = measured(lambda: run(moved))
    assert_same(rows, run(table))
    assert_same(moved.grad, table.grad)
    assert metrics["bytes_received"] < table.nbytes / 40
    assert metrics["gathered_ops"] == metrics["host_ops"] == {}


def test_what_goes_to_the_host_is_counted():
    put(torch.ones(4)).nonzero()
    on_devices(torch.ones(4), (0,)).nonzero()
    assert plait.metrics()["host_ops"] == {"aten::nonzero": 2}
    assert plait.metrics()["gathered_ops"] == {"aten::nonzero": 1}


@pytest.mark.parametrize("spec", [("fsdp", None), (None, "fsdp")], ids=str)
def test_a_large_table_stays_where_the_batch_is_split_on_its_axis(spec):
    mesh, reference = plait.make_mesh(fsdp=4), nn.Embedding(65536, 256)
    table, ids = copy.deepcopy(reference).to("plait"), torch.randint(65536, (16, 20))
    plait.mark_sharding(table.weight, mesh, spec)

    def step(side, batch):
        side(batch).square().sum().backward()
        torch.optim.SGD(side.parameters(), 0.1).step()

    _, metrics, _ = measured(lambda: step(table, put(ids, mesh, ("fsdp", None))))
    step(reference, ids)
    assert_same(table.weight, reference.weight)
    assert metrics["bytes_received"] < 2 * 320 * 256 * 4
