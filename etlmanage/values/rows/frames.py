"""The values of pandas, Polars and Arrow data. A library is imported only for its own data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import tzinfo
from functools import partial
from typing import Any

from etlmanage.model.frozen import frozen
from etlmanage.values.exact import as_mapping, as_python_value, shortest_single
from etlmanage.values.temporal import ticks

_MOST_ROWS = 5000
_MOST_ARROW_ROWS = 2**16
_MOST_BYTES = 2**21

Load = Callable[[Any], Any]
"""Turns a value other than None, as its library gives it, into the exact one."""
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
    """Read anything that gives an Arrow stream, in batches of a few megabytes or of one row."""
    import pyarrow

    from etlmanage.values.arrow import size_of

    for batch in pyarrow.RecordBatchReader.from_stream(data):
        yield from _slices(batch, _MOST_ARROW_ROWS, lambda part: sum(map(size_of, part.columns)))


def _libraries(data: Any) -> set[str]:
    """The packages that its class and the bases of that come from."""
    return {kind.__module__.partition(".")[0] for kind in type(data).__mro__}


def _slices(table: Any, most_rows: int, measure: Callable[[Any], int]) -> Iterator[Any]:
    """Cut a table into slices of that many rows at most, and halve those of too many bytes."""
    for start in range(0, len(table), most_rows):
        part = getattr(table, "iloc", table)[start : start + most_rows]
        if len(part) > 1 and measure(part) > _MOST_BYTES:
            yield from _slices(part, (len(part) + 1) // 2, measure)
        else:
            yield part


def _pandas_rows(frame: Any, levels: list[Any]) -> Rows:
    for part in _slices(frame, _MOST_ROWS, _pandas_size):
        part = part.reset_index(levels) if levels else part
        yield from zip(*(_pandas_values(series) for _, series in part.items()), strict=True)


def _pandas_size(frame: Any) -> int:
    """Estimate the bytes that would be copied. Python's objects and the categories are shared."""
    size = 0
    for _, series in frame.items():
        array = _arrow_storage(series)
        if array is not None:
            from etlmanage.values.arrow import size_of

            size += sum(map(size_of, array.chunks))
        else:
            size += 8 * len(series)
    return size


def _arrow_storage(series: Any) -> Any:
    """The ChunkedArray in which a Series is stored. None if it is stored otherwise."""
    is_arrow = str(getattr(series.dtype, "storage", "")).startswith("pyarrow")
    return series.array.__arrow_array__() if is_arrow else None


def _pandas_values(series: Any) -> list[Any]:
    array = _arrow_storage(series)
    if array is not None:
        from etlmanage.values.arrow import values_of

        return [value for chunk in array.chunks for value in values_of(chunk)]
    if series.dtype.name == "category":
        used = series.cat.remove_unused_categories().cat
        categories = [*_pandas_values(used.categories.to_series()), None]  # NULL's code is -1
        return [categories[code] for code in used.codes.tolist()]
    load = _pandas_load(series)
    is_temporal = series.dtype.kind in "mM"  # such values are fetched as ticks
    values: list[Any] = series.array.asi8.tolist() if is_temporal else series.tolist()
    for place in series.isna().to_numpy().nonzero()[0].tolist():
        values[place] = None
    return _load_each(load, values)


def _pandas_load(series: Any) -> Load | None:
    kind = series.dtype.kind
    unit = getattr(series.array, "unit", "ns")
    if kind == "M":
        return partial(ticks.as_datetime, unit=unit, zone=series.array.tz)
    if kind == "m":
        return partial(ticks.as_duration, unit=unit)
    if kind == "O":
        return _without_arrays
    is_single = kind == "f" and getattr(series.dtype, "subtype", series.dtype).itemsize < 8
    return shortest_single if is_single else None


def _without_arrays(value: Any) -> Any:
    """Turn an array of NumPy's into a list. pandas holds a list from Arrow or Parquet as one."""
    return as_python_value(value) if type(value).__name__ == "ndarray" else value


@frozen
class _PolarsFetch:
    """How to get the exact values of one of Polars' types."""

    cast_to: Any
    """A type that `to_list()` gives exactly."""
    load: Load | None = None
    """Turns those values into the wanted ones. None if no cast is needed."""

    def values(self, series: Any) -> list[Any]:
        if self.load:
            series = series.cast(self.cast_to)
        return _load_each(self.load, series.to_list())


def _polars_rows(frame: Any) -> Rows:
    fetches = list(map(_polars_fetch, frame.dtypes))
    for part in _slices(frame, _MOST_ROWS, lambda part: part.estimated_size()):
        pairs = zip(fetches, part.get_columns(), strict=True)
        columns = [fetch.values(series) for fetch, series in pairs]
        yield from zip(*columns, strict=True)


def _polars_fetch(kind: Any) -> _PolarsFetch:
    import polars as pl

    if kind == pl.Datetime:
        load = partial(ticks.as_datetime, unit=kind.time_unit, zone=_polars_zone(kind.time_zone))
        return _PolarsFetch(cast_to=pl.Int64, load=load)
    if kind == pl.Duration:
        return _PolarsFetch(cast_to=pl.Int64, load=partial(ticks.as_duration, unit=kind.time_unit))
    if kind == pl.Time:
        return _PolarsFetch(cast_to=pl.Int64, load=partial(ticks.as_time, unit="ns"))
    if kind == pl.Date:
        return _PolarsFetch(cast_to=pl.Int32, load=ticks.as_date)
    if kind.is_float() and kind != pl.Float64:
        return _PolarsFetch(cast_to=pl.Float32, load=shortest_single)
    if kind.is_nested():
        return _nested_polars_fetch(kind)
    return _PolarsFetch(cast_to=kind)


def _nested_polars_fetch(kind: Any) -> _PolarsFetch:
    """A struct, list or map needs loading only if one of its parts does."""
    import polars as pl

    load: Load | None = None
    if kind == pl.Struct:
        fields = {field.name: _polars_fetch(field.dtype) for field in kind.fields}
        cast_to: Any = pl.Struct({name: fetch.cast_to for name, fetch in fields.items()})
        loads = {name: fetch.load for name, fetch in fields.items() if fetch.load}
        if loads:
            load = partial(_load_struct, loads)
    elif kind in (pl.List, pl.Array):
        element = _polars_fetch(kind.inner)
        cast_to = pl.List(element.cast_to)
        if element.load:
            load = partial(_load_each, element.load)
    else:  # a map
        key = _polars_fetch(kind.key)
        item = _polars_fetch(kind.value)
        cast_to = type(kind)(key.cast_to, item.cast_to)
        if key.load or item.load:
            load = partial(_load_map, key.load, item.load)
    return _PolarsFetch(cast_to=cast_to, load=load)


def _polars_zone(name: str | None) -> tzinfo | None:
    import polars as pl

    if name is None:
        return None
    zone: tzinfo = pl.Series([0]).cast(pl.Datetime("us", name)).item().tzinfo
    return zone


def _load_struct(loads: dict[str, Load], struct: dict[str, Any]) -> dict[str, Any]:
    loaded = {name: load(struct[name]) for name, load in loads.items() if struct[name] is not None}
    return struct | loaded


def _load_map(load_key: Load | None, load_item: Load | None, entries: dict[Any, Any]) -> Any:
    keys = _load_each(load_key, list(entries))
    items = _load_each(load_item, list(entries.values()))
    return as_mapping(list(zip(keys, items, strict=True)))


def _load_each(load: Load | None, values: list[Any]) -> list[Any]:
    if load is None:
        return values
    return [None if value is None else load(value) for value in values]
