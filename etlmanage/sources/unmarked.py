"""Unmarked rows: increments made of target rows that no increment has stamped yet."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import repeat

from sqlalchemy import ColumnClause, ColumnElement, Connection, func, select

from etlmanage import values
from etlmanage.errors import UsageError
from etlmanage.increment.attempt import Increment
from etlmanage.increment.claims import Claim
from etlmanage.increment.run import Run
from etlmanage.records import Piece, SourceKind
from etlmanage.servers import server_of
from etlmanage.sources.base import Source
from etlmanage.sources.columns import ColumnSpec, expression, named_column, table_of
from etlmanage.target.tables import TableName


class StampedRows(Increment):
    """The rows whose marker column holds this increment's id."""

    def __init__(self, run: Run, claim: Claim, source: UnmarkedRows) -> None:
        super().__init__(run, claim)
        self._source = source
        self._spare = TableName(source.table.schema, source.table.name)

    def where(self, column: ColumnSpec | None = None) -> ColumnElement[bool]:
        """The condition for this increment's input rows."""
        return named_column(self._source.given if column is None else column) == self.id

    def _prepare(self) -> None:
        # The stamps commit on entry, so that a retry, or a skip, concerns the same rows.
        source = self._source
        if not self.is_replay:
            with self._commits.load().own() as connection:
                stamped = select(source.column).where(source.column == self.id).limit(1)
                if self.attempt == 1 or connection.scalar(stamped) is None:
                    server_of(connection).target.stamp(
                        connection, source.table, source.column, self.id, source.size
                    )


class UnmarkedRows(Source[StampedRows]):
    kind = SourceKind.UNMARKED

    def __init__(self, name: str, column: ColumnSpec, size: int) -> None:
        super().__init__(name)
        found = expression(column)
        table = table_of(found)
        if table is None or not isinstance(found, ColumnClause):
            raise UsageError(f'column= of {name!r} must be a column of a table: "table.column".')
        self.given, self.column, self.table = column, found, table
        self.size = values.positive(size, "size")
        self.tracked_by = f"{table.fullname}.{found.name}".lower()

    def open(self, run: Run) -> None:
        if run.output.target is None:
            raise UsageError(
                "unmarked_rows() stamps rows in the target. Pass target= to job_instance."
            )
        super().open(run)

    def new_pieces(self, run: Run) -> Iterator[Piece]:
        def count(connection: Connection) -> int:
            free = select(func.count()).select_from(self.table).where(self.column.is_(None))
            return connection.execute(free).scalar_one()

        # Counted once, so that a table which is fed all the time does not keep the run going.
        return repeat(Piece(), -(-run.read_target(count) // self.size))

    def increment(self, run: Run, claim: Claim) -> StampedRows:
        return StampedRows(run, claim, self)
