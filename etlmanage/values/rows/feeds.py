"""The rows that a script hands to `write()`, in whatever form, as batches of columns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, groupby
from operator import itemgetter, length_hint
from typing import Any, Protocol

from sqlalchemy import Connection, MappingResult, Result, Select

from etlmanage.errors import UsageError
from etlmanage.values.rows import frames
from etlmanage.values.rows.row import Row
from etlmanage.values.rules import WriteRules
from etlmanage.values.types import NO_SOURCE_COLUMNS, SourceColumns

_MOST_ROWS = 5000
PORTION_BYTES = 2**21
_BYTES_OF_ANY_VALUE = 20
_NESTED = (dict, list, tuple)

Names = tuple[str, ...]
Columns = Sequence[Sequence[Any]]
IsSameKey = Callable[[str, Any, Any], bool]
"""Says whether two values are the same key. It takes the column's name, and the two values."""

_RowParts = tuple[Names, tuple[Any, ...], SourceColumns]
"""A row's names, values and source columns. A plain tuple, since one is made for each row."""
_NAMES_AND_SOURCE_COLUMNS = itemgetter(0, 2)
_VALUES = itemgetter(1)


class Batch:
    """Some rows with the same columns."""

    arrow: Any = None
    """The rows as a RecordBatch, if the script gave them so."""
    source_columns = NO_SOURCE_COLUMNS

    def __init__(
        self,
        names: Iterable[object],
        columns: Columns,
        source_columns: SourceColumns = NO_SOURCE_COLUMNS,
    ) -> None:
        self.names = tuple(map(str, names))
        self.columns = columns
        self.source_columns = source_columns

    def __len__(self) -> int:
        return len(self.columns[0])


class ArrowBatch(Batch):
    """A batch of Arrow data. It makes Python's values only if `columns` is asked for."""

    def __init__(self, arrow: Any) -> None:
        self.names = tuple(arrow.schema.names)
        self.arrow = arrow

    def __len__(self) -> int:
        return len(self.arrow)

    @cached_property
    def columns(self) -> Columns:  # type: ignore[override]
        from etlmanage.values.arrow import values_of

        return list(map(values_of, self.arrow.columns))


class Pipe(Protocol):
    """Passes a query's rows from one server to another without reading them."""

    names: Sequence[str]
    """The columns of the query."""
    has_begun: bool
    is_done: bool
    part_bytes: int | None
    """If set, `send` stops after about so many bytes, and the next call goes on from there."""
    wanted: Container[int] | None
    """If set, only the rows pass whose first column, a 64-bit integer, is among these."""

    def send(self, into: Any, fields: Any, constants: Mapping[str, int]) -> int | None:
        """Pass rows on to a table, with its fields by their place in the query, and constants.

        Returns their number, or None if it has found that a value might change on the way.
        """

    def close(self) -> None: ...


OpenPipe = Callable[[Connection, Select[Any]], Pipe | None]


class Feed:
    """Rows that can be gone through once. `key` names the columns of plain values and tuples."""

    rules = WriteRules()
    """The rules of the call that it was given to."""
    as_given: Collection[str] = ()
    """Columns whose values go to the script's own types, which expect what the script saw."""
    unique_by: Collection[str] = ()
    """In lower case, the columns in which no two of its rows are alike, if that is known."""
    is_same_key: IsSameKey | None = None
    """Asks its source whether two spellings are one key there. Set where `unique_by` is known."""

    def __init__(self, rows: Any, key: Names = ()) -> None:
        self._rows = rows
        self._key = key

    def take_rules(self, rules: WriteRules) -> None:
        self.rules = rules

    def pipe(self, open_pipe: OpenPipe, *, any_order: bool) -> Pipe | None:
        """Open a pipe from where the rows are, if a target may fetch them without Python's help."""
        return None

    def fetched(self, rows: int) -> None:
        """Called by a target that has had so many rows through the pipe."""

    def batches(self) -> Iterator[Batch]:
        """The rows, a few megabytes at a time. No batch is empty."""
        return filter(len, self._batches(self._rows))

    def _batches(self, rows: Any) -> Iterator[Batch]:
        if isinstance(rows, MappingResult):
            return batches_of_tuples(tuple(rows.keys()), (tuple(row.values()) for row in rows))
        if isinstance(rows, Result):
            return batches_of_tuples(tuple(rows.keys()), map(tuple, rows))
        frame_batches = _of_frame(rows, self._key)
        if frame_batches is not None:
            return frame_batches
        is_single_row = isinstance(rows, Mapping) and not self._key
        if is_single_row or isinstance(rows, (str, bytes)) or not isinstance(rows, Iterable):
            raise _cannot_take(rows)
        return self._of_items(iter(rows))

    def _of_items(self, items: Iterator[Any]) -> Iterator[Batch]:
        """Batch an iterator of rows, or one of frames, such as the chunks of pandas.read_csv."""
        try:
            first = next(items)
        except StopIteration:
            return
        items = chain([first], items)
        if _of_frame(first, self._key) is not None:
            for frame in items:
                yield from self._batches(frame)
            return
        # A new batch begins wherever the names or the source columns change.
        for (names, source_columns), rows in groupby(
            map(self._take_apart, items), _NAMES_AND_SOURCE_COLUMNS
        ):
            yield from batches_of_tuples(names, map(_VALUES, rows), source_columns)

    def _take_apart(self, row: Any) -> _RowParts:
        """Copy a row's names and values at once: a generator may yield one dict again and again."""
        if isinstance(row, Row) and row:
            source_columns = getattr(row, "__source_columns__", NO_SOURCE_COLUMNS)
            values: dict[str, Any] = row
            if getattr(row, "__documents__", None):
                values = _with_documents(row, self.as_given)
            # Not `values.values()`, which a Row refuses if it has a column of that name.
            return tuple(row), tuple(dict.values(values)), source_columns
        if isinstance(row, (dict, Mapping)):  # the test for a dict is much the faster
            if row:
                return tuple(row), tuple(row.values()), NO_SOURCE_COLUMNS
        elif hasattr(row, "_fields"):
            return row._fields, tuple(row), NO_SOURCE_COLUMNS
        elif self._key:
            key = tuple(row) if isinstance(row, (tuple, list)) else (row,)
            if len(key) == len(self._key):
                return self._key, key, NO_SOURCE_COLUMNS
            raise UsageError(f"{row!r} is no key of the columns {', '.join(self._key)}.")
        raise _cannot_take(row, "a row")


