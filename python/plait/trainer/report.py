"""What the user sees of a run, and what it leaves in the output folder."""

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

import plait
from plait.trainer.config import Config

METRICS = "metrics.jsonl"
MODEL = "model"


def say(text: str) -> None:
    """Paths and sampled text are shown as text, never as markup or terminal codes."""
    if plait.process_index() == 0:
        print("".join(c if c.isprintable() or c in "\n\t" else "?" for c in text), flush=True)


def prepare_folder(folder: Path) -> None:
    """Moves the results of an earlier run out of the way."""
    folder.mkdir(parents=True, exist_ok=True)
    if earlier := [folder / name for name in (METRICS, MODEL) if (folder / name).exists()]:
        aside = next(path for n in itertools.count(1) if not (path := folder / f"earlier-{n}").exists())
        aside.mkdir()
        for path in earlier:
            path.rename(aside / path.name)
        say(f"The earlier results in {folder} are now in {aside}.")


@contextlib.contextmanager
def step_log(folder: Path, config: Config) -> Iterator[Callable[[int, float, float], None]]:
    """Gives a function that takes each step's number, loss and learning rate."""
    if plait.process_index() > 0:
        yield lambda step, loss, lr: None
        return
    steps = config.train.steps
    tokens = config.train.batch_size * config.train.seq_len
    console = Console()
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with (
        (folder / METRICS).open("w", buffering=1) as file,
        Progress(*columns, console=console, disable=not console.is_terminal) as bar,
    ):
        task = bar.add_task("", total=steps)
        last = time.perf_counter()

        def log(step: int, loss: float, lr: float) -> None:
            nonlocal last
            now = time.perf_counter()
            rate, last = tokens / (now - last), now
            print(json.dumps({"step": step, "loss": loss, "lr": lr, "tokens_per_second": round(rate)}), file=file)
            status = f"loss {loss:.3f}  {rate:,.0f} tokens/s"
            bar.update(task, completed=step, description=status)
            if bar.disable and (step in (1, steps) or step % max(steps // 20, 1) == 0):
                say(f"[{'#' * (20 * step // steps):-<20}] step {step}/{steps}  {status}")

        yield log
