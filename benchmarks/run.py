"""Times one training step of plait and its peers, and prints the tables of docs/performance.md."""

import argparse
import importlib.util
import math
import os
import time
from collections.abc import Sequence

import torch

import loader_overlap
from contenders import CONTENDERS, DEVICES, LAYOUTS, takes_part
from turns import WARM_UP_STEPS, Contender
from workloads import LLAMAS, WORKLOADS

SECONDS_A_TURN = 1.0
# Each is the time of the fastest on the right over that of the fastest on the left.
OURS = ["plait FSDP", "plait TP", "plait FSDP (compiled)", "plait TP (compiled)"]
RATIOS = {
    "Over FSDP2": (OURS, ["FSDP2"]),
    "Over JAX's better mode": (OURS, ["JAX FSDP", "JAX TP"]),
    "Over unsharded": (OURS, ["Unsharded"]),
    "FSDP over TP": (OURS[0::2], OURS[1::2]),
    "TP over DTensor TP": (OURS[1::2], ["DTensor TP"]),
    "Over FSDP2, as two processes": (["plait FSDP (Gloo)"], ["FSDP2"]),
    "Share of the limit": (OURS, ["Limit"]),
}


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
    contenders = {name: Contender((CONTENDERS | LAYOUTS)[name], workload) for name in names}
    for contender in contenders.values():
        contender.run(WARM_UP_STEPS)
    for _ in range(rounds):
        for contender in contenders.values():
            contender.run(max(1, round(SECONDS_A_TURN / contender.seconds[-1])))
            time.sleep(0.1)  # idle OpenMP threads spin for a while
    # Adam magnifies ResNet's rounding: by the fourth step, plain PyTorch is itself 1% from its float64 losses.
    last = 1 if workload == "resnet" else WARM_UP_STEPS + rounds - 1
    reference = contenders[names[0]].losses[last]
    for name, contender in contenders.items():
        print(
            f"{workload}, {name}: {contender.median() * 1e3:.1f} ms; first step {contender.seconds[0]:.2f} s; "
            f"{contender.resident_bytes() / 2**20:.0f} MiB resident; loss {contender.losses[last]:.5f}",
            flush=True,
        )
        contender.close()
        # FSDP2's batch norm sees only its own rows, so its ResNet is another function.
        if (name, workload) != ("FSDP2", "resnet") and not math.isclose(
            contender.losses[last], reference, rel_tol=1e-3
        ):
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
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[*LLAMAS, "gpt2", "resnet"])
    everyone = [name for name in CONTENDERS if has_jax or not name.startswith("JAX")]
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=everyone)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-loader", action="store_true", help="leave out the loader's overlap")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:DEVICES])
    torch.set_num_threads(DEVICES)

    times: dict[str, dict[str, str]] = {}
    ratios: dict[str, dict[str, str]] = {}
    for workload in options.workloads:
        seconds = race(
            workload, [name for name in options.contenders if takes_part(name, workload)], options.rounds
        )
        if workload in LLAMAS:
            seconds = {"Limit": LLAMAS[workload].flops() / product_rate()} | seconds
        times[workload] = {name: f"{value * 1e3:.1f}" for name, value in seconds.items()}
        ratios[workload] = {}
        for title, sides in RATIOS.items():
            ours, theirs = (min((seconds[name] for name in side if name in seconds), default=0) for side in sides)
            if ours and theirs:
                ratios[workload][title] = f"{theirs / ours:.0%}" if "limit" in title else f"{theirs / ours:.2f}x"
    print_table("ms a step", times)
    print_table("Speed", ratios)
    if not options.no_loader:
        print(
            f"\nAn epoch with a loader as slow as the step takes {loader_overlap.measure():.2f}x the steps alone."
        )


if __name__ == "__main__":
    main()
