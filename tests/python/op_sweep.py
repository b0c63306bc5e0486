"""Runs PyTorch's own OpInfo samples under random shardings, and compares values and gradients with the CPU's.

As a script, it goes through every entry, in float32 and on hard 16-bit values, and writes docs/ops.md.
"""

import argparse
import collections
import functools
import itertools
import random
import sys
import textwrap
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map

import plait
from hard_values import KINDS, harden, judge
from support import in_new_process, random_spec

DTYPES = ["float32", "bfloat16", "float16"]
# Their results are random or uninitialised, so there is nothing to compare.
NOT_COMPARABLE = {
    *(
        [
            "empty",
            "empty_like",
            "empty_permuted",
            "empty_strided",
            "new_empty",
            "new_empty_strided",
            "resize_",
            "resize_as_",
        ]
    ),
    *(["bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal", "uniform"]),
    *(["rand_like", "randint", "randint_like", "randn", "randn_like", "pca_lowrank", "svd_lowrank"]),
    *(f"nn.functional.{name}" for name in ["dropout", "dropout2d", "dropout3d", "alpha_dropout", "rrelu"]),
    *(
        f"nn.functional.{name}"
        for name in ["feature_alpha_dropout", "fractional_max_pool2d", "fractional_max_pool3d"]
    ),
}


@functools.cache
def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    usable = (op for op in op_db if torch.float32 in op.supported_dtypes("cpu") and op.name not in NOT_COMPARABLE)
    return {op.full_name: op for op in usable}


def _is_random(op, sample):
    if op.name == "nn.functional.multi_head_attention_forward":
        return sample.args[9] > 0
    return sample.kwargs.get("dropout_p", 0) > 0


def _prepare(op, sample, mesh, rng, widens=False):
    """The sample's arguments as new leaves, on the device if there is a mesh."""

    def convert(value):
        if isinstance(value, str | torch.device) and str(value) == "cpu":
            return plait.device() if mesh else value
        if not isinstance(value, torch.Tensor):
            return value
        copy = value.detach().to(torch.float64 if widens and value.is_floating_point() else value.dtype, copy=True)
        if mesh and not (
            op.name == "tensor_split" and not value.is_floating_point()
        ):  # it wants indices on the CPU
            copy = copy.to(plait.device())
            plait.mark_sharding(copy, mesh, random_spec(rng, mesh, copy.dim()))
        copy.requires_grad_(value.requires_grad)
        # An op that has no neighbour keeps ATen's kernel.
        return copy * 1 if mesh and copy.dtype in (torch.bfloat16, torch.float16) and rng.random() < 0.7 else copy

    return tree_map(convert, ((sample.input, *sample.args), dict(sample.kwargs)))


def _run(op, args, kwargs):
    """The results, then the gradients of a fixed random projection of them."""
    results = op(*args, **kwargs)
    outputs = tree_leaves(tuple(results) if isinstance(results, tuple) else results)
    inputs = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.requires_grad]
    generator = torch.Generator().manual_seed(0)
    differentiable = [t for t in outputs if isinstance(t, torch.Tensor) and t.requires_grad]
    weights = [
        (torch.randint(1, 256, t.shape, generator=generator) / 256).to(t.device, t.dtype) for t in differentiable
    ]
    if differentiable and differentiable[0].device.type == "plait":
        mesh, rng = plait.make_mesh(x=2, y=-1), random.Random(0)
        weights = [plait.mark_sharding(t.to("plait"), mesh, random_spec(rng, mesh, t.dim())) for t in weights]
    if differentiable:
        outputs += torch.autograd.grad(differentiable, inputs, weights, allow_unused=True)
    return [value.detach().cpu() if isinstance(value, torch.Tensor) else value for value in outputs]


def _compare(actual, expected, tolerance):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs, f"{ours} is not {theirs}"
        elif theirs.is_floating_point() or theirs.is_complex():
            # A sum in another order is off by a fraction of its largest term, which the largest result stands for.
            finite = theirs[theirs.isfinite()].abs()
            scale = max(float(finite.max()) if finite.numel() else 0, 1)
            torch.testing.assert_close(ours, theirs, rtol=5 * tolerance, atol=tolerance * scale, equal_nan=True)
        else:
            torch.testing.assert_close(ours, theirs)


def _judge(actual, expected, op, sample, mesh, seed):
    try:
        _compare(actual, expected, 2e-5)
    except AssertionError:
        # Where large terms cancel, rounding can exceed that. It must then still be small, and vanish in float64.
        _compare(actual, expected, 1e-3)
        both = (_run(op, *_prepare(op, sample, side, random.Random(seed), widens=True)) for side in (mesh, None))
        _compare(*both, 1e-11)


def _hardened(op, sample, dtype, rng):
    kind = rng.choice(KINDS)

    def change(t):
        if not isinstance(t, torch.Tensor) or t.dtype != dtype or t.layout != torch.strided or rng.random() < 0.2:
            return t
        if "grid_sample" in op.name and t is not sample.input:
            return t  # on such coordinates, PyTorch's own kernel reads outside its memory
        return harden(t, kind, dtype, rng).requires_grad_(t.requires_grad)

    return sample.transform(change)


