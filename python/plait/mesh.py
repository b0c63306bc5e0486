"""Meshes: the devices as a grid with named axes."""

import math
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from plait import _C, _arguments, _automatic, runtime
from plait._arguments import Axis


class Mesh:
    """All the devices as a grid. `device_ids` fills `mesh_shape` in row-major order, and may be in any order."""

    def __init__(
        self, device_ids: Iterable[int], mesh_shape: Sequence[int], axis_names: Sequence[str] | None = None
    ) -> None:
        self._engine = _C.Mesh(
            _arguments.integers(device_ids, "Mesh: device_ids"),
            _shape(mesh_shape, "Mesh: mesh_shape"),
            _names(axis_names, "Mesh"),
            runtime.global_runtime_device_count(),
        )
        _remember(self._engine, _made)

    @property
    def axis_names(self) -> tuple[str, ...] | None:
        """The names of the axes, or None if they have none."""
        return tuple(self._engine.names()) or None

    @property
    def mesh_shape(self) -> tuple[int, ...]:
        """The sizes of the axes."""
        return tuple(self._engine.shape())

    @property
    def device_ids(self) -> npt.NDArray[np.int64]:
        """The devices in row-major order. A view gives those whose index on every other axis is 0."""
        return np.array(self._engine.device_ids(), dtype=np.int64)

    def size(self) -> int:
        """The product of the axes' sizes."""
        return math.prod(self.mesh_shape)

    def shape(self) -> OrderedDict[Axis, int]:
        """The size of each axis, by name, or by index if the axes have no names."""
        keys: Sequence[Axis] = self.axis_names or range(len(self.mesh_shape))
        return OrderedDict(zip(keys, self.mesh_shape, strict=True))

    def get_logical_mesh(self) -> npt.NDArray[np.int64]:
        """The device ids as an array of the mesh's shape."""
        return self.device_ids.reshape(self.mesh_shape)

    def __getitem__(self, axes: Axis | Sequence[Axis]) -> "Mesh":
        """A view with these axes, which may be flattened ones. What it shards is replicated over the others."""
        return _wrap(self._engine.view(_arguments.axes(axes, "mesh[...]")))

    def __contains__(self, name: object) -> bool:
        """Whether a spec may use this name."""
        return isinstance(name, str) and self._engine.knows(name)

    def flatten(self, axes: Axis | Sequence[Axis], name: str | None = None) -> "Mesh":
        """Joins axes into one, the first the most major, and gives its 1-D view.

        The name, by default theirs joined with `_`, is known from then on to this mesh, its views and specs.
        """
        if name is not None:
            _arguments.instance(name, str, "flatten: name")
        return _wrap(self._engine.flatten(_arguments.axes(axes, "flatten: axes"), name))

    def unflatten(self, axis: Axis, /, **sizes: int) -> "Mesh":
        """A view with one axis split into several, the first the most major. One size may be -1."""
        (one,) = _arguments.axes([axis], "unflatten: axis")
        return _wrap(_remember(self._engine.unflatten(one, _sizes(sizes, "unflatten")), _unflattened))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._engine.equals(other._engine)

    def __hash__(self) -> int:
        return hash((self.axis_names, self.mesh_shape))

    def __repr__(self) -> str:
        return repr(self._engine)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.size() != runtime.global_runtime_device_count():
            raise TypeError(f"A view of some axes, such as {self}, cannot be pickled. Keep the whole mesh instead.")
        return Mesh, (self._engine.device_ids(), self.mesh_shape, self.axis_names)


