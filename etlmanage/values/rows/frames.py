"""The values of pandas, Polars and Arrow data. A library is imported only for its own data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import tzinfo
from functools import partial
from typing import Any

from etlmanage.values.exact import as_mapping, plain, shortest_single
from etlmanage.values.temporal import ticks

_MOST_ROWS, _MOST_ARROW_ROWS, _MOST_BYTES = 5000, 2**16, 2**21

Load = Callable[[Any], Any]
Rows = Iterator[tuple[Any, ...]]


def rows_of(frame: Any) -> tuple[list[Any], Rows] | None:
    """The names and rows of a DataFrame. None for anything else."""
    if "pandas" in _libraries(frame) and hasattr(frame, "columns"):
        # A named index holds data, such as the groups of a groupby().
        levels = [name for name in frame.index.names if name not in (None, *frame.columns)]
        return [*levels, *frame.columns], _pandas_rows(frame, levels)
    if "polars" in _libraries(frame) and hasattr(frame, "iter_slices"):
        return frame.columns, _polars_rows(frame)
    return None


def as_frame(column: Any) -> Any:
    """A Series or an Arrow array, as the one column of its library's table. Otherwise None."""
    if hasattr(column, "to_frame") and _libraries(column) & {"pandas", "polars"}:
        frame = column.to_frame()
        return frame.reset_index(drop=True) if hasattr(frame, "reset_index") else frame
    if "pyarrow" in _libraries(column) and hasattr(column, "type") and hasattr(column, "slice"):
        import pyarrow

        return pyarrow.table({"key": column})
    return None


def record_batches(data: Any) -> Iterator[Any]:
    """Those of anything that gives an Arrow stream, of a few megabytes or one row each."""
    import pyarrow

    from etlmanage.values.arrow import weight

    for batch in pyarrow.RecordBatchReader.from_stream(data):
        yield from _parts(batch, _MOST_ARROW_ROWS, lambda part: sum(map(weight, part.columns)))


def _libraries(data: Any) -> set[str]:
    return {kind.__module__.partition(".")[0] for kind in type(data).__mro__}


def _parts(table: Any, rows: int, size_of: Callable[[Any], int]) -> Iterator[Any]:
    """Slices of that many rows at most, halved until they are small."""
    for start in range(0, len(table), rows):
        part = getattr(table, "iloc", table)[start : start + rows]
        if len(part) > 1 and size_of(part) > _MOST_BYTES:
            yield from _parts(part, (len(part) + 1) // 2, size_of)
        else:
            yield part


def _pandas_rows(frame: Any, levels: list[Any]) -> Rows:
    for part in _parts(frame, _MOST_ROWS, _pandas_size):
        part = part.reset_index(levels) if levels else part
        yield from zip(*(_pandas_values(series) for _, series in part.items()), strict=True)


def _pandas_size(frame: Any) -> int:
    """Of what would be copied. Python's objects and the categories are shared."""
    size = 0
    for _, series in frame.items():
        if (array := _in_arrow(series)) is not None:
            from etlmanage.values.arrow import weight

            size += sum(map(weight, array.chunks))
        else:
            size += 8 * len(series)
    return size


def _in_arrow(series: Any) -> Any:
    """Its ChunkedArray, if it is stored as one."""
    is_arrow = str(getattr(series.dtype, "storage", "")).startswith("pyarrow")
    return series.array.__arrow_array__() if is_arrow else None


def _pandas_values(series: Any) -> list[Any]:
    if (array := _in_arrow(series)) is not None:
        from etlmanage.values.arrow import values_of

        return [value for chunk in array.chunks for value in values_of(chunk)]
    if series.dtype.name == "category":
        used = series.cat.remove_unused_categories().cat
        categories = [*_pandas_values(used.categories.to_series()), None]  # whose code is -1
        return [categories[code] for code in used.codes.tolist()]
    load = _pandas_load(series)
    values: list[Any] = series.array.asi8.tolist() if series.dtype.kind in "mM" else series.tolist()
    for place in series.isna().to_numpy().nonzero()[0].tolist():
        values[place] = None
    return _each(load, values)


def _pandas_load(series: Any) -> Load | None:
    kind, unit = series.dtype.kind, getattr(series.array, "unit", "ns")
    if kind == "M":
        return partial(ticks.as_datetime, unit=unit, zone=series.array.tz)
    if kind == "m":
        return partial(ticks.as_duration, unit=unit)
    if kind == "O":
        return _without_arrays
    is_single = kind == "f" and getattr(series.dtype, "subtype", series.dtype).itemsize < 8
    return shortest_single if is_single else None


def _without_arrays(value: Any) -> Any:
    """pandas holds a list from Arrow or Parquet as an array of NumPy's."""
    return plain(value) if type(value).__name__ == "ndarray" else value


def _polars_rows(frame: Any) -> Rows:
    ways = list(map(_polars_way, frame.dtypes))
    for part in _parts(frame, _MOST_ROWS, lambda part: part.estimated_size()):
        pairs = zip(part.get_columns(), ways, strict=True)
        columns = (
            _each(load, (series.cast(kind) if load else series).to_list())
            for series, (kind, load) in pairs
        )
        yield from zip(*columns, strict=True)


def _polars_way(kind: Any) -> tuple[Any, Load | None]:
    """A type that `to_list()` gives exactly, and what turns its values into those of `kind`."""
    import polars as pl

    if kind == pl.Datetime:
        zone = _polars_zone(kind.time_zone)
        return pl.Int64, partial(ticks.as_datetime, unit=kind.time_unit, zone=zone)
    if kind == pl.Duration:
        return pl.Int64, partial(ticks.as_duration, unit=kind.time_unit)
    if kind == pl.Time:
        return pl.Int64, partial(ticks.as_time, unit="ns")
    if kind == pl.Date:
        return pl.Int32, ticks.as_date
    if kind.is_float() and kind != pl.Float64:
        return pl.Float32, shortest_single
    if kind == pl.Struct:
        ways = {field.name: _polars_way(field.dtype) for field in kind.fields}
        loads = {name: load for name, (_, load) in ways.items() if load}
        exact = pl.Struct({name: part for name, (part, _) in ways.items()})
        return exact, partial(_fields, loads) if loads else None
    if kind in (pl.List, pl.Array):
        part, load = _polars_way(kind.inner)
        return pl.List(part), load and partial(_each, load)
    if kind.is_nested():  # a map
        (key, load_key), (item, load_item) = _polars_way(kind.key), _polars_way(kind.value)
        load = partial(_entries, load_key, load_item) if load_key or load_item else None
        return type(kind)(key, item), load
    return kind, None


def _polars_zone(name: str | None) -> tzinfo | None:
    import polars as pl

    if name is None:
        return None
    zone: tzinfo = pl.Series([0]).cast(pl.Datetime("us", name)).item().tzinfo
    return zone


def _fields(loads: dict[str, Load], struct: dict[str, Any]) -> dict[str, Any]:
    given = (name for name in loads if struct[name] is not None)
    return struct | {name: loads[name](struct[name]) for name in given}


def _entries(load_key: Load | None, load_item: Load | None, entries: dict[Any, Any]) -> Any:
    keys, items = _each(load_key, list(entries)), _each(load_item, list(entries.values()))
    return as_mapping(list(zip(keys, items, strict=True)))


def _each(load: Load | None, values: list[Any]) -> list[Any]:
    return [None if value is None else load(value) for value in values] if load else values
