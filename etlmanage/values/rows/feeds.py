"""The rows that a script hands to `write()`, in whatever form, as batches of columns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, groupby
from operator import itemgetter, length_hint
from typing import Any

from sqlalchemy import Connection, MappingResult, Result, Select

from etlmanage.errors import UsageError
from etlmanage.values.rows import frames
from etlmanage.values.rows.row import Row
from etlmanage.values.rules import Rules
from etlmanage.values.types import NO_ORIGIN, Origin

_MOST_ROWS, _MOST_BYTES = 5000, 2**21
_BYTES_OF_ANY_VALUE = 20
_NESTED = (dict, list, tuple)

Names = tuple[str, ...]
Columns = Sequence[Sequence[Any]]
IsSameKey = Callable[[str, Any, Any], bool]
"""Takes the name of a key's column, and two values."""


class Batch:
    """Some rows with the same columns."""

    arrow: Any = None
    """The same as a RecordBatch, if the script gave it so."""
    origin = NO_ORIGIN

    def __init__(
        self, names: Iterable[object], columns: Columns, origin: Origin = NO_ORIGIN
    ) -> None:
        self.names, self.columns, self.origin = tuple(map(str, names)), columns, origin

    def __len__(self) -> int:
        return len(self.columns[0])


class ArrowBatch(Batch):
    def __init__(self, arrow: Any) -> None:
        self.names, self.arrow = tuple(arrow.schema.names), arrow

    def __len__(self) -> int:
        return len(self.arrow)

    @cached_property
    def columns(self) -> Columns:  # type: ignore[override]
        from etlmanage.values.arrow import values_of

        return list(map(values_of, self.arrow.columns))


class Feed:
    """Rows that can be gone through once. `key` names the columns of plain values and tuples."""

    rules = Rules()
    """Those of the call that it was given to."""
    as_given: Collection[str] = ()
    """Columns whose values go to the script's own types, which expect what the script saw."""
    unique_by: Collection[str] = ()
    """In lower case, the columns in which no two of its rows are alike, if that is known."""
    is_same_key: IsSameKey | None = None
    """Where that is known, asks its source whether two spellings are one key there."""

    def __init__(self, rows: Any, key: Names = ()) -> None:
        self._rows, self._key = rows, key

    def query(self, *, any_order: bool) -> tuple[Connection, Select[Any]] | None:
        """Where the rows come from, if a target may fetch them without Python's help."""
        return None

    def fetched(self, rows: int) -> None:
        """Called by a target that has run `query` itself, with the number of rows."""

    def batches(self) -> Iterator[Batch]:
        """No batch is empty."""
        return filter(len, self._batches(self._rows))

    def _batches(self, rows: Any) -> Iterator[Batch]:
        if isinstance(rows, (Result, MappingResult)):
            names = tuple(rows.keys())
            plain = (one.values() for one in rows) if isinstance(rows, MappingResult) else rows
            return of_tuples(names, map(tuple, plain))
        if (found := _of_frame(rows, self._key)) is not None:
            return found
        is_one = isinstance(rows, Mapping) and not self._key
        if is_one or isinstance(rows, (str, bytes)) or not isinstance(rows, Iterable):
            raise _no_rows(rows)
        return self._of_items(iter(rows))

    def _of_items(self, items: Iterator[Any]) -> Iterator[Batch]:
        for first in items:  # once at most
            items = chain([first], items)
            if _of_frame(first, self._key) is not None:  # such as the chunks of pandas.read_csv
                yield from chain.from_iterable(map(self._batches, items))
            else:
                for (names, origin), rows in groupby(map(self._named, items), itemgetter(0, 2)):
                    yield from of_tuples(names, map(itemgetter(1), rows), origin)

    def _named(self, row: Any) -> tuple[Names, tuple[Any, ...], Origin]:
        """Taken apart at once, since a generator may yield one dict again and again."""
        if isinstance(row, Row) and row:  # which may have a column called `values`
            values = (
                _with_documents(row, self.as_given) if getattr(row, "__documents__", None) else row
            )
            return tuple(row), tuple(dict.values(values)), getattr(row, "__origin__", NO_ORIGIN)
        if isinstance(row, (dict, Mapping)):
            if row:
                return tuple(row), tuple(row.values()), NO_ORIGIN
        elif hasattr(row, "_fields"):
            return row._fields, tuple(row), NO_ORIGIN
        elif self._key:
            key = tuple(row) if isinstance(row, (tuple, list)) else (row,)
            if len(key) == len(self._key):
                return self._key, key, NO_ORIGIN
            raise UsageError(f"{row!r} is no key of the columns {', '.join(self._key)}.")
        raise _no_rows(row, "a row")


def _with_documents(row: Row, as_given: Collection[str]) -> dict[str, Any]:
    """With the source's own text of each document that the script has not changed."""
    from etlmanage.values.documents import load_all

    values = {**row}
    for name, stored in (row.__documents__ or {}).items():
        is_kept = name in values and name not in as_given
        if is_kept and repr(values[name]) == repr(load_all(stored)):
            values[name] = stored
    return values


def feed_of(rows: Any, rules: Rules, key: Names = ()) -> Feed:
    feed = rows if isinstance(rows, Feed) else Feed(rows, key)
    feed.rules = rules
    return feed


def of_tuples(
    names: Iterable[object], rows: Iterable[Sequence[Any]], origin: Origin = NO_ORIGIN
) -> Iterator[Batch]:
    return (Batch(names, columns, origin) for columns in portions(rows))


def portions(rows: Iterable[Sequence[Any]]) -> Iterator[Columns]:
    """The rows column by column, in parts of a few megabytes and one more row at most."""
    rest = iter(rows)
    for first in rest:
        may_nest = [
            at for at, value in enumerate(first) if value is None or isinstance(value, _NESTED)
        ]
        some, size = [], 0
        for row in chain([first], rest):
            some.append(row)
            size += sum(map(length_hint, row)) + _BYTES_OF_ANY_VALUE * len(row)
            for at in may_nest:
                if row[at]:
                    size += _weight(row[at])
            if size >= _MOST_BYTES or len(some) == _MOST_ROWS:
                break
        yield list(zip(*some, strict=True))


def _weight(value: Any) -> int:
    if not isinstance(value, _NESTED):
        return _BYTES_OF_ANY_VALUE + length_hint(value)
    return sum(map(_weight, value.items() if isinstance(value, dict) else value))


def _of_frame(frame: Any, key: Names) -> Iterator[Batch] | None:
    """None for what is neither pandas', Polars' nor Arrow's."""
    if key and (keys := frames.as_frame(frame)) is not None:
        batches = _of_frame(keys, ()) if len(key) == 1 else None
        return batches and (Batch(key, batch.columns) for batch in batches)
    if found := frames.rows_of(frame):
        return of_tuples(*found)
    if hasattr(frame, "__arrow_c_stream__"):
        return map(ArrowBatch, frames.record_batches(frame))
    return None


def _no_rows(found: object, what: str = "rows") -> UsageError:
    is_empty = isinstance(found, Mapping) and not found
    shown = "an empty mapping" if is_empty else f"a {type(found).__name__}"
    return UsageError(
        f"write() cannot take {shown} as {what}. Give it what read() returns, a SQLAlchemy result, "
        "a list or generator of dicts, a pandas or Polars DataFrame, or Arrow data."
    )
