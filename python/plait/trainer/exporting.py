"""Writes the model out for plain transformers, into a folder that may also hold the user's own files."""

import itertools
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from plait.checkpoint.files import make_durable
from plait.trainer.config import InputError
from plait.trainer.special_ids import write_special_ids
from plait.trainer.tokenizer import Tokenizer

# The files that plait wrote, one a line. Only these are ever deleted.
_MANIFEST = ".plait-files"
# Within the folder, so that a file moves into place by a rename even if the folder is a link to another disk.
_DRAFT = ".plait-draft"
_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
# What transformers saves beside the weights.
_COMPANIONS = re.compile(
    r"((generation_|tokenizer_)?config|tokenizer|special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
)


def export(model: Any, tokenizer: Tokenizer, folder: Path, as_chat: bool = False) -> None:
    """Writes a folder that `from_pretrained` loads. The last model stays until the new one is whole on the disk."""
    draft = folder / _DRAFT
    shutil.rmtree(draft, ignore_errors=True)
    copies = {parameter: parameter.detach().cpu() for parameter in model.parameters()}  # tied weights stay one
    state = {name: copies[t] if t in copies else t.cpu() for name, t in model.state_dict(keep_vars=True).items()}
    try:
        draft.resolve().mkdir(parents=True)
        model.save_pretrained(draft, state_dict=state)
        if special_ids := tokenizer.special_ids(as_chat):
            write_special_ids(model, special_ids, draft)
        tokenizer.save(draft)
        _install(draft, folder)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(
            f"cannot write {folder}: {error} The checkpoint is saved; run again to export it."
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def exported_files(folder: Path) -> list[str]:
    """The files that plait wrote there, with the manifest last."""
    return [*sorted(_written_earlier(folder)), *([_MANIFEST] if (folder / _MANIFEST).exists() else [])]


def _install(draft: Path, folder: Path) -> None:
    """At every point the folder has the last model or the new one, or else no index: never shards of both."""
    old, new = _written_earlier(folder), _files_in(draft)
    for name in new:
        make_durable(draft / name)
        if _is_edited(folder, name, draft) if name in old else os.path.lexists(folder / name):
            spare_names = (folder / f"{name}.yours-{number}" for number in itertools.count(1))
            (folder / name).rename(next(path for path in spare_names if not os.path.lexists(path)))
    _write_manifest(folder, old | new)
    if SAFE_WEIGHTS_INDEX_NAME in new:
        (folder / SAFE_WEIGHTS_INDEX_NAME).unlink(missing_ok=True)
    for name in sorted(new, key=lambda name: (name == SAFE_WEIGHTS_INDEX_NAME, name)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)
    for name in old - new:
        (folder / name).unlink()
    _write_manifest(folder, new)


def _is_edited(folder: Path, name: str, draft: Path) -> bool:
    """Whether the user has changed a file that plait wrote. The manifest is the last that an export writes."""
    path, manifest = folder / name, folder / _MANIFEST
    if _WEIGHTS.fullmatch(name) or not manifest.exists() or path.stat().st_mtime <= manifest.stat().st_mtime:
        return False
    return path.read_bytes() != (draft / name).read_bytes()


def _files_in(folder: Path) -> set[str]:
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def _written_earlier(folder: Path) -> set[str]:
    """In a folder with weights and no manifest, plait's files are known by their names."""
    names = _files_in(folder)
    if _MANIFEST in names:
        return names & set((folder / _MANIFEST).read_text("utf-8", "replace").splitlines())
    weights = set(filter(_WEIGHTS.fullmatch, names))
    return weights | set(filter(_COMPANIONS.fullmatch, names)) if weights else set()


def _write_manifest(folder: Path, names: Iterable[str]) -> None:
    draft = folder / _DRAFT / _MANIFEST
    draft.write_text("".join(f"{name}\n" for name in sorted(names)), "utf-8")
    make_durable(draft)
    draft.replace(folder / _MANIFEST)
    make_durable(folder)
