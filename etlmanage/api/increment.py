"""The increment that a script holds, and what each kind of source adds to it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import tzinfo
from functools import partial
from typing import IO, TYPE_CHECKING, Any, TypeVar

from etlmanage.api import arguments
from etlmanage.api.handle import Handle, existing_handle
from etlmanage.errors import UsageError
from etlmanage.model.limits import checked_reason
from etlmanage.model.records import IncrementRecord, SourceKind
from etlmanage.runtime.attempts.attempt import Attempt
from etlmanage.secrets.masking import mask_output

if TYPE_CHECKING:
    from pathlib import Path

    from sqlalchemy import ColumnElement, Connection, Select, TableClause
    from typing_extensions import Self

    from etlmanage.sources.columns import ColumnSpec
    from etlmanage.sources.windows.reading.rows import WindowRows
    from etlmanage.targets.sql.connection import TargetConnection

T = TypeVar("T")


class Increment(Handle[Attempt]):
    """One attempt at a piece of a source. It is done only if its `with` block exits cleanly.

    Its rows and its receipt commit together, so a kill at any moment neither loses nor repeats it.
    """

    @property
    def id(self) -> int:
        """The same across retries and replays. Write it into each row's `increment_id`."""
        return self._inner.record.id

    @property
    def attempt(self) -> int:
        """1 the first time that it is handed out."""
        return self._inner.record.attempts

    @property
    def is_replay(self) -> bool:
        return self._inner.is_replay

    @property
    def connection(self) -> TargetConnection:
        """The target, in the transaction that also carries the receipt. Do not commit it."""
        connection: TargetConnection = self._inner.connection()
        return connection

    @property
    def dbapi(self) -> Any:
        """The driver's own connection, in the same transaction: for COPY and the like."""
        return self.connection.dbapi

    @property
    def position(self) -> Any:
        """The last checkpoint's value; else how many items `chunks` has committed; else None."""
        return self._inner.position

    def write(
        self, table: str | TableClause, rows: Any, *, timezone: str | tzinfo | None = None
    ) -> int:
        """Write rows into a declared table under this increment's id, and return how many.

        `rows` is what `read()` gives, a SQLAlchemy result, an iterable of mappings, a pandas or
        Polars frame, or Arrow data. They are counted as `output`. In a table of `keys=` they are
        inserted or updated. Raises RowsRefused for a column or value that the table cannot take.
        Given a window's `read()` as it is, it creates the table, and adds and widens its columns.

        `timezone` is the zone in which a time gains or loses its own. Without it, the sessions of
        source and target and the windows' `timezone` must agree on one.
        """
        return self._inner.put(table, rows, arguments.zone(timezone))

    def count(self, **counts: int) -> None:
        """Add to `input`, `output`, `updated`, `rejected`, `deleted` or a name of your own.

        The counts go on record with the next commit, and are lost with a rollback.
        """
        self._inner.require_inside("count()")
        self._inner.pending.add(counts)

    def checkpoint(self, value: Any = None) -> None:
        """Commit the work so far together with `value`, which a later attempt gets as `position`.

        In a replay or an atomic job nothing commits before the end. Raises Superseded if another
        instance has taken over. In a `chunks` loop without a target, it marks the chunk as handled.
        """
        from etlmanage.runtime.attempts.chunks import checkpoint

        checkpoint(self._inner, value)

    def chunks(self, items: Iterable[T], size: int = 1000) -> Iterator[list[T]]:
        """Yield lists of `size` items, committing each when the loop asks for the next.

        Once a chunk passes with nothing written, as in reading ahead, the rest commits at the end.
        Without a target, a chunk counts as written only if the loop's body calls `checkpoint()`.
        A later attempt skips what was committed. If its items differ, the increment is cleared and
        starts over; CannotClear or SourceError is raised where that is not possible.
        """
        from etlmanage.runtime.attempts.chunks import chunks

        return chunks(self._inner, items, size, watched=True)

    def skip(self, reason: str) -> None:
        """Give the increment up on purpose: before, inside or after a failed `with` block.

        Uncommitted work is rolled back. It is not handed out again unless it is replayed.
        """
        self._inner.skip(checked_reason(reason))

    def __str__(self) -> str:
        return mask_output(str(self._inner))

    def __repr__(self) -> str:
        return f"<{self}, attempt {self.attempt}>"

    def __enter__(self) -> Self:
        self._inner.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._inner.__exit__(kind, error, trace)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.__exit__(kind, error, trace)

    @property
    def _reading(self) -> Any:
        return self._inner.reading


