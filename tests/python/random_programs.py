"""Seeded random programs, run side by side on the CPU and on the device.

As a script, it runs many of each kind: plain, on hard 16-bit values, and under auto=True in one process and in two.
"""

import argparse
import math
import random
import warnings

import torch
import torch.nn.functional as F  # noqa: F401 (the steps use it)

import plait
from hard_values import KINDS, harden, judge
from job import Job
from plait import _C
from support import in_new_process, random_spec


def random_mesh(rng):
    left, sizes = plait.global_runtime_device_count(), []
    while left > 1 and len(sizes) < 2:
        sizes.append(rng.choice([n for n in range(1, left + 1) if left % n == 0]))
        left //= sizes[-1]
    ids = list(range(plait.global_runtime_device_count()))
    if rng.random() < 0.25:
        rng.shuffle(ids)
    return plait.Mesh(ids, (*sizes, left), ("pp", "b", "c")[: len(sizes) + 1])


def _factors(rng, count):
    sizes = []
    for _ in range(rng.randrange(3)):
        sizes.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= sizes[-1]
    return (*sizes, count)


class Program:
    """Each variable is a pair of tensors. A step is a function that is applied to both sides."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.meshes = [random_mesh(self.rng) for _ in range(self.rng.choice([1, 1, 2]))]
        self.differentiable = self.rng.random() < 0.5
        self.has_stages = self.rng.random() < 0.3
        self.dtype = self.rng.choice([torch.float32, torch.float64])  # float64 is not fused
        self.leaves, self.variables, self.log, self.largest = [], [], [], 1
        self.marked = 0.8

    def first_shape(self):
        return [self.rng.choice([1, 2, 3, 4, 5, 6, 8]) for _ in range(self.rng.randint(1, 4))]

    def values(self, shape):
        values = torch.randn(tuple(shape), dtype=self.dtype, generator=self.generator)
        return [values, values.to(plait.device())]

    def new(self, shape):
        pair = self.values(shape)
        if self.differentiable and self.rng.random() < 0.5:
            pair = [torch.nn.Parameter(t) for t in pair]
        self.log.append(f"new {list(shape)}")
        if self.rng.random() < self.marked:
            self.mark(pair)
        if self.differentiable:
            self.leaves.append([t.requires_grad_() for t in pair])
            pair = [t * 1 for t in pair]
        self.variables.append(pair)
        return pair

    def mark(self, pair):
        mesh = self.rng.choice(self.meshes)
        spec = random_spec(self.rng, mesh, pair[0].dim())
        stage = self.rng.randrange(mesh["pp"].size()) if self.has_stages and self.rng.random() < 0.7 else None
        self.log.append(f"mark {list(pair[0].shape)} {mesh} {mesh.device_ids} {spec} {stage}")
        if stage is None:
            plait.mark_sharding(pair[1], mesh, spec)
            return
        within = [[axis for axis in entry or () if axis != "pp"] for entry in spec]
        if self.rng.random() < 0.5:  # as parallelize does to a weight, and to what enters a layer
            _C.shard_parameter(pair[1], mesh._engine, within, [], stage)
        else:
            hinted = _C.with_hint(pair[1], mesh._engine, within, stage)
            self.variables.append([pair[0].clone(), hinted, *(t.clone() for t in pair[2:])])

    def like(self, shape):
        """A variable that broadcasts to the shape."""
        shape = tuple(shape)
        known = [pair for pair in self.variables if tuple(pair[0].shape) == shape]
        if known and self.rng.random() < 0.7:
            return self.rng.choice(known)
        return self.new([1 if self.rng.random() < 0.2 else n for n in shape][self.rng.choice([0, 0, 1]) :])

    def apply(self, text, *pairs, keep=True):
        self.log.append(f"{text} of {[(list(p[0].shape), p[0].stride(), p[0].storage_offset()) for p in pairs]}")
        function = eval(f"lambda {', '.join('xyz'[: len(pairs)])}: {text}")
        result = [function(*side) for side in zip(*pairs, strict=True)]
        if keep and 0 < result[0].numel() <= 4096 and result[0].dim() <= 5:
            self.variables.append(result)

    def view(self, pair):
        rng, shape = self.rng, pair[0].shape
        options = [f"x.reshape({_factors(rng, math.prod(shape))})", f"x.unsqueeze({rng.randint(0, len(shape))})"]
        options += ["x.squeeze()", f"x.expand(2, *{list(shape)})", "x.contiguous()", "x.clone()"]
        if shape:
            d = rng.randrange(len(shape))
            start = rng.randrange(shape[d])
            window = f"{start}:{rng.randint(start + 1, shape[d])}:{rng.choice([1, 1, 2, 3])}"
            options += [f"x.permute({rng.sample(range(len(shape)), len(shape))})"] * 2
            options += [f"x[{':, ' * d}{window}]"] * 3
            options += [f"x.select({d}, {start})", f"x.unfold({d}, {start + 1}, {rng.randint(1, 3)})"]
        if len(shape) > 1:
            options += [f"x.diagonal(0, *{rng.sample(range(len(shape)), 2)})", "x.flatten(0, 1)", "x.flatten(-2)"]
        self.apply(rng.choice(options), pair)

    def write(self, pair):
        target = pair[0]
        offsets = torch.arange(target.untyped_storage().nbytes() // target.element_size())
        seen = offsets.as_strided(target.shape, target.stride(), target.storage_offset())
        if seen.unique().numel() != target.numel():
            return  # the result of writing through an overlap is not defined
        # Until its grad_fn is read, PyTorch takes a view for a leaf if its base got a gradient after it was made.
        assert (pair[0].grad_fn is None) == (pair[1].grad_fn is None)
        writes = ["x.add_(y.clone())", "x.copy_(y.clone())", "x.fill_(1.5)", "x.zero_()", "x.mul_(0.5)", "x.neg_()"]
        self.apply(self.rng.choice(writes), pair, self.like(target.shape), keep=False)

    def compute(self, pair):
        rng, shape = self.rng, pair[0].shape
        # An op that saves a tensor for backward gets a copy, since a later step may write to the original.
        options = ["x + y", "x - 2 * y", "x.clone() * y.clone()", "torch.where(x > 0.25, x, y)", "x.clone().sin()"]
        options += [
            "(x - y).tanh() * 2",
            "x.clone() / (y.clone().abs() + 1)",
            "torch.lerp(x * 1, y * 1, 0.3).neg()",
        ]
        self.apply(rng.choice(options), pair, self.like(shape))

    def reduce(self, pair):
        rng, rank = self.rng, pair[0].dim()
        if rank == 0:
            return
        dims, keep = rng.sample(range(rank), rng.randint(1, rank)), rng.random() < 0.5
        dims = rng.choice([dims, dims, [-1], list(range(rank - 1)) or dims])
        options = [f"x.{name}({dims}, keepdim={keep})" for name in ("sum", "sum", "mean")]
        options += [f"x.detach().amax({dims})", f"x.cumsum({dims[0]})", f"x.flip({dims})"]
        options += [f"x.softmax({dims[0]}).clone()", f"x.clone().var({dims}, correction=0)"]
        options += [f"torch.cat([x, 2 * x], {dims[0]})", f"x.detach().norm(dim={dims[0]})"]
        self.apply(rng.choice(options), pair)

    def multiply(self, pair):
        if pair[0].dim() > 0:
            self.apply("x.clone() @ y.clone()", pair, self.new([pair[0].shape[-1], self.rng.randint(1, 6)]))

    def look_up(self, pair):
        rng, shape = self.rng, pair[0].shape
        if not shape:
            return
        d = rng.randrange(len(shape))
        ids = f"torch.tensor({rng.sample(range(shape[d]), rng.randint(1, max(shape[d] // 2, 1)))}, device=x.device)"
        picked = f"x.index_select({d}, {ids})"
        options = [picked, f"x[{':, ' * d}{ids} - {shape[d]}]", f"x.clone().index_add_({d}, {ids}, {picked} * 2)"]
        options += [f"x.clone().index_copy_({d}, {ids}, -{picked})", f"x.clone().index_fill_({d}, {ids}, 3)"]
        options += [f"x.clone().gather({d}, ({picked} > 0).long() * {shape[d] - 1})"]
        self.apply(rng.choice(options), pair)

    def check(self, pair):
        self.log.append(f"read {list(pair[0].shape)}")
        tolerance = 1e-9 if self.dtype == torch.float64 else 2e-4
        # Rounding is relative to the largest number that the program has met.
        self.largest = max(self.largest, float(pair[0].abs().max()))
        torch.testing.assert_close(pair[1].cpu(), pair[0], rtol=tolerance, atol=tolerance * self.largest)

    def sync(self, pair):
        self.log.append("sync")
        plait.sync()

    def drop(self, pair):
        if len(self.variables) > 2:
            self.variables = [other for other in self.variables if other is not pair]

    def steps(self):
        steps = [self.view] * 6 + [self.write, self.compute, self.reduce, self.mark] * 3
        return [*steps, self.multiply, self.multiply, self.look_up, self.sync, self.check, self.drop]

    def run(self):
        for _ in range(2):
            self.new(self.first_shape())
        for _ in range(self.rng.randint(4, 24)):
            self.rng.choice(self.steps())(self.rng.choice(self.variables[-5:]))
        outputs = [pair for pair in self.variables if pair[0].requires_grad]
        if outputs:
            self.log.append("backward")
            for side in range(len(outputs[0])):
                sum((pair[side] / 8).tanh().sum() for pair in outputs).backward()
        for pair in self.variables + [
            [leaf.grad for leaf in pair] for pair in self.leaves if pair[0].grad is not None
        ]:
            self.check(pair)


class ProgramOfChains(Program):
    """Longer chains of what fuses, in float32, on rows that fill whole vectors."""

    def __init__(self, seed):
        super().__init__(seed)
        self.dtype, self.has_stages = torch.float32, False

    def first_shape(self):
        rows = [self.rng.randint(1, 4) for _ in range(self.rng.randint(0, 3))]
        return [*rows, self.rng.choice([1, 5, 8, 16, 24, 40, 72])]

    def compute(self, pair):
        options = [
            "x + y",
            "(x * 1).tanh() * y.clone()",
            "F.silu(x * 1) + y",
            "F.gelu(x + y)",
            "(x + y).sigmoid() * 2",
        ]
        options += [
            "(x * 1).masked_fill(y > 0.3, 2)",
            "x.clone().clamp(-1, 1) + y",
            "x + (y.detach() > 0.1).long() * 2",
        ]
        if pair[0].dim() > 0:
            width, ids = pair[0].shape[-1], "torch.arange(x.numel() // x.shape[-1], device=x.device) % x.shape[-1]"
            half, reduction = width // 2, self.rng.choice(["mean", "none", "sum"])
            options += [
                f"F.layer_norm(x + y + torch.arange({width}, device=x.device).to(x.dtype), [{width}]) * y.clone()",
                "(x + y).log_softmax(-1) * 1",
                "(x * 1) * torch.rsqrt((x * 1).pow(2).mean(-1, True) + 1)",
                f"torch.cat([-x[..., {half}:], x[..., :{half}]], -1) * y.clone() + x",
                f"F.pad(x * 2, ({half}, 8)) + 1",
                f"F.cross_entropy((x + y).reshape(-1, {width}), {ids}, reduction='{reduction}')",
                "x - x.mean(-1, True) + x.sum(0)",
                f"F.silu((x * 1)[..., :{width - half}]) * (x * 1)[..., {half}:]",
            ]
        self.apply(self.rng.choice(options), pair, self.like(pair[0].shape))
        if self.rng.random() < 0.6:
            self.compute(self.rng.choice(self.variables[-3:]))


class OnHardValues:
    """Makes a program one in 16 bits, with a third tensor in float64 for each variable."""

    def __init__(self, seed):
        super().__init__(seed)
        self.dtype, self.results = self.rng.choice([torch.bfloat16, torch.float16]), []
        self.kinds = self.rng.sample(KINDS, 2)

    def values(self, shape):
        mild = torch.randn(tuple(shape), generator=self.generator)
        values = harden(mild, self.rng.choice(self.kinds), self.dtype, self.rng)
        return [values, values.to(plait.device()), values.double()]

    def check(self, pair):
        self.results.append([t.detach().to("cpu", copy=True) for t in pair])


class HardProgram(OnHardValues, Program):
    pass


class HardChains(OnHardValues, ProgramOfChains):
    pass


class ProgramOfLayers(Program):
    """For automatic sharding: data of several ranks meets weights with no annotation, which are then updated."""

    def __init__(self, seed):
        super().__init__(seed)
        self.differentiable, self.has_stages, self.marked = True, False, self.rng.choice([0, 0, 0.2])
        self.batch, self.weights = self.rng.choice([1, 3, 4, 8]), []
        plait.set_global_mesh(self.meshes[0])

    def first_shape(self):
        return [self.batch, *super().first_shape()[1:]]

    def weight(self, shape):
        self.weights.append([torch.nn.Parameter(t / 2) for t in self.values(shape)])
        self.leaves.append(self.weights[-1])
        return self.weights[-1]

    def layer(self, pair):
        rng, width = self.rng, self.rng.choice([2, 4, 6, 16])
        labels = torch.randint(5, (self.batch, *rng.choice([[], [3]])), generator=self.generator)
        labels, images = [labels, labels.to(plait.device())], self.values([self.batch, 2, 4, 4])
        self.apply("F.embedding(x, y)", labels, self.weight([5, width]))
        if rng.random() < 0.5:
            embedded = self.variables[-1]
            self.apply("F.conv2d(x, y, padding=1)", images, self.weight([width, 2, 3, 3]))
            self.apply("x.reshape(len(x), -1, x.shape[-1])[:, 0, :, None, None] + y", embedded, self.variables[-1])
        if pair[0].dim() > 0:
            self.apply(
                "F.linear(x.clone(), y, z).tanh() * 1",
                pair,
                self.weight([width, pair[0].shape[-1]]),
                self.weight([width]),
            )

    def steps(self):
        return [step for step in super().steps() if self.marked or step != self.mark] + [self.layer] * 5

    def run(self):
        super().run()
        trained = [pair for pair in self.weights if pair[0].grad is not None]
        # What one process alone keeps must not change what they all choose.
        kept = [pair[1].detach().clone() for pair in trained] if plait.process_index() == 0 else []
        for side in range(2 if trained else 0):
            torch.optim.SGD([pair[side] for pair in trained], 0.1, momentum=0.9).step()
        for pair in trained:
            self.check([t.detach() for t in pair])
        del kept


def run_hard(seed, make):
    programs = []

    def run():
        programs.append(make(seed))
        programs[-1].run()
        return [pair[1] for pair in programs[-1].results]

    first = [run()]
    eager, _, exact = zip(*programs[0].results, strict=True)
    judge(lambda: first.pop() if first else run(), eager, exact)


def run_programs(first_seed, count, kind="plain"):
    warnings.simplefilter("ignore")
    if kind == "auto":
        plait.use_spmd(auto=True)
    for seed in range(int(first_seed), int(first_seed) + int(count)):
        log = []

        def make(seed, log=log):
            kinds = {"plain": [Program] * 3 + [ProgramOfChains], "hard": [HardProgram, HardChains]}
            choices = kinds.get(kind, [ProgramOfLayers] * 3 + [Program])
            program = choices[seed % len(choices)](seed)
            log.clear()
            program.log = log
            return program

        try:
            run_hard(seed, make) if kind == "hard" else make(seed).run()
        except Exception as error:
            steps = "\n".join(log)
            raise AssertionError(
                f"{kind} seed {seed} on {plait.global_runtime_device_count()} devices:\n{steps}"
            ) from error
    return count


def run_in_two_processes(devices, first_seed, count, kind):
    import random_programs  # as a script, this module has no name that a job could import

    with Job(random_programs.run_programs, 2, devices, first_seed, count, kind, PLAIT_TIMEOUT="60") as job:
        results = job.finish(seconds=200 + count)
    assert all(status == 0 for status, _ in results), "\n".join(output for _, output in results)
    return count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    totals = {"plain": 10_000, "hard": 4000, "auto": 2000, "auto-in-two": 2000}
    parser.add_argument("--kinds", nargs="+", choices=totals, default=list(totals))
    parser.add_argument("--count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for kind in options.kinds:
        counts = [4, 6, 2, 8] if kind == "auto-in-two" else [4, 6, 2, 3, 12]
        share = math.ceil((options.count or totals[kind]) / len(counts))
        for i, devices in enumerate(counts):
            if kind == "auto-in-two":
                run_in_two_processes(devices // 2, options.seed + i * share, share, "auto")
            else:
                in_new_process(devices, run_programs, options.seed + i * share, share, kind)
        print(f"{kind}: {share * len(counts)} programs gave the CPU's results.", flush=True)


if __name__ == "__main__":
    main()
