"""Splits a model on the default mesh while another library assigns its weights, so that it is never whole."""

import contextlib
from collections.abc import Iterator

from torch import nn

from plait import _C, runtime
from plait.parallel import placing, uploading
from plait.parallel.by_default import default_mesh
from plait.parallel.parallelizing import parallelize


@contextlib.contextmanager
def split_on_arrival(model: nn.Module) -> Iterator[None]:
    """Takes a model on `meta`. Within it, only its shards are kept of a matrix that is assigned from the host."""
    placing.to_empty(model)
    parallelize(model, default_mesh())
    modules = set(model.modules())

    def split(module: nn.Module, name: str, value: nn.Parameter) -> nn.Parameter | None:
        empty = module._parameters.get(name)
        if module not in modules or empty is None or not _C.is_annotated(empty) or not value.is_cpu:
            return None
        if value.dim() < 2:
            # Some initialisers draw numbers like these even if they are loaded, and so on these tensors' device.
            value.data = value.data.clone()  # the file need not stay open
            return None
        parameter = nn.Parameter(uploading.split_like(value, empty), value.requires_grad)
        vars(parameter).update(vars(value))
        return parameter

    with nn.modules.module.register_module_parameter_registration_hook(split):  # type: ignore[arg-type]
        yield


def split_loaded(model: nn.Module) -> None:
    """Moves and splits what is left on the host, such as vectors and a new head, and what has been tied."""
    parallelize(model, default_mesh())
    runtime.sync()
