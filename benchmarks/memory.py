"""Measures what the memory planner saves and costs, and prints the tables under "Memory" in docs/performance.md.

caps: six architectures under 35% of the baseline's peak. kinds: resident memory with no cap, against unsharded
PyTorch. frontier: time against memory, beside PyTorch's checkpointing and torch.compile's budget. planning: the
time of compiling.
"""

import argparse
import contextlib
import math
import os
import re
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

import kinds
from supervision import ProcessFailure, Supervised
from trainees import CORES, Checkpointed, Compiled, Eager, Make, Plait, Work

MIB = 2**20
SHARE = 0.35
# The first step makes the optimizer's state, so the second is compiled too.
WARM_UP_STEPS = 2
BUDGETS = [1.0, 0.6, 0.3, 0.1]
TIMEOUT = 900
Row = dict[str, str]


class Disagreement(Exception):
    pass


@dataclass
class Runner:
    """A trainee's process, and its steps so far."""

    process: Supervised
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)

    def ask(self, method: str) -> Any:
        return self.process.call(method, TIMEOUT)

    def step(self) -> None:
        seconds, loss = self.ask("step")
        self.seconds.append(seconds)
        self.losses.append(loss)

    def median(self) -> float:
        return statistics.median(self.seconds[WARM_UP_STEPS:])

    def loss_difference(self, other: "Runner") -> float:
        """The largest, relative to the other's loss."""
        differences = [abs(ours / theirs - 1) for ours, theirs in zip(self.losses, other.losses, strict=True)]
        return max(differences) if all(map(math.isfinite, differences)) else math.inf


@contextlib.contextmanager
def started(*makes: Make) -> Iterator[list[Runner]]:
    """Each in a fresh process, and after its warm-up steps."""
    with contextlib.ExitStack() as stack:
        runners = [Runner(stack.enter_context(contextlib.closing(Supervised(make, "spawn")))) for make in makes]
        for runner in runners:
            for _ in range(WARM_UP_STEPS):
                runner.step()
        yield runners


def take_turns(runners: list[Runner], rounds: int) -> None:
    for _ in range(rounds):
        for runner in runners:
            runner.step()
            time.sleep(0.05)  # idle OpenMP threads spin for a while


def check_losses(ours: Runner, theirs: Runner, work: Work) -> None:
    """For two implementations, which round in other places and draw other dropout masks."""
    kind = work.kind()
    if ours.loss_difference(theirs) > (2e-2 if kind.has_dropout or kind.autocast else 1e-3):
        raise Disagreement(f"the losses differ: {ours.losses} against {theirs.losses}")


def with_no_cap(work: Work, options: argparse.Namespace) -> list[Make]:
    """This plait, and then the baseline if that is another."""
    sites = [None, options.baseline] if options.baseline else [None]
    return [partial(Plait, work, site=site) for site in sites]


def caps(name: str, options: argparse.Namespace) -> Row:
    work = Work("LARGE_BATCHES", name, options.toy)
    with started(*with_no_cap(work, options)) as references:
        uncapped, baseline = references[0], references[-1]
        needed = baseline.ask("peak_bytes")
        cap = int(options.share * needed)
        with started(partial(Plait, work, cap)) as (capped,):
            take_turns([capped, *references], options.rounds)
            peak, difference = capped.ask("peak_bytes"), capped.loss_difference(uncapped)
        check_losses(uncapped, baseline, work)
        row = {
            "Baseline's peak, MiB": f"{needed / MIB:.0f}",
            "Uncapped peak, MiB": f"{uncapped.ask('peak_bytes') / MIB:.0f}",
            "Cap, MiB": f"{cap / MIB:.0f}",
            "Peak over cap": f"{peak / cap:.3f}",
            "Uncapped, ms": f"{uncapped.median() * 1e3:.0f}",
            "Time over uncapped": f"{capped.median() / uncapped.median():.2f}x",
            "Largest loss difference": f"{difference:.0e}",
        }
    if peak > cap or difference > 1e-5:
        raise Disagreement(f"the cap is passed or the losses differ: {row}")
    return row


def resident(name: str, options: argparse.Namespace) -> Row:
    work = Work("KINDS", name, options.toy)
    with started(partial(Eager, work), *with_no_cap(work, options)) as runners:
        take_turns(runners, options.rounds)
        growths = [runner.ask("resident_growth") for runner in runners]
    eager, ours, *baseline = runners
    check_losses(ours, eager, work)
    row = {
        "Unsharded, MiB": f"{growths[0] / MIB:.0f}",
        "plait, MiB": f"{growths[1] / MIB:.0f}",
        "Memory over unsharded": f"{growths[1] / growths[0]:.2f}x",
        "Time over unsharded": f"{ours.median() / eager.median():.2f}x",
    }
    if baseline:
        row["Baseline's memory over unsharded"] = f"{growths[2] / growths[0]:.2f}x"
        row["Time over baseline"] = f"{ours.median() / baseline[0].median():.2f}x"
    return row


