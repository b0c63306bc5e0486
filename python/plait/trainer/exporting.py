"""Writes the model out for plain transformers."""

import shutil
from pathlib import Path
from typing import Any

import safetensors

from plait.trainer.config import InputError
from plait.trainer.tokenizer import Tokenizer


def export(model: Any, tokenizer: Tokenizer, folder: Path) -> None:
    """Writes a folder that `from_pretrained` loads. The last one stays until the new one is whole."""
    new, old = folder.with_name(".plait-new-model"), folder.with_name(".plait-old-model")
    shutil.rmtree(new, ignore_errors=True)
    copies = {parameter: parameter.detach().cpu() for parameter in model.parameters()}  # tied weights stay one
    state = {name: copies[t] if t in copies else t.cpu() for name, t in model.state_dict(keep_vars=True).items()}
    try:
        model.save_pretrained(new, state_dict=state)
        tokenizer.save(new)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        shutil.rmtree(new, ignore_errors=True)
        raise InputError(f"cannot write {new}: {error} The checkpoint is saved; run again to export it.") from None
    if folder.exists():
        shutil.rmtree(old, ignore_errors=True)
        folder.rename(old)
    new.rename(folder)
    shutil.rmtree(old, ignore_errors=True)
