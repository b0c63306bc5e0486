"""A run's checkpoints: what they hold, and whose they are."""

import json
from pathlib import Path
from typing import Any

import torch

import plait
from plait.trainer import report
from plait.trainer.config import Config, InputError
from plait.trainer.rows import RULES_VERSION, Rows, counts_of

_CHECKSUM, _RULES = "the tokens' checksum", "the version of the rules for rows"
# These say where a configuration came from, or change when the model is exported.
_NOT_THE_ARCHITECTURE = ("_name_or_path", "architectures", "auto_map", "dtype", "transformers_version", "use_cache")


def _flat(settings: dict[str, Any], prefix: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if key not in _NOT_THE_ARCHITECTURE:
            flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


class Checkpoints:
    """Finds the step to resume from, and refuses a checkpoint of another run before anything is changed."""

    def __init__(self, path: Path, config: Config, model: Any) -> None:
        self._path, self._model = path, model
        self._manager = plait.CheckpointManager(
            path.resolve(), save_interval=1, max_to_keep=config.output.keep_checkpoints
        )
        self.step = max(self._manager.all_steps(), default=0) if config.output.resume else 0
        self._identity: dict[str, Any] = {}
        saved = {"identity": "{}"}
        self._restore(saved)
        self._saved_identity: dict[str, Any] = json.loads(saved["identity"])

        architecture = json.loads(model.config.to_json_string(use_diff=False))
        source = {"model.name": config.model.given_name, "model_type": model.config.model_type}
        self._require("another model", source | _flat(architecture, "the model's "))
        frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
        settings = {"train.seed": config.train.seed, "train.seq_len": config.train.seq_len}
        self._require("a run with other settings", settings | {"what model.freeze matches": frozen})
        if self.step > config.train.steps:
            raise InputError(
                f"{path} is at step {self.step}, but train.steps is {config.train.steps}. Raise it, or choose "
                "another output.dir."
            )

    @property
    def saved_digest(self) -> str | None:
        """The start of the digest of the rows that the checkpoint was trained on."""
        return self._saved_identity.get(_CHECKSUM)

    def require_data(self, rows: Rows) -> None:
        if self.saved_digest not in (None, rows.digest[:16]) and self._has_the_same_chats(rows):
            report.say(
                "The chats give other rows than in the release that saved this run. It goes on with the new ones."
            )
        else:
            self._require("a run on other data, or with another tokenizer", {_CHECKSUM: rows.digest[:16]})
        self._identity |= {_CHECKSUM: rows.digest[:16], _RULES: RULES_VERSION}

    def _has_the_same_chats(self, rows: Rows) -> bool:
        """Earlier rules made other rows of the same chats, so only the counts of those rows can be compared."""
        if self._saved_identity.get(_RULES) == RULES_VERSION or not rows.counts.conversations:
            return False
        before, now = counts_of(rows.stem.parent, str(self.saved_digest)), rows.counts
        return before is not None and (before.text_tokens, before.conversations + before.weightless) == (
            now.text_tokens,
            now.conversations + now.weightless,
        )

    def restore(self, optimizer: torch.optim.Optimizer) -> int:
        """Gives the number of rows that the run has used."""
        if not self.step:
            return 0
        plait.prime_optimizer(optimizer)
        state = self._state(optimizer, 0)
        self._restore(state)
        torch.set_rng_state(state["host_random"])
        torch.get_device_module("plait").set_rng_state(state["device_random"])
        return int(state["rows_used"])

    def save(self, step: int, optimizer: torch.optim.Optimizer, rows_used: int) -> None:
        self._manager.save(step, self._state(optimizer, rows_used))

    def _state(self, optimizer: torch.optim.Optimizer, rows_used: int) -> dict[str, Any]:
        return {
            "identity": json.dumps(self._identity),
            "model": self._model,
            "optimizer": optimizer,
            "rows_used": rows_used,
            "host_random": torch.get_rng_state(),
            "device_random": torch.get_device_module("plait").get_rng_state(),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        try:
            if self.step:
                self._manager.restore(self.step, state)
        except plait.CheckpointError as error:
            raise InputError(
                f"{error} To resume from the checkpoint before it, move {self._path / str(self.step)} away."
            ) from None

    def _require(self, owner: str, facts: dict[str, Any]) -> None:
        """A fact that only one side has is a setting that another release of transformers added or dropped."""
        self._identity |= facts
        for name, value in facts.items():
            if (saved := self._saved_identity.get(name, value)) != value:
                raise InputError(
                    f"{self._path / str(self.step)} belongs to {owner}: {name} is {saved!r:.200} there, and "
                    f"{value!r:.200} here. Choose another output.dir, or give --output.resume false to move that "
                    "run aside."
                )
