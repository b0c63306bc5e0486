"""The kernels that plait prints for GPUs. Each must give the CPU's results, and compile with no spill."""

import random

import pytest
import torch
import torch.nn.functional as F

import accuracy
import gpus
import nvrtc
import plait
from random_programs import run_programs
from support import assert_same, put

pytestmark = gpus.NEEDED

# Odd sizes; rows that fill a block's registers; rows longer than a block; empty shards; a narrow broadcast.
SHAPES = [((7, 13), (13,)), ((9, 768), (768,)), ((3, 20_011), (20_011,)), ((1, 3), (3,)), ((130, 7, 6), (7, 1))]
BY_ROWS = ["rms_norm", "layer_norm", "softmax", "cross_entropy", "rotation"]


def check_chains(names):
    """The dtypes take the shapes in turn."""
    for name in names:
        rng = random.Random(name)
        for turn, shapes in enumerate(SHAPES if name in BY_ROWS else rng.sample(SHAPES, 3)):
            dtype = accuracy.DTYPES[(turn + len(name)) % 3]
            accuracy.check_chain(name, dtype, *shapes, rng, start=int(turn == 0), permutes=turn == 4)


@pytest.mark.parametrize("first", range(4))
def test_chains_and_their_gradients(first, tmp_path):
    nvrtc.run_and_compile(tmp_path, check_chains, list(accuracy.CHAINS)[first::4])


def check_long_rows():
    for name in BY_ROWS:
        for width in 8192, 20_011:
            accuracy.check_chain(name, torch.bfloat16, (3, width), (width,), random.Random(0))


def check_sums():
    for dtype, shape in zip(accuracy.DTYPES, [(3, 100_003), (20_000, 3), (40, 50, 70)], strict=True):
        accuracy.check_sums(dtype, shape)
    accuracy.check_many_totals()


def check_other_values():
    accuracy.check_integers_and_bools((37, 101))
    for dtype in accuracy.DTYPES:
        accuracy.check_special_values(dtype)


def check_adam():
    for dtype, fused in (torch.float32, False), (torch.float32, True), (torch.bfloat16, False), (torch.half, True):
        accuracy.check_adam(dtype, fused)


@pytest.mark.parametrize("check", [check_long_rows, check_sums, check_other_values, check_adam])
def test_on_one_device(check, tmp_path):
    nvrtc.run_and_compile(tmp_path, check, devices=1)


def test_random_programs(tmp_path):
    nvrtc.run_and_compile(tmp_path, run_programs, 0, 40)


def draw():
    torch.manual_seed(2**40 + 3)
    mesh = plait.make_mesh(x=2, y=2)
    calls = [("bernoulli_", 0.3), ("random_", 2, 9), ("uniform_", -1, 3), ("normal_", 1, 2), ("exponential_", 4)]
    calls += [("cauchy_",), ("log_normal_",), ("geometric_", 0.4)]
    dropped = [F.dropout(put(torch.ones(5, n).bfloat16(), mesh, ("y", "x")) * 2, 0.3) + 1 for n in (9, 64)]
    drawn = [getattr(put(torch.empty(7, 9), mesh, ("y", "x")), name)(*rest) for name, *rest in calls]
    return [tensor.cpu() for tensor in dropped + drawn]


def test_random_numbers_are_those_of_cpu_devices(tmp_path):
    actual, expected = nvrtc.run_and_compile(tmp_path, draw), draw()
    torch.testing.assert_close(actual[:5], expected[:5], rtol=0, atol=0)
    torch.testing.assert_close(actual, expected)


def check_logits_of_odd_width():
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in [(2, 9, 16), (1027, 16), (1027,)])
    targets = torch.randint(1020, 1027, (18,))

    def run(x, weight, bias):
        logits = F.linear(x.requires_grad_(), weight.requires_grad_(), bias) + F.linear(x, weight * 2)
        loss = F.cross_entropy(
            logits.flatten(0, 1).to(torch.promote_types(x.dtype, torch.float32)), targets.to(x.device)
        )
        return logits.detach().flatten(), *torch.autograd.grad(loss, (x, weight))

    versions = (
        run(*(t.detach().to(where) for t in (x, weight, bias))) for where in ("plait", "cpu", torch.float64)
    )
    for compared in zip(*versions, strict=True):
        accuracy.assert_within_bound(*compared)


def test_a_ragged_matmul(tmp_path):
    nvrtc.run_and_compile(tmp_path, check_logits_of_odd_width, devices=1)


def index_past_two_to_the_31():
    """The mock runs only a launch's first and last blocks, and only the ends are read."""
    if not gpus.REAL:
        gpus.mock().settings.edge_blocks = 2
    rows, row = (1 << 15) + 1, torch.arange(1 << 16).to(torch.int8)
    x = put(row) * 3 + put(torch.arange(rows).to(torch.int8))[:, None]
    plait.sync()
    ends = torch.stack([row * 3, row * 3 + (rows - 1) % 256])
    assert_same(x[-1, -64:], ends[1, -64:])
    assert_same(((x.flatten() + 1) * 2)[-64:], (ends[1, -64:] + 1) * 2)
    assert_same((x.float() / 2).sum(-1)[-1], (ends[1].float() / 2).sum())
    torch.manual_seed(1)
    kept = torch.empty_like(x).flatten().bernoulli_(0.5)[-64:].cpu()
    assert 0 < kept.sum() < 64


def test_indexing_past_two_to_the_31(tmp_path):
    nvrtc.run_and_compile(tmp_path, index_past_two_to_the_31, devices=1)


def add_one_and_double():
    return ((put(torch.ones(9)) + 1) * 2).cpu()


def test_kernels_are_kept_on_disk_and_a_damaged_one_is_compiled_again(tmp_path):
    def run():
        assert gpus.on_gpus(add_one_and_double, devices=1, cache=tmp_path).tolist() == [4] * 9
        (file,) = tmp_path.glob("plait/kernels/*")
        return file, file.stat().st_ino

    file, first = run()
    assert run() == (file, first)
    whole = file.read_bytes()
    file.write_bytes(whole[:-100])
    run()
    assert file.stat().st_size == len(whole)
