"""What the user sees of a run."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich import filesize
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

import plait
from plait.trainer.rows import Rows


def printable(text: str) -> str:
    """Paths and users' text are shown as text, never as terminal codes."""
    return "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text)


def say(text: str) -> None:
    if plait.process_index() == 0:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(printable(text).encode(encoding, "replace").decode(encoding), flush=True)


def describe_rows(name: str, rows: Rows) -> None:
    counts = rows.counts
    text = f"{name}: {counts.tokens:,} tokens in {counts.rows:,} rows"
    if counts.conversations:
        text += f", of which {counts.conversations - counts.left_out:,} are chat records"
    if counts.cut:
        text += f". Longer than train.seq_len and cut short: {counts.cut - counts.left_out:,}"
    if counts.left_out:
        text += f". Left out, since the assistant's turn starts beyond it: {counts.left_out:,}"
    if counts.weightless:
        text += f". Left out, since all the assistant's turns have the weight 0: {counts.weightless:,}"
    say(text + ".")


@contextlib.contextmanager
def progress(done: int, steps: int) -> Iterator[Callable[[int, dict[str, float]], None]]:
    """Gives a function that shows a step's metrics: as a bar in a terminal, and as plain lines in a pipe."""
    console = Console()
    has_bar = console.is_terminal and plait.process_index() == 0
    columns = (
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    bar = Progress(*columns, console=console)
    task = bar.add_task("", total=steps, completed=done)

    def show(step: int, values: dict[str, float]) -> None:
        memory = filesize.decimal(int(values["peak_bytes"]))
        status = f"loss {values['loss']:.3f}  {values['tokens_per_second']:,.0f} tokens/s  {memory}"
        bar.update(task, completed=step, description=status)
        if not has_bar and (step in (done + 1, steps) or step % min(max(steps // 20, 1), 100) == 0):
            say(f"[{'#' * (20 * step // steps):-<20}] step {step}/{steps}  {status}")
        if "validation_loss" in values:
            say(f"Validation loss after step {step}: {values['validation_loss']:.4f}")

    with bar if has_bar else contextlib.nullcontext():
        yield show
