import pytest
import torch
import torch.nn.functional as F
from scipy import stats

import plait
from support import in_new_process, put


def draws(spec):
    mesh = plait.get_1d_mesh()
    torch.manual_seed(3)
    ones = put(torch.ones(6, 10), mesh, spec)
    values = [torch.randn(6, 10, device="plait"), ones.clone().uniform_(), F.dropout(ones, 0.4)]
    values += [torch.randint(100, (6, 10), device="plait"), torch.bernoulli(ones / 2), torch.poisson(ones)]
    values += [F.scaled_dot_product_attention(*[ones.view(6, 1, 10, 1)] * 3, dropout_p=0.5).view(6, 10)]
    return [plait.mark_sharding(value, mesh, spec).tolist() for value in values]


def test_one_seed_gives_the_same_bits_on_every_mesh():
    expected = in_new_process(1, draws, (None, None))
    for spec in (0, None), (None, 0):
        assert draws(spec) == in_new_process(2, draws, spec) == expected


def test_each_device_draws_only_its_own_part(mesh):
    before = plait.metrics()["peak_bytes"]
    x = plait.mark_sharding(torch.randn(1024, 1024, device="plait"), mesh, ("x", "y"))
    plait.sync()
    assert plait.metrics()["peak_bytes"] - before == x.nbytes // 4


@pytest.mark.parametrize(
    ("method", "arguments", "distribution"),
    [
        ("uniform_", (-1, 3), stats.uniform(-1, 4)),
        ("normal_", (1, 2), stats.norm(1, 2)),
        ("exponential_", (4,), stats.expon(scale=0.25)),
        ("cauchy_", (1, 2), stats.cauchy(1, 2)),
        ("log_normal_", (0, 0.5), stats.lognorm(0.5)),
    ],
)
def test_continuous_distributions(mesh, method, arguments, distribution):
    x = getattr(put(torch.empty(300, 301), mesh, ("x", "y")), method)(*arguments).cpu()
    assert stats.kstest(x.flatten(), distribution.cdf).pvalue > 1e-3
    for a, b in (x[:150], x[150:]), (x[:, 1:], x[:, :-1]):  # other devices' elements, and neighbours
        assert stats.spearmanr(a.flatten(), b.flatten()).pvalue > 1e-3


@pytest.mark.parametrize(
    ("method", "arguments", "distribution"),
    [
        ("bernoulli_", (0.3,), stats.bernoulli(0.3)),
        ("random_", (2, 9), stats.randint(2, 9)),
        ("geometric_", (0.4,), stats.geom(0.4)),
    ],
)
def test_discrete_distributions(method, arguments, distribution):
    x = getattr(torch.empty(50_000, dtype=torch.long, device="plait"), method)(*arguments).cpu()
    for value in range(10):
        assert stats.binomtest(int((x == value).sum()), len(x), distribution.pmf(value)).pvalue > 1e-4


def test_low_precision_never_reaches_the_open_end():
    assert torch.rand(100_000, dtype=torch.bfloat16, device="plait").max().item() < 1


def test_states_and_generators():
    state = torch.plait.get_rng_state()
    first = torch.rand(3, device="plait").tolist()
    assert torch.rand(3, device="plait").tolist() != first
    torch.plait.set_rng_state(state)
    assert torch.rand(3, device="plait").tolist() == first
    assert torch.rand(3, device="plait", generator=torch.Generator("plait").manual_seed(0)).tolist() == first
    assert sorted(torch.randperm(9, device="plait").tolist()) == list(range(9))
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(3, device="plait", generator=torch.Generator())


def test_new_draws_compile_nothing():
    for step in range(4):
        if step == 1:
            plait.reset_metrics()
        F.dropout(torch.ones(7, device="plait"), 0.1 * (step + 1)).sum().item()
    assert plait.metrics()["compiles"] == 0
