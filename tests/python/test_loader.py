import collections
import itertools
import threading
import traceback

import pytest
import torch
from transformers import BatchEncoding

import plait
from support import assert_same, shard_shapes


def rows(rank, minibatch=False, **sizes):
    return plait.ShardingSpec(
        plait.make_mesh(**sizes or {"fsdp": 4, "tp": 1}), ("fsdp", *[None] * (rank - 1)), minibatch
    )


def load(batches, sharding=None, **options):
    return plait.MpDeviceLoader(batches, plait.device(), input_sharding=sharding, **options)


def test_one_spec_applies_to_the_tensors_of_its_rank():
    ((ids, matrix),) = load([(torch.arange(12), torch.ones(4, 2))], rows(1))
    assert [shard.data.tolist() for shard in plait.local_shards(ids)] == torch.arange(12).view(4, 3).tolist()
    assert (matrix.device, plait.sharding_of(matrix)) == (plait.device(), None)


@pytest.mark.parametrize("kind", [dict, BatchEncoding, collections.OrderedDict])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_dict_of_specs(kind, threads):
    original = kind({"ids": torch.ones(8, 6), "mask": torch.ones(8, 6, 6), "names": ["a", "b"]})
    (batch,) = load([original], {"ids": rows(2), "mask": rows(3)}, host_to_device_transfer_threads=threads)
    assert (type(batch), batch["names"]) == (kind, ["a", "b"])
    assert (shard_shapes(batch["ids"]), shard_shapes(batch["mask"])) == ([[2, 6]] * 4, [[2, 6, 6]] * 4)
    assert original["ids"].is_cpu


def test_nested_batches_keep_their_structure():
    pair = collections.namedtuple("pair", "x y")
    (batch,) = load([{"a": [pair(torch.ones(4, 2), 7)], "b": {"c": torch.zeros(4, 2)}, "d": None}], rows(2))
    assert (batch["a"][0].y, batch["d"]) == (7, None)
    assert shard_shapes(batch["a"][0].x) == shard_shapes(batch["b"]["c"]) == [[1, 2]] * 4


@pytest.mark.parametrize("minibatch", [False, True])
def test_a_short_last_batch(minibatch):
    data = torch.randn(11, 3)
    loader = load(torch.utils.data.DataLoader(data, batch_size=8), rows(2, minibatch, fsdp=2, tp=2))
    batches = list(loader)
    assert (len(loader), loader.batch_size) == (2, 8)
    assert shard_shapes(batches[1]) == [[2, 3], [2, 3], [1, 3], [1, 3]]
    assert_same(torch.cat(batches), data)


def test_a_dict_of_specs_must_fit_the_batch():
    with pytest.raises(ValueError, match="must be mappings"):
        list(load([torch.ones(4)], {"x": rows(1)}))
    with pytest.raises(KeyError, match=r"no entry for \['y', 'z'\]. It has \['x'\]"):
        list(load([dict.fromkeys("xyz", torch.ones(4))], {"x": rows(1)}))
    with pytest.raises(ValueError, match=r"'x' has shape \[4, 2\]"):
        list(load([{"x": torch.ones(4, 2)}], {"x": rows(1)}))


def test_bad_arguments_are_refused_at_the_call():
    with pytest.raises(TypeError, match="ShardingSpec"):
        load([], ("fsdp", None))
    with pytest.raises(ValueError, match="at least 1"):
        load([], loader_prefetch_size=0)
    with pytest.raises(ValueError, match=r"plait\.device\(\)"):
        plait.MpDeviceLoader([], "cpu")
    with pytest.raises(ValueError, match="no axis 'fsdp'"):
        rows(1, data=4)


@pytest.mark.parametrize("error", [OSError("disk"), SystemExit(3)])
def test_an_error_arrives_in_order_with_its_traceback(error):
    def failing_source():
        yield from (torch.tensor(1), torch.tensor(2))
        raise error

    seen = []
    with pytest.raises(type(error)) as raised:
        for batch in load(failing_source()):
            seen.append(batch.item())
    assert (seen, raised.value) == ([1, 2], error)
    assert "failing_source" in "".join(traceback.format_tb(raised.tb))


def test_none_and_exceptions_are_ordinary_data():
    error = StopIteration()
    assert list(load([None, error, 3])) == [None, error, 3]


def test_a_source_may_reuse_its_buffer():
    buffer = torch.zeros(1)
    assert [batch.item() for batch in load(buffer.fill_(i) for i in range(5))] == [0, 1, 2, 3, 4]


def test_prefetch_is_bounded_and_a_break_leaves_no_thread():
    before, made = set(threading.enumerate()), itertools.count()
    source = (torch.tensor([next(made)]) for _ in itertools.count())
    for batch in load(source, loader_prefetch_size=2, device_prefetch_size=1, host_to_device_transfer_threads=2):
        if batch.item() == 5:
            threading.Event().wait(0.2)
            break
    assert set(threading.enumerate()) == before
    assert next(made) <= 6 + 3


@pytest.mark.parametrize(("every", "executions"), [(1, 6), (4, 2)])
def test_it_syncs_between_batches(every, executions):
    total = torch.zeros(4).to("plait")
    for batch in load([torch.ones(4)] * 6, rows(1), batches_per_execution=every):
        total = total + batch
    assert plait.metrics()["executions"] == executions
    assert total.tolist() == [6] * 4
