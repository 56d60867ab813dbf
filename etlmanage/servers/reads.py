"""Reading a query's values without loss. Each server has a subclass, as far as it needs one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import sqlalchemy as sa

from etlmanage.servers.reflected import type_of
from etlmanage.values.rows import feeds
from etlmanage.values.rows.feeds import Columns
from etlmanage.values.types import UNKNOWN, ColumnType

FROM_CURSOR = {"etlmanage_from_cursor": True}
"""The execution option of a statement whose rows are taken straight from the driver's cursor."""


class Reader:
    """Reads the rows of one query. Making one learns the query's columns.

    `table` is given if those are all that table's own. The values are ready to be fitted to a
    target's columns: no type of SQLAlchemy's has touched them.
    """

    names: list[str]
    types: list[ColumnType]
    codes: list[Any]
    """The driver's own codes for those types."""

    def __init__(
        self, connection: sa.Connection, query: sa.Select[Any], table: sa.TableClause | None
    ) -> None:
        self.connection = connection
        self.query = query
        self.table = table
        self.until_closed = ExitStack()
        """What must stay open until `close`."""
        self.describe()

    def describe(self) -> None:
        """Set `names`, `types` and `codes`. This standard reader runs the query to learn them."""
        table_types = {name.lower(): kind for name, kind in self.types_in_table().items()}
        self._result = self.until_closed.enter_context(self.connection.execute(self.query))
        self.names = list(map(str, self._result.keys()))
        self.codes = [column[1] for column in self._result.cursor.description]
        self.types = [table_types.get(name.lower(), UNKNOWN) for name in self.names]

    def types_in_table(self) -> dict[str, ColumnType]:
        """Return the declared types of the table's columns by name, if there is a table."""
        if not isinstance(self.table, sa.TableClause):
            return {}
        columns = sa.inspect(self.connection).get_columns(self.table.name, self.table.schema)
        return {column["name"]: type_of(column["type"]) for column in columns}

    def portions(self) -> Iterator[Columns]:
        """Yield the rows, a few megabytes at a time. No portion is empty."""
        return feeds.portions(iter(self._result.cursor.fetchone, None))

    def as_driver_gives(self, place: int) -> Callable[[Any], Any] | None:
        """Return a function that turns a column's value into the kind that a script expects.

        It is not called for NULL. None means that the values are of that kind already.
        """
        return None

    def close(self) -> None:
        self.until_closed.close()

    @contextmanager
    def execute_wrapped(self, wrap: str) -> Iterator[tuple[sa.CursorResult[Any], str, Any]]:
        """Run the SQL in `wrap`, with the query in place of `{}`, as a way to describe the query.

        Yields that result, and the query's own SQL and parameters for `exec_driver_sql`.
        """
        statements: list[tuple[str, Any]] = []

        def wrap_statement(
            _connection: object, _cursor: object, sql: str, parameters: Any, *_: object
        ) -> tuple[str, Any]:
            sql += "\n"  # it may end in a comment
            statements.append((sql, parameters))
            return wrap.format(sql), parameters

        sa.event.listen(self.connection, "before_cursor_execute", wrap_statement, retval=True)
        try:
            result = self.connection.execute(self.query, execution_options=FROM_CURSOR)
        finally:
            sa.event.remove(self.connection, "before_cursor_execute", wrap_statement)
        with result:
            sql, parameters = statements[-1]
            yield result, sql, parameters
