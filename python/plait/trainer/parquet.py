"""Reads a Parquet file's rows as the JSON values that their author wrote."""

import datetime
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from plait.trainer import limits
from plait.trainer.config import InputError
from plait.trainer.conversations import Conversation, functions_of

_BATCH_ROWS = 64


def read_rows(path: Path, wanted: Sequence[str], optional: Sequence[str]) -> Iterator[tuple[dict[str, Any], str]]:
    """Gives each row with its place. The file must have one of the `wanted` columns."""
    try:
        # With a buffer and no read-ahead, not even a row group is held whole.
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
            schema = file.schema_arrow
            if not set(wanted) & set(schema.names):
                raise InputError(
                    f"{path}: there is no column {wanted[0]!r}; it has {schema.names}. See data.text_field."
                )
            types = {column.name: column.type for column in schema if column.name in (*wanted, *optional)}
            rows = _rows_a_batch(file.metadata, list(types), path)
            batches = file.iter_batches(batch_size=rows, columns=list(types), use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                where = f"{path}, row {number}"
                try:
                    yield {name: _plain(row[name], kind) for name, kind in types.items()}, where
                except (ValueError, RecursionError) as error:
                    raise InputError(f"{where}: not valid JSON ({error}).") from None
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None


def _rows_a_batch(metadata: Any, names: list[str], path: Path) -> int:
    """A small file may hold huge rows, which its metadata shows before they are unpacked."""
    widest, first = 1, 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        columns = map(group.column, range(group.num_columns))
        size = sum(c.total_uncompressed_size for c in columns if c.path_in_schema.partition(".")[0] in names)
        if (widest := max(widest, size // max(group.num_rows, 1))) > limits.RECORD_CHARACTERS:
            raise InputError(
                f"{path}, row {first}: from here the rows have {widest:,} bytes each. The limit is "
                f"{limits.RECORD_CHARACTERS:,}."
            )
        first += group.num_rows
    return min(limits.RECORD_CHARACTERS // widest, _BATCH_ROWS)


def _plain(value: Any, kind: Any) -> Any:
    if value is None:
        return None
    if pyarrow.types.is_struct(kind):  # it has the fields of all the other rows too, as nulls
        return {key: _plain(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if pyarrow.types.is_map(kind):
        return {key: _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_plain(item, getattr(kind, "storage_type", kind).value_type) for item in value]
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, datetime.date):  # Arrow's reader of JSON takes strings such as "2025-01-01" for times
        return value.isoformat().removesuffix("T00:00:00")
    return value


def restore_integers(conversation: Conversation) -> None:
    """A struct has one type for a name, so one tool's float makes a float of another's integer of that name. The
    tools say which arguments are integers."""
    tools = [tool.get("function", tool) for tool in conversation.variables.get("tools") or ()]
    tools = [tool for tool in tools if isinstance(tool, dict)]
    for function in (function for message in conversation.messages for function in functions_of(message)):
        schemas = [tool.get("parameters") for tool in tools if tool.get("name") == function["name"]]
        if schemas and type(function.get("arguments")) is dict:  # a string of JSON has kept its types
            function["arguments"] = _as_declared(function["arguments"], schemas[0])


def _as_declared(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, dict) and isinstance(properties := schema.get("properties"), dict):
        return {key: _as_declared(item, properties.get(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_declared(item, schema.get("items")) for item in value]
    return (
        int(value) if schema.get("type") == "integer" and isinstance(value, float) and value.is_integer() else value
    )
