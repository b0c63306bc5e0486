"""Counts the launches of a training step on an H100, and the bytes that they move, for plait and eager PyTorch.

A step is a forward pass under bfloat16 autocast, a backward pass, clipping and AdamW. Bytes leave out matmuls,
convolutions and attention. Nothing is computed, and no GPU is needed.
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch

import plait
from architectures import Transformer, backpropagate, bert, gpt2, llama, mixtral, update, vit
from eager_calls import Launch, eager_launches
from plait.explain.dry_run import DryRun
from plait.explain.reporting import make_report
from plait.parallel import placing
from run import print_table

# Eight layers of width 768, on 16,384 tokens or patches.
WORKLOADS = {
    "llama": llama(768, 8, 32_000, 8, 2048),
    "mixtral": mixtral(768, 8, 32_000, 8, 2048),
    "gpt2": gpt2(768, 8, 50_257, 16, 1024),
    "bert": bert(768, 8, 30_522, 32, 512),
    "vit": vit(768, 8, 1000, 64, 256),
}
_MATMUL_LIKE = re.compile(r"aten::((mm|addmm|bmm|baddbmm|_grouped_mm)_?\b|convolution)|plait::mm_|.*attention")


def launches_in(report: plait.Report) -> list[Launch]:
    return [Launch(event.name, event.bytes_moved, event.line) for event in report.timeline if event.seconds > 0]


def plait_launches(workload: Transformer) -> list[Launch]:
    """Those that `plait.explain` gives for a warm step. As in `plait plan`, the weights and AdamW's state are made
    in the same dry run, and so take no memory."""
    plait.use_spmd(1)
    with torch.device("meta"):
        model = workload.model()
    inputs = {name: tensor.to(plait.device()) for name, tensor in workload.inputs().items()}
    with DryRun(model.modules()) as dry_run:
        placing.to_empty(model)
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.detach().zero_()
        optimizer = torch.optim.AdamW(model.parameters())
        plait.prime_optimizer(optimizer)
        dry_run.leave_out_the_past()
        loss = backpropagate(model, inputs)
        update(model, optimizer)
        dry_run.finish()
        del loss
    return launches_in(make_report("step", dry_run, plait.Hardware.load("h100"), 1, [], blames=False))


def bytes_outside_matmuls(launches: Iterable[Launch]) -> int:
    return sum(launch.bytes_moved for launch in launches if not _MATMUL_LIKE.match(launch.name))


def print_entries(title: str, launches: list[Launch]) -> None:
    groups = defaultdict(list)
    for launch in launches:
        groups[launch.name, Path(launch.line).name].append(launch)
    print(f"\n{title}\nLaunches       MB")
    for (name, line), group in sorted(groups.items(), key=lambda item: -bytes_outside_matmuls(item[1])):
        size = "" if _MATMUL_LIKE.match(name) else f"{bytes_outside_matmuls(group) / 1e6:.1f}"
        print(f"{len(group):8} {size:>8}  {name} {line}".rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--entries", action="store_true", help="list plait's by name and line, and eager's by op")
    options = parser.parse_args()
    rows = {}
    for name in options.workloads:
        ours, eager = plait_launches(WORKLOADS[name]), eager_launches(WORKLOADS[name])
        if options.entries:
            print_entries(f"{name}, plait", ours)
            print_entries(f"{name}, eager", eager)
        our_bytes, eager_bytes = bytes_outside_matmuls(ours), bytes_outside_matmuls(eager)
        rows[name] = {
            "plait's launches": str(len(ours)),
            "Eager's launches": str(len(eager)),
            "Share of launches": f"{len(ours) / len(eager):.0%}",
            "plait's GB": f"{our_bytes / 1e9:.1f}",
            "Eager's GB": f"{eager_bytes / 1e9:.1f}",
            "Share of bytes": f"{our_bytes / eager_bytes:.0%}",
        }
    print_table("A step", rows)


if __name__ == "__main__":
    main()
