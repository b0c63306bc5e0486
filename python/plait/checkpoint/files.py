"""The files of one checkpoint. docs/checkpoints.md gives the format."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from plait.checkpoint.shards import Box
from plait.checkpoint.tree import dtype_named

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class CheckpointError(RuntimeError):
    """A checkpoint could not be written or read. The message names the file or the key."""


def _tensor_checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data) if tensor.numel() else 0


def _outline(path: Path) -> dict[str, int]:
    """What covers the parts of a safetensors file that are no tensor's."""
    with path.open("rb") as file:
        size, length = os.fstat(file.fileno()).st_size, file.read(8)
        return {
            "bytes": size,
            "header_crc32": zlib.crc32(length + file.read(min(int.from_bytes(length, "little"), size))),
        }


def make_durable(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_shards(path: Path, parts: dict[int, tuple[Box, torch.Tensor]]) -> dict[str, Any]:
    """Writes one device's parts, by the numbers of their tensors. Gives the file's entry for the manifest."""
    # safetensors has no complex128, so complex numbers are stored as pairs.
    dense = {
        str(n): (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t).contiguous()
        for n, (_, t) in parts.items()
    }
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(dense, path)
        for written in (path, path.parent):
            make_durable(written)
        outline = _outline(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"cannot write {path}: {error}") from error
    chunks = {
        n: {"offsets": box.offsets, "sizes": box.sizes, "crc32": _tensor_checksum(dense[str(n)])}
        for n, (box, _) in parts.items()
    }
    return outline | {"chunks": chunks}


def write_manifest(folder: Path, contents: dict[str, Any]) -> None:
    """The checkpoint exists from the moment at which this file has its name."""
    contents = json.loads(json.dumps(contents))  # the form in which it will be read
    record = {
        "format_version": FORMAT_VERSION,
        "crc32": zlib.crc32(json.dumps(contents).encode()),
        "contents": contents,
    }
    draft = folder / contents["folder"] / MANIFEST
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(record))
        for written in (draft, folder):
            make_durable(written)
        draft.replace(folder / MANIFEST)
        for written in (folder, folder.parent):
            make_durable(written)
    except OSError as error:
        raise CheckpointError(f"cannot write {folder / MANIFEST}: {error}") from error


def read_manifest(folder: Path) -> Any:
    path = folder / MANIFEST
    try:
        record = json.loads(path.read_text())
        version, checksum, contents = record["format_version"], record["crc32"], record["contents"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged or cannot be read: {error!r}") from error
    if version != FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, but this plait reads {FORMAT_VERSION}. Upgrade plait."
        )
    if zlib.crc32(json.dumps(contents).encode()) != checksum:
        raise CheckpointError(f"{path} is damaged: its checksum is wrong.")
    return contents


class Reader:
    """Reads only the chunks that are asked for, and checks each."""

    def __init__(self, folder: Path) -> None:
        self.manifest = read_manifest(folder)
        self._folder = folder / Path(self.manifest["folder"]).name
        self._files: dict[str, Any] = {}
        self._chunks: dict[int, list[tuple[str, Box, int]]] = {}
        for name, entry in self.manifest["files"].items():
            for number, chunk in entry["chunks"].items():
                box = Box(tuple(chunk["offsets"]), tuple(chunk["sizes"]))
                self._chunks.setdefault(int(number), []).append((name, box, chunk["crc32"]))

    def shape(self, number: int) -> tuple[int, ...]:
        return tuple(self.manifest["tensors"][number]["shape"])

    def read(self, number: int) -> torch.Tensor:
        whole = torch.empty(
            self.shape(number), dtype=dtype_named(self.manifest["tensors"][number]["dtype"]), device="cpu"
        )
        self.fill(number, {Box((0,) * whole.dim(), tuple(whole.shape)): whole})
        return whole

    def fill(self, number: int, parts: dict[Box, torch.Tensor]) -> None:
        for name, saved, checksum in self._chunks.get(number, []):
            overlaps = [(box, common) for box in parts if (common := box.overlap(saved)) is not None]
            chunk = self._chunk(name, number, checksum) if overlaps else torch.empty(0)
            for box, common in overlaps:
                parts[box][common.within(box)] = chunk[common.within(saved)]

    def _chunk(self, name: str, number: int, checksum: int) -> torch.Tensor:
        path, about = self._folder / Path(name).name, self.manifest["tensors"][number]
        try:
            if name not in self._files:
                expected = self.manifest["files"][name]
                if any(expected[key] != value for key, value in _outline(path).items()):
                    raise CheckpointError(f"{path} is damaged: its size or its header is not what was written.")
                self._files[name] = safetensors.safe_open(path, "pt")
            chunk: torch.Tensor = self._files[name].get_tensor(str(number))
        except (OSError, safetensors.SafetensorError) as error:
            raise CheckpointError(f"cannot read {path}: {error}") from error
        if _tensor_checksum(chunk) != checksum:
            raise CheckpointError(f"{path} is damaged: the checksum of {about['key']!r} is wrong.")
        # The file does not align pairs as complex numbers must be.
        return torch.view_as_complex(chunk.clone()) if dtype_named(about["dtype"]).is_complex else chunk
