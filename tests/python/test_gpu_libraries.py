"""What plait leaves to PyTorch's CUDA kernels, and the traits of those that it must allow for."""

import pytest
import torch
import torch.nn.functional as F

import gpus
import plait
from gpus import on_gpus
from support import assert_same, put, relative_error

pytestmark = gpus.NEEDED
needs_the_mock = pytest.mark.skipif(gpus.REAL, reason="reads the mock's journal")


def prefer(kernel):
    if not gpus.REAL:
        gpus.mock().settings.prefers_cudnn = kernel == "cudnn"
    elif kernel != "cudnn":
        torch.backends.cuda.enable_cudnn_sdp(False)


def compare_attention(dtype, bound, spec, shapes, options):
    """`shapes` are the heads, length and width of the query, the key and the value."""
    inputs = [torch.randn(3, *shape).to(dtype).requires_grad_() for shape in shapes]
    moved = [put(t, plait.make_mesh(x=2, y=2), spec) for t in inputs]
    wide = {
        name: value.double() if getattr(value, "dtype", None) == dtype else value for name, value in options.items()
    }
    expected = F.scaled_dot_product_attention(*(t.double() for t in inputs), **wide, enable_gqa=True)
    options = {name: put(value) if name == "attn_mask" else value for name, value in options.items()}
    actual = F.scaled_dot_product_attention(*moved, **options, enable_gqa=True)
    gradient = torch.randn(expected.shape).to(dtype)
    expected.backward(gradient.double())
    actual.backward(put(gradient))
    plait.sync()
    pairs = [(actual, expected), *((a.grad, b.grad) for a, b in zip(moved, inputs, strict=True))]
    errors = [relative_error(ours.double(), theirs.double()) for ours, theirs in pairs]
    assert all(error < bound for error in errors), (errors, spec, shapes, list(options))


def check_attention(dtype, bound, kernel):
    prefer(kernel)
    blind = torch.rand(3, 1, 33, 20) > 0.3
    blind[0, 0, 1] = False
    for heads, queries, keys, width, value_width, options in [
        (2, 33, 33, 16, 16, {"is_causal": True}),
        (2, 33, 20, 12, 12, {"is_causal": True, "scale": 0.3}),
        (2, 33, 20, 12, 12, {"attn_mask": blind}),
        (2, 33, 20, 8, 8, {"attn_mask": torch.randn(1, 20).to(dtype)}),
        (4, 64, 64, 64, 64, {"attn_mask": torch.rand(3, 1, 64, 64) > 0.3}),
        (4, 40, 40, 48, 32, {"is_causal": True}),
        (4, 17, 17, 256, 256, {}),
    ]:
        shapes = (4, queries, width), (heads, keys, width), (heads, keys, value_width)
        compare_attention(dtype, bound, ("x", "y", None, None), shapes, options)
    # Round a ring, some of whose blocks a row may not see at all.
    padding = torch.arange(72) < torch.tensor([72, 30, 1])[:, None, None, None]
    huge = torch.zeros(padding.shape, dtype=dtype).masked_fill(~padding, torch.finfo(dtype).min)
    for options in {"is_causal": True}, {"attn_mask": padding}, {"attn_mask": huge}:
        compare_attention(
            dtype, bound, (None, None, ("x", "y"), None), [(4, 72, 16), (2, 72, 16), (2, 72, 16)], options
        )


@pytest.mark.parametrize(
    ("dtype", "bound", "kernel"),
    [
        (torch.float64, 1e-12, "math"),
        (torch.float32, 1e-5, "efficient"),
        (torch.bfloat16, 2e-2, "cudnn"),
        (torch.bfloat16, 2e-2, "flash"),
        (torch.float16, 3e-3, "cudnn"),
    ],
    ids=str,
)
def test_attention(dtype, bound, kernel):
    on_gpus(check_attention, dtype, bound, kernel)


def check_attention_with_dropout(dtype, bound, kernel):
    """With the identity for values, the result shows which weights were kept."""
    prefer(kernel)
    inputs = [torch.randn(2, 4, 64, 64).to(dtype) for _ in range(2)] + [torch.eye(64).repeat(2, 4, 1, 1).to(dtype)]
    gradient, results = torch.randn(2, 4, 64, 64).to(dtype), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        moved = [put(t.requires_grad_(), plait.make_mesh(x=2, y=2), ("x", "y", None, None)) for t in inputs]
        result = F.scaled_dot_product_attention(*moved, dropout_p=0.25, scale=0.05)
        result.backward(put(gradient))
        results.append(result.detach().cpu())
    kept = results[2] != 0
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0] != 0, kept)
    assert not torch.equal(kept[0], kept[1])
    assert abs(kept.float().mean() - 0.75) < 0.02
    q, k, v = (t.detach().double().requires_grad_() for t in inputs)
    expected = ((q @ k.mT * 0.05).softmax(-1) * kept / 0.75) @ v
    expected.backward(gradient.double())
    for ours, exact in (result, expected), *((a.grad, b.grad) for a, b in zip(moved, (q, k, v), strict=True)):
        assert relative_error(ours.double(), exact) < bound


