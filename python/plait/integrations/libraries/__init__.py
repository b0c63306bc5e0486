"""Makes other libraries' loaders and loops split their models. Unlike the rest of `integrations`, which the lower
layers call, this stands above `parallel` and `checkpoint`."""

from plait import runtime
from plait.integrations.libraries import adapters, attention_names, from_pretrained, pipelines, tensor_files

runtime.on_start += [each.set_up for each in (tensor_files, attention_names, from_pretrained, pipelines, adapters)]
