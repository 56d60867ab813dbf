"""Reading a source on the portable path."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from etlmanage.servers.inserts import Field, map_non_null
from etlmanage.servers.portable.columns import Change, TableColumns
from etlmanage.servers.reads import Reader
from etlmanage.values.exact import as_python_value, shortest_single
from etlmanage.values.rows import feeds
from etlmanage.values.rows.feeds import Columns
from etlmanage.values.types import SINGLE, UNKNOWN, ColumnType, Family

Description = Sequence[Any]
"""A column, as the driver's cursor describes it."""
_ROWS_PER_FETCH = 16
"""Few, since the size of a row is not known before it is fetched."""
SINGLE_FLOAT = ColumnType(family=Family.FLOAT, precision=SINGLE, has_nan=True, has_infinity=True)


class PortableReader(Reader):
    """Reads through any driver. `columns` are the table's, if the query selects only its own."""

    def __init__(
        self, connection: sa.Connection, query: sa.Select[Any], columns: TableColumns | None
    ) -> None:
        fields = columns.fields() if columns else []
        # A name in the result may have another case than in the table. An exact match wins.
        self._fields = {field.name.lower(): field for field in fields}
        self._fields.update((field.name, field) for field in fields)
        super().__init__(connection, query, columns.table if columns else None)

    def describe(self) -> None:
        self.run(self.query)
        self.describe_result(self._result)

    def run(self, query: sa.Select[Any]) -> None:
        result = self.connection.execute(query, execution_options={"stream_results": True})
        self._result = self.until_closed.enter_context(result)

    def describe_result(self, result: sa.CursorResult[Any]) -> None:
        """Set `names`, `types` and `codes` from the columns of a result."""
        self.names = list(map(str, result.keys()))
        self.descriptions: list[Description] = list(result.cursor.description)
        self.codes = [column[1] for column in self.descriptions]
        self.types = []
        for name, column in zip(self.names, self.descriptions, strict=True):
            field = self.field(name)
            self.types.append(field.type if field else self.type_in_result(column))

    def field(self, name: str) -> Field | None:
        return self._fields.get(name) or self._fields.get(name.lower())

    def type_in_result(self, column: Description) -> ColumnType:
        """The type of a column that is not the table's own, as far as the driver tells it."""
        return UNKNOWN

    def from_driver(self, place: int) -> Change | None:
        """What makes that column's fetched values exact. None if they are so already."""
        kind = self.types[place]
        if kind.family is Family.FLOAT and kind.precision == SINGLE:
            return shortest_single
        if kind.family is Family.BYTES:
            return as_python_value  # a memoryview cannot be pickled
        return None

    def portions(self) -> Iterator[Columns]:
        changes = [self.from_driver(place) for place in range(len(self.names))]
        for columns in feeds.portions(self._rows()):
            pairs = zip(columns, changes, strict=True)
            yield [map_non_null(change, values) if change else values for values, change in pairs]

    def _rows(self) -> Iterator[Sequence[Any]]:
        # SQLAlchemy has already taken the first rows of a streamed result from the cursor.
        yield from getattr(self._result.cursor_strategy, "_rowbuffer", ())
        while rows := self._result.cursor.fetchmany(_ROWS_PER_FETCH):
            yield from rows
