"""Reading SQLite. Values come as they are stored, and JSON is marked as such."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from etlmanage.servers.reads import Reader
from etlmanage.servers.sqlite import types
from etlmanage.values.documents import is_document
from etlmanage.values.exact import JsonText
from etlmanage.values.rows.feeds import Columns
from etlmanage.values.types import ColumnType, Family


class SqliteReader(Reader):
    def types_in_table(self) -> dict[str, ColumnType]:
        if not isinstance(self.table, sa.TableClause):
            return {}
        return {field.name: field.type for field in types.fields(self.connection, self.table)}

    def portions(self) -> Iterator[Columns]:
        for columns in super().portions():
            yield [
                _mark_documents(values) if kind.family is Family.JSON else values
                for values, kind in zip(columns, self.types, strict=True)
            ]


def _mark_documents(values: Sequence[Any]) -> list[Any]:
    """Mark the values that are valid JSON. Nothing keeps other text out of such a column."""
    return [
        JsonText(value) if isinstance(value, str) and is_document(value) else value
        for value in values
    ]
