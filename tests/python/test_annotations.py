import copy
import math
import random

import pytest
import torch

import plait
from random_programs import random_mesh
from support import assert_same, in_new_process, put, random_spec, shard_shapes


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        (("x", "y"), ValueError, r"has 2 entries.*\[8, 4, 2\] has 3 dimensions.\n.*such as \('x', 'y', None\)"),
        (("z", None, None), ValueError, "no axis 'z'. Use one of 'x', 'y'"),
        ((2, None, None), ValueError, "no axis 2. Use an index from 0 to 1"),
        (("x", ("y", "x"), None), ValueError, "'x' is used twice"),
        (("x", 0, None), ValueError, "used twice"),
        ("x", TypeError, r"such as \('x',\)"),
        ((1.5, None, None), TypeError, "axis name or index"),
    ],
)
def test_a_bad_spec_says_what_to_change(mesh, spec, error, message):
    with pytest.raises(error, match=message):
        put(torch.zeros(8, 4, 2), mesh, spec)


def test_a_cpu_tensor_is_refused(mesh):
    with pytest.raises(ValueError, match=r"is on cpu.*\.to\(plait.device\(\)\)"):
        plait.mark_sharding(torch.zeros(4), mesh, ("x",))


def test_uneven_shards_are_ragged_or_empty():
    x = put(torch.arange(5), plait.get_1d_mesh(), (0,)) + 1
    assert [shard.data.tolist() for shard in plait.local_shards(x)] == [[1, 2], [3, 4], [5], []]


def test_shards_name_their_place_device_and_replica(mesh):
    shards = plait.local_shards(put(torch.zeros(4, 3), mesh, ("y", None)))
    assert [(s.device, s.replica_id) for s in shards] == [(0, 0), (1, 0), (2, 1), (3, 1)]
    assert shards[1].indices == (slice(2, 4), slice(0, 3))


def test_a_spec_is_kept_as_given_on_a_dimension_of_size_one(mesh):
    x = put(torch.ones(1, 4), mesh, ("x", "y"))
    assert str(plait.sharding_of(x)) == "{devices=[2,2]0,1,2,3}"
    assert_same(x.sum(0) + x, torch.full((1, 4), 2.0))


def test_marking_again_reshards_and_clearing_replicates(mesh):
    whole = torch.randn(4, 4)
    x = put(whole, mesh, ("x", None)).mul_(1)
    plait.sync()
    assert plait.mark_sharding(x, mesh, (None, "y")) is x
    assert shard_shapes(x) == [[4, 2]] * 4
    plait.clear_sharding(x)
    assert plait.sharding_of(x) is None
    assert shard_shapes(x) == [[4, 4]] * 4
    assert_same(x, whole)


def test_copies_keep_the_annotation(mesh):
    x = put(torch.randn(4, 6), mesh, ("y", "x"))
    for copied in (x.clone(), copy.deepcopy(x), copy.deepcopy(torch.nn.Parameter(x))):
        assert plait.sharding_of(copied) == plait.sharding_of(x)
        assert_same(copied.detach(), x.cpu())


def test_a_tensor_keeps_its_sharding_when_it_is_updated(mesh):
    marked = put(torch.zeros(4, 4), mesh, ("x", None))
    propagated = marked + 1
    assert plait.sharding_of(propagated) is None
    plait.sync()
    for x in (marked, propagated):
        x.copy_(put(torch.ones(4, 4), mesh, (None, "x")) * 2)
        assert shard_shapes(x) == [[2, 4]] * 4


def test_views_can_be_marked_and_asked_about(mesh):
    whole = torch.randn(4, 6)
    x = put(whole)
    plait.mark_sharding(x.T, mesh, ("x", None))
    assert plait.sharding_of(x).tiles == (1, 2)
    part = plait.mark_sharding(x[:2], mesh, ("y", None))
    doubled = part * 2
    assert shard_shapes(doubled) == [[1, 6]] * 4
    assert_same(doubled, whole[:2] * 2)


def test_an_upload_is_never_replicated(mesh):
    before = plait.metrics()["peak_bytes"]
    x = plait.mark_sharding(torch.ones(1024, 1024).to("plait"), mesh, ("x", "y"))
    assert x.sum().item() == 1 << 20
    assert plait.metrics()["peak_bytes"] - before < 1.1 * (1 << 20)


def check_linear_needs_no_collective(sizes, spec):
    layer, x = torch.nn.Linear(8, 5), torch.randn(4, 16, 8)
    expected = layer(x)
    moved = put(x, plait.make_mesh(**sizes), spec)
    result = layer.to("plait")(moved)
    plait.sync()
    assert plait.metrics()["collectives"] == {}
    assert plait.sharding_of(result) == plait.sharding_of(moved)
    assert_same(result, expected)


