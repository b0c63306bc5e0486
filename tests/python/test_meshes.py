import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import plait
from support import assert_same, in_new_process, put


def text_of(mesh, spec):
    return str(plait.sharding_of(put(torch.zeros([8] * len(spec)), mesh, spec)))


def check_cases():
    lines = (Path(__file__).parents[1] / "data" / "sharding_cases.jsonl").read_text().splitlines()
    for case in map(json.loads, lines):
        mesh = plait.Mesh(case["device_ids"], case["mesh_shape"], case["axis_names"])
        whole = torch.randn(case["shape"])
        tensor = put(whole, mesh, case["spec"])
        tensor.mul_(1)  # so that the shards are the devices' own
        assert str(plait.sharding_of(tensor)) == case["hlo"]
        assert case["hlo_iota"] in (None, plait.sharding_of(tensor).iota_form())
        shards = plait.local_shards(tensor)
        assert [[[index.start, index.stop] for index in shard.indices] for shard in shards] == case["boxes"]
        assert all(torch.equal(shard.data, whole[shard.indices]) for shard in shards)
    return len(lines)


def test_strings_and_boxes_are_those_of_jax():
    assert in_new_process(8, check_cases) == 120


def test_a_mesh_describes_itself():
    mesh = plait.Mesh(np.array([3, 1, 2, 0]), (1, 2, 2), ("a", "b", "c"))
    assert (mesh.size(), mesh.axis_names) == (4, ("a", "b", "c"))
    assert list(mesh.shape().items()) == [("a", 1), ("b", 2), ("c", 2)]
    assert mesh.get_logical_mesh().tolist() == [[[3, 1], [2, 0]]]
    assert pickle.loads(pickle.dumps(mesh)) == copy.deepcopy(mesh) == mesh
    assert plait.Mesh(range(4), (4,)).shape() == plait.get_1d_mesh().shape() == {0: 4}
    assert plait.make_mesh(dp=-1, tp=2).shape() == {"dp": 2, "tp": 2}


def test_a_view_replicates_the_other_axes(mesh):
    assert (
        text_of(mesh["y"], ("y",)) == text_of(mesh["y"], (0,)) == "{devices=[2,2]0,2,1,3 last_tile_dim_replicate}"
    )
    assert text_of(mesh["y", "x"], (0, 1)) == "{devices=[2,2]0,2,1,3}"
    with pytest.raises(ValueError, match="no axis 'x'"):
        text_of(mesh["y"], ("x",))


def check_flattening():
    mesh = plait.make_mesh(dp_replicate=2, dp_shard=2, tp=2, one=1, cp=2)
    flat = mesh.flatten(("dp_replicate", "dp_shard", "cp"), "dp_cp")
    assert flat == mesh["dp_cp"] == mesh.flatten(("dp_replicate", "dp_shard", "cp"), "dp_cp")
    assert flat.device_ids.tolist() == [0, 1, 4, 5, 8, 9, 12, 13]
    assert mesh["dp_cp", "tp"].shape() == {"dp_cp": 8, "tp": 2}
    assert text_of(mesh, ("dp_cp", "tp")) == text_of(mesh, (("dp_replicate", "dp_shard", "cp"), "tp"))
    mesh.flatten(("dp_replicate", "dp_shard"), "dp")
    assert mesh.flatten(("dp", "cp")) == mesh["dp_cp"]
    assert mesh.flatten(("tp", "one")).shape() == {"tp_one": 2}
    assert mesh["dp_cp"].unflatten("dp_cp", a=4, b=-1).shape() == {"a": 4, "b": 2}
    for name in ("dp_cp", "tp"):
        with pytest.raises(ValueError, match="already stands for other axes"):
            mesh.flatten(("cp", "dp_shard"), name)
    with pytest.raises(ValueError, match="overlap"):
        mesh["dp_cp", "cp"]
    with pytest.raises(ValueError, match="no axis 'dp_cp'"):
        mesh["tp"]["dp_cp"]


def test_a_flattened_axis_is_reached_by_plain_access():
    in_new_process(16, check_flattening)


def test_unflatten_splits_an_axis_in_place(mesh):
    split = plait.make_mesh(all=4).unflatten("all", x=2, y=2)
    assert text_of(split, ("y", "x")) == text_of(mesh, ("y", "x"))


def test_a_hybrid_mesh_keeps_ici_factors_on_neighbouring_devices():
    mesh = plait.HybridMesh(ici_mesh_shape=(2, 1), dcn_mesh_shape=(1, 2), axis_names=("tp", "dp"))
    assert mesh.get_logical_mesh().tolist() == [[0, 2], [1, 3]]
    assert plait.HybridMesh(ici_mesh_shape=(2, 2)).device_ids.tolist() == [0, 1, 2, 3]


def test_meshes_of_other_shapes_and_orders_mix(mesh):
    a, b, c = torch.randn(3, 6, 6)
    backwards = plait.Mesh([3, 2, 1, 0], (4,), ("z",))
    result = put(a, mesh, ("x", "y")) @ put(b, backwards, ("z", None)) + put(c, plait.get_1d_mesh(), (None, 0))
    assert_same(result, a @ b + c)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: plait.make_mesh(dp=4, tp=2),
            ValueError,
            r"needs 8 devices, but there are 4.*use_spmd\(devices=8\)",
        ),
        (lambda: plait.Mesh(range(8), (2, 4)), ValueError, "needs 8 devices, but there are 4"),
        (lambda: plait.make_mesh(dp=2), ValueError, "product is 4"),
        (lambda: plait.make_mesh(a=-1, b=-1), ValueError, "only one size may be -1"),
        (lambda: plait.make_mesh(a=-1, b=3), ValueError, "does not divide 4"),
        (lambda: plait.make_mesh(a=0, b=4), ValueError, "at least 1"),
        (lambda: plait.make_mesh(a=2**62, b=2**62), ValueError, "too large"),
        (lambda: plait.make_mesh(a=4.0), TypeError, "a must be an integer"),
        (lambda: plait.Mesh([0, 1, 1, 2], (4,)), ValueError, "each of 0 to 3 once"),
        (lambda: plait.Mesh(range(4), (2, 2), ("a",)), ValueError, "one name an axis"),
        (lambda: plait.Mesh(range(4), (2, 2), ("a", "a")), ValueError, "two axes are named 'a'"),
        (lambda: plait.Mesh(range(4), (4,), "data"), TypeError, "tuple of strings"),
        (lambda: plait.make_mesh(a=4).unflatten("a", b=3), ValueError, "product is 4"),
        (lambda: plait.HybridMesh(ici_mesh_shape=(4,), dcn_mesh_shape=(1, 1)), ValueError, "same length"),
    ],
)
def test_a_bad_mesh_says_what_to_change(call, error, message):
    with pytest.raises(error, match=message):
        call()
