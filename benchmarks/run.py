"""Times one training step of plait and its peers, and prints the tables of docs/performance.md."""

import argparse
import importlib.util
import math
import os
import time
from collections.abc import Sequence

import torch

import loader_overlap
from contenders import CONTENDERS, DEVICES
from turns import WARM_UP_STEPS, Contender
from workloads import WORKLOADS

SECONDS_A_TURN = 1.0
RATIOS = [
    ("plait FSDP", ["FSDP2"]),
    ("plait TP", ["DTensor TP"]),
    ("plait FSDP (Gloo)", ["FSDP2"]),
    ("plait FSDP", ["JAX FSDP", "JAX TP"]),
    ("plait FSDP", ["Unsharded"]),
    ("plait FSDP", ["plait TP"]),
]


def product_rate() -> float:
    """FLOP/s of a large `torch.mm`, at its best."""
    a = torch.randn(2048, 2048)
    best = math.inf
    for _ in range(5):
        start = time.perf_counter()
        torch.mm(a, a)
        best = min(best, time.perf_counter() - start)
    return 2 * 2048**3 / best


def race(workload: str, names: Sequence[str], rounds: int) -> dict[str, float]:
    """The median seconds a step."""
    contenders = {name: Contender(name, workload) for name in names}
    for contender in contenders.values():
        contender.run(WARM_UP_STEPS)
    for _ in range(rounds):
        for contender in contenders.values():
            contender.run(max(1, round(SECONDS_A_TURN / contender.seconds[-1])))
            time.sleep(0.1)  # idle OpenMP threads spin for a while
    last = WARM_UP_STEPS + rounds - 1
    reference = contenders[names[0]].losses[last]
    for name, contender in contenders.items():
        print(
            f"{workload}, {name}: {contender.median() * 1e3:.1f} ms; first step {contender.seconds[0]:.2f} s; "
            f"{contender.resident_bytes() / 2**20:.0f} MiB resident; loss {contender.losses[last]:.5f}",
            flush=True,
        )
        contender.close()
        if not math.isclose(contender.losses[last], reference, rel_tol=1e-3):
            raise SystemExit(f"{name} does not reach {names[0]}'s loss of {reference}.")
    return {name: contender.median() for name, contender in contenders.items()}


def print_table(title: str, rows: dict[str, dict[str, str]]) -> None:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    print(f"\n| {title} | {' | '.join(columns)} |\n{'| --- ' * (len(columns) + 1)}|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(row.get(column, '') for column in columns)} |")


def main() -> None:
    has_jax = importlib.util.find_spec("jax") is not None
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    everyone = [name for name in CONTENDERS if has_jax or not name.startswith("JAX")]
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=everyone)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-loader", action="store_true", help="leave out the loader's overlap")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:DEVICES])
    torch.set_num_threads(DEVICES)

    times, ratios = {}, {}
    for workload in options.workloads:
        seconds = race(workload, options.contenders, options.rounds)
        limit = WORKLOADS[workload].flops() / product_rate()
        times[workload] = {name: f"{value * 1e3:.1f}" for name, value in ({"Limit": limit} | seconds).items()}
        ratios[workload] = {
            f"{ours} over {' or '.join(peers)}": f"{min(seconds[peer] for peer in peers) / seconds[ours]:.2f}x"
            for ours, peers in RATIOS
            if {ours, *peers} <= set(seconds)
        }
        if "plait FSDP" in seconds:
            ratios[workload]["Share of the limit"] = f"{limit / seconds['plait FSDP']:.0%}"
    print_table("ms a step", times)
    print_table("Speed", ratios)
    if not options.no_loader:
        print(
            f"\nAn epoch with a loader as slow as the step takes {loader_overlap.measure():.2f}x the steps alone."
        )


if __name__ == "__main__":
    main()