@pytest.mark.parametrize(
    ("dtype", "bound", "kernel"),
    [(torch.float32, 1e-5, "efficient"), (torch.bfloat16, 2e-2, "cudnn"), (torch.float16, 3e-3, "flash")],
    ids=str,
)
def test_backward_drops_what_forward_dropped(dtype, bound, kernel):
    on_gpus(check_attention_with_dropout, dtype, bound, kernel)


def check_grouped_matmuls():
    mesh, ends = plait.make_mesh(x=2, y=2), torch.tensor([3, 3, 20, 37], dtype=torch.int32)
    for spec in (None, None, None), ("x", None, "y"), (("x", "y"), None, None):
        inputs = [torch.randn(shape).bfloat16().requires_grad_() for shape in [(37, 16), (4, 16, 32)]]
        moved, gradient = [put(inputs[0]), put(inputs[1], mesh, spec)], torch.randn(37, 32).bfloat16()
        expected, actual = torch._grouped_mm(*inputs, ends), torch._grouped_mm(*moved, put(ends))
        expected.backward(gradient)
        actual.backward(put(gradient))
        for ours, theirs in (actual, expected), *((a.grad, b.grad) for a, b in zip(moved, inputs, strict=True)):
            assert relative_error(ours.float(), theirs.float()) < 1e-2, spec


def test_grouped_matmuls():
    on_gpus(check_grouped_matmuls)


def use_what_cuda_lacks():
    whole = torch.randint(9, (1, 2, 6, 6))
    torch.use_deterministic_algorithms(True)
    for call in lambda x: x[0, 0] @ x[0, 1], lambda x: F.conv2d(x, x), lambda x: F.max_pool2d(x, 2):
        assert_same(call(put(whole)), call(whole))
    assert put(whole).int().histc(9, 0, 8).tolist() == whole.flatten().bincount(minlength=9).tolist()
    with pytest.raises(IndexError, match="out of"):
        F.embedding(put(torch.tensor([9.0])).long(), put(torch.ones(4, 3)), max_norm=1).cpu()


def test_integer_ops_and_renormalised_embeddings():
    on_gpus(use_what_cuda_lacks)


def normalise_by_running_statistics():
    x, weight, mean, variance = (torch.rand(shape) + 1 for shape in [(4, 3, 5), 3, 3, 3])

    def run(x, weight, mean, variance):
        results = torch.native_batch_norm(
            x.requires_grad_(), weight.requires_grad_(), None, mean, variance, False, 0, 0.1
        )
        return *results, *torch.autograd.grad(results[0].square().sum(), (x, weight))

    ours = run(put(x, plait.get_1d_mesh(), (0, None, None)), *map(put, (weight, mean, variance)))
    for actual, expected in zip(ours, run(x, weight, mean, variance), strict=True):
        assert_same(actual, expected)


def test_a_frozen_batch_norm_on_a_split_batch():
    on_gpus(normalise_by_running_statistics)


def invert_on_every_device():
    matrices = torch.eye(3) * torch.arange(1.0, 5)[:, None, None]
    assert_same(put(matrices, plait.get_1d_mesh(), (0, None, None)).cholesky_inverse(), matrices.cholesky_inverse())


def test_all_devices_may_begin_with_linear_algebra_at_once():
    on_gpus(invert_on_every_device)


def read_memory_during_a_bmm():
    x = put(torch.ones(4, 8, 8))
    for _ in range(20):
        x = x @ x / 8
        plait.sync()
        torch.accelerator.memory_stats()
        torch.accelerator.reset_peak_memory_stats()
        torch.accelerator.empty_cache()
    assert_same(x, torch.ones(4, 8, 8))


def test_a_kernel_that_needs_the_gil_does_not_deadlock():
    on_gpus(read_memory_during_a_bmm)


def layouts_in_a_convolutional_block():
    block = torch.nn.Sequential(
        torch.nn.Conv2d(4, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU(), torch.nn.MaxPool2d(2)
    )
    block = block.to("plait", memory_format=torch.channels_last)
    block(torch.randn(2, 6, 6, 4).to("plait").permute(0, 3, 1, 2)).sum().backward()
    plait.sync(wait=True)
    return gpus.mock().layouts()


@needs_the_mock
def test_images_stay_channels_last():
    layouts = dict(on_gpus(layouts_in_a_convolutional_block, devices=1))
    for op in "native_batch_norm", "max_pool2d_with_indices", "native_batch_norm_backward":
        assert "channels_last" in layouts[op], layouts
