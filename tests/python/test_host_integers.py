"""A model's tests of its masks, and the checks of its ids, must not wait for the devices."""

import pytest
import torch

import plait
from support import assert_same, put


def test_a_condition_on_the_hosts_integers_launches_nothing(mesh):
    mask = put(torch.tensor([[1, 1, 0], [1, 1, 1]]), mesh, ("x", None))
    positions = torch.arange(3, device="plait")
    assert not mask.all()
    assert (mask[1] == 1).all()
    assert (positions.diff().cumsum(0)[-1] == 2).item()
    assert plait.metrics()["executions"] == 0
    assert_same(mask.cumsum(1) + positions, torch.tensor([[1, 3, 4], [1, 3, 5]]))


def test_it_leaves_the_hosts_values_as_they_were():
    ids = put(torch.tensor([1, 2]))
    ids += 1
    for _ in range(2):
        assert ids.sum() == 5
    assert ids.tolist() == [2, 3]


def test_a_condition_on_reals_or_on_a_computed_tensor_runs_on_the_devices():
    assert (put(torch.ones(3)) > 0).all()
    computed = put(torch.tensor([1, 2])) * 2
    plait.sync()
    assert (computed > 1).all()
    assert plait.metrics()["executions"] == 3


def test_an_op_that_fails_on_the_way_is_raised():
    ids = put(torch.tensor([1, 2]))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        bool((ids // (ids - 1)).any())


def test_shifted_labels_are_checked_at_the_call():
    table, labels = torch.randn(5, 2), torch.tensor([-100, 4, 0, 7])

    def look_up(table, labels):
        return torch.nn.functional.embedding(labels.masked_fill(labels == -100, 1).roll(1), table)

    assert_same(look_up(put(table), put(labels)[:3]), look_up(table, labels[:3]))
    with pytest.raises(IndexError, match="out of range"):
        look_up(put(table), put(labels))
