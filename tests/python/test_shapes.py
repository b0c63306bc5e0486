"""The shape functions in C++, which a program without Python depends on."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import plait
from support import assert_same, run_script


def ids(x, count, *shape):
    return (torch.arange(torch.Size(shape).numel()) % count).view(shape).to(x.device)


def batch_norm(x, weight, training):
    mean, variance = torch.zeros_like(weight), torch.ones_like(weight)
    return F.batch_norm(x, mean, variance, weight, weight, training)


# Each is a function and the shapes of its arguments.
CALLS = {
    "relu": (torch.relu, [5, 7, 3]),
    "abs": (torch.abs, [5, 1, 3]),
    "broadcast": (torch.addcmul, [5, 1, 7], [6, 1], []),
    "where": (lambda x, y: torch.where(x > 0, y, 2), [5, 7], [4, 1, 7]),
    "promotion": (lambda x: x * ids(x, 3, 7) / 2 + ids(x, 3, 5, 1) // 2, [5, 7]),
    "in place": (lambda x, y: x.clone().mul_(y).relu_(), [5, 7], [7]),
    "masked_fill": (lambda x: x.masked_fill(x[0] > 0, 3), [5, 7]),
    "products": (lambda x, w, b: F.linear(x @ x.mT, w, b), [3, 5, 7], [9, 5], [9]),
    "reductions": (lambda x: x.sum(0) + x.mean(-1, keepdim=True) + x.var() + x.max(1).values[0], [5, 7, 7]),
    "softmax": (lambda x: x.softmax(1) + x.log_softmax(0), [5, 7, 3]),
    "topk": (lambda x: x.topk(4).values, [5, 7]),
    "cat": (lambda x, y: torch.cat([x, y], 1), [2, 3, 4, 5], [2, 6, 4, 5]),
    "embedding": (lambda w: F.embedding(ids(w, 11, 3, 5), w, padding_idx=9), [11, 7]),
    "index": (lambda x: x[ids(x, 5, 9)].gather(1, ids(x, 7, 9, 2)).index_select(0, ids(x, 9, 4)), [5, 7]),
    "cross_entropy": (lambda x: F.cross_entropy(x, ids(x, 7, 5), label_smoothing=0.1), [5, 7]),
    "cross_entropy 2d": (lambda x: F.cross_entropy(x, ids(x, 7, 5, 3, 2), reduction="none"), [5, 7, 3, 2]),
    "losses": (lambda x, y: F.mse_loss(x, y) + F.huber_loss(x, y, reduction="none"), [5, 7], [5, 7]),
    "layer_norm": (lambda x, w: F.layer_norm(x, [7, 3], w, w), [5, 7, 3], [7, 3]),
    "batch_norm": (lambda x, w: batch_norm(x, w, True), [5, 6, 3, 4], [6]),
    "batch_norm eval": (lambda x, w: batch_norm(x, w.detach(), False), [5, 6, 3, 4], [6]),
    "group_norm": (lambda x, w: F.group_norm(x, 2, w, w), [5, 6, 3, 4], [6]),
    "conv1d": (lambda x, w: F.conv1d(x, w, dilation=2), [2, 3, 11], [4, 3, 3]),
    "conv2d": (lambda x, w, b: F.conv2d(x, w, b, (2, 3), (1, 0), groups=2), [2, 4, 9, 8], [6, 2, 3, 2], [6]),
    "conv_transpose2d": (lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1, 2), [2, 4, 5, 3], [4, 3, 3, 2]),
    "pools": (lambda x: F.adaptive_avg_pool2d(F.avg_pool2d(F.max_pool2d(x, 2), 2, 1), (3, 2)), [2, 3, 12, 13]),
    "attention": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True),
        [2, 4, 5, 8],
        [2, 2, 5, 8],
    ),
}


class Types(TorchDispatchMode):
    """Notes the results' types of each op, forward and backward."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        for number, t in enumerate(tree_leaves(results)):
            strides = None if t is None else [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1]
            self.seen.setdefault((op, number), []).append(None if t is None else (t.shape, t.dtype, strides))
        return results


def run(name, device, dtype, permuted):
    function, *shapes = CALLS[name]
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=dtype) for shape in shapes]
    if permuted and name == "attention":
        inputs = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs]
    elif permuted and name != "group_norm":  # whose gradient PyTorch makes contiguous on any device but the CPU
        inputs = [
            x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x.t().contiguous().t() for x in inputs
        ]
    inputs = [x.to(device).requires_grad_() for x in inputs]
    with Types() as types:
        result = function(*inputs)
        gradients = torch.autograd.grad(result.square().sum(), inputs, materialize_grads=True)
    return [result, *gradients], types.seen


@pytest.mark.parametrize("permuted", [False, True], ids=["contiguous", "permuted"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_each_result_has_the_shape_dtype_and_strides_of_the_cpus(name, dtype, permuted):
    expected, their_types = run(name, "cpu", dtype, permuted)
    actual, our_types = run(name, "plait", dtype, permuted)
    assert plait.metrics()["executions"] == 0
    # Composite ops copy and reshape in their own ways on the CPU.
    computed = [key for key in their_types if not key[0].is_view and key[0] is not torch.ops.aten._to_copy.default]
    assert {key: our_types.get(key) for key in computed} == {key: their_types[key] for key in computed}
    if dtype == torch.float64:
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs)


def test_none_needs_a_meta_kernel_in_python():
    result = run_script(f"""
        import sys
        sys.path.insert(0, {__file__.rpartition("/")[0]!r})
        import torch, plait, test_shapes

        device = plait.device()
        for name, (function, *shapes) in test_shapes.CALLS.items():
            function(*(torch.ones(shape, device=device, requires_grad=True) for shape in shapes)).sum().backward()
            assert "sympy" not in sys.modules, name
    """)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.mm, [[50, 70], [60, 50]]),
        (torch.add, [[50, 70], [60]]),
        (torch.Tensor.add_, [[70], [50, 70]]),
        (lambda x: x.topk(71), [[50, 70]]),
        (lambda x: F.layer_norm(x, [60]), [[50, 70]]),
        (F.conv2d, [[2, 3, 9, 9], [4, 5, 3, 3]]),
        (F.conv2d, [[2, 3, 2, 9], [4, 3, 3, 3]]),
    ],
)
def test_a_wrong_call_gets_the_cpus_error_with_the_true_sizes(function, shapes):
    errors = []
    for device in ("cpu", "plait"):
        with pytest.raises(RuntimeError) as error:
            function(*(torch.ones(shape, device=device) for shape in shapes))
        errors.append(str(error.value))
    assert errors[0] == errors[1]


def test_an_op_that_is_larger_than_memory_is_recorded():
    x = torch.empty(2**20, 2**20, device="plait")
    assert F.layer_norm(x.relu() @ x, [2**20]).argmax(0).shape == (2**20,)
    assert plait.metrics()["executions"] == 0
