"""The folder that the trainer writes for transformers."""

import functools
import os
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from plait.trainer.config import InputError
from plait.trainer.exporting import export
from plait.trainer.tokenizer import ByteTokenizer
from support import llama

OWN = {"README.md": "Mine.", "notes/model.safetensors": "Mine too.", "model.onnx": "Converted."}


class WithTemplate(ByteTokenizer):
    def save(self, folder):
        (folder / "templates").mkdir()
        (folder / "templates" / "tools.jinja").write_text("")


def new_model(sharded):
    model = llama(1)
    if sharded:
        model.save_pretrained = functools.partial(model.save_pretrained, max_shard_size="150KB")
    return model


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def add_own_files(folder):
    (folder / "notes").mkdir()
    for name, text in OWN.items():
        (folder / name).write_text(text)


def holds(folder, *models):
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    return any(all(map(torch.equal, loaded.parameters(), model.parameters())) for model in models)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("has_manifest", [False, True])
def test_an_export_replaces_what_plait_wrote_and_keeps_the_rest(tmp_path, sharded, has_manifest):
    folder, old, new = tmp_path / "model", new_model(not sharded), new_model(sharded)
    if has_manifest:
        export(old, WithTemplate(), folder)
    else:
        old.save_pretrained(folder)
    add_own_files(folder)
    export(new, ByteTokenizer(), folder)
    export(new, ByteTokenizer(), tmp_path / "fresh")
    assert files(folder) == files(tmp_path / "fresh") | OWN.keys()
    assert {name: (folder / name).read_text() for name in OWN} == OWN
    assert holds(folder, new)


def test_a_file_of_the_users_that_has_the_name_of_a_new_one_is_kept_beside_it(tmp_path):
    export(llama(1), ByteTokenizer(), tmp_path)
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates" / "tools.jinja").write_text("Mine.")
    for _ in range(2):
        export(llama(1), WithTemplate(), tmp_path)
    kept = {path.name: path.read_text() for path in (tmp_path / "templates").iterdir()}
    assert kept == {"tools.jinja": "", "tools.jinja.yours-1": "Mine."}


def test_the_users_edit_to_an_exported_file_is_kept_beside_it(tmp_path):
    export(llama(1), ByteTokenizer(), tmp_path)
    os.utime(tmp_path / ".plait-files", (0, 0))  # as if that was long ago
    (tmp_path / "generation_config.json").write_text("Edited.")
    export(llama(1), ByteTokenizer(), tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.glob("*.yours-*")} == {
        "generation_config.json.yours-1": "Edited."
    }


def test_a_manifest_cannot_name_a_file_outside_its_folder(tmp_path):
    folder, outside = tmp_path / "model", tmp_path / "outside"
    folder.mkdir()
    outside.touch()
    (folder / ".plait-files").write_bytes(f"../outside\n{outside}\nmissing\n".encode() + b"\xff")
    export(llama(1), ByteTokenizer(), folder)
    assert outside.exists()


def test_an_export_that_fails_leaves_the_last_model(tmp_path):
    class OnAFullDisk(ByteTokenizer):
        def save(self, folder):
            raise OSError("No space left.")

    export(old := llama(1), ByteTokenizer(), tmp_path)
    before = files(tmp_path)
    with pytest.raises(InputError, match="No space left"):
        export(llama(1), OnAFullDisk(), tmp_path)
    assert (files(tmp_path), holds(tmp_path, old)) == (before, True)


@pytest.mark.parametrize("was_sharded", [False, True])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_kill_at_any_point_loses_nothing_and_never_mixes_two_models(tmp_path, was_sharded, sharded):
    folder, old, new = tmp_path / "model", new_model(was_sharded), new_model(sharded)
    export(old, WithTemplate(), folder)
    add_own_files(folder)
    left = []

    def after_a_copy(change):
        def changing(*arguments, **options):
            left.append(shutil.copytree(folder, tmp_path / f"killed-{len(left)}"))
            change(*arguments, **options)

        return changing

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        export(new, ByteTokenizer(), folder)
    assert len(left) > 5
    for killed in left:
        if not (was_sharded and sharded) or (killed / "model.safetensors.index.json").exists():
            assert holds(killed, old, new)
        export(new, ByteTokenizer(), killed)
        assert (files(killed), holds(killed, new)) == (files(folder), True)
    assert OWN.keys() < files(folder)