class HybridMesh(Mesh):
    """A mesh whose axis i has size `dcn_mesh_shape[i] * ici_mesh_shape[i]`.

    The `ici` factors stay within a host, where links are fast, and the `dcn` factors cross hosts.
    """

    def __init__(
        self,
        *,
        ici_mesh_shape: Sequence[int],
        dcn_mesh_shape: Sequence[int] | None = None,
        axis_names: Sequence[str] | None = None,
    ) -> None:
        self._engine = _C.Mesh.hybrid(
            _shape(ici_mesh_shape, "HybridMesh: ici_mesh_shape"),
            [] if dcn_mesh_shape is None else _shape(dcn_mesh_shape, "HybridMesh: dcn_mesh_shape"),
            _names(axis_names, "HybridMesh"),
            runtime.global_runtime_device_count(),
            _C.devices_per_host(),
        )
        _remember(self._engine, _made)


# For reports to name axes by, the newest first. An annotation outlives its mesh, so these are no weak references.
_made: deque[_C.Mesh] = deque(maxlen=32)
_unflattened: deque[_C.Mesh] = deque(maxlen=32)


def _remember(engine: _C.Mesh, meshes: deque[_C.Mesh]) -> _C.Mesh:
    if not meshes or not meshes[0].equals(engine):
        meshes.appendleft(engine)
    return engine


def known_meshes() -> list[_C.Mesh]:
    return [*([] if _global_mesh is None else [_global_mesh._engine]), *_made, *_unflattened]


def virtual_mesh(sizes: dict[str, int]) -> Mesh:
    """Of devices that need not exist. What it annotates can be compiled, but not run."""
    if (count := math.prod(sizes.values())) > _arguments.MOST_DEVICES:
        raise ValueError(
            f"A mesh may have at most {_arguments.MOST_DEVICES:,} devices, but got {_arguments.shown(count)}."
        )
    return _wrap(_C.Mesh.of_sizes(list(sizes.items()), count))


def _wrap(engine: _C.Mesh) -> Mesh:
    mesh = Mesh.__new__(Mesh)
    mesh._engine = engine
    return mesh


def _names(names: Any, caller: str) -> list[str]:
    if names is None:
        return []
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"{caller}: axis_names must be a tuple of strings, such as ('x',), but got {_arguments.shown(names)}."
        )
    return list(names)


def _shape(sizes: Any, what: str) -> list[int]:
    shape = _arguments.integers(sizes, what)
    _arguments.check_length(len(shape), _arguments.MOST_AXES, what)
    return shape


def _sizes(sizes: dict[str, int], caller: str) -> list[tuple[str, int]]:
    _arguments.check_length(len(sizes), _arguments.MOST_AXES, f"{caller}: the list of axes")
    return [(name, _arguments.integer(size, f"{caller}: {name}")) for name, size in sizes.items()]


def make_mesh(**sizes: int) -> Mesh:
    """A mesh over all devices, with the axes in the order given. One size may be -1, for the devices left."""
    engine = _C.Mesh.of_sizes(_sizes(sizes, "make_mesh"), runtime.global_runtime_device_count())
    return _wrap(_remember(engine, _made))


def get_1d_mesh(axis_name: str | None = None) -> Mesh:
    """All the devices along one axis."""
    count = runtime.global_runtime_device_count()
    return Mesh(range(count), (count,), None if axis_name is None else (axis_name,))


_global_mesh: Mesh | None = None


def set_global_mesh(mesh: Mesh | None) -> None:
    """Sets the mesh for the calls that are given none. None unsets it."""
    global _global_mesh
    _global_mesh = None if mesh is None else _arguments.instance(mesh, Mesh, "set_global_mesh: mesh")
    _automatic.use_mesh(None if mesh is None else mesh._engine)


def get_global_mesh() -> Mesh | None:
    """The mesh given to `set_global_mesh`, if any."""
    return _global_mesh


def given_or_global(mesh: Mesh | None, caller: str) -> Mesh:
    if mesh is not None:
        return _arguments.instance(mesh, Mesh, f"{caller}: mesh")
    if _global_mesh is None:
        raise ValueError(f"{caller}: there is no mesh. Pass mesh=..., or call plait.set_global_mesh first.")
    return _global_mesh
