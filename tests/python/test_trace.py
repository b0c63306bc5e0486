import itertools
import json
import sys
from collections import Counter

import pytest
import torch

import plait
from support import assert_same, put


def spans(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def test_it_has_each_devices_ops_and_collectives_in_order(mesh, tmp_path):
    x, w = put(torch.ones(8, 8), mesh, ("x", "y")), put(torch.ones(8, 8), mesh, ("y", None))
    before = x.cumsum(1)
    with plait.trace(tmp_path / "trace.json"):
        plait.reset_metrics()
        y, line = x @ w, sys._getframe().f_lineno
    assert_same(y, torch.full((8, 8), 8.0))
    assert_same(before, torch.ones(8, 8).cumsum(1))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [e["args"]["name"] for e in events if e["name"] == "thread_name"] == [f"device {d}" for d in range(4)]
    for device in range(4):
        own = [event for event in spans(tmp_path / "trace.json") if event["tid"] == device]
        assert [event["name"] for event in own if event["cat"] == "op"] == ["aten::mm"]
        assert Counter(e["name"] for e in own if e["cat"] == "collective") == plait.metrics()["collectives"] != {}
        assert {event["args"]["line"] for event in own} == {f"{__file__}:{line}"}
        assert all(round(a["ts"] + a["dur"] - b["ts"], 2) <= 0 for a, b in itertools.pairwise(own))


def test_after_an_exception_it_has_what_ran(tmp_path):
    with pytest.raises(KeyError), plait.trace(tmp_path / "trace.json"):
        put(torch.ones(4)).cumsum(0).cpu()
        raise KeyError
    assert {event["name"] for event in spans(tmp_path / "trace.json")} == {"aten::cumsum"}


def test_bad_uses_are_refused_before_the_block_and_leave_tracing_usable(tmp_path):
    with pytest.raises(FileNotFoundError), plait.trace(tmp_path / "absent" / "trace.json"):
        pytest.fail("the block ran")
    with pytest.raises(TypeError, match="path must be"), plait.trace(3):
        pytest.fail("the block ran")
    with plait.trace(tmp_path / "outer.json"):
        with pytest.raises(RuntimeError, match="another trace"), plait.trace(tmp_path / "inner.json"):
            pytest.fail("the block ran")
        put(torch.ones(4)).cumsum(0).cpu()
    assert len(spans(tmp_path / "outer.json")) == 4
    assert not (tmp_path / "inner.json").exists()
