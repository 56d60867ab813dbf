"""Why rows are refused for a table in `keys=`, whether or not the server has scratch tables."""

from __future__ import annotations

from collections.abc import Sequence

from etlmanage.errors import RowsRefused
from etlmanage.targets.table_names import TableName


def require_key_columns(table: TableName, key: Sequence[str], columns: Sequence[str]) -> None:
    """Raise unless the columns of the given rows include the whole key."""
    for name in key:
        if name not in columns:
            raise RowsRefused(f"The rows for {table} lack its key {name!r}. Add it.")


def null_in_key(table: TableName, column: str) -> RowsRefused:
    return RowsRefused(
        f"A row for {table} has NULL in its key {column!r}, so it could never be updated. Give it "
        "a value."
    )


def keys_collide(table: TableName, key: Sequence[str]) -> RowsRefused:
    return RowsRefused(
        f"Two rows with different keys in the source would be one in {table}. Give "
        f"{', '.join(key)} a type that tells them apart there: a binary collation for text, a zone "
        "or more digits for a time."
    )
