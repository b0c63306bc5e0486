"""Splits the models that other libraries bring to the device."""

from torch import nn

from plait import _C
from plait.mesh import Mesh, get_global_mesh, make_mesh
from plait.parallel import placing
from plait.parallel.notes import notes_of
from plait.parallel.parallelizing import parallelize


def default_mesh() -> Mesh:
    return get_global_mesh() or make_mesh(fsdp=-1)


def split_by_default(model: nn.Module) -> None:
    """Moves a model to the device. Unless the user has sharded it, it is parallelized on the default mesh."""
    has_rule = any(notes_of(module).rules for module in model.modules())
    if has_rule or any(map(_C.is_annotated, model.parameters())):
        placing.place(model, lambda: None)
    else:
        parallelize(model, default_mesh())
