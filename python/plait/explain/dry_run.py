"""Records and compiles what a block of code does, and runs none of it."""

import contextlib
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from plait import _C, runtime


class DryRun:
    """A context manager. After it, `programs` are what the block's syncs and reads would have launched.

    Ops are put down to the innermost module that is running, by its name within the outermost of `modules`.
    """

    def __init__(self, modules: Iterable[nn.Module] = ()) -> None:
        self.programs: list[_C.Program] = []
        #: Of the models that have run, by name.
        self.parameters: dict[Tensor, str] = {}
        self._parents = {id(child): parent for parent in modules for child in _children(parent)}
        self._names: dict[int, tuple[nn.Module, str]] = {}
        self._running: list[tuple[nn.Module | None, str]] = [(None, "")]
        self._roots: list[str] = []
        self._exit = contextlib.ExitStack()
        self._start: Tensor | None = None
        self._finals: dict[Tensor, Tensor] = {}
        self._probe: list[_C.Program] = []

    def __enter__(self) -> "DryRun":
        runtime.use_spmd()
        _C.begin_dry_run()
        self._exit.callback(self._end)
        self._exit.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
        self._exit.enter_context(nn.modules.module.register_module_forward_pre_hook(self._enter))
        self._exit.enter_context(nn.modules.module.register_module_forward_hook(self._leave, always_call=True))
        return self

    def __exit__(self, *error: object) -> None:
        self._exit.close()

    def leave_out_the_past(self) -> None:
        """What was recorded so far only set the scene. A program of one op marks where the step begins."""
        runtime.sync()
        self._start = torch.zeros(1, device="cpu").to(runtime.device())
        _compile_reads([self._start])

    def finish(self) -> None:
        """Ends the step. A further program reads the parameters, so that even new ones show their shardings."""
        runtime.sync()
        self._finals = {parameter: parameter.detach().clone() for parameter in self.parameters}
        _compile_reads(self._finals.values())

    def shardings_of(self, tensors: list[Tensor], meshes: list[_C.Mesh]) -> list[dict[str, Any] | None]:
        """As the step found each tensor, or else as it left it."""
        found = [program.inputs_of(tensors, meshes) for program in self.programs]
        found += [program.inputs_of([self._finals.get(t, t) for t in tensors], meshes) for program in self._probe]
        return [next((each[i] for each in found if each[i]), None) for i in range(len(tensors))]

    def name_of(self, module: nn.Module) -> str:
        if id(module) not in self._names:
            root, seen = module, {id(module)}
            while (parent := self._parents.get(id(root))) is not None and id(parent) not in seen:
                seen.add(id(root := parent))
            self._add_model(root if any(each is module for each in root.modules()) else module)
        return self._names[id(module)][1]

    def _add_model(self, root: nn.Module) -> None:
        """The first model's names are those of its state dict. Later ones begin with their class."""
        kind = type(root).__name__
        title = f"{kind}#{self._roots.count(kind) + 1}" if kind in self._roots else kind
        prefix = title if self.parameters else ""
        self._roots.append(kind)
        for name, module in root.named_modules(prefix=prefix):
            self._names.setdefault(id(module), (module, (name or title).encode(errors="replace").decode()))
        for name, parameter in root.named_parameters(prefix):
            if parameter.device.type == "plait":
                self.parameters.setdefault(parameter, name)

    def _enter(self, module: nn.Module, args: object) -> None:
        if not torch.compiler.is_compiling():
            self._running.append((module, self.name_of(module)))
            _C.enter_module(self._running[-1][1])

    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        if not torch.compiler.is_compiling() and self._running[-1][0] is module:
            self._running.pop()
            _C.enter_module(self._running[-1][1])

    def _end(self) -> None:
        programs = _C.end_dry_run()
        if self._finals:
            self._probe = [programs.pop()]
        if self._start is not None:
            marks = [i for i, program in enumerate(programs) if program.inputs_of([self._start], [])[0]]
            programs = programs[marks[0] + 1 :]
        self.programs = programs


def _children(module: nn.Module) -> Iterable[nn.Module]:
    """The collector also finds modules whose constructor has not run, or has failed."""
    return [child for child in vars(module).get("_modules", {}).values() if child is not None]


def _compile_reads(tensors: Iterable[Tensor]) -> None:
    results = [t == 0 for t in tensors]
    runtime.sync()
    del results
