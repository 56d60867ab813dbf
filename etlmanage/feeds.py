"""The rows that a script hands to `write()`, in whatever form, as batches of columns."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any

from sqlalchemy import Connection, MappingResult, Result, Select

from etlmanage.errors import UsageError
from etlmanage.row import Row

FIRST_ROWS, _MOST_ROWS, _MOST_BYTES = 32, 5000, 2**21
_ARROW_ROWS = 2**16

Names = tuple[str, ...]
Columns = Sequence[Sequence[Any]]
IsSameKey = Callable[[str, Any, Any], bool]
"""Takes the name of a key's column, and two values."""


class Batch:
    """Some rows with the same columns."""

    arrow: Any = None
    """The same as a RecordBatch, if the script gave it so."""
    is_as_stored = False
    """Whether it comes straight from a source, which gives each JSON value as its text."""

    def __init__(self, names: Iterable[object], columns: Columns) -> None:
        self.names, self.columns = tuple(map(str, names)), columns

    def __len__(self) -> int:
        return len(self.columns[0])


class _ArrowBatch(Batch):
    def __init__(self, arrow: Any) -> None:
        self.names, self.arrow = tuple(arrow.schema.names), arrow

    def __len__(self) -> int:
        return len(self.arrow)

    @cached_property
    def columns(self) -> Columns:  # type: ignore[override]
        return [one.to_pylist() for one in self.arrow.columns]


class Feed:
    """Rows that can be gone through once. `key` names the columns of plain values and tuples."""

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
                for names, rows in groupby(map(self._named, items), itemgetter(0)):
                    yield from of_tuples(names, map(itemgetter(1), rows))

    def _named(self, row: Any) -> tuple[Names, tuple[Any, ...]]:
        """Taken apart at once, since a generator may yield one dict again and again."""
        if isinstance(row, Row) and row:  # which may have a column called `values`
            return tuple(row), tuple(dict.values(row))
        if isinstance(row, (dict, Mapping)):
            if row:
                return tuple(row), tuple(row.values())
        elif hasattr(row, "_fields"):
            return row._fields, tuple(row)
        elif self._key:
            values = tuple(row) if isinstance(row, (tuple, list)) else (row,)
            if len(values) == len(self._key):
                return self._key, values
            raise UsageError(f"{row!r} is no key of the columns {', '.join(self._key)}.")
        raise _no_rows(row, "a row")


def feed_of(rows: Any, key: Names = ()) -> Feed:
    return rows if isinstance(rows, Feed) else Feed(rows, key)


def of_tuples(names: Iterable[object], rows: Iterable[Sequence[Any]]) -> Iterator[Batch]:
    return (Batch(names, list(zip(*some, strict=True))) for some in portions(rows))


def portions(rows: Iterable[Sequence[Any]]) -> Iterator[list[Sequence[Any]]]:
    """Lists of a few megabytes at most, by the width of the rows before."""
    rest, size = iter(rows), FIRST_ROWS
    while some := list(islice(rest, size)):
        size = next_size(some)
        yield some


def next_size(last: Sequence[Sequence[Any]]) -> int:
    sample = last[:: len(last) // 8 + 1]
    weight = sum(map(_weight, chain.from_iterable(sample))) // len(sample)
    return max(1, min(16 * len(last), _MOST_ROWS, _MOST_BYTES // (weight + 1)))


def _weight(value: object) -> int:
    return len(str(value)) if isinstance(value, (dict, list)) else sys.getsizeof(value) // 2


def _of_frame(frame: Any, key: Names) -> Iterator[Batch] | None:
    """None for what is neither pandas', Polars' nor Arrow's. None of them is imported to tell."""
    library = {kind.__module__.partition(".")[0] for kind in type(frame).__mro__}
    if "pandas" in library and hasattr(frame, "columns"):
        return _of_pandas(frame)
    if hasattr(frame, "iter_slices") and "polars" in library:
        parts = frame.iter_slices(_MOST_ROWS)
        return (Batch(frame.columns, [one.to_list() for one in part]) for part in parts)
    if key and hasattr(frame, "to_frame") and library & {"pandas", "polars"}:
        return of_tuples(key[:1], zip(frame)) if len(key) == 1 else None
    if key and hasattr(frame, "to_pylist") and not hasattr(frame, "schema"):
        return of_tuples(key[:1], ((one.as_py(),) for one in frame))
    return _of_arrow(frame) if hasattr(frame, "__arrow_c_stream__") else None


def _of_pandas(frame: Any) -> Iterator[Batch]:
    # A named index holds data, such as the groups of a groupby().
    levels = [one for one in frame.index.names if one is not None and one not in frame.columns]
    for start in range(0, len(frame), _MOST_ROWS):
        part = frame.iloc[start : start + _MOST_ROWS]
        part = part.reset_index(levels) if levels else part
        yield Batch(part.columns, [_without_gaps(one) for _, one in part.items()])


def _without_gaps(series: Any) -> list[Any]:
    values: list[Any] = series.tolist()
    for place in series.isna().to_numpy().nonzero()[0].tolist():
        values[place] = None
    return values


def _of_arrow(data: Any) -> Iterator[Batch]:
    import pyarrow

    for batch in pyarrow.RecordBatchReader.from_stream(data):
        rows = max(1, min(_ARROW_ROWS, _MOST_BYTES * len(batch) // (batch.nbytes + 1)))
        for start in range(0, len(batch), rows):
            yield _ArrowBatch(batch.slice(start, rows))


def _no_rows(found: object, what: str = "rows") -> UsageError:
    is_empty = isinstance(found, Mapping) and not found
    shown = "an empty mapping" if is_empty else f"a {type(found).__name__}"
    return UsageError(
        f"write() cannot take {shown} as {what}. Give it what read() returns, a SQLAlchemy result, "
        "a list or generator of dicts, a pandas or Polars DataFrame, or Arrow data."
    )
