"""Measures what plait costs besides a warm step: the first step, compiling, changing shapes, and memory."""

import dataclasses
import random
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import plait
from contenders import DEVICES
from isolation import alone
from workloads import LLAMAS, Llama

MIB = 2**20


class Training:
    def __init__(self, workload: Llama, devices: int = DEVICES, on_meta: bool = False) -> None:
        plait.use_spmd(devices)
        with torch.device("meta" if on_meta else "cpu"):
            model = workload.model()
        self.model = plait.parallelize(model, plait.make_mesh(fsdp=devices))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.ids = workload.inputs()["input_ids"]
        self.seconds_in_sync = 0.0

    def step(self, length: int | None = None) -> float:
        start = time.perf_counter()
        ids = self.ids[:, :length].to(plait.device())
        self.model(input_ids=ids, labels=ids).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        recorded = time.perf_counter()
        plait.sync()
        self.seconds_in_sync = time.perf_counter() - recorded
        plait.sync(wait=True)
        return time.perf_counter() - start


def resident(field: str = "VmRSS") -> float:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def first_step() -> str:
    training = Training(LLAMAS["small"])
    first, *later = (training.step() for _ in range(6))
    return f"Small's first step takes {first - min(later):.2f} s more than a warm one."


def compile_time() -> str:
    figures = []
    for layers in 8, 20, 40, 80:
        training = Training(dataclasses.replace(LLAMAS["tiny"], layers=layers))
        training.step()
        figures.append(f"{training.seconds_in_sync * 1e3 / layers:.1f} at {layers}")
    return f"Compiling takes, in ms a layer: {', '.join(figures)} layers."


def changing_lengths() -> str:
    training, lengths = Training(LLAMAS["small"]), random.Random(0).sample(range(79, 129), 50)
    for _ in range(3):
        training.step()
    before = resident()
    new = [training.step(length) for length in lengths]
    between = resident()
    warm = [training.step(length) for length in lengths]
    return (
        f"With 50 new lengths, small's mean step takes {sum(new) / sum(warm):.2f}x that of a second round. "
        f"Resident memory: {before:.0f} MiB before, {between:.0f} after one round, {resident():.0f} after two."
    )


def saved_by_autograd(workload: Llama) -> int:
    model, storages = workload.model(), {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(**workload.inputs())
    return sum(storages.values()) - sum(storages.get(p.data_ptr(), 0) for p in model.parameters())


def peak_memory() -> str:
    workload = dataclasses.replace(LLAMAS["small"], layers=24)
    Training(LLAMAS["tiny"], 4).step()  # loads the code that any step needs
    before = resident()
    training = Training(workload, 4, on_meta=True)
    for _ in range(3):
        training.step()
    peak, growth = plait.metrics()["peak_bytes"] / MIB, resident("VmHWM") - before

    training.model.activation_checkpointing_enable()
    plait.reset_metrics()
    training.step()
    weights, layer = (
        sum(p.nbytes for p in m.parameters()) for m in (training.model, training.model.model.layers[0])
    )
    saved = saved_by_autograd(dataclasses.replace(workload, batch=workload.batch // 4))
    # A quarter each of the weights, the gradients and two moments comes to the weights once.
    budget = (weights + 2 * layer + saved) / MIB
    return (
        f"With 24 layers on fsdp 4, peak_bytes is {peak:.0f} MiB, or {peak / budget:.2f}x the budget, and "
        f"{plait.metrics()['peak_bytes'] / MIB:.0f} MiB with activation checkpointing. The four "
        f"peaks are {4 * peak / growth:.0%} of the growth in resident memory."
    )


def long_run() -> str:
    training, sizes = Training(LLAMAS["tiny"]), []
    for step in range(1, 2001):
        training.step()
        if step in (100, 1000, 2000):
            sizes.append(f"{resident():.1f} MiB after {step}")
    return f"Tiny's resident memory is {', '.join(sizes)} steps."


MEASURES = [first_step, compile_time, changing_lengths, peak_memory, long_run]


def _quietly(measure: Callable[[], str]) -> Any:
    warnings.simplefilter("ignore")
    torch.set_num_threads(DEVICES)
    return measure()


if __name__ == "__main__":
    for measure in MEASURES:
        if measure.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            print(alone(_quietly, measure), flush=True)