PEERS: dict[str, Any] = {
    "eager": Eager,
    "selective": partial(Checkpointed, selective=True),
    "full": partial(Checkpointed, selective=False),
    **{f"compile-{budget}": partial(Compiled, budget=budget) for budget in BUDGETS},
}


def frontier(name: str, options: argparse.Namespace) -> Row:
    """A third contender, with no cap, shows how much of a lead is the planner's and how much the kernels'."""
    work = Work("LARGE_BATCHES", "llama", options.toy)
    devices = math.prod(work.kind().axes.values())
    with started(partial(PEERS[name], work)) as (peer,):
        needed = peer.ask("peak_bytes")
        with started(partial(Plait, work, needed // devices), partial(Plait, work)) as (capped, uncapped):
            for runner in capped, uncapped:
                runner.ask("step")  # as the peer took to measure its peak
            take_turns([peer, capped, uncapped], options.rounds)
            peak = devices * capped.ask("peak_bytes")
    check_losses(capped, peer, work)
    row = {
        "Its peak, MiB": f"{needed / MIB:.0f}",
        "Its ms": f"{peer.median() * 1e3:.0f}",
        "plait's peak, MiB": f"{peak / MIB:.0f}",
        "plait's ms": f"{capped.median() * 1e3:.0f}",
        "plait's speed over it": f"{peer.median() / capped.median():.2f}x",
        "plait's time over uncapped": f"{capped.median() / uncapped.median():.2f}x",
    }
    if peak > needed:
        raise Disagreement(f"the cap is passed: {row}")
    return row


def planning(name: str, options: argparse.Namespace) -> Row:
    work = Work("DEPTHS", name, options.toy)
    with started(*with_no_cap(work, options)) as references:
        cap = int(options.share * references[-1].ask("peak_bytes"))
        with started(partial(Plait, work, cap)) as (capped,):
            runners = [capped, *references]
            rounds = [[runner.ask("compile_seconds") for runner in runners] for _ in range(options.rounds)]
    check_losses(capped, references[0], work)
    under_cap, no_cap, *baseline = map(statistics.median, zip(*rounds, strict=True))
    row = {
        "No cap, ms": f"{no_cap * 1e3:.1f}",
        "Under the cap, ms": f"{under_cap * 1e3:.1f}",
        "Cap over no cap": f"{under_cap / no_cap:.2f}x",
    }
    if baseline:
        row["Baseline, ms"] = f"{baseline[0] * 1e3:.1f}"
        row["No cap over baseline"] = f"{no_cap / baseline[0]:.2f}x"
    return row


PARTS = {
    "caps": (caps, list(kinds.LARGE_BATCHES)),
    "kinds": (resident, list(kinds.KINDS)),
    "frontier": (frontier, list(PEERS)),
    "planning": (planning, list(kinds.DEPTHS)),
}


def processor() -> str:
    """A virtual machine's name for it may lack the generation, which the family and the model give."""
    fields = dict(re.findall(r"^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    return f"{fields.get('model name')} (family {fields.get('cpu family')}, model {fields.get('model')})"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    rows = list(dict.fromkeys(name for _, names in PARTS.values() for name in names))
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows, metavar="ROW", help=", ".join(rows))
    parser.add_argument(
        "--baseline",
        type=lambda folder: Path(folder).resolve(),
        metavar="FOLDER",
        help="another plait, from `pip install --target FOLDER`; by default this one with no cap",
    )
    parser.add_argument("--share", type=float, default=SHARE, help="of the baseline's peak, for the cap")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--toy", action="store_true", help="two rows a batch, to check the benchmark itself")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if options.baseline and not (options.baseline / "plait" / "__init__.py").exists():
        parser.error(f"{options.baseline} has no installation of plait.")
    return options


def main() -> None:
    from run import print_table  # loads plait, which the peers' and the baseline's processes must not

    options, failures = parse_options(), []
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    os.environ |= {"PLAIT_PLATFORM": "cpu", "TRANSFORMERS_VERBOSITY": "error"}
    print(f"{len(os.sched_getaffinity(0))} cores of {processor()}, PyTorch {torch.__version__}", flush=True)
    for part in options.parts:
        measure, names = PARTS[part]
        rows = {}
        for name in (name for name in names if name in options.rows):
            try:
                rows[name] = measure(name, options)
                print(f"{part}, {name}:", "; ".join(" ".join(cell) for cell in rows[name].items()), flush=True)
            except (ProcessFailure, Disagreement) as failure:
                failures.append(f"{part}, {name}")
                print(f"{part}, {name} FAILED: {failure}", flush=True)
        if rows:
            print_table(part.capitalize(), rows)
            print(flush=True)
    if failures:
        raise SystemExit(f"FAILED: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
