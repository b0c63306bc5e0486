"""Chains that fuse, and the bound on their error in every dtype, on whatever devices are running."""

import random

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import plait
from support import assert_same, put, random_spec

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
EPSILON = torch.finfo(torch.float32).eps


def rotate(x, y):
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1) * y + x


def rms_norm(x, y):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return y * (wide * torch.rsqrt(wide.pow(2).mean(-1, True) + 1e-6)).to(x.dtype)


def cross_entropy(x, y):
    scores = (x + y).reshape(-1, x.shape[-1])
    targets = torch.arange(len(scores)) * 7 % x.shape[-1]
    targets[1::3] = -100
    return F.cross_entropy(scores, targets.to(x.device), reduction="none").reshape(*x.shape[:-1], 1)


# Each takes a tensor and one that broadcasts to it.
CHAINS = {
    "arithmetic": lambda x, y: (
        (1 - x * y / (y.abs() + 2)).sub(y, alpha=3).add(x, alpha=0.5).square().add(1).reciprocal()
    ),
    "powers": lambda x, y: (x**2 + 1) ** 0.5 + (y**2 + 1) ** -0.5 + x**3,
    "functions": lambda x, y: (x * y).tanh().exp().log1p() + (x.erf() + 3).log().sqrt() + y.sigmoid() * 2,
    "waves": lambda x, y: (x * 2).sin() * y.cos() + x.tanh().expm1(),
    "activations": lambda x, y: F.silu(x) * y + F.gelu(x * 2) + F.gelu(x + y, approximate="tanh") + (x - y).relu(),
    "extremes": lambda x, y: torch.maximum(x * 2, y) + torch.minimum(x, y * 2) - (x * 4).amax(-1, True),
    "choices": lambda x, y: torch.where((x > y) & (x <= 1), x, y * 2).masked_fill(x < -1, 3).clamp(-0.5, 4),
    "rms_norm": rms_norm,
    "layer_norm": lambda x, y: F.layer_norm(x + 4, x.shape[-1:]) * y,
    "softmax": lambda x, y: (x + y).softmax(-1) * x,
    "cross_entropy": cross_entropy,
    "rotation": rotate,
    "one_column": lambda x, y: (x * y)[..., 1:2].tanh() * x + F.pad(x[..., :1] * 2, (0, x.shape[-1] - 1)),
    "update": lambda x, y: torch.lerp(x * 1, y, 0.1).addcmul(x, y, value=0.3).addcdiv(x, y * y + 1, value=-2),
}


def assert_within_bound(ours, eager, exact, magnitudes=0.0, note=""):
    """Twice eager PyTorch's largest error, one rounding, and float32's error in summing terms of those magnitudes.

    Infinities and NaNs must be where eager PyTorch has them."""
    assert (ours.dtype, ours.shape) == (eager.dtype, eager.shape), note
    rounding, ours, eager, exact = torch.finfo(ours.dtype), ours.cpu().double(), eager.double(), exact.detach()
    special = ~eager.isfinite()
    torch.testing.assert_close(ours[special], eager[special], equal_nan=True, msg=lambda text: f"{note}: {text}")
    counted = ~special & exact.isfinite()
    of_eager = (eager - exact).where(counted, 0).abs().max()
    bound = 2 * of_eager + rounding.eps * (exact.abs() + rounding.tiny) + EPSILON * magnitudes
    excess = ((ours - exact).abs() / bound).where(counted, 0).max()
    assert excess <= 1, f"{note}: {excess:.3g} times the bound, where eager's largest error is {of_eager:.3g}"


class SumsThatErr(TorchDispatchMode):
    """Shows how far float32's error in a sum within a chain, such as a broadcast's gradient, moves the results."""

    def __torch_dispatch__(self, op, types, arguments, options=None):
        result = op(*arguments, **options or {})
        if op.overloadpacket is torch.ops.aten.sum and result.is_floating_point():
            result += EPSILON * op(arguments[0].abs(), *arguments[1:], **options or {})
        return result


