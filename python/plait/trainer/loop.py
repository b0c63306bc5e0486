"""The training loop."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

import plait
from plait.integrations import hugging_face
from plait.trainer import data, devices, folder, report
from plait.trainer.config import Config
from plait.trainer.exporting import export
from plait.trainer.history import History, check_tensorboard
from plait.trainer.model import build_model, check_tokens, place_model
from plait.trainer.model_size import check_architecture, check_memory
from plait.trainer.probing import check_a_whole_row, make_causal
from plait.trainer.records import check_files
from plait.trainer.resuming import Checkpoints
from plait.trainer.rows import prepare_rows, remove_other_rows
from plait.trainer.sampling import sample
from plait.trainer.step import evaluate, make_optimizer, train_step, trial_gradient_norm
from plait.trainer.step_log import StepLog, require_finite
from plait.trainer.stopping import in_any_process, stop_requests
from plait.trainer.tokenizer import load_tokenizer


def train_model(config: Config) -> bool:
    """Gives whether the run got to its last step, rather than being asked to stop."""
    with contextlib.ExitStack() as resources:
        return _Run(config, resources).finish()


class _Run:
    def __init__(self, config: Config, resources: contextlib.ExitStack) -> None:
        """Everything that can refuse the run comes before the first change to an earlier one's results."""
        self.config, self.train = config, config.train
        self.folder = Path(config.output.dir).expanduser()
        config.require_data()
        check_files([*config.data.files, *config.data.validation_files])
        check_tensorboard(config.output)
        check_architecture(config.model)
        self.tokenizer = load_tokenizer(config)
        self.model = build_model(config, self.tokenizer)
        self.mesh = devices.start_mesh(config.mesh, self.train.memory_cap)
        self.microbatches = devices.microbatch_count(self.train, self.mesh["pp"].size(), self.mesh["dp"].size())
        check_memory(self.model, self.train, self.microbatches)
        self.is_first = plait.process_index() == 0
        if self.is_first:
            resources.enter_context(folder.claim(self.folder))

        self.checkpoints = Checkpoints(self.folder / folder.CHECKPOINTS, config, self.model)
        self.done = self.checkpoints.step
        torch.manual_seed(self.train.seed)
        place_model(self.model, self.mesh, pretrained=None if self.done else config.model.name)
        make_causal(self.model, self.train.seq_len)
        self._prepare_data()
        check_a_whole_row(self.model, self.train.seq_len)  # only now, since a mistaken length could take hours
        self.optimizer = make_optimizer(self.model)
        self.rows_used = self.checkpoints.restore(self.optimizer)

        self.history = None
        in_any_process(False)  # no process is still reading or writing what is about to be moved
        if self.is_first:
            if not self.done and (aside := folder.set_aside(self.folder)):
                report.say(f"The earlier results in {self.folder} are now in {aside}.")
            wanted = [self.rows, self.validation or self.rows]
            remove_other_rows(self.folder / folder.TOKENS, wanted, also=self.checkpoints.saved_digest)
            self.history = History(self.folder, self.done, config.output.tensorboard)
            resources.callback(self.history.close)

    def finish(self) -> bool:
        self._introduce()
        with stop_requests() as should_stop, hugging_face.plain_rows():
            if self.done == self.train.steps:
                self._export()  # the run may have been killed between its last checkpoint and its export
            else:
                self._train(should_stop)
            in_any_process(False)  # a launcher ends the job once one process has left
        if self.done < self.train.steps:
            report.say(f"Stopped and saved after step {self.done}. Run the same command to go on.")
            return False
        report.say(
            f"The model is in {self.folder / folder.MODEL}, and the losses are in {self.folder / folder.METRICS} "
            f"and {folder.PLOT}."
        )
        if self.config.output.sample_tokens:
            report.say(f"\nA sample:\n{sample(self.model, self.tokenizer, self.config, self.is_chat)}")
        return True

    def _prepare_data(self) -> None:
        report.say("Reading the data.")
        tokens = self.folder / folder.TOKENS
        self.rows = prepare_rows(self.config, self.tokenizer, tokens)
        self.checkpoints.require_data(self.rows)
        self.is_chat = self.rows.counts.conversations > 0
        report.describe_rows("Training data", self.rows)
        self.validation = None
        if self.config.data.validation_files:
            self.validation = prepare_rows(self.config, self.tokenizer, tokens, validation=True)
            report.describe_rows("Validation data", self.validation)
        check_tokens(
            self.model, max(rows.counts.largest_token for rows in (self.rows, self.validation or self.rows))
        )

    def _introduce(self) -> None:
        total = sum(p.numel() for p in self.model.parameters())
        frozen = sum(p.numel() for p in self.model.parameters() if not p.requires_grad)
        size = f"{total:,} parameters" + (f", {frozen:,} of them frozen" if frozen else "")
        report.say(f"Training {type(self.model).__name__} ({size}) on {self.mesh}.")
        tokens, shards = self.mesh["dp_cp"].size(), self.mesh["dp_shard_cp"].size()
        if tokens > 1:
            sharded = f", and each parameter is sharded {shards} ways" if shards > 1 else ""
            report.say(f"Each batch is split {tokens} ways{sharded}.")
        if self.done == self.train.steps:
            report.say(
                f"The run in {self.folder} has done its {self.done} steps. Raise train.steps to go on, or give "
                "--output.resume false to start again."
            )
        elif self.done:
            report.say(f"Resuming after step {self.done}.")

    def _train(self, should_stop: Callable[[], bool]) -> None:
        train, before = self.train, {}
        if self.validation and not self.done:
            before["initial_validation_loss"] = loss = require_finite(0, "validation loss", self._validate())
            report.say(f"Validation loss before training: {loss:.4f}")
        with report.progress(self.done, train.steps) as show:

            def write(step: int, values: dict[str, float]) -> None:
                if self.history:
                    self.history.add(step, values | before if step == 1 else values)
                show(step, values)

            log = StepLog(train, self.rows.counts.tokens / len(self.rows), write)
            with log.catching_up_on_failure():
                self._run_steps(log, should_stop)

    def _run_steps(self, log: StepLog, should_stop: Callable[[], bool]) -> None:
        train = self.train
        batches = data.training_batches(
            self.rows, train, self.microbatches, self.rows_used, train.steps - self.done
        )
        for step, batch in enumerate(self._on_device(batches), start=self.done + 1):
            loss, norm = train_step(self.model, self.optimizer, batch, train, step)
            plait.sync()
            log.add(step, loss, norm)
            self.done, self.rows_used = step, self.rows_used + train.batch_size
            stops = should_stop()
            validates = self.validation is not None and self._is_due(train.validate_every)
            saves = stops or self._is_due(self.config.output.save_every)
            if validates or saves:
                log.write_oldest(self._validate if validates else None)
                if saves:
                    self._save(batch)
                log.restart_clock()
            if stops:
                return

    def _on_device(self, batches: Iterable[data.Batch]) -> Iterable[data.Batch]:
        tokens = plait.ShardingSpec(self.mesh["dp", "cp"], ("dp", "cp"))
        return plait.MpDeviceLoader(
            batches, plait.device(), input_sharding=tokens, loader_prefetch_size=2, device_prefetch_size=2
        )

    def _is_due(self, interval: int) -> bool:
        return self.done == self.train.steps or (interval > 0 and self.done % interval == 0)

    def _validate(self) -> float:
        assert self.validation
        batches = data.validation_batches(self.validation, self.train, self.microbatches)
        return evaluate(self.model, self._on_device(batches), self.train.dtype)

    def _save(self, batch: data.Batch) -> None:
        # A step's numbers are those of the weights before it, and say nothing of those that would be saved.
        norm = trial_gradient_norm(self.model, batch[:1], self.train.dtype)
        require_finite(self.done, "gradient norm of the new weights", norm)
        if self.history:
            self.history.make_durable()
        self.checkpoints.save(self.done, self.optimizer, self.rows_used)
        self._export()

    def _export(self) -> None:
        if self.history:
            export(self.model, self.tokenizer, self.folder / folder.MODEL, self.is_chat)
            self.history.plot()
