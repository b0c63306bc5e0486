"""Runs PyTorch's own OpInfo samples under random shardings, and compares values and gradients with the CPU's.

As a script, it goes through every float32 entry and writes docs/ops.md.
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
from support import in_new_process, random_spec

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


def _prepare(op, sample, mesh, rng, dtype=torch.float32):
    """The sample's arguments as new leaves, on the device if there is a mesh."""

    def convert(value):
        if isinstance(value, str | torch.device) and str(value) == "cpu":
            return plait.device() if mesh else value
        if not isinstance(value, torch.Tensor):
            return value
        copy = value.detach().to(dtype if value.dtype == torch.float32 else value.dtype, copy=True)
        if mesh and not (
            op.name == "tensor_split" and not value.is_floating_point()
        ):  # it wants indices on the CPU
            copy = copy.to(plait.device())
            plait.mark_sharding(copy, mesh, random_spec(rng, mesh, copy.dim()))
        return copy.requires_grad_(value.requires_grad)

    return tree_map(convert, ((sample.input, *sample.args), dict(sample.kwargs)))


def _run(op, args, kwargs):
    """The results, then the gradients of a fixed random projection of them."""
    results = op(*args, **kwargs)
    outputs = tree_leaves(tuple(results) if isinstance(results, tuple) else results)
    inputs = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.requires_grad]
    generator = torch.Generator().manual_seed(0)
    differentiable = [t for t in outputs if isinstance(t, torch.Tensor) and t.requires_grad]
    weights = [torch.rand(t.shape, generator=generator).to(t.device, t.dtype) for t in differentiable]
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
        both = (_run(op, *_prepare(op, sample, side, random.Random(seed), torch.float64)) for side in (mesh, None))
        _compare(*both, 1e-11)


def check_entry(name, seed, most_samples):
    """Gives "split", "gathered", "unsupported" or "wrong", and what there is to say about it."""
    op, rng = entries()[name], random.Random(f"{name} {seed}")
    count = plait.global_runtime_device_count()
    meshes = [plait.make_mesh(x=2, y=count // 2), plait.make_mesh(x=count)]
    torch.manual_seed(seed)
    differentiable = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
    samples = [
        s for s in op.sample_inputs("cpu", torch.float32, requires_grad=differentiable) if not _is_random(op, s)
    ]
    samples = rng.sample(samples, min(len(samples), most_samples))
    plait.reset_metrics()
    compared = 0
    for sample, mesh in itertools.product(samples, meshes):
        try:
            expected = _run(op, *_prepare(op, sample, None, rng))
        except (RuntimeError, TypeError, AssertionError):
            continue  # the sample needs its original storage or CUDA, or the op has no gradient for it
        try:
            actual = _run(op, *_prepare(op, sample, mesh, random.Random(specs := rng.random())))
        except Exception as error:
            return "wrong" if "plait has a bug" in str(error) else "unsupported", str(error)
        try:
            _judge(actual, expected, op, sample, mesh, specs)
        except AssertionError as error:
            return "wrong", f"{sample.summary()}: {error}"
        compared += 1
    gathered = plait.metrics()["gathered_ops"]
    return ("gathered" if gathered else "split") if compared else "not compared", ", ".join(gathered)


def sweep(names, seed, most_samples, verbose=False):
    warnings.simplefilter("ignore")
    results = {}
    for name in names or entries():
        if verbose:
            print(name, end=" ", flush=True)
        results[name] = check_entry(name, seed, most_samples)
        if verbose:
            print(results[name][0], results[name][1][:300].replace("\n", " "), flush=True)
    return results


def _page(results):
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
    options = parser.parse_args()
    worst_last = ["not compared", "split", "gathered", "unsupported", "wrong"]
    runs = [
        in_new_process(n, sweep, options.names, options.seed + n, options.samples, True) for n in options.devices
    ]
    results = {name: max((run[name] for run in runs), key=lambda r: worst_last.index(r[0])) for name in runs[0]}
    print(collections.Counter(kind for kind, _ in results.values()))
    if wrong := [name for name, (kind, _) in results.items() if kind == "wrong"]:
        sys.exit(f"Wrong results: {wrong}")
    if not options.names:
        (Path(__file__).parents[2] / "docs" / "ops.md").write_text(_page(results))


if __name__ == "__main__":
    main()
