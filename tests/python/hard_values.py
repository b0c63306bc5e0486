"""Values that are hard on an op's arithmetic, and how a program's results on them are judged."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import plait
from accuracy import EPSILON, assert_within_bound

aten = torch.ops.aten
INF = float("inf")
LARGEST = torch.finfo(torch.float32).max
KINDS = ["mild", "offset", "cancelling", "constant", "huge", "tiny", "special", "masked"]


def harden(x, kind, dtype, rng):
    """Numbers of that kind and dtype, made from mild ones."""
    about, generator = torch.finfo(dtype), torch.Generator().manual_seed(rng.getrandbits(31))
    x = x.detach().double()

    def some(share, shape=x.shape):
        return torch.rand(shape, generator=generator) < share

    rows = (*x.shape[:-1], 1) if x.dim() else ()
    if kind == "offset":
        x = x + rng.choice([0.1, 1, 10]) / about.eps
    elif kind == "cancelling":
        x = torch.where(some(0.5), torch.where(some(0.5), 2, -2) / about.eps, x)
    elif kind == "constant" and x.numel():
        x = (x[..., :1] if x.dim() else x).expand(x.shape) * rng.choice([1, 1234.567])
    elif kind == "huge":
        x = (x * rng.choice([about.max**0.5, about.max / 16])).clamp(-about.max, about.max)
    elif kind == "tiny":
        x = x * rng.choice([about.tiny**0.5, about.tiny])
    elif kind == "special":
        for value in [-0.0, 0.0, *rng.sample([INF, -INF, float("nan")], rng.randint(0, 3))]:
            x = x.masked_fill(some(0.2 if value == 0 else 0.05), value)
    elif kind == "masked":
        x = x.masked_fill(some(0.4, rows) | some(0.2), rng.choice([-INF, about.min, -1e4]))
    return x.to(dtype).clone(memory_format=torch.contiguous_format)


def identical(a, b):
    if not isinstance(a, torch.Tensor):
        return a == b or (a != a and b != b)
    return a.dtype == b.dtype and a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def is_within_bound(ours, eager, exact):
    if identical(ours, eager):
        return True
    if not isinstance(ours, torch.Tensor) or not ours.is_floating_point():
        return False
    try:
        assert_within_bound(ours, eager, exact)
    except AssertionError:
        return False
    return True


def in_float64(arguments):
    arguments = tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t.clone(), arguments)
    return tree_map_only(torch.dtype, lambda dtype: torch.float64 if dtype.is_floating_point else dtype, arguments)


def outcome(op, arguments):
    """What the op returns, and what it leaves in its arguments."""
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, arguments)
    return tensors_of(op(*args, **kwargs), op, args)


def tensors_of(results, op, args):
    written = [
        arg
        for arg, formal in zip(args, op._schema.arguments, strict=False)
        if formal.is_write or "running" in formal.name
    ]
    return [t for t in tree_leaves((results, written)) if isinstance(t, torch.Tensor)]


# Each element of their results is a sum of products of their operands' elements.
SUMS = {
    *(aten.sum, aten.nansum, aten.mean, aten.dot, aten.vdot, aten.mv, aten.mm, aten.bmm, aten.addmm, aten.addmv),
    *(aten.baddbmm, aten.convolution, aten.convolution_backward, aten.embedding_dense_backward),
    *(aten.nll_loss_forward, aten.nll_loss2d_forward),
}
# Pointwise, though ATen does not say so.
UNTAGGED = {
    *("hardswish", "_prelu_kernel", "masked_fill"),
    *(
        f"{name}_backward"
        for name in ("elu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "softshrink")
    ),
}


def magnitudes_of_terms(op, arguments):
    """For an op that is no plain sum: how far its results move when each operand is off by float32's error."""
    arguments = tree_map_only(torch.Tensor, lambda t: t.nan_to_num(0, 0, 0), in_float64(arguments))
    if op.overloadpacket in SUMS:
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.abs() if t.is_floating_point() else t, arguments)
        return [t.abs() for t in outcome(op, (args, tree_map_only((int, float), abs, kwargs)))]
    generator, exact = torch.Generator().manual_seed(0), outcome(op, arguments)

    def moved(t):
        return (
            t * (1 + EPSILON * torch.randn(t.shape, generator=generator).double()) if t.is_floating_point() else t
        )

    runs = [outcome(op, tree_map_only(torch.Tensor, moved, arguments)) for _ in range(8)]
    magnitudes = [
        torch.stack([(run[i].double() - value.double()).abs() for run in runs]).amax(0).nan_to_num(0) / EPSILON
        for i, value in enumerate(exact)
    ]
    if op.overloadpacket is aten.native_layer_norm:
        x, shape = arguments[0][:2]
        squares = x.square().sum(list(range(-len(shape), 0)), keepdim=True)
        return [t.masked_fill(squares >= LARGEST, INF) for t in magnitudes]
    return magnitudes


