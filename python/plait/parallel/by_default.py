"""Splits the models that other libraries bring to the device."""

from torch import nn

from plait import _C, _automatic
from plait.mesh import Mesh, get_global_mesh, make_mesh
from plait.parallel import placing
from plait.parallel.notes import notes_of
from plait.parallel.parallelizing import parallelize


def default_mesh() -> Mesh:
    return get_global_mesh() or make_mesh(fsdp=-1)


def split_by_default(model: nn.Module) -> None:
    """Moves a model to the device, and parallelizes on the default mesh what the user has not sharded.

    So a head that is added round a split model is split too. A model with `mark_sharding` alone, or under
    `auto=True`, is left to propagation.
    """
    ruled = [module for module in model.modules() if notes_of(module).rules]
    if not ruled and not _automatic.is_on() and not any(map(_C.is_annotated, model.parameters())):
        parallelize(model, default_mesh())
        return
    placing.place(model, lambda: None)
    if ruled:
        _split_the_rest(model, get_global_mesh() or notes_of(ruled[0]).rules[-1].mesh)


def _split_the_rest(module: nn.Module, mesh: Mesh) -> None:
    if notes_of(module).rules:
        return
    if any(notes_of(inner).rules for inner in module.modules()):
        for child in module.children():
            _split_the_rest(child, mesh)
    elif (axes := [name for name in ("dp_replicate", "dp", "dp_shard", "fsdp") if name in mesh]) and any(
        not _C.is_annotated(parameter) for parameter in module.parameters()
    ):
        parallelize(module, mesh[axes])
