"""Makes transformers' `from_pretrained` split a model as it loads it, if the `device_map` is for the device.

A `device_map` can only give whole modules to devices, and the one hook into loading is for quantizers, whose models
`Trainer` refuses to train. So transformers loads as for the CPU, and each weight is split when it is assigned.
"""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any
from unittest import mock

import torch

from plait.checkpoint.pretrained import stored_weights
from plait.integrations.importing import when_imported
from plait.integrations.libraries.first_process import random_state_of_the_first_process
from plait.integrations.patching import check_fit, patch
from plait.parallel.loading import split_loaded, split_on_arrival

_AUTOMATIC = ("auto", "balanced", "balanced_low_0", "sequential")
_MESH = (
    "plait splits the model on the mesh that is given to plait.set_global_mesh, or else by FSDP over all devices."
)


def set_up() -> None:
    when_imported("transformers.modeling_utils", _read_the_device_map)
    when_imported("transformers.modeling_utils", _split_while_loading)


def _is_plait(place: object) -> bool:
    """A number is that of an accelerator, and the device stands for all of them."""
    return place >= 0 if isinstance(place, int) else str(place).partition(":")[0] == "plait"


def _is_for_the_device(device_map: Any) -> bool:
    if not isinstance(device_map, Mapping):
        return device_map in _AUTOMATIC or _is_plait(device_map)
    elsewhere = {name: place for name, place in device_map.items() if not _is_plait(place)}
    if 0 < len(elsewhere) < len(device_map):
        raise ValueError(
            f'from_pretrained: the device_map has {elsewhere}, but plait offloads nothing. Use device_map="auto". '
            + _MESH
        )
    return len(elsewhere) < len(device_map)


def _refuse_quantization(settings: Any) -> None:
    if settings is None:
        return
    fields = settings if isinstance(settings, Mapping) else vars(settings)
    if not fields.get("dequantize"):
        method = fields.get("quant_method", "quantization_config")
        raise ValueError(
            f"from_pretrained: plait has no quantized weights ({getattr(method, 'value', method)}). Load a model "
            "of 16 or 32 bits without a quantization_config. dtype=torch.bfloat16 and LoRA save memory too."
        )


def _read_the_device_map(module: Any) -> None:
    @patch(module.PreTrainedModel, "from_pretrained")
    def from_pretrained(original: Any, *args: Any, **options: Any) -> Any:
        device_map = options.get("device_map")
        by_default = device_map is None and torch.get_default_device().type == "plait"
        if device_map is None:
            _refuse_quantization(options.get("quantization_config"))
        if not by_default and not _is_for_the_device(device_map):
            return original(*args, **options)
        check_fit("transformers")
        for name in ("max_memory", "tp_plan", "tp_size", "device_mesh", "distributed_config"):
            if options.get(name):
                raise ValueError(f"from_pretrained: leave out {name}. {_MESH}")
        if options.get("gguf_file"):
            raise ValueError("from_pretrained: load a gguf_file without a device_map, and call plait.parallelize.")
        with torch.device("cpu"):
            return original(*args, **options | {"device_map": {"": torch.device("plait", 0)}})

    @patch(module, "get_hf_quantizer", "config", "quantization_config", "device_map")
    def get_hf_quantizer(
        original: Any, config: Any, given: Any, device_map: Any, *rest: Any, **options: Any
    ) -> Any:
        if _is_for_the_device(device_map):
            text = config.get_text_config(decoder=True)
            stored = getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None)
            _refuse_quantization(stored if given is None else given)
        return original(config, given, device_map, *rest, **options)


def _split_while_loading(module: Any) -> None:
    model_class = module.PreTrainedModel

    @patch(model_class, "_load_pretrained_model", "model", "state_dict", "checkpoint_files", "load_config")
    def load(
        original: Any, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **options: Any
    ) -> Any:
        # An adapter is loaded by the same function, into a model that already has its place.
        if not _is_for_the_device(load_config.device_map) or not any(p.is_meta for p in model.parameters()):
            return original(model, state_dict, checkpoint_files, load_config, **options)
        is_mapped = (
            state_dict is None and not load_config.disable_mmap and checkpoint_files[0].endswith(".safetensors")
        )
        if is_mapped and not load_config.is_quantized:
            state_dict = stored_weights(checkpoint_files)  # transformers would keep all that it reads mapped
        # Its threads would read and convert all the weights ahead.
        with split_on_arrival(model), mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"):
            return original(model, state_dict, checkpoint_files, _for_the_host(load_config), **options)

    @patch(model_class, "_finalize_model_loading", "model", "load_config", "loading_info")
    def finalize(original: Any, model: Any, load_config: Any, loading_info: Any) -> Any:
        if not _is_for_the_device(load_config.device_map):
            return original(model, load_config, loading_info)
        with random_state_of_the_first_process():
            loading_info = original(model, _for_the_host(load_config), loading_info)
        split_loaded(model)
        return loading_info

    @patch(model_class, "_load_and_finalize_distributed_pretrained_model")
    def load_distributed(original: Any, model: Any, folder: Any, device_map: Any, *rest: Any) -> Any:
        if _is_for_the_device(device_map):
            raise ValueError(
                f"from_pretrained: {folder} is a checkpoint of torch.distributed. Load it without a device_map, "
                "and call plait.parallelize."
            )
        return original(model, folder, device_map, *rest)


def _for_the_host(load_config: Any) -> Any:
    return dataclasses.replace(load_config, device_map=None)
