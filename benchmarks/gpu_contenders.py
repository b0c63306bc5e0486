"""Trains one model on one GPU with plait, eager PyTorch or `torch.compile`, and measures its steps."""

import os
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import kernel_profile
from architectures import Transformer, backpropagate, update

WARM_UP_STEPS = 3
RUNS = 3
# On one batch, the default rate makes losses chaotic within a few steps, and contenders could not be compared.
LEARNING_RATE = 2e-5


@dataclass(frozen=True)
class Timing:
    step_seconds: float
    first_step_seconds: float
    #: From the start of a step on an idle GPU until Python could start the next one.
    host_seconds: float
    peak_bytes: int
    first_loss: float
    last_loss: float
    flops: int


def _fill_matrices(model: Any, device: torch.device) -> None:
    """plait has random numbers of its own, so every contender cuts its weights from one small repeating pool."""
    period = 1_000_003  # a prime, so that no two rows are the same
    pool = (torch.randn(period, generator=torch.Generator().manual_seed(0)) * 0.02).to(device)
    with torch.no_grad():
        for number, matrix in enumerate(p for p in model.parameters() if p.dim() > 1):
            start = number * 104_729 % period
            end = start + matrix.numel()
            matrix.copy_(pool.repeat(end // period + 1)[start:end].view(matrix.shape))


class Eager:
    """`prepare` may run beside other processes. `time` and then `profile` must have the machine to themselves."""

    def __init__(self, workload: Transformer, steps: int, autocast: bool) -> None:
        self._workload, self._steps, self._autocast = workload, steps, autocast
        self._has_gpu = torch.cuda.is_available()
        self._device = torch.device("cuda:0" if self._has_gpu else "cpu")
        self._inputs = workload.inputs()
        self._flops = workload.flops()
        self._model: Any = None
        self._compiling_seconds = 0.0

    def prepare(self) -> None:
        if self._has_gpu:
            self._inputs = {name: tensor.pin_memory() for name, tensor in self._inputs.items()}
        self._wait()

    def time(self) -> Timing:
        if self._model is None:
            self._build()
        self._optimizer = self._make_optimizer()
        first_step_seconds, first_loss = self._run(1)
        self._run(WARM_UP_STEPS - 1)
        if self._has_gpu:
            torch.cuda.reset_peak_memory_stats(0)
        runs = [self._run(self._steps) for _ in range(RUNS)]
        return Timing(
            step_seconds=statistics.median(seconds for seconds, _ in runs),
            first_step_seconds=self._compiling_seconds or first_step_seconds,
            host_seconds=self._host_seconds(),
            peak_bytes=torch.cuda.max_memory_allocated(0) if self._has_gpu else 0,
            first_loss=first_loss,
            last_loss=runs[-1][1],
            flops=self._flops,
        )

    def profile(self) -> list[kernel_profile.Kernel]:
        with kernel_profile.recording() as kernels:
            self._step()
            self._wait()
        return kernels

    def _build(self) -> None:
        torch.manual_seed(0)
        with self._device:
            self._model = self._workload.model()
        _fill_matrices(self._model, self._device)
        self._wait()

    def _make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self._model.parameters(), LEARNING_RATE, fused=True)

    def _backpropagate(self) -> torch.Tensor:
        inputs = {name: tensor.to(self._device, non_blocking=True) for name, tensor in self._inputs.items()}
        return backpropagate(self._model, inputs, self._autocast)

    def _step(self) -> torch.Tensor:
        loss = self._backpropagate()
        update(self._model, self._optimizer)
        return loss

    def _wait(self) -> None:
        if self._has_gpu:
            torch.cuda.synchronize(0)

    def _run(self, steps: int) -> tuple[float, float]:
        """Gives the seconds a step, and the last loss."""
        start = time.perf_counter()
        for _ in range(steps):
            loss = self._step()
        self._wait()
        return (time.perf_counter() - start) / steps, loss.item()

    def _host_seconds(self) -> float:
        return 0.0


class Compiled(Eager):
    def prepare(self) -> None:
        """Compiles both passes, and then keeps only the weights, which have not changed, on the GPU."""
        super().prepare()
        self._build()
        self._model = torch.compile(self._model)
        start = time.perf_counter()
        self._backpropagate()
        self._wait()
        self._compiling_seconds = time.perf_counter() - start
        self._model.zero_grad()
        torch.cuda.empty_cache()


class Plait(Eager):
    def prepare(self) -> None:
        import plait

        if self._has_gpu:
            os.environ["PLAIT_PLATFORM"] = "cuda"
            plait.use_spmd(1)
            torch.cuda.init()  # or PyTorch's memory statistics are empty
        else:
            sys.path.append(str(Path(__file__).parents[1] / "tests" / "python"))
            __import__("gpus").start(1)
        self._device, self._sync = plait.device(), plait.sync
        torch.ones(1).to(self._device).add(1).item()  # makes the CUDA context

    def _make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self._model.parameters(), LEARNING_RATE)

    def _step(self) -> torch.Tensor:
        loss = super()._step()
        self._sync()
        return loss

    def _wait(self) -> None:
        self._sync(wait=True)
        super()._wait()

    def _host_seconds(self) -> float:
        times = []
        for _ in range(RUNS):
            start = time.perf_counter()
            _loss = self._step()
            times.append(time.perf_counter() - start)
            self._wait()
        return statistics.median(times)


CONTENDERS: dict[str, type[Eager]] = {"plait": Plait, "eager": Eager, "compile": Compiled}
