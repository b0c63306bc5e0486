"""Prints the tables of docs/planning.md. Each case runs in a process of its own."""

import argparse
import contextlib
import io
import json
import resource
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils import checkpoint

import plait
from isolation import alone
from plait import cli
from plait.trainer.config import MeshSection, load_config
from plait.trainer.planner.forecast import Forecaster
from plait.trainer.planner.warm_step import empty_model
from workloads import LLAMAS

LLAMA_70B = Path(__file__).with_name("llama-70b.toml")
# Hidden size, layers, heads and FFN size of Llama 3.1.
SIZES = {"8B": (4096, 32, 32, 14336), "70B": (8192, 80, 64, 28672), "405B": (16384, 126, 128, 53248)}
TORCHTITAN = {8: 5762, 128: 5605}


def show(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("\n| " + " | ".join(heading) + " |\n|" + " --- |" * len(heading))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def overrides(size: str, **train: object) -> list[str]:
    keys = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    options = [f"--model.config.{key}={value}" for key, value in zip(keys, SIZES[size], strict=True)]
    return options + [f"--train.{key}={json.dumps(value)}" for key, value in train.items()]


def foretell(workload: str, axis: str) -> list[str]:
    plait.use_spmd(2)
    model = plait.parallelize(LLAMAS[workload].model(), plait.make_mesh(**{axis: 2}))
    optimizer, inputs = torch.optim.AdamW(model.parameters()), LLAMAS[workload].inputs()

    def step() -> Any:
        loss = model(**{name: tensor.to(plait.device()) for name, tensor in inputs.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def timed() -> float:
        start, loss = time.perf_counter(), step()
        plait.sync(wait=True)
        loss.item()
        return time.perf_counter() - start

    for _ in range(3):
        timed()
    report = plait.explain(step)
    plait.reset_metrics()
    seconds, metrics = [timed()], plait.metrics()
    measured = statistics.median([*seconds, *(timed() for _ in range(4))])
    counts = f"{report.counts.total()}, " + ("equal" if report.counts == metrics["collectives"] else "NOT equal")
    peaks = f"{report.peak_bytes / 1e6:.1f} / {metrics['peak_bytes'] / 1e6:.1f}"
    times = f"{report.estimated_seconds * 1e3:.0f} / {measured * 1e3:.0f}"
    return [f"{workload}, {axis}", counts, peaks, times, f"{report.estimated_seconds / measured - 1:+.0%}"]


def accuracy() -> None:
    heading = [
        "Workload",
        "Collectives",
        "Peak MB, foretold / measured",
        "ms, estimated / measured",
        "Error in time",
    ]
    show(heading, (alone(foretell, workload, axis) for workload in LLAMAS for axis in ("fsdp", "tp")))


def command(arguments: list[str]) -> list[str]:
    """The time leaves out Python's imports."""
    start, output = time.perf_counter(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(io.StringIO()):
        status = cli.main(["plan", str(LLAMA_70B), "--hardware", "h100", "--json", *arguments])
    assert status in (0, 1)
    seconds, resident = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return [f"{seconds:.1f}", f"{resident / 1e9:.2f}", str(len(json.loads(output.getvalue())))]


def scale() -> None:
    cases = {
        f"405B on {devices:,} devices, `dp_shard` by `tp = 8`": [
            *overrides("405B", batch_size=devices // 8),
            *f"--configured --devices {devices} --mesh.dp_shard -1 --mesh.tp 8".split(),
        ]
        for devices in (64, 16384)
    }
    cases["70B on 256 devices, ranked"] = ["--devices", "256"]
    heading = ["Case", "Seconds", "GB resident", "Meshes that fit"]
    show(heading, ([name, *alone(command, arguments)] for name, arguments in cases.items()))


def forecaster(options: list[str], adapt: Callable[[Any], object] = id) -> Forecaster:
    config = load_config(LLAMA_70B, options)
    model = empty_model(config)
    adapt(model)
    return Forecaster(model, config.train, plait.Hardware.load("h100"))


def selective_contexts() -> Any:
    """torchtitan's choice: keep attention's result and every second product, and compute the rest again."""
    products = {False: 0, True: 0}

    def keeps(context: Any, op: Any, *args: Any, **kwargs: Any) -> bool:
        if op is torch.ops.aten.mm.default:
            products[context.is_recompute] += 1
            return products[context.is_recompute] % 2 == 1
        return "scaled_dot_product" in str(op)

    return checkpoint.create_selective_checkpoint_contexts(keeps)


def torchtitan() -> None:
    def selective(model: Any) -> None:
        model.activation_checkpointing_enable({"use_reentrant": False, "context_fn": selective_contexts})

    def row(devices: int) -> list[str]:
        cells = [str(devices), f"{TORCHTITAN[devices]:,}"]
        for checkpoints, adapt in ((False, selective), (True, id), (False, id)):
            each = forecaster(overrides("8B", batch_size=2 * devices, activation_checkpointing=checkpoints), adapt)
            found = each.forecast(MeshSection(dp_shard=devices).model_dump())
            cells.append(f"{2 * 8192 / found.step_seconds:,.0f} ({found.peak_bytes / 2**30:.0f} GiB)")
        return cells

    heading = ["GPUs", "torchtitan, measured", "Estimate, selective", "Estimate, full", "Estimate, none"]
    show(heading, map(row, TORCHTITAN))


def main() -> None:
    tables = {table.__name__: table for table in (accuracy, scale, torchtitan)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    for name in parser.parse_args().tables:
        tables[name]()


if __name__ == "__main__":
    main()
