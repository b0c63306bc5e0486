import os
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import plait
from support import assert_same, in_new_process, put, run_script


def test_one_device_stands_for_all():
    assert plait.device() == torch.device("plait", 0)
    assert plait.global_runtime_device_count() == plait.addressable_runtime_device_count() == 4
    assert (plait.process_index(), plait.process_count()) == (0, 1)
    with pytest.raises(ValueError, match="one PyTorch device"):
        torch.zeros(2, device="plait:1")


def test_starting_again_is_harmless_but_another_count_is_an_error():
    plait.use_spmd(4)
    plait.use_spmd()
    with pytest.raises(ValueError, match=r"already started with 4.*use_spmd\(devices=8\)"):
        plait.use_spmd(8)
    with pytest.raises(TypeError, match="integer"):
        plait.use_spmd("4")


def count_with(variables):
    os.environ.update(variables)
    return plait.global_runtime_device_count()


def test_the_environment_gives_the_default_count():
    assert in_new_process(None, count_with, {}) == 1
    assert in_new_process(None, count_with, {"PLAIT_DEVICES": "3", "PLAIT_PLATFORM": "cpu"}) == 3


@pytest.mark.parametrize(
    "variables", [{"PLAIT_DEVICES": "two"}, {"PLAIT_DEVICES": "0"}, {"PLAIT_PLATFORM": "tpu"}], ids=str
)
def test_a_bad_environment_is_named(variables):
    with pytest.raises(ValueError, match=next(iter(variables))):
        in_new_process(None, count_with, variables)


def draw_after_early_seed_and_backward(seed):
    assert str(torch.accelerator.current_accelerator()) != "plait"
    torch.manual_seed(seed)
    torch.ones(2, requires_grad=True).sum().backward()
    plait.use_spmd(2)
    x = torch.randn(4, device="plait", requires_grad=True)
    (x * x).sum().backward()
    assert_same(x.grad, 2 * x.detach().cpu())
    return x.tolist()


def test_a_seed_and_a_backward_may_come_before_the_runtime():
    early = in_new_process(None, draw_after_early_seed_and_backward, 7)
    plait.manual_seed(7)
    assert early == torch.randn(4, device="plait").tolist()
    assert early != torch.randn(4, device="plait").tolist()


def test_nothing_runs_before_a_sync_or_a_read():
    x = put(torch.ones(4)) + 1
    assert plait.metrics()["executions"] == 0
    plait.sync()
    assert plait.metrics()["executions"] == 1
    assert x.sum().item() == 8
    assert plait.metrics()["executions"] == 2


def test_compile_syncs_around_a_function_or_a_block():
    calls = []

    @plait.compile
    def double(x):
        calls.append(1)
        return x * 2

    x = put(torch.ones(3))
    results = [double(x), double(x)]
    with plait.compile():
        results.append(x * 2)
    assert (len(calls), plait.metrics()["executions"]) == (2, 3)
    assert all(result.tolist() == [2, 2, 2] for result in results)


def test_changing_numbers_compile_nothing():
    x, table = put(torch.zeros(5)), put(torch.arange(50.0).view(10, 5))
    expected = torch.zeros(5)
    for step in range(8):
        if step == 2:
            plait.reset_metrics()
        for tensor, rows in (x, table), (expected, torch.arange(50.0).view(10, 5)):
            tensor.mul_(0.5 + step).add_(rows[step], alpha=step + 0.5).clamp_(max=900.0 + step)
            tensor.add_(torch.tensor(step * 1.5)).add_(torch.full_like(tensor, step * 0.25))
        assert_same(x, expected)
    assert plait.metrics()["compiles"] == 0


def test_testing_a_mask_leaves_the_rest_pending():
    weight = torch.nn.Parameter(put(torch.ones(4)))
    loss = (weight * 2).sum()
    assert bool((torch.arange(4, device="plait") >= 0).all())
    assert plait.sharding_of(loss) is None
    assert loss.item() == 8


def test_an_op_without_a_rule_is_gathered_and_counted(mesh):
    x = torch.randn(4, 4)
    assert_same(torch.trace(put(x, mesh, ("x", "y"))), torch.trace(x))
    assert plait.metrics()["gathered_ops"] == {"aten::trace": 1}
    assert plait.metrics()["bytes_received"] == 3 * 4 * 4


def test_buffers_are_freed_at_their_last_use(mesh):
    x = put(torch.zeros(1 << 20), mesh, (("x", "y"),))
    before = plait.metrics()["peak_bytes"]
    for _ in range(50):
        x = x.sin() + 1
    plait.sync()
    assert plait.metrics()["peak_bytes"] - before <= 3.1 * (1 << 20)


def growth_without_syncing():
    total, row = torch.zeros(4, device="plait"), torch.ones(1 << 20)
    peaks = []
    for _ in range(2):
        for _ in range(400):
            total += row.to("plait")[:4]
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    assert total.tolist() == [800] * 4
    return peaks


def test_a_loop_that_never_syncs_stays_bounded():
    first, second = in_new_process(1, growth_without_syncing)
    assert second - first < 800 * 1024  # in KiB; keeping every upload would add twice that


def test_a_long_tape_is_cut_by_itself():
    x = put(torch.zeros(2))
    for _ in range(10_000):
        x = x + 1
    assert plait.metrics()["executions"] == 2
    assert x.tolist() == [10_000] * 2


def test_a_step_that_keeps_recompiling_is_told_once():
    result = run_script("""
        import torch, plait
        for length in range(1, 40):
            torch.ones(length, device=plait.device()).sum().item()
    """)
    assert result.stderr.count("plait has compiled one step") == 1
    assert "<string>:4" in result.stderr
    assert "f32[11]" in result.stderr
    assert "f32[12]" in result.stderr


class OnTheDevice(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.ones(2, device="plait")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_gets_an_error_instead_of_a_hang():
    with pytest.raises(RuntimeError, match="forked process"):
        list(torch.utils.data.DataLoader(OnTheDevice(), num_workers=1, multiprocessing_context="fork", timeout=60))


@pytest.mark.filterwarnings("ignore:plait has compiled")
def test_several_threads_train_at_once():
    def train(_):
        layer = plait.parallelize(torch.nn.Linear(8, 8), plait.make_mesh(fsdp=4))
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        for _ in range(150):
            loss = layer(torch.ones(4, 8, device="plait")).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            last = loss.item()
        return last

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(train, range(4))) < 1e-8