def test_batch_and_sequence_stay_split_through_a_linear():
    check_linear_needs_no_collective({"b": 2, "s": 2}, ("b", "s", None))
    check_linear_needs_no_collective({"b": 4}, ("b", None, None))
    in_new_process(3, check_linear_needs_no_collective, {"b": 3}, ("b", None, None))


def test_an_annotation_on_a_result_spreads_backward(mesh):
    x = put(torch.randn(8, 4))
    result = plait.mark_sharding(x.exp() * 2, mesh, ("x", "y"))
    plait.sync()
    assert plait.sharding_of(x) == plait.sharding_of(result)
    assert plait.metrics()["collectives"] == {}


def test_a_gradient_is_constrained_on_request(mesh):
    x = put(torch.randn(8, 8, requires_grad=True))
    hidden = x * 2
    hidden.retain_grad()
    marked = plait.mark_sharding_with_gradients(hidden, mesh, ("x", "y"))
    marked.sum().backward()
    plait.sync()
    assert marked is not hidden
    assert plait.sharding_of(hidden.grad) == plait.sharding_of(marked)
    assert_same(x.grad, torch.full((8, 8), 2.0))


def test_what_mark_sharding_returns_trains_and_prints(mesh):
    layer = torch.nn.Linear(2, 2).to("plait")
    x = plait.mark_sharding(torch.tensor([[1.0, 2], [3, 4]], device="plait"), mesh, ("x", "y"))
    layer(x).sum().backward()
    assert repr(layer.weight.grad) == "tensor([[4., 6.],\n        [4., 6.]], device='plait:0')"


def test_shards_make_the_tensor_again(mesh):
    whole = torch.randn(5, 3)
    shards = plait.local_shards(put(whole, mesh, ("y", None)))
    assert_same(plait.from_local_shards(shards, mesh, ("y", None), (5, 3)) * 1, whole)
    data = [shard.data for shard in shards]
    with pytest.raises(ValueError, match=r"device 1 holds f32\[2, 3\], but got f32\[3, 3\]"):
        plait.from_local_shards([data[0]] * 4, mesh, ("y", None), (5, 3))
    with pytest.raises(ValueError, match="devices 0 and 2 hold the same part"):
        plait.from_local_shards([*data[:2], data[2] + 1, data[3]], mesh, ("y", None), (5, 3))
    with pytest.raises(ValueError, match="got 2 shards"):
        plait.from_local_shards(data[:2], mesh, ("y", None), (5, 3))


def check_reshard(whole, source, target):
    x = put(whole, *source).mul_(1)
    largest = max(shard.data.nbytes for shard in plait.local_shards(x))
    plait.reset_metrics()
    plait.mark_sharding(x, *target)
    shards = plait.local_shards(x)
    assert all(torch.equal(shard.data, whole[shard.indices]) for shard in shards)
    # The source is part of this peak, and nothing else is alive in the process.
    assert plait.metrics()["peak_bytes"] <= largest + max(shard.data.nbytes for shard in shards)


def check_random_reshards(seed):
    rng = random.Random(seed)
    for _ in range(120):
        shape = [rng.randint(1, 13) for _ in range(rng.randint(1, 4))]
        ends = [(mesh, random_spec(rng, mesh, len(shape))) for mesh in (random_mesh(rng), random_mesh(rng))]
        check_reshard(torch.arange(math.prod(shape)).view(shape), *ends)


@pytest.mark.parametrize("devices", range(1, 13))
def test_random_reshards_are_exact_and_need_only_their_two_shards(devices):
    in_new_process(devices, check_random_reshards, devices)


def check_cube():
    mesh = plait.make_mesh(x=4, y=2)
    check_reshard(torch.randn(8, 8, 8), (mesh, ("y", None, "x")), (mesh, (None, ("x", "y"), None)))
    assert plait.metrics()["collectives"] == {"all_to_all": 1}


def test_no_device_holds_the_whole_tensor_in_a_reshard():
    in_new_process(8, check_cube)


def test_a_parameter_keeps_its_annotation_when_it_is_given_new_data():
    layer = plait.parallelize(torch.nn.Linear(8, 8), plait.make_mesh(fsdp=4)).bfloat16()
    layer.bias.data = torch.ones(8, dtype=torch.bfloat16, device="plait")
    layer(put(torch.ones(4, 8).bfloat16())).sum().backward()
    assert shard_shapes(layer.weight.grad) == [[2, 8]] * 4
    assert shard_shapes(layer.bias) == [[2]] * 4


def test_a_range_is_a_spec(mesh):
    assert plait.sharding_of(put(torch.ones(2, 2), mesh, range(2))).tiles == (2, 2)
