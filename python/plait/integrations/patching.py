"""Replaces functions of other libraries, and keeps a library whose version does not fit from being used."""

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

# By library, the functions that were not as a patch expects.
_misfits: dict[str, list[str]] = defaultdict(list)


def patch(owner: Any, name: str, *parameters: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator whose function takes the place of `owner.name`, and is given the original as its first argument.

    `owner` is a module or a class. If the original is missing or lacks one of `parameters`, nothing is patched, and
    `check_fit` refuses the library. Merely importing such a version does no harm.
    """

    def install(replacement: Callable[..., Any]) -> None:
        found = inspect.getattr_static(owner, name, None)
        kind = type(found) if isinstance(found, classmethod | staticmethod | property) else None
        original = found.fget if isinstance(found, property) else getattr(found, "__func__", found)
        if not callable(original) or (parameters and set(parameters) - set(inspect.signature(original).parameters)):
            library = (owner.__module__ if isinstance(owner, type) else owner.__name__).partition(".")[0]
            _misfits[library].append(f"{owner.__name__}.{name}({', '.join(parameters)})")
            return

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, patched if kind is None else kind(patched))

    return install


def check_fit(*libraries: str) -> None:
    """To be called where a user begins to use these libraries on the device."""
    for library in libraries:
        if missing := _misfits.get(library):
            raise misfit(library, f"has no {' and no '.join(missing)}")


def misfit(library: str, cause: str) -> RuntimeError:
    version = getattr(sys.modules[library], "__version__", "")
    return RuntimeError(
        f"plait does not fit {library} {version}, which {cause}. Install the version that plait's "
        "docs/libraries.md names."
    )
