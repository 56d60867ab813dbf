"""Unmarked rows: increments made of target rows that no increment has stamped yet."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import repeat

from sqlalchemy import ColumnClause, ColumnElement, Connection, func, select

from etlmanage.errors import UsageError
from etlmanage.model.limits import checked_positive
from etlmanage.model.records import Action, IncrementRecord, Piece, SourceKind
from etlmanage.servers import server_of
from etlmanage.sources.base import Reading, Run, Source
from etlmanage.sources.columns import ColumnSpec, expression, named_column, table_of
from etlmanage.targets.base_write import Write
from etlmanage.targets.sql.target import SqlTarget
from etlmanage.targets.sql.write import SqlWrite
from etlmanage.targets.table_names import TableName


class _StampedReading(Reading):
    """The rows that one increment has stamped with its id."""

    def __init__(self, source: UnmarkedRows, record: IncrementRecord) -> None:
        self._source = source
        self._record = record
        self.input_table = TableName(source.table.schema, source.table.name)

    def where(self, column: ColumnSpec | None) -> ColumnElement[bool]:
        if column is None:
            column = self._source.given_column
        return named_column(column) == self._record.id

    def prepare(self, write: Write) -> None:
        # The stamps commit on entry, so that a retry, or a skip, concerns the same rows.
        assert isinstance(write, SqlWrite)
        source = self._source
        record = self._record
        if record.action is not Action.LOAD:
            return
        with write.unguarded() as connection:
            if record.attempts == 1 or not self._has_stamped_rows(connection):
                target = server_of(connection).target
                target.stamp(connection, source.table, source.column, record.id, source.size)

    def _has_stamped_rows(self, connection: Connection) -> bool:
        column = self._source.column
        stamped = select(column).where(column == self._record.id).limit(1)
        return connection.scalar(stamped) is not None


class UnmarkedRows(Source):
    kind = SourceKind.UNMARKED

    def __init__(self, name: str, column: ColumnSpec, size: int) -> None:
        super().__init__(name)
        stamp_column = expression(column)
        table = table_of(stamp_column)
        if table is None or not isinstance(stamp_column, ColumnClause):
            raise UsageError(f'column= of {name!r} must be a column of a table: "table.column".')
        self.given_column = column
        self.column = stamp_column
        self.table = table
        self.size = checked_positive(size, "size")
        self.tracked_by = f"{table.fullname}.{stamp_column.name}".lower()

    def check_source(self, run: Run) -> None:
        if not isinstance(run.output.target, SqlTarget):
            raise UsageError(
                "unmarked_rows() stamps rows in the target. Pass target= with a SQL database."
            )

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        # Counted once, so that a table which is fed all the time does not keep the run going.
        assert isinstance(run.output.target, SqlTarget)
        rows = run.output.target.read(self._count_unmarked, run.lock_wait())
        pieces = (rows + self.size - 1) // self.size  # rounded up
        return repeat(Piece(), pieces)

    def _count_unmarked(self, connection: Connection) -> int:
        query = select(func.count()).select_from(self.table).where(self.column.is_(None))
        return connection.execute(query).scalar_one()

    def reading(self, run: Run, record: IncrementRecord) -> Reading:
        return _StampedReading(self, record)
