"""Reads TOML within the limits of size and nesting."""

import contextlib
import io
import re
import tomllib
from pathlib import Path
from typing import Any

from plait.trainer import limits

# tomllib takes time and memory in the square of a dotted key's parts.
_LONG_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{limits.NESTING + 1}}}"""
)


class BeyondLimits(ValueError):
    """The message is a predicate, for a caller to put the name of the file or the option before."""


def parse_toml(text: str) -> dict[str, Any]:
    try:
        if _LONG_KEY.search(text) or limits.is_too_deep(settings := tomllib.loads(text)):
            raise BeyondLimits(limits.TOO_DEEP)
    except RecursionError:
        raise BeyondLimits(limits.TOO_DEEP) from None
    for key, number in limits.integers(settings):
        if number.bit_length() > 64:
            raise BeyondLimits(f"has an integer of more than 64 bits as {key}")
    return settings


def _parse_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(limits.SETTINGS_BYTES + 1)
    if len(data) > limits.SETTINGS_BYTES:
        raise BeyondLimits(f"has more than {limits.SETTINGS_BYTES:,} bytes, which is the limit")
    return parse_toml(io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read())


def read_toml(path: Path) -> dict[str, Any]:
    """Whatever is wrong is a `ValueError` that names the file."""
    try:
        return _parse_file(path)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except BeyondLimits as error:
        raise ValueError(f"{path} {error}.") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML: {error}.") from None


def check_limits(path: Path) -> None:
    """For a file that another reader takes, which says what else is wrong with it."""
    with contextlib.suppress(tomllib.TOMLDecodeError, UnicodeDecodeError):
        try:
            _parse_file(path)
        except BeyondLimits as error:
            raise ValueError(f"{path} {error}.") from None
