"""Gives the patches of other libraries the functions that they need from the layers above `integrations/`."""

from plait import runtime
from plait.checkpoint.pretrained import stored_weights
from plait.integrations import adapters, attention_names, from_pretrained, pipelines, tensor_files
from plait.parallel import by_default, changes, loading


def _set_up() -> None:
    tensor_files.set_up()
    attention_names.set_up()
    from_pretrained.set_up(stored_weights, loading.split_on_arrival, loading.split_loaded)
    pipelines.set_up(by_default.split_by_default)
    adapters.set_up(changes.shard_additions, changes.shard_as_part_of, changes.unwrap)


runtime.on_start.append(_set_up)
