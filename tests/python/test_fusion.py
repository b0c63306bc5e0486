"""Fused chains against the CPU, over layouts, shardings, special values and instruction sets."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

import plait
from support import assert_same, in_new_process, put, random_spec, run_script


def rotate(x, y):
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1) * y + x


CHAINS = {
    "arithmetic": lambda x, y: (
        (1 - x * y / (y.abs() + 2)).sub(y, alpha=3).add(x, alpha=0.5).square().add(1).reciprocal()
    ),
    "powers": lambda x, y: (x**2 + 1) ** 0.5 + (y**2 + 1) ** -0.5 + x**3,
    "functions": lambda x, y: (x * y).tanh().exp().log1p() + (x.erf() + 3).log().sqrt() + y.sigmoid() * 2,
    "activations": lambda x, y: F.silu(x) * y + F.gelu(x * 2) + F.gelu(x + y, approximate="tanh") + (x - y).relu(),
    "extremes": lambda x, y: torch.maximum(x * 2, y) + torch.minimum(x, y * 2) - (x * 3).amax(-1, True),
    "norm": lambda x, y: y * (x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-6)),
    "rotation": rotate,
    "update": lambda x, y: torch.lerp(x * 1, y, 0.1).addcmul(x, y, value=0.3).addcdiv(x, y * y + 1, value=-2),
    "total": lambda x, y: (x * y).square().sum() * x,
}
SHAPES = [((3000,), (3000,)), ((5, 1, 1300), (1300,)), ((130, 7, 6), (7, 1)), ((2, 3, 4, 18), (2, 1, 4, 18))]


def check_chain(name):
    rng = random.Random(name)
    torch.manual_seed(0)
    mesh = plait.make_mesh(x=-1, y=min(2, plait.global_runtime_device_count()))
    for shapes in SHAPES * 2 + [((300, 700), (700,))]:
        order = rng.sample(range(len(shapes[0])), len(shapes[0]))
        x = torch.randn([shapes[0][d] for d in order], requires_grad=True)
        y = torch.randn(shapes[1], requires_grad=True)
        moved = [put(t, mesh, random_spec(rng, mesh, t.dim())) for t in (x, y)]
        weights, results = torch.rand(shapes[0]), []
        for a, b in moved, (x.double(), y.double()):
            result = CHAINS[name](a.permute([order.index(d) for d in range(len(order))]), b)
            results.append([result, *torch.autograd.grad(result, (a, b), weights.to(result))])
        for ours, exact in zip(*results, strict=True):
            assert (ours.cpu() - exact).norm() <= 2e-5 * exact.norm(), (shapes, order)


@pytest.mark.parametrize("name", CHAINS)
def test_chains_and_their_gradients(name):
    check_chain(name)


def check_all_chains():
    for name in CHAINS:
        check_chain(name)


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


@pytest.mark.parametrize(
    "function", [torch.relu, torch.sigmoid, torch.tanh, torch.rsqrt, torch.log, F.silu, lambda x: x.amax(-1, True)]
)
def test_special_values(function):
    x = torch.tensor([[0.0, -1, 100, -100, float("inf")], [1, float("nan"), 2, float("-inf"), 3]])
    torch.testing.assert_close(function(put(x) * 1).cpu(), function(x), equal_nan=True)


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