def check_entry(name, seed, most_samples, dtype=torch.float32):
    """Gives "split", "gathered", "unsupported" or "wrong", and what there is to say about it."""
    op, rng = entries()[name], random.Random(f"{name} {seed} {dtype}")
    if dtype not in op.supported_dtypes("cpu"):
        return "not compared", ""
    count = plait.global_runtime_device_count()
    meshes = [plait.make_mesh(x=2, y=count // 2), plait.make_mesh(x=count)]
    torch.manual_seed(seed)
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = [s for s in op.sample_inputs("cpu", dtype, requires_grad=differentiable) if not _is_random(op, s)]
    is_hard = dtype != torch.float32
    if is_hard and samples:
        samples = [_hardened(op, sample, dtype, rng) for sample in rng.choices(samples, k=most_samples)]
    samples = rng.sample(samples, min(len(samples), most_samples))
    plait.reset_metrics()
    compared = 0
    for sample, mesh in itertools.product(samples, meshes):
        specs = rng.random()

        def run(mesh=mesh, widens=False, sample=sample, specs=specs):
            return _run(op, *_prepare(op, sample, mesh, random.Random(specs), widens))

        try:
            expected = run(None)
            exact = run(None, widens=True) if is_hard else None
        except (RuntimeError, TypeError, AssertionError, ValueError):
            continue  # the sample needs its own storage, other values or CUDA, or the op has no gradient for it
        try:
            judge(run, expected, exact) if is_hard else _judge(run(), expected, op, sample, mesh, specs)
        except AssertionError as error:
            return "wrong", f"{sample.summary()}: {error}"
        except Exception as error:
            return "unsupported" if "plait has no sparse" in str(error) else "wrong", str(error)
        compared += 1
    gathered = plait.metrics()["gathered_ops"]
    return ("gathered" if gathered else "split") if compared else "not compared", ", ".join(gathered)


def sweep(names, seed, most_samples, dtype=torch.float32, verbose=False):
    warnings.simplefilter("ignore")
    results = {}
    for name in names or entries():
        if verbose:
            print(name, end=" ", flush=True)
        results[name] = check_entry(name, seed, most_samples, dtype)
        if verbose:
            print(results[name][0], results[name][1][:1800].replace("\n", " "), flush=True)
    return results


def _page(results, in_16_bits):
    by_kind = collections.defaultdict(list)
    for name, (kind, _) in sorted(results.items()):
        by_kind[kind].append(name)
    matching = len(by_kind["split"]) + len(by_kind["gathered"])
    total = matching + len(by_kind["unsupported"])

    def listing(kind):
        return textwrap.fill(", ".join(f"`{name}`" for name in by_kind[kind]), 116, break_on_hyphens=False)

    refused = "\n".join(
        f"| `{name}` | {results[name][1].splitlines()[0].split('. ')[0][:140]} |" for name in by_kind["unsupported"]
    )
    return f"""# Ops

`make ops` writes this page. It runs PyTorch's own OpInfo samples in float32, on 4 and on 6 devices, with a random
sharding on every tensor, and compares results and gradients with the CPU's. Of the {total} entries that run on a
CPU and are not random, {matching} match ({matching / total:.1%}), and the others raise an error.

The {in_16_bits} entries that the CPU has in bfloat16 or float16 also run in those dtypes on hard values: large
offsets, cancellation, constant rows, huge and tiny magnitudes, infinities, NaN, -0 and wholly masked rows. All meet
the [bound on error](limits.md#accuracy).

## Split

The op has a rule, or is made of ops that have one. A dimension that the rule cannot split, such as the one that
`sort` works along, is gathered first.

{listing("split")}

## Gathered

For some arguments, the op or its gradient runs on whole tensors, and is counted in `metrics()["gathered_ops"]`.

{listing("gathered")}

## Unsupported

| Entry | Error |
| --- | --- |
{refused}
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries to run, without writing the page")
    parser.add_argument("--samples", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--devices", type=int, nargs="+", default=[4, 6])
    parser.add_argument("--hard-samples", type=int, default=12)
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES)
    options = parser.parse_args()
    worst_last = ["not compared", "split", "gathered", "unsupported", "wrong"]
    by_dtype = {}
    for dtype in options.dtypes:
        samples = options.samples if dtype == "float32" else options.hard_samples
        runs = [
            in_new_process(n, sweep, options.names, options.seed + n, samples, getattr(torch, dtype), True)
            for n in options.devices
        ]
        by_dtype[dtype] = {
            name: max((run[name] for run in runs), key=lambda r: worst_last.index(r[0])) for name in runs[0]
        }
        print(dtype, collections.Counter(kind for kind, _ in by_dtype[dtype].values()))
    everything = [(name, dtype, kind) for dtype, results in by_dtype.items() for name, (kind, _) in results.items()]
    if wrong := [(name, dtype) for name, dtype, kind in everything if kind == "wrong"]:
        sys.exit(f"Wrong results: {wrong}")
    if not options.names and options.dtypes == DTYPES:
        narrow = {name for name, dtype, kind in everything if dtype != "float32" and kind in ("split", "gathered")}
        (Path(__file__).parents[2] / "docs" / "ops.md").write_text(_page(by_dtype["float32"], len(narrow)))


if __name__ == "__main__":
    main()
