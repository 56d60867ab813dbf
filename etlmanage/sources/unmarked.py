"""Unmarked rows: increments made of target rows that no increment has stamped yet."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import repeat

from sqlalchemy import ColumnClause, ColumnElement, Connection, func, select

from etlmanage.errors import UsageError
from etlmanage.model.limits import positive
from etlmanage.model.records import Action, IncrementRecord, Piece, SourceKind
from etlmanage.servers import server_of
from etlmanage.sources.base import Reading, Run, Source
from etlmanage.sources.windows.columns import ColumnSpec, expression, named_column, table_of
from etlmanage.targets.base import TableName, Write
from etlmanage.targets.sql import SqlTarget
from etlmanage.targets.sql.write import SqlWrite


class _Stamped(Reading):
    def __init__(self, source: UnmarkedRows, record: IncrementRecord) -> None:
        self._source, self._record = source, record
        self.input_table = TableName(source.table.schema, source.table.name)

    def where(self, column: ColumnSpec | None) -> ColumnElement[bool]:
        return named_column(self._source.given if column is None else column) == self._record.id

    def prepare(self, write: Write) -> None:
        # The stamps commit on entry, so that a retry, or a skip, concerns the same rows.
        assert isinstance(write, SqlWrite)
        of, id = self._source, self._record.id
        if self._record.action is Action.LOAD:
            with write.own() as connection:
                stamped = select(of.column).where(of.column == id).limit(1)
                if self._record.attempts == 1 or connection.scalar(stamped) is None:
                    server_of(connection).target.stamp(connection, of.table, of.column, id, of.size)


class UnmarkedRows(Source):
    kind = SourceKind.UNMARKED

    def __init__(self, name: str, column: ColumnSpec, size: int) -> None:
        super().__init__(name)
        found = expression(column)
        table = table_of(found)
        if table is None or not isinstance(found, ColumnClause):
            raise UsageError(f'column= of {name!r} must be a column of a table: "table.column".')
        self.given, self.column, self.table = column, found, table
        self.size = positive(size, "size")
        self.tracked_by = f"{table.fullname}.{found.name}".lower()

    def look(self, run: Run) -> None:
        if not isinstance(run.output.target, SqlTarget):
            raise UsageError(
                "unmarked_rows() stamps rows in the target. Pass target= with a SQL database."
            )

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        def count(connection: Connection) -> int:
            free = select(func.count()).select_from(self.table).where(self.column.is_(None))
            return connection.execute(free).scalar_one()

        # Counted once, so that a table which is fed all the time does not keep the run going.
        assert isinstance(run.output.target, SqlTarget)
        return repeat(Piece(), -(-run.output.target.read(count, run.lock_wait()) // self.size))

    def reading(self, run: Run, record: IncrementRecord) -> Reading:
        return _Stamped(self, record)
