"""Gives an exported model the special tokens of the tokenizer that it was trained with."""

import contextlib
import copy
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from plait.trainer.tokenizer import SpecialIds


def _listed(ids: Any) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


def write_special_ids(model: Any, ids: SpecialIds, folder: Path) -> None:
    """Writes the saved model's configurations again. The model's own stay, as they identify its checkpoints."""
    size = model.config.get_text_config().vocab_size

    def known(token: int | None) -> int | None:
        return token if token is not None and token < size else None

    def ends(settings: Any, tokens: list[int]) -> int | list[int] | None:
        """A model that has the tokenizer's end token shares its vocabulary, so its other end tokens hold too."""
        own = _listed(getattr(settings, "eos_token_id", None))
        tokens = [*own, *tokens] if ids.end in own else tokens
        tokens = [token for token in dict.fromkeys(tokens) if token < size]
        return tokens[0] if len(tokens) == 1 else tokens or None

    config = copy.deepcopy(model.config)
    text = config.get_text_config()
    changes = {"bos_token_id": known(ids.start), "eos_token_id": ends(text, [ids.end])}
    if not _counts_positions_from_padding(model):
        changes["pad_token_id"] = known(ids.padding)
    for name, value in changes.items():
        with contextlib.suppress(StrictDataclassError):  # a few models cannot be without one
            setattr(text, name, value)
    config.save_pretrained(folder)

    if model.can_generate():
        generation = copy.deepcopy(model.generation_config)
        generation.bos_token_id, generation.pad_token_id = known(ids.start), known(ids.padding)
        generation.eos_token_id = ends(generation, [ids.end, *ids.turn_ends])
        generation.save_pretrained(folder)


def _counts_positions_from_padding(model: Any) -> bool:
    """RoBERTa's kin do, so with another `pad_token_id` the same weights would give other logits."""
    return any(
        "position" in name and getattr(module, "padding_idx", None) is not None
        for name, module in model.named_modules()
    )