class Window(Increment):
    @property
    def start(self) -> Any:
        return self._reading.start

    @property
    def end(self) -> Any:
        return self._reading.end

    @property
    def source(self) -> Connection:
        """A connection to `db`, whose snapshot begins after the window was found safe."""
        self._inner.require_inside("source")
        connection: Connection = self._reading.connection()
        return connection

    def read(self, query: Select[Any] | None = None) -> WindowRows:
        """Stream the window's rows in the order of the tracked column, and count them as `input`.

        They have every column of the tracked table, or those of `query`, which gets `where()`
        added. Pass the result to `write()`, or iterate over it once for a dict of each row.
        """
        attempt = self._inner
        require_inside = partial(attempt.require_inside, "read()")
        require_inside()
        rows: WindowRows = self._reading.read(query, attempt.pending.add_input, require_inside)
        return rows

    def where(self, column: ColumnSpec | None = None) -> ColumnElement[bool]:
        """The condition `start <= column < end`, reaching back by any `lookback`."""
        condition: ColumnElement[bool] = self._reading.where(column)
        return condition


class TimeWindow(Window):
    """A time interval. Its bounds are aware, unless the column has no zone or is a date."""


class OffsetWindow(Window):
    """An interval of whole numbers."""


class File(Increment):
    """The increment of one file. It cannot finish if the file changes while it is read."""

    @property
    def path(self) -> Path | str:
        """An absolute Path, or for fsspec a URL."""
        path: Path | str = self._reading.path
        return path

    def open(self, mode: str = "rb", **options: Any) -> IO[Any]:
        """Open the file for reading. Text is UTF-8 by default, with or without a BOM."""
        file: IO[Any] = self._reading.open(mode, **options)
        return file


class Item(Increment):
    """The increment of one key."""

    @property
    def key(self) -> Any:
        return self._inner.record.piece.key


class Consumption(Increment):
    """The taking of one upstream increment."""

    @property
    def key(self) -> int:
        """The upstream increment's id, which its rows carry in `increment_id`."""
        return self._inner.record.piece.upstream_id or 0

    @property
    def upstream(self) -> IncrementRecord:
        """Its record: `job`, `source`, `start`, `end`, `item_key`, `counts` and more."""
        record: IncrementRecord = self._reading.upstream()
        return record

    def where(self, column: ColumnSpec = "increment_id") -> ColumnElement[bool]:
        """The condition for the upstream increment's rows."""
        condition: ColumnElement[bool] = self._reading.where(column)
        return condition


class StampedRows(Increment):
    """The rows whose marker column holds this increment's id."""

    def where(self, column: ColumnSpec | None = None) -> ColumnElement[bool]:
        """The condition for this increment's input rows."""
        condition: ColumnElement[bool] = self._reading.where(column)
        return condition


class CursorRead(Increment):
    """One run's read from a sync token. Its `position` begins as the previous increment's last."""

    def checkpoint(self, value: Any = None) -> None:
        """Commit the work so far with the token to read on from. Raises UsageError for None."""
        if value is None and self.position is not None:
            raise UsageError(
                "A cursor's checkpoint needs the token to read on from: after None, the next run "
                "would load everything again. Pass the last token that the API gave."
            )
        super().checkpoint(value)


KINDS: dict[SourceKind | None, type[Increment]] = {
    None: Increment,
    SourceKind.TIME: TimeWindow,
    SourceKind.OFFSET: OffsetWindow,
    SourceKind.FILES: File,
    SourceKind.ITEMS: Item,
    SourceKind.UPSTREAM: Consumption,
    SourceKind.UNMARKED: StampedRows,
    SourceKind.CURSOR: CursorRead,
}


def increment_for(attempt: Attempt) -> Any:
    """The script's handle on an attempt, of the class for its kind of source."""
    return existing_handle(attempt) or KINDS[attempt.kind](attempt)