def _with_documents(row: Row, as_given: Collection[str]) -> dict[str, Any]:
    """Copy the row, with the source's own text of each document that the script has not changed."""
    from etlmanage.values.documents import load_all

    values = {**row}
    for name, source_text in (row.__documents__ or {}).items():
        may_restore = name in values and name not in as_given
        if may_restore and repr(values[name]) == repr(load_all(source_text)):
            values[name] = source_text
    return values


def feed_of(rows: Any, rules: WriteRules, key: Names = ()) -> Feed:
    feed = rows if isinstance(rows, Feed) else Feed(rows, key)
    feed.take_rules(rules)
    return feed


def batches_of_tuples(
    names: Iterable[object],
    rows: Iterable[Sequence[Any]],
    source_columns: SourceColumns = NO_SOURCE_COLUMNS,
) -> Iterator[Batch]:
    return (Batch(names, columns, source_columns) for columns in portions(rows))


def portions(rows: Iterable[Sequence[Any]]) -> Iterator[Columns]:
    """The rows column by column, in parts of a few megabytes and one more row at most."""
    rest = iter(rows)
    for first in rest:  # the inner loop takes the other rows of the portion
        # Only these columns are measured in depth, which is slow.
        nested_places = [
            place
            for place, value in enumerate(first)
            if value is None or isinstance(value, _NESTED)
        ]
        portion = []
        size = 0
        for row in chain([first], rest):
            portion.append(row)
            size += sum(map(length_hint, row)) + _BYTES_OF_ANY_VALUE * len(row)
            for place in nested_places:
                if row[place]:
                    size += _size_of(row[place])
            if size >= PORTION_BYTES or len(portion) == _MOST_ROWS:
                break
        yield list(zip(*portion, strict=True))


def _size_of(value: Any) -> int:
    """Estimate the bytes of a value, with all that is nested in it."""
    if not isinstance(value, _NESTED):
        return _BYTES_OF_ANY_VALUE + length_hint(value)
    return sum(map(_size_of, value.items() if isinstance(value, dict) else value))


def _of_frame(frame: Any, key: Names) -> Iterator[Batch] | None:
    """Batch the data of pandas, Polars or Arrow. None for anything else."""
    if key:
        key_frame = frames.as_frame(frame)
        if key_frame is not None:
            return _of_key_column(key_frame, key)
    if names_and_rows := frames.rows_of(frame):
        return batches_of_tuples(*names_and_rows)
    if hasattr(frame, "__arrow_c_stream__"):
        return map(ArrowBatch, frames.record_batches(frame))
    return None


def _of_key_column(frame: Any, key: Names) -> Iterator[Batch] | None:
    """Batch a frame of one column under the key's name. None if the key has several columns."""
    batches = _of_frame(frame, key=()) if len(key) == 1 else None
    if batches is None:
        return None
    return (Batch(key, batch.columns) for batch in batches)


def _cannot_take(given: object, what: str = "rows") -> UsageError:
    is_empty = isinstance(given, Mapping) and not given
    shown = "an empty mapping" if is_empty else f"a {type(given).__name__}"
    return UsageError(
        f"write() cannot take {shown} as {what}. Give it what read() returns, a SQLAlchemy result, "
        "a list or generator of dicts, a pandas or Polars DataFrame, or Arrow data."
    )
