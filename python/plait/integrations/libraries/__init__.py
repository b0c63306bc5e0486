"""Makes other libraries' loaders and loops split their models. Unlike the rest of `integrations`, which the lower
layers call, this stands above `parallel` and `checkpoint`."""

from plait import runtime
from plait.integrations.libraries import (
    accelerate,
    adapters,
    attention_names,
    from_pretrained,
    lightning,
    pipelines,
    sentence_transformers,
    tensor_files,
    transformers_trainer,
    trl,
)

_LOADERS = (tensor_files, attention_names, from_pretrained, pipelines, adapters, sentence_transformers)
runtime.on_start += [each.set_up for each in (*_LOADERS, accelerate, transformers_trainer, trl, lightning)]
