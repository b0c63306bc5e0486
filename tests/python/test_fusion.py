"""Fused chains against the CPU, over layouts, shardings, special values and instruction sets."""

import os
import random

import pytest
import torch

import accuracy
import plait
from support import assert_same, in_new_process, put, run_script

SHAPES = [((3000,), (3000,)), ((5, 1, 1300), (1300,)), ((130, 7, 6), (7, 1)), ((2, 3, 4, 18), (2, 1, 4, 18))]


def check_chain(name, dtype):
    rng = random.Random(name)
    torch.manual_seed(0)
    for start, shapes in [*((start, each) for start in (0, 1) for each in SHAPES), (0, ((300, 700), (700,)))]:
        accuracy.check_chain(name, dtype, *shapes, rng, start, permutes=True)


@pytest.mark.parametrize("dtype", accuracy.DTYPES, ids=str)
@pytest.mark.parametrize("name", accuracy.CHAINS)
def test_chains_and_their_gradients(name, dtype):
    check_chain(name, dtype)


def check_all_chains():
    for dtype in accuracy.DTYPES:
        for name in accuracy.CHAINS:
            check_chain(name, dtype)
    accuracy.check_integers_and_bools((37, 101))


def test_one_device_with_several_threads():
    in_new_process(1, check_all_chains)


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_lower_instruction_sets(capability):
    result = run_script(
        "import plait, test_fusion; plait.use_spmd(2); test_fusion.check_all_chains()",
        env=os.environ | {"ATEN_CPU_CAPABILITY": capability},
        cwd=os.path.dirname(__file__),
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("dtype", accuracy.DTYPES, ids=str)
def test_special_values(dtype):
    accuracy.check_special_values(dtype)


@pytest.mark.parametrize("dtype", accuracy.DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(3, 100_003), (50_000, 3), (40, 50, 70)], ids=str)
def test_long_sums(dtype, shape):
    accuracy.check_sums(dtype, shape)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", accuracy.DTYPES, ids=str)
def test_adam(dtype, fused):
    accuracy.check_adam(dtype, fused)


def test_an_optimizer_step_needs_no_temporaries():
    weights = [torch.nn.Parameter(torch.randn(1 << 18, device="plait")) for _ in range(8)]
    optimizer = torch.optim.AdamW(weights)
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    for _ in range(3):
        plait.reset_metrics()
        before = plait.metrics()["peak_bytes"]
        optimizer.step()
        plait.sync()
    assert plait.metrics()["peak_bytes"] == before


@pytest.mark.parametrize(("rows", "depth", "columns"), [(12, 1, 16), (13, 37, 49), (70, 300, 290), (1040, 80, 33)])
@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
def test_matrix_products_of_any_shape_and_layout(rows, depth, columns, transposed):
    def products(a, b, bias):
        a, b = (t.mT if name in transposed else t for name, t in zip("ab", (a, b), strict=True))
        scaled = torch.addmm(bias, a[0], b[1], alpha=2), torch.addmm(bias, a[0], b[1], beta=0.5)
        return a[0] @ b[0], a @ b, torch.addmm(bias, a[1], b[0]), *scaled

    # Small integers, so that the order of the sums does not matter.
    inputs = [torch.randint(-4, 5, shape).float() for shape in [(2, rows, depth), (2, depth, columns), (columns,)]]
    inputs[:2] = (t.mT.contiguous() if name in transposed else t for name, t in zip("ab", inputs, strict=False))
    for ours, theirs in zip(products(*map(put, inputs)), products(*inputs), strict=True):
        assert_same(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("odd", range(3))
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_a_product_of_mixed_dtypes_is_refused(odd, dtype):
    operands = [torch.ones(16, 16, dtype=dtype if place == odd else None) for place in range(3)]
    for product in torch.addmm, lambda c, a, b: c @ a @ b:
        with pytest.raises(RuntimeError, match="dtype"):
            product(*map(put, operands)).cpu()
