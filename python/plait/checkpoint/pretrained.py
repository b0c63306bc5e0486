"""Fills a sharded Hugging Face model with pretrained weights, slice by slice."""

import copy
import functools
import itertools
import json
import os
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, TypeVar

import safetensors
import torch
from torch import nn

from plait import _arguments, runtime
from plait.checkpoint.shards import fill

_Model = TypeVar("_Model", bound=nn.Module)
_Index = tuple[slice, ...]

_FILE_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Older files hold these buffers, which models now compute.
_COMPUTED = (r"rotary_emb\.inv_freq$", r"position_ids$", r"\.(masked_bias|attn\.bias)$")


@dataclass(frozen=True)
class _Weight:
    """A tensor that is still on disk."""

    shape: tuple[int, ...]
    read: Callable[[_Index], torch.Tensor]
    is_float: bool = True

    def whole(self) -> torch.Tensor:
        return self.read(tuple(slice(0, size) for size in self.shape))

    def __getitem__(self, index: EllipsisType) -> torch.Tensor:
        """This is how transformers reads a stored weight."""
        return self.whole()


def load_pretrained(model: _Model, name: str | os.PathLike[str], *, revision: str | None = None) -> _Model:
    """Fills a Hugging Face model from a hub name or a folder, and returns it in training mode.

    Build the model on `meta` and give it to `parallelize` first. Each process then reads only its devices' slices,
    one weight at a time. The weights keep the model's dtypes and shardings. If one is missing from the files or has
    another shape there, it is a `ValueError` and nothing is changed. `revision` is a branch or commit on the hub.
    """
    from transformers import PreTrainedModel

    _arguments.instance(model, PreTrainedModel, "load_pretrained: model")
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"load_pretrained: name must be a hub name or a folder, but got {type(name).__name__}.")
    tensors: dict[str, torch.Tensor] = model.state_dict(keep_vars=True)
    if any(t.is_meta for t in tensors.values()):
        raise ValueError("load_pretrained: the model is still on 'meta'. Call plait.parallelize on it first.")
    stored = stored_weights(_files(os.fspath(name), revision))
    weights = _in_the_models_terms(stored, model)
    chosen = _choose(tensors, weights, os.fspath(name))
    _warn_of_unused(weights.keys() - tensors.keys(), model)
    for tensor, weight in chosen.items():
        fill(tensor, weight.read)
    runtime.sync()
    return model.train()


