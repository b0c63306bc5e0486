"""Building the model, and bringing it to the devices."""

import difflib
import operator
from fnmatch import fnmatchcase
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

import plait
from plait.parallel.placing import UninitialisedError
from plait.trainer.config import Config, InputError
from plait.trainer.model_size import counting_modules
from plait.trainer.tokenizer import Tokenizer


def _architecture(config: Config) -> Any:
    if config.model.config is None:
        return AutoConfig.from_pretrained(config.model.name, trust_remote_code=config.model.trust_remote_code)
    settings = dict(config.model.config)
    kind = settings.pop("model_type", None)
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        near = difflib.get_close_matches(str(kind), transformers.CONFIG_MAPPING.keys(), n=1) or ["llama"]
        raise InputError(f"model.config needs a known model_type, such as {near[0]!r}, but it is {kind!r}.")
    # Hugging Face keeps any key, so a misspelt size would give a model of billions of parameters.
    defaults = AutoConfig.for_model(kind)
    architecture = AutoConfig.for_model(kind, **settings)
    for key in settings:
        if not hasattr(defaults, key) and key in vars(architecture):
            near = difflib.get_close_matches(key, [*defaults.to_dict(), *defaults.attribute_map], n=1)
            raise InputError(
                f"model.config.{key} is not a setting of {kind}." + (f" Did you mean {near[0]}?" if near else "")
            )
    return architecture


def build_model(config: Config, tokenizer: Tokenizer) -> Any:
    """The model on `meta`, in float32."""
    transformers.logging.disable_progress_bar()
    name = config.model.name
    try:
        architecture = _architecture(config)
        _check_fit(architecture.get_text_config(), config, tokenizer)
        if hasattr(architecture, "is_decoder"):  # or else BERT and its kin attend in both directions
            architecture.is_decoder = True
        with torch.device("meta"), counting_modules():
            model = AutoModelForCausalLM.from_config(
                architecture, dtype=torch.float32, trust_remote_code=config.model.trust_remote_code
            )
        model.to("meta")  # torch.FloatTensor ignores the context, and leaves garbage that would pass for values
        if name and cached_file(name, GENERATION_CONFIG_NAME, _raise_exceptions_for_missing_entries=False):
            model.generation_config = GenerationConfig.from_pretrained(name)
        if config.train.activation_checkpointing:
            model.activation_checkpointing_enable()
    except InputError:
        raise
    except Exception as error:  # transformers and the hub have no common class for theirs
        raise InputError(f"cannot make the model: {error}") from None
    _freeze(model, config.model.freeze)
    return model


def _freeze(model: Any, patterns: list[str]) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        if not (matches := [name for name in parameters if fnmatchcase(name, pattern)]):
            (near,) = difflib.get_close_matches(pattern, parameters, n=1, cutoff=0)
            raise InputError(f"model.freeze: {pattern!r} matches no parameter. The nearest name is {near!r}.")
        for name in matches:
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise InputError("model.freeze matches every parameter, so there is nothing to train.")


@torch.no_grad()
def _fill_from_the_constructor(model: Any, names: list[str]) -> None:
    """A few models set some tensors nowhere else. This builds one again, with its larger parameters on `meta`."""
    tensors = [operator.attrgetter(name)(model) for name in names]
    largest = max((t.numel() for t in tensors if isinstance(t, nn.Parameter)), default=0)

    def spare(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return nn.Parameter(parameter.to("meta")) if parameter.numel() > largest else None

    with nn.modules.module.register_module_parameter_registration_hook(spare):
        twin = type(model)(model.config)
    for name, tensor in zip(names, tensors, strict=True):
        tensor.copy_(operator.attrgetter(name)(twin))


def place_model(model: Any, mesh: plait.Mesh, pretrained: str | None) -> None:
    """Each device initialises, and then reads, only its own shards."""
    try:
        try:
            plait.parallelize(model, mesh, sequence_parallel=True)
        except UninitialisedError as error:
            _fill_from_the_constructor(model, error.names)
            plait.parallelize(model, mesh, sequence_parallel=True)
        if pretrained is not None:
            plait.load_pretrained(model, pretrained)
    except ValueError as error:
        raise InputError(str(error)) from None
    model.train()


def _check_fit(architecture: Any, config: Config, tokenizer: Tokenizer) -> None:
    if architecture.vocab_size < tokenizer.base_size:
        raise InputError(
            f"the tokenizer has {tokenizer.base_size} tokens, but the model's vocab_size is "
            f"{architecture.vocab_size}."
        )
    longest = getattr(architecture, "max_position_embeddings", None)
    if longest is not None and 0 < longest < config.train.seq_len:
        raise InputError(
            f"train.seq_len is {config.train.seq_len}, but the model's max_position_embeddings is {longest}."
        )


def check_tokens(model: Any, largest: int) -> None:
    """A tokenizer may have added tokens that the model lacks, which is harmless unless the data has them."""
    if largest >= (size := model.config.get_text_config().vocab_size):
        raise InputError(f"the data has token {largest}, but the model's vocab_size is {size}.")
