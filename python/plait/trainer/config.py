"""The trainer's settings: a TOML file, with overrides from the command line."""

import difflib
import glob
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)

from plait.trainer import limits
from plait.trainer.toml_files import BeyondLimits, parse_toml, read_toml


class InputError(Exception):
    """Something that the user can put right. It is shown without a traceback."""


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class ModelSection(_Section):
    name: str | None = None
    config: dict[str, Any] | None = None
    freeze: list[str] = []
    trust_remote_code: bool = False
    _given_name: str | None = PrivateAttr(None)

    @property
    def given_name(self) -> str | None:
        """The name as it was written, which is the same wherever the project's folder is."""
        return self._given_name

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.name is None) == (self.config is None):
            raise ValueError("give either name, for a pretrained model, or config, for a new one")
        return self


class DataSection(_Section):
    #: Only `plait plan` does without.
    files: Annotated[list[str], Field(min_length=1)] = []
    validation_files: list[str] = []
    text_field: str = "text"
    tokenizer: str | None = None


class MeshSection(_Section):
    """The axes, outermost first."""

    pp: PositiveInt = 1
    dp_replicate: PositiveInt = 1
    dp_shard: int = 1
    cp: Annotated[int, Field(gt=0, le=limits.RING_DEVICES)] = 1
    ep: PositiveInt = 1
    tp: PositiveInt = 1

    @field_validator("dp_shard")
    @classmethod
    def _is_a_size_or_the_rest(cls, size: int) -> int:
        if size < 1 and size != -1:
            raise ValueError(f"it must be at least 1, or -1 for the devices that are left, but is {size}")
        return size

    @model_validator(mode="after")
    def _is_within_the_limit(self) -> Self:
        if (devices := abs(math.prod(self.model_dump().values()))) > limits.DEVICES:
            raise ValueError(f"it has {devices:,} devices, but the limit is {limits.DEVICES:,}")
        return self

    def sizes(self, available: int) -> dict[str, int]:
        """With `dp_shard = -1` replaced by what the other axes leave of that many devices, or else by 1."""
        sizes: dict[str, int] = self.model_dump()
        if self.dp_shard == -1:
            others = -math.prod(sizes.values())
            if available > others and available % others:
                raise InputError(
                    f"mesh.dp_shard is -1, but the other axes' product, {others}, does not divide "
                    f"{available} devices."
                )
            sizes["dp_shard"] = max(available // others, 1)
        return sizes


class TrainSection(_Section):
    steps: Annotated[int, Field(gt=0, le=limits.STEPS)] = 100
    batch_size: Annotated[int, Field(gt=0, le=limits.BATCH_ROWS)] = 8
    microbatches: Annotated[int, Field(gt=0, le=limits.MICROBATCHES)] | None = None
    seq_len: Annotated[int, Field(ge=2, le=limits.ROW_TOKENS)] = 128
    lr: Annotated[float, Field(ge=0)] = 1e-3
    warmup_steps: Annotated[int, Field(ge=0, le=limits.STEPS)] = 0
    final_lr_fraction: Annotated[float, Field(ge=0, le=1)] = 0.1
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    max_grad_norm: Annotated[float, Field(gt=0)] = 1.0
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    dtype: Literal["float32", "bfloat16"] = "float32"
    activation_checkpointing: bool = False
    memory_cap: Annotated[ByteSize, Field(gt=0, le=limits.MEMORY_BYTES)] | None = None
    validate_every: NonNegativeInt = 0
    validation_batches: NonNegativeInt = 0

    @field_validator("memory_cap", mode="before")
    @classmethod
    def _takes_a_whole_float(cls, size: Any) -> Any:
        return int(size) if isinstance(size, float) and size.is_integer() else size  # TOML reads 20e9 as a float

    @model_validator(mode="after")
    def _has_a_row_for_each_microbatch(self) -> Self:
        if self.microbatches is not None and self.microbatches > self.batch_size:
            raise ValueError(f"microbatches is {self.microbatches}, but batch_size is only {self.batch_size}")
        return self

    @model_validator(mode="after")
    def _is_within_the_limit(self) -> Self:
        if (tokens := self.batch_size * self.seq_len) > limits.BATCH_TOKENS:
            raise ValueError(f"batch_size times seq_len is {tokens:,}, but the limit is {limits.BATCH_TOKENS:,}")
        return self


class OutputSection(_Section):
    dir: str = "runs/default"
    save_every: NonNegativeInt = 0
    keep_checkpoints: NonNegativeInt = 2
    resume: bool = True
    tensorboard: bool = False
    sample_prompt: str = ""
    sample_tokens: Annotated[int, Field(ge=0, le=limits.SAMPLE_TOKENS)] = 100


class Config(_Section):
    model: ModelSection
    data: DataSection = DataSection()
    mesh: MeshSection = MeshSection()
    train: TrainSection = TrainSection()
    output: OutputSection = OutputSection()

    def require_data(self) -> None:
        """Training needs data, and a plan does not."""
        if not self.data.files:
            raise InputError("data.files is missing.")
        if (self.train.validate_every or self.train.validation_batches) and not self.data.validation_files:
            raise InputError("train.validate_every and train.validation_batches need data.validation_files.")


_TYPES = {
    f"{section}.{key}": field.annotation
    for section, about in Config.model_fields.items()
    for key, field in about.annotation.model_fields.items()  # type: ignore[union-attr]
}


def _pairs(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    remaining = iter(arguments)
    for argument in remaining:
        key, equals, value = argument.removeprefix("--").partition("=")
        given = value if equals else next(remaining, None)
        if not argument.startswith("--") or "." not in key or given is None:
            raise InputError(f"cannot read {argument!r}. An override reads like --train.steps 50.")
        yield key, given


def _override(settings: dict[str, Any], key: str, text: str) -> None:
    value: Any = text
    if _TYPES.get(key) not in (str, str | None):
        try:
            value = parse_toml(f"value = {text}")["value"]
        except BeyondLimits as error:
            raise InputError(f"--{key:.100} {error}.") from None
        except ValueError:
            value = text  # a bare word; validation says if that will not do
    if _TYPES.get(key) == list[str] and not isinstance(value, list):
        value = [value if isinstance(value, str) else text]
    *sections, last = key.split(".")
    if len(sections) > limits.NESTING:
        raise InputError(f"--{key:.100} {limits.TOO_DEEP}.")
    for section in sections:
        settings = settings.setdefault(section, {})
        if not isinstance(settings, dict):
            raise InputError(f"cannot set --{key}, since {section} is not a section.")
    settings[last] = value


def _explain(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        near = difflib.get_close_matches(key, [*_TYPES, *Config.model_fields], n=1)
        return f"{key} is not a setting." + (f" Did you mean {near[0]}?" if near else "")
    if problem["type"] == "missing":
        return f"{key} is missing."
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}.".removeprefix(": ")
    if problem["type"] == "less_than_equal" and isinstance(problem["input"], int):
        return f"{key} is {problem['input']:,}, but the limit is {problem['ctx']['le']:,}."
    return f"{key}: {problem['msg']}, but is {problem['input']!r:.200}."


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Data files, and folders that exist there, are relative to the file. `output.dir` is relative to the current
    folder."""
    try:
        settings = read_toml(path)
    except ValueError as error:
        raise InputError(str(error)) from None
    for key, text in _pairs(overrides):
        _override(settings, key, text)
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        raise InputError(f"{path}: " + " ".join(_explain(problem) for problem in error.errors())) from None

    def beside(name: str) -> Path:
        return path.parent / os.path.expanduser(name)

    def matches(pattern: str) -> list[str]:
        if beside(pattern).exists():
            return [str(beside(pattern))]
        found = glob.glob(os.path.expanduser(pattern), root_dir=path.parent, recursive=True)
        return [str(path.parent / name) for name in sorted(found)] or [str(beside(pattern))]

    config.data.files = [name for pattern in config.data.files for name in matches(pattern)]
    config.data.validation_files = [name for pattern in config.data.validation_files for name in matches(pattern)]
    config.model._given_name = config.model.name and os.path.normpath(config.model.name)
    if config.model.name and beside(config.model.name).is_dir():
        config.model.name = str(beside(config.model.name))
    if config.data.tokenizer not in (None, "bytes") and beside(str(config.data.tokenizer)).is_dir():
        config.data.tokenizer = str(beside(str(config.data.tokenizer)))
    return config