def _files(name: str, revision: str | None) -> list[str]:
    from transformers.utils import cached_file

    find = functools.partial(cached_file, os.path.expanduser(name), revision=revision)
    for file_name in _FILE_NAMES:
        if (path := find(file_name, _raise_exceptions_for_missing_entries=False)) is None:
            continue
        if not file_name.endswith(".json"):
            return [path]
        try:
            with open(path, encoding="utf-8-sig") as index:
                parts = sorted(set(json.load(index)["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"load_pretrained: {path} is damaged: {error!r}") from None
        return [find(part) for part in parts]
    raise ValueError(f"load_pretrained: {name} has no weights. It needs one of {', '.join(_FILE_NAMES)}.")


def stored_weights(paths: Iterable[str]) -> dict[str, _Weight]:
    """The weights in these files by name, none of which is read yet."""
    return {key: weight for path in paths for key, weight in _open(path).items()}


def _open(path: str) -> dict[str, _Weight]:
    def read(key: str, index: _Index) -> torch.Tensor:
        # The pages that were read count as the process's memory for as long as the file stays open.
        with safetensors.safe_open(path, "pt") as file:
            part: torch.Tensor = file.get_slice(key)[index] if index else file.get_tensor(key)
            return part

    try:
        if path.endswith(".bin"):
            state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            return {
                k: _Weight(tuple(t.shape), t.__getitem__, t.dtype in _FLOATS.values()) for k, t in state.items()
            }
        with safetensors.safe_open(path, "pt") as file:
            slices = {key: file.get_slice(key) for key in file.offset_keys()}
            return {
                key: _Weight(tuple(about.get_shape()), functools.partial(read, key), about.get_dtype() in _FLOATS)
                for key, about in slices.items()
            }
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(f"load_pretrained: {path} is damaged: {error}") from None


def _in_the_models_terms(stored: dict[str, _Weight], model: Any) -> dict[str, _Weight]:
    """Renames and merges as `from_pretrained` does, by the same tables, but reads nothing."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms, names = get_model_conversion_mapping(model), model.state_dict()
    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
    weights: dict[str, _Weight] = {}
    sources: dict[str, dict[str, list[_Weight]]] = {}
    for key in sorted(stored, key=loading.dot_natural_key):  # expert 10 comes after expert 9
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        if name not in names and key in names:
            name, pattern = key, None
        if pattern is None or name not in names:
            weights[name] = stored[key]
        else:
            sources.setdefault(name, {}).setdefault(pattern, []).append(stored[key])
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for name, by_source in sources.items():
        converter = by_pattern[next(iter(by_source))]
        kinds = [type(operation) for operation in converter.operations]
        try:
            if kinds in ([loading.MergeModulelist], [loading.MergeModulelist, loading.Concatenate]):
                stack, join = converter.operations[0], converter.operations[-1]
                lists = [by_source[pattern] for pattern in converter.source_patterns if pattern in by_source]
                weights[name] = _concatenated([_stacked(parts, stack.dim) for parts in lists], join.dim)
            else:
                weights |= _converted(converter, name, by_source, model)
        except (RuntimeError, ValueError, IndexError) as error:
            raise ValueError(f"load_pretrained: the stored parts of {name} do not fit together: {error}") from None
    return weights


def _stacked(parts: Sequence[_Weight], dim: int) -> _Weight:
    dim %= len(parts[0].shape) + 1

    def with_new_dimension(part: _Weight) -> _Weight:
        shape = (*part.shape[:dim], 1, *part.shape[dim:])
        return _Weight(shape, lambda index: part.read(index[:dim] + index[dim + 1 :]).unsqueeze(dim), part.is_float)

    return _concatenated([with_new_dimension(part) for part in parts], dim)


def _concatenated(parts: Sequence[_Weight], dim: int) -> _Weight:
    dim %= len(parts[0].shape)
    if len({part.shape[:dim] + part.shape[dim + 1 :] for part in parts}) > 1:
        raise ValueError(f"they have the shapes {sorted({part.shape for part in parts})}.")
    bounds = list(itertools.accumulate((part.shape[dim] for part in parts), initial=0))

    def read(index: _Index) -> torch.Tensor:
        pieces = []
        for part, (first, end) in zip(parts, itertools.pairwise(bounds), strict=True):
            start, stop = max(index[dim].start, first) - first, min(index[dim].stop, end) - first
            if start < stop:
                pieces.append(part.read((*index[:dim], slice(start, stop), *index[dim + 1 :])))
        return torch.cat(pieces, dim)

    shape = (*parts[0].shape[:dim], bounds[-1], *parts[0].shape[dim + 1 :])
    return _Weight(shape, read, all(part.is_float for part in parts))


def _converted(converter: Any, name: str, by_source: dict[str, list[_Weight]], model: Any) -> dict[str, _Weight]:
    """Any other conversion is transformers' own code, which needs that one weight whole."""

    def convert(load: Callable[[_Weight], torch.Tensor]) -> dict[str, torch.Tensor]:
        fresh = copy.deepcopy(converter)
        for pattern, parts in by_source.items():
            for part in parts:
                fresh.add_tensor(name, name, pattern, load(part))
        results = fresh.convert(name, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

    def read(key: str, index: _Index) -> torch.Tensor:
        return convert(_Weight.whole)[key][index]

    outlines = convert(lambda part: torch.empty(part.shape, device="meta"))
    is_float = all(part.is_float for parts in by_source.values() for part in parts)
    return {key: _Weight(tuple(t.shape), functools.partial(read, key), is_float) for key, t in outlines.items()}


def _choose(
    tensors: dict[str, torch.Tensor], weights: dict[str, _Weight], name: str
) -> dict[torch.Tensor, _Weight]:
    """Finds and checks each tensor's weight. A tied tensor may be stored under any of its names."""
    chosen: dict[torch.Tensor, _Weight] = {}
    for key, tensor in tensors.items():
        if (weight := weights.get(key)) is None:
            continue
        if weight.shape != tensor.shape:
            raise ValueError(
                f"load_pretrained: {key} has shape {list(tensor.shape)} in the model, but {list(weight.shape)} in "
                f"{name}. Build the model from the configuration that goes with these weights."
            )
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and not weight.is_float:
            raise ValueError(f"load_pretrained: {key} is quantized in {name}. Use weights of 16 or 32 bits.")
        if chosen.setdefault(tensor, weight) is not weight and not _are_equal(chosen[tensor], weight):
            raise ValueError(
                f"load_pretrained: {key} is tied to another weight in the model, but in {name} the two differ. Set "
                "tie_word_embeddings to false in the configuration."
            )
    if missing := [key for key, tensor in tensors.items() if tensor not in chosen]:
        raise ValueError(f"load_pretrained: {name} has no weight for {_some(missing)}.")
    return chosen


def _are_equal(a: _Weight, b: _Weight) -> bool:
    if not a.shape:
        return torch.equal(a.whole(), b.whole())
    rows, rest = a.shape[0], tuple(slice(0, size) for size in a.shape[1:])
    blocks = ((slice(start, min(start + 1024, rows)), *rest) for start in range(0, rows, 1024))
    return all(torch.equal(a.read(block), b.read(block)) for block in blocks)


def _warn_of_unused(keys: Iterable[str], model: Any) -> None:
    expected = "|".join([*_COMPUTED, *(model._keys_to_ignore_on_load_unexpected or ())])
    if unused := sorted(key for key in keys if not re.search(expected, key)):
        warnings.warn(f"load_pretrained: the model has no place for the stored {_some(unused)}.", stacklevel=3)


def _some(names: Sequence[str]) -> str:
    return ", ".join(repr(name)[1:-1] for name in names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")
