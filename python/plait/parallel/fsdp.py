"""Fully sharded data parallelism, as a wrapper."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from plait import _C, _arguments
from plait.mesh import Mesh, given_or_global
from plait.parallel import changes
from plait.parallel.hints import Hint, activations_in
from plait.parallel.notes import Annotation, Rule

_NAME = "SpmdFullyShardedDataParallel"
_CHILD = "module."
_this_thread = threading.local()


@dataclass(frozen=True)
class _WrapperRule(Rule):
    def defaults(self, model: nn.Module) -> dict[nn.Module, Annotation]:
        return dict.fromkeys(model.modules(), Annotation(self.mesh, None, ["fsdp"]))

    def replaces(self, earlier: Rule, is_inside: bool) -> bool:
        return isinstance(earlier, _WrapperRule) and not is_inside


class SpmdFullyShardedDataParallel(nn.Module):
    """Moves a module to the device, and splits its parameters and batches over the mesh's axis `fsdp`.

    Each parameter without an annotation is split on its largest dimension. It is gathered for each use and freed
    after it, wherever the wrappers are. A module on `meta` is initialised shard by shard. Attributes and indexing
    pass through, and the names of parameters and state-dict keys are the plain module's.

    Args:
        module: The model.
        mesh: It needs an axis named `fsdp`. The default is the global mesh.
        shard_output: Called as `shard_output(output, mesh)` to annotate the output. By default its tensors are
            split like the inputs, on dimension 0 over `(extra_data_axis, "fsdp")`.
        auto_wrap_policy: Chooses submodules to wrap too. Takes plait's policies and PyTorch's.
        auto_wrapper_callable: Wraps those instead of this class, and gets `mesh` and `extra_data_axis`.
        extra_data_axis: An axis that splits the batch too, and over which the parameters are replicated.
    """

    module: nn.Module

    def __init__(
        self,
        module: nn.Module,
        mesh: Mesh | None = None,
        *,
        shard_output: Callable[[Any, Mesh], object] | None = None,
        auto_wrap_policy: Any = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        extra_data_axis: str | None = None,
    ) -> None:
        super().__init__()
        _arguments.instance(module, nn.Module, f"{_NAME}: module")
        if isinstance(module, SpmdFullyShardedDataParallel):
            raise ValueError(f"{_NAME}: the module is wrapped already.")
        mesh = given_or_global(mesh, _NAME)
        extra = [] if extra_data_axis is None else _arguments.axes([extra_data_axis], f"{_NAME}: extra_data_axis")
        data_axes = _C.fsdp_data_axes(mesh._engine, extra)
        for name, value in ("shard_output", shard_output), ("auto_wrapper_callable", auto_wrapper_callable):
            if value is not None and not callable(value):
                raise TypeError(f"{_NAME}: {name} must be callable, but got {type(value).__name__}.")
        chosen = _chosen_by(auto_wrap_policy, module)
        changes.shard_and_follow(module, _WrapperRule(mesh))
        wrap = auto_wrapper_callable or SpmdFullyShardedDataParallel
        _wrap_children(module, chosen, lambda child: wrap(child, mesh=mesh, extra_data_axis=extra_data_axis), {})
        self.module = module
        self.training = module.training
        self._mesh = mesh
        self._rows: Hint | None = Hint(mesh, [data_axes])
        self._shard_output = shard_output
        self._load_prefix = ""
        self.register_load_state_dict_post_hook(type(self)._report_plain_keys)  # type: ignore[no-untyped-call]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module, with its unannotated inputs and its outputs split over the data axes."""
        # Further in, propagation knows which dimension is the batch, and that need not be the first.
        outermost = not getattr(_this_thread, "inside_a_wrapper", False)
        if outermost and self._rows is not None:
            self._rows.mark(activations_in((args, kwargs)), "batch")
        _this_thread.inside_a_wrapper = True
        try:
            output = self.module(*args, **kwargs)
        finally:
            _this_thread.inside_a_wrapper = not outermost
        if self._shard_output is not None:
            self._shard_output(output, self._mesh)
        elif outermost and self._rows is not None:
            self._rows.mark(activations_in(output), "batch")
        return output

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
            return getattr(self.module, name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.module)  # type: ignore[call-overload,no-any-return]

    def __len__(self) -> int:
        return len(self.module)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    # The rest keeps the wrapper out of names.

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """As for any module, except that the wrapped one has the wrapper's name."""
        memo = set() if memo is None else memo
        if self not in memo:
            if remove_duplicate:
                memo.add(self)
            yield prefix, self
            yield from self.module.named_modules(memo, prefix, remove_duplicate)

    def get_buffer(self, target: str) -> Tensor:
        """The plain module's."""
        return self.module.get_buffer(target)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The plain module's."""
        return self.module.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self._load_prefix = prefix
        own = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
        state_dict.update({prefix + _CHILD + key.removeprefix(prefix): value for key, value in own.items()})

    def _report_plain_keys(self, incompatible: Any) -> None:
        inner = self._load_prefix + _CHILD
        for keys in incompatible:
            keys[:] = [
                self._load_prefix + key.removeprefix(inner) if key.startswith(inner) else key for key in keys
            ]


def stop_splitting_batches(model: nn.Module) -> None:
    """For the wrappers in a model that `parallelize` has taken over."""
    for module in model.modules():
        if isinstance(module, SpmdFullyShardedDataParallel):
            module._rows = None


def _chosen_by(policy: Any, root: nn.Module) -> set[nn.Module]:
    if policy is None:
        return set()
    if hasattr(policy, "_run_policy"):  # PyTorch's ModuleWrapPolicy and CustomPolicy
        return set(policy._run_policy(root, ignored_modules=set(), root_kwargs={}))
    if not callable(policy):
        raise TypeError(f"{_NAME}: auto_wrap_policy must be callable, but got {type(policy).__name__}.")
    chosen = set()

    def wrapped_elements(module: nn.Module) -> int:
        total = sum(parameter.numel() for parameter in module.parameters())
        if isinstance(module, SpmdFullyShardedDataParallel):
            return total
        if not policy(module, True, total):
            return 0
        inside = sum(wrapped_elements(child) for child in module.children())
        if module is root or not _can_be_called(module) or not policy(module, False, total - inside):
            return inside
        chosen.add(module)
        return total

    wrapped_elements(root)
    return chosen


def _can_be_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _wrap_children(
    module: nn.Module,
    chosen: set[nn.Module],
    wrap: Callable[[nn.Module], nn.Module],
    done: dict[nn.Module, nn.Module],
) -> None:
    for name, child in list(module._modules.items()):
        if child is None or isinstance(child, SpmdFullyShardedDataParallel):
            continue
        if child not in done:  # a module that is used twice gets one wrapper
            _wrap_children(child, chosen, wrap, done)
            done[child] = wrap(child) if child in chosen and _can_be_called(child) else child
        module._modules[name] = done[child]
