"""Trains a kind of work in a process of its own, with plait or PyTorch, and measures its time and its memory."""

import functools
import importlib.machinery
import itertools
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils import checkpoint

import kinds
from kinds import Inputs, Kind

CORES = 2
# A small rate, since Adam makes the losses on one batch chaotic within a few steps.
LEARNING_RATE = 2e-5
MATMULS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default]
# What a step imports, besides the model's own module.
IMPORTS = ["torch._dynamo", "transformers.modeling_utils"]


@dataclass(frozen=True)
class Work:
    """Names a kind, since a kind's functions cannot be sent to another process."""

    table: str
    name: str
    #: Keeps two rows of the batch for each microbatch, to check the benchmark itself.
    toy: bool = False

    def kind(self) -> Kind:
        found: Kind = getattr(kinds, self.table)[self.name]
        return found

    def inputs(self) -> Inputs:
        rows = 2 * self.kind().microbatches if self.toy else None
        return {name: tensor[:rows] for name, tensor in self.kind().inputs().items()}


def resident_bytes(field: str) -> int:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def import_plait(site: Path | None) -> Any:
    """From the folder into which another version was installed, if one is given."""
    if site is not None:
        sys.path.insert(0, str(site))
        sys.meta_path.insert(0, importlib.machinery.PathFinder)  # before an editable install's own finder
    import plait

    if site is not None and not Path(plait.__file__).is_relative_to(site):
        raise FileNotFoundError(f"{site} has no installation of plait.")
    return plait


class Eager:
    """Unsharded PyTorch with the fused AdamW, on both cores."""

    device, fused = "cpu", True

    def __init__(self, work: Work) -> None:
        warnings.simplefilter("ignore")
        torch.set_num_threads(CORES)
        self.kind, self.inputs = work.kind(), work.inputs()
        for name in IMPORTS:
            importlib.import_module(name)
        self.start()
        with torch.device("meta"):
            self.kind.model()  # imports the model's module
        self.resident_before = resident_bytes("VmRSS")

        torch.manual_seed(0)
        self.model = self.prepare(self.kind.model())
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        matrices = {name: p for name, p in trained.items() if self.kind.muon and p.dim() == 2 and "layers" in name}
        others = [p for name, p in trained.items() if name not in matrices]
        self.optimizers: list[Any] = [torch.optim.AdamW(others, LEARNING_RATE, fused=self.fused or None)]
        if matrices:
            self.optimizers.append(torch.optim.Muon(list(matrices.values()), LEARNING_RATE))

    def start(self) -> None:
        pass

    def prepare(self, model: Any) -> Any:
        return model

    def finish_step(self) -> None:
        pass

    def step(self) -> tuple[float, float]:
        """Gives its seconds and its loss."""
        start, count, losses = time.perf_counter(), self.kind.microbatches, []
        for index in range(count):
            inputs = {name: tensor.chunk(count)[index].to(self.device) for name, tensor in self.inputs.items()}
            with torch.autocast(self.device, torch.bfloat16, enabled=self.kind.autocast):
                loss = self.model(**inputs).loss
            (loss / count if count > 1 else loss).backward()
            losses.append(loss.detach())
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.finish_step()
        mean = statistics.mean(loss.item() for loss in losses)
        return time.perf_counter() - start, mean

    def resident_growth(self) -> int:
        """From before the model was built to the resident set's peak."""
        return resident_bytes("VmHWM") - self.resident_before

    def peak_bytes(self) -> int:
        """Of the live tensors: those that stay between steps, and the most that one more step allocates."""
        states = [t for each in self.optimizers for state in each.state.values() for t in state.values()]
        staying = [*self.model.parameters(), *self.model.buffers(), *self.inputs.values(), *states]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
            self.step()
        profiler: Any = run.profiler
        events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
        changes: list[int] = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        return sum(int(t.nbytes) for t in staying) + max(itertools.accumulate(changes))


class Checkpointed(Eager):
    """Each layer of a Llama is recomputed: all of it, or all but its matmuls."""

    def __init__(self, work: Work, selective: bool) -> None:
        self.selective = selective
        super().__init__(work)

    def prepare(self, model: Any) -> Any:
        saving = functools.partial(checkpoint.create_selective_checkpoint_contexts, MATMULS)
        options: dict[str, Any] = {"context_fn": saving} if self.selective else {}
        for layer in model.model.layers:
            layer.forward = functools.partial(checkpoint.checkpoint, layer.forward, use_reentrant=False, **options)
        return model


class Compiled(Eager):
    """`torch.compile` with Inductor, which may keep that share of the activations that it would keep by default."""

    def __init__(self, work: Work, budget: float) -> None:
        from torch._functorch import config

        config.activation_memory_budget = budget
        super().__init__(work)

    def prepare(self, model: Any) -> Any:
        return torch.compile(model)


class Plait(Eager):
    device, fused = "plait", False

    def __init__(self, work: Work, cap: int | None = None, site: Path | None = None) -> None:
        self.plait, self.cap = import_plait(site), cap
        self.seconds_in_sync = 0.0
        super().__init__(work)

    def start(self) -> None:
        options = {} if self.cap is None else {"memory_cap": self.cap}
        self.plait.use_spmd(math.prod(self.kind.axes.values()), **options)

    def prepare(self, model: Any) -> Any:
        return self.plait.parallelize(model, self.plait.make_mesh(**self.kind.axes))

    def finish_step(self) -> None:
        start = time.perf_counter()
        self.plait.sync()
        self.seconds_in_sync = time.perf_counter() - start
        self.plait.sync(wait=True)

    def peak_bytes(self) -> int:
        """Of the fullest device, since the start."""
        return int(self.plait.metrics()["peak_bytes"])

    def compile_seconds(self) -> float:
        """Takes two steps on rows one token shorter. `sync` compiles the first, and waits for neither."""
        self.inputs = {name: tensor[:, 1:].contiguous() for name, tensor in self.inputs.items()}
        self.step()
        first = self.seconds_in_sync
        self.step()
        return first - self.seconds_in_sync


Make = Callable[[], Eager]