def check_chain(name, dtype, shape, other_shape, rng, start=0, permutes=False):
    """The result and both gradients, under a random sharding. The first operand begins at `start` in its memory."""
    mesh = plait.make_mesh(x=-1, y=min(2, plait.global_runtime_device_count()))
    order = rng.sample(range(len(shape)), len(shape)) if permutes else list(range(len(shape)))
    stored = [shape[d] + start for d in order]
    x, y = torch.randn(stored).to(dtype).requires_grad_(), torch.randn(other_shape).to(dtype).requires_grad_()
    specs = [random_spec(rng, mesh, t.dim()) for t in (x, y)]

    def run(a, b):
        view = a[(slice(start, None),) * a.dim()].permute([order.index(d) for d in range(len(order))])
        result = CHAINS[name](view, b)
        weights = torch.rand(result.shape, generator=torch.Generator().manual_seed(0)).to(dtype)
        return [result.detach(), *torch.autograd.grad(result, (a, b), weights.to(result))]

    ours = run(*(put(t, mesh, spec) for t, spec in zip((x, y), specs, strict=True)))
    exact = run(x.double(), y.double().expand(shape))
    with SumsThatErr():
        erring = run(x.double(), y.double().expand(shape))
    magnitudes = [(moved - value).abs() / EPSILON for moved, value in zip(erring, exact, strict=True)]
    magnitudes[2] = (magnitudes[2] + exact[2].abs()).sum_to_size(other_shape)
    exact[2] = exact[2].sum_to_size(other_shape)
    for place, compared in enumerate(zip(ours, run(x, y), exact, magnitudes, strict=True)):
        assert_within_bound(*compared, note=f"{name}, result {place}, {shape}, {order}, {specs}")


def check_sums(dtype, shape):
    x = (torch.randn(shape) / 8).to(dtype)
    moved = put(x, plait.get_1d_mesh(), (None,) * len(shape))
    for dims in [-1], list(range(len(shape) - 1)), list(range(len(shape))):
        exact = (x.double() * 2).sum(dims), (x.double() * 2).abs().sum(dims)
        assert_within_bound((moved * 2).sum(dims), (x * 2).sum(dims), *exact, note=f"{shape} over {dims}")


def check_many_totals():
    x = torch.randint(9, (5, 7)).float()
    moved = put(x)
    totals = [(moved * factor).sum() for factor in range(11)]
    assert_same(torch.stack(totals), x.sum() * torch.arange(11))


def check_integers_and_bools(shape):
    """These are exact, and wrap round as PyTorch's do."""
    mesh, rng = plait.make_mesh(x=-1, y=min(2, plait.global_runtime_device_count())), random.Random(0)

    def chain(x, y):
        wrapped = (x * y - y).abs() * 3 + torch.maximum(-x, y)
        flags = ((wrapped > y) ^ (x == y)) | ~(x != 0)
        return wrapped, flags, torch.where(flags, wrapped, x).long() + 2**40, (wrapped.float() / 4).long() * flags

    for dtype in torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64:
        x, y = (torch.randint(-(2**40), 2**40, size).to(dtype) for size in (shape, shape[-1:]))
        moved = [put(t, mesh, random_spec(rng, mesh, t.dim())) for t in (x, y)]
        for ours, theirs in zip(chain(*moved), chain(x, y), strict=True):
            assert_same(ours, theirs, rtol=0, atol=0)


def check_special_values(dtype):
    inf, nan = float("inf"), float("nan")
    x = torch.tensor(
        [[0.0, -1, 100, -100, inf], [1, nan, 2, -inf, 3], [-inf] * 5, [7.0] * 5, [-0.0, -inf, 1, 2, 3]]
    )

    def results(x):
        functions = [torch.relu, torch.sigmoid, torch.tanh, torch.rsqrt, torch.log, torch.exp, F.silu]
        rows = [x.amax(-1, True), x.softmax(-1), x.log_softmax(-1), F.layer_norm(x, (5,)), x.clamp(-2, 2)]
        return [function(x) for function in functions] + rows

    all_three = zip(results(put(x.to(dtype)) * 1), results(x.to(dtype)), results(x.double()), strict=True)
    for place, compared in enumerate(all_three):
        assert_within_bound(*compared, note=f"result {place}")


def check_adam(dtype, fused):
    """Three steps, with clipping, of parameters of odd sizes."""

    def train(device, dtype):
        generator = torch.Generator().manual_seed(0)
        shapes = [(5, 7), (1,), (3001,), (64, 33), ()]
        values = [[torch.randn(shape, generator=generator).bfloat16() for shape in shapes] for _ in range(4)]
        weights = [value.to(device, dtype).requires_grad_() for value in values[0]]
        optimizer = torch.optim.AdamW(weights, 0.1, eps=1e-3, fused=fused)
        for gradients in values[1:]:
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient.to(device, dtype)
            torch.nn.utils.clip_grad_norm_(weights, 30)
            optimizer.step()
        return torch.cat([weight.detach().flatten() for weight in weights])

    assert_within_bound(train("plait", dtype), train("cpu", dtype), train("cpu", torch.float64))
