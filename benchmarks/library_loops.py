"""Times a step through each library's loop beside a hand-written plait loop that does the same work.

It prints the table of docs/libraries.md, and fails if a loop compiles anything once it is warm.
"""

import argparse
import contextlib
import functools
import io
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

import plait
from contenders import DEVICES, Step
from turns import Contender
from workloads import LLAMAS

WARM_UP_STEPS, STEPS = 4, 8
WORKLOAD = LLAMAS["small"]
ROWS = WORKLOAD.inputs()["input_ids"].repeat(WARM_UP_STEPS + STEPS, 1)


class Clock:
    """Is told of the end of each step, and waits for the devices only before and after the timed ones."""

    def __init__(self) -> None:
        self.steps, self.seconds, self.compiles = 0, 0.0, 0

    def tick(self) -> None:
        self.steps += 1
        if sign := {WARM_UP_STEPS: -1, WARM_UP_STEPS + STEPS: 1}.get(self.steps):
            plait.sync(wait=True)
            self.seconds += sign * time.perf_counter() / STEPS
            self.compiles += sign * plait.metrics()["compiles"]


def _rows_a_process() -> int:
    return WORKLOAD.batch // plait.process_count()


def _data() -> Any:
    return [{"input_ids": row, "labels": row} for row in ROWS]


def _optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True)


def by_hand(clock: Clock, like_sft: bool = False) -> None:
    """SFTTrainer's defaults add bfloat16, activation checkpointing, and the entropy and accuracy of each step."""
    model = plait.parallelize(WORKLOAD.model(), plait.make_mesh(fsdp=-1))
    optimizer = _optimizer(model)
    if like_sft:
        model.activation_checkpointing_enable()
    for ids in plait.MpDeviceLoader(ROWS.split(WORKLOAD.batch), plait.device()):
        with torch.autocast("plait", enabled=like_sft):
            output = model(input_ids=ids, labels=ids)
        metrics = []
        if like_sft:
            with torch.no_grad():
                logs = output.logits[:, :-1].float().log_softmax(-1)
                metrics = [-(logs.exp() * logs).sum(-1).mean(), (logs.argmax(-1) == ids[:, 1:]).float().mean()]
                del logs
        output.loss.backward()
        del output
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        for metric in metrics:
            metric.item()
        clock.tick()


def _train(clock: Clock, arguments: Any, make: Callable[..., Any]) -> None:
    from transformers import TrainerCallback

    callback: Any = type("Ticks", (TrainerCallback,), {"on_step_end": lambda *_, **__: clock.tick()})
    with tempfile.TemporaryDirectory() as folder:
        settings = arguments(folder, per_device_train_batch_size=_rows_a_process(), save_strategy="no")
        settings.num_train_epochs, settings.disable_tqdm = 1, True
        make(WORKLOAD.model(), settings, callbacks=[callback()]).train()


def trainer(clock: Clock) -> None:
    from transformers import Trainer, TrainingArguments

    _train(clock, TrainingArguments, functools.partial(Trainer, train_dataset=_data()))


def sft(clock: Clock) -> None:
    import datasets
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token = tokenizer.bos_token = "!"  # within the model's vocabulary
    data = datasets.Dataset.from_dict({"input_ids": ROWS.tolist()})
    _train(clock, SFTConfig, functools.partial(SFTTrainer, train_dataset=data, processing_class=tokenizer))


def accelerate(clock: Clock) -> None:
    from accelerate import Accelerator

    accelerator, model = Accelerator(), WORKLOAD.model()
    loader = torch.utils.data.DataLoader(_data(), _rows_a_process())
    model, optimizer, loader = accelerator.prepare(model, _optimizer(model), loader)
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.tick()


def lightning(clock: Clock) -> None:
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = WORKLOAD.model()

        def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
            return self.net(**batch).loss

        def on_train_batch_end(self, *_: Any) -> None:
            clock.tick()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return _optimizer(self)

    made = Trainer(
        max_epochs=1, gradient_clip_val=1.0, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    made.fit(Module(), torch.utils.data.DataLoader(_data(), _rows_a_process()))


# Each loop, and the hand-written one for its work.
LOOPS: dict[str, tuple[Callable[[Clock], None], Callable[[Clock], None]]] = {
    "Trainer": (trainer, by_hand),
    "SFTTrainer": (sft, functools.partial(by_hand, like_sft=True)),
    "Accelerate": (accelerate, by_hand),
    "Lightning": (lightning, by_hand),
}


def set_up(loop: Callable[[Clock], None], workload: object) -> Step:
    """Its step is a whole run, and gives the seconds that one of the run's steps took."""
    logging.disable(logging.WARNING)
    plait.use_spmd(DEVICES // int(os.environ.get("WORLD_SIZE", "1")))

    def timed() -> Clock:
        with contextlib.redirect_stdout(io.StringIO()):
            loop(clock := Clock())
        return clock

    def run() -> float:
        if (clock := timed()).compiles:
            raise RuntimeError(f"{loop} compiled {clock.compiles} programs in a run like the one before.")
        return clock.seconds

    timed()  # the first step that logs is a new program too
    return run


def race(name: str, processes: int, rounds: int) -> str:
    pair = [Contender((functools.partial(set_up, loop), processes), "small") for loop in LOOPS[name]]
    for _ in range(rounds):
        for contender in pair:
            contender.run(1)
    for contender in pair:
        contender.close()
    ours, hand = (contender.losses for contender in pair)
    ratio = statistics.median(a / b for a, b in zip(ours, hand, strict=True))
    return f"{ratio:.2f} ({statistics.median(ours) * 1e3:.0f} ms)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loops", nargs="*", default=list(LOOPS))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print("| Loop | One process | Two processes |\n| --- | --- | --- |")
    for name in arguments.loops:
        print(
            f"| {name} | {' | '.join(race(name, count, arguments.rounds) for count in (1, DEVICES))} |", flush=True
        )


if __name__ == "__main__":
    main()