class Audit(TorchDispatchMode):
    """Holds each op on the device to the bound, on the operands that it really had. It reads nothing until the end,
    so the ops are still split and fused."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        only_moves = op.is_view or op.overloadpacket in (aten.copy_, aten.set_) or "empty" in op.__name__
        if only_moves or "as_strided" in op.__name__ or not any(t.device.type == "plait" for t in tensors):
            return op(*args, **kwargs or {})
        before = tree_map_only(torch.Tensor, torch.clone, (args, kwargs or {}))
        results = op(*args, **kwargs or {})
        self.calls.append((op, before, [t.clone() for t in tensors_of(results, op, args)]))
        return results

    def check(self):
        plait.sync()
        for op, arguments, results in self.calls:
            arguments = tree_map_only(torch.Tensor, lambda t: t.detach().cpu(), arguments)
            arguments = tree_map_only(torch.device, lambda _: torch.device("cpu"), arguments)
            check_op(op, arguments, [t.detach().cpu() for t in results])


def by_other_loops(op, arguments, place):
    """A pointwise op's result with each element in ATen's vector loop, and in its scalar one. They differ on some
    NaNs and zeros, and the shape of a shard decides which an element meets."""
    for repeat in lambda t: t.unsqueeze(-1).repeat_interleave(64, -1), lambda t: torch.stack([t] * 4, -1)[..., ::2]:
        args, kwargs = tree_map_only(
            torch.Tensor, lambda t, repeat=repeat: repeat(t) if t.dim() else t.clone(), arguments
        )
        if any(isinstance(t, torch.Tensor) and t.dim() for t in args):
            yield tensors_of(op(*args, **kwargs), op, args)[place][..., 0]


def left_to_the_kernel(op, args, place, ours, eager):
    """Where PyTorch's own kernels disagree about what an infinity or a NaN gives."""
    name, differs = op.__name__, ours.isnan() != eager.isnan()
    floats = [t for t in args if isinstance(t, torch.Tensor) and t.is_floating_point()]
    if name.startswith("mean"):  # its sum may overflow on the way, in some orders
        terms = floats[0].double().nan_to_num(0, 0, 0).abs()
        return op(terms, *args[1:]) * terms.numel() / ours.numel() >= LARGEST
    if name.startswith(("var_mean", "std_mean")) and place == 1:  # a running mean keeps an infinity that comes last
        return differs & eager.isinf()
    if ("batch_norm" in name or "layer_norm" in name) and any(
        t.isinf().any() for t in floats
    ):  # some scale before they subtract the mean
        return differs & ~ours.isfinite() & ~eager.isfinite()
    if name.startswith("convolution") and not all(t.isfinite().all() for t in floats):
        return differs  # some multiply the padding, and what lies beside the window, by zeros
    if "attention" in name:  # some lose a NaN, and some never read what a mask hides
        query, key, value = floats[1:4] if "backward" in name else floats[:3]
        heads = key.shape[1]

        def by_key_head(t):
            return t.double().abs().unflatten(1, (heads, -1)).flatten(2).amax(2)

        scores = by_key_head(query) * by_key_head(key) * query.shape[-1] + by_key_head(value) * 0
        is_lost = ~(scores < LARGEST).repeat_interleave(ours.shape[1] // heads, 1)
        return is_lost.view(*is_lost.shape, *[1] * (ours.dim() - 2))
    return torch.tensor(False)


def without_false_overflows(eager, ours, exact):
    """Where only an intermediate result of PyTorch's own kernel has overflowed, the right value will do."""
    rounded = exact.to(eager.dtype)
    is_right = (ours.isfinite() & rounded.isfinite()) | (ours == rounded) | (ours.isnan() & rounded.isnan())
    return rounded.where(is_right & ~(eager.isfinite() & rounded.isfinite()), eager)


def check_op(op, arguments, results):
    name = op.__name__.split(".")[0]
    is_pointwise = (
        torch.Tag.pointwise in op.tags or name in UNTAGGED or name in ("add_", "sub_", "mul_", "div_", "neg_")
    )
    for place, (ours, eager) in enumerate(zip(results, outcome(op, arguments), strict=False)):
        note = f"result {place} of {op} on {str(arguments)[:600]} is {str(ours)[:300]}, not {str(eager)[:300]}"
        if is_pointwise and ours.is_floating_point() and not identical(ours.reciprocal(), eager.reciprocal()):
            for other in by_other_loops(op, arguments, place):
                eager = other.where(
                    (other.reciprocal() == ours.reciprocal()) | (other.isnan() & ours.isnan()), eager
                )
        if is_pointwise and ours.is_floating_point():
            zeros = (ours == 0) & (eager == 0)
            assert torch.equal(ours[zeros].signbit(), eager[zeros].signbit()), f"the sign of a zero in {note}"
        if identical(ours, eager):
            continue
        assert ours.is_floating_point(), note
        exact = outcome(op, in_float64(arguments))[place]
        magnitudes = magnitudes_of_terms(op, arguments)[place]
        eager = without_false_overflows(eager, ours, exact)
        if not is_pointwise:
            # Only the order of a sum decides whether it overflows.
            exempt = (magnitudes >= LARGEST) | left_to_the_kernel(op, arguments[0], place, ours, eager)
            ours, eager, exact = (t.masked_fill(exempt, 0) for t in (ours, eager, exact))
        assert_within_bound(ours, eager, exact, magnitudes, note)


def judge(run, eager, exact):
    """`run` gives a program's results from the device.

    Over many ops, a last digit that is rounded the other way can grow past the bound, or eager PyTorch's own errors
    can happen to cancel. Then each op must meet the bound, and the results must not depend on the audit."""
    ours = run()
    if all(map(is_within_bound, ours, eager, exact)):
        return
    with Audit() as audit:
        audited = run()
    audit.check()
    for place, compared in enumerate(zip(ours, audited, eager, exact, strict=True)):
        mine, with_audit, theirs, right = compared
        if is_within_bound(mine, with_audit, right):
            continue
        # Under the audit, PyTorch itself takes other formulas for a few gradients.
        is_fine = is_within_bound(mine, without_false_overflows(theirs, mine, right), right)
        assert is_fine, f"result {place} depends on what is fused: {str(compared)[:900]}"
