"""Makes other libraries' loaders and loops split their models. Unlike the rest of `integrations`, which the lower
layers call, this stands above `parallel` and `checkpoint`."""

from plait import runtime
from plait.integrations.libraries import accelerate, lightning, transformers_trainer

runtime.on_start += [accelerate.set_up, transformers_trainer.set_up, lightning.set_up]
