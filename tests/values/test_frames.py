"""What `write()` takes from pandas, Polars and Arrow data. It is the same for every target."""

from datetime import date, datetime, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from etlmanage.values.conversion import convert
from etlmanage.values.rows.feeds import Feed
from etlmanage.values.rules import ColumnRules
from etlmanage.values.types import ColumnType, Family

NANOS = 1_761_442_200_123_456_789  # in the second of Berlin's two hours
IN_BERLIN = "2025-10-26 02:30:00.123456789+01"
LIBRARIES = {
    "arrow": lambda table: table,
    "polars": pl.from_arrow,
    "pandas": lambda table: table.to_pandas(),
    "pandas_on_arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
}
libraries = pytest.mark.parametrize("make", LIBRARIES.values(), ids=list(LIBRARIES))


def texts(data, key=()):
    """Of its first column, as a column of text would get them."""
    rules = ColumnRules(is_copy=True, is_key=False, is_from_text=False, zone=lambda: None)
    values = (value for batch in Feed(data, key).batches() for value in batch.columns[0])
    return [convert(value, ColumnType(family=Family.TEXT), rules) for value in values]


@libraries
def test_values_keep_their_meaning_and_missing_ones_are_null(make):
    cases = [
        (NANOS, pa.timestamp("ns", "Europe/Berlin"), IN_BERLIN),
        (-1, pa.timestamp("ns"), "1969-12-31 23:59:59.999999999"),
        (10**15, pa.timestamp("ms"), "33658-09-27 01:46:40"),
        (-1, pa.duration("ns"), "-00:00:00.000000001"),
        (timedelta(days=1, seconds=1), pa.duration("us"), "1 day 00:00:01"),
        (date(2025, 1, 2), pa.date32(), "2025-01-02"),
        (0.1, pa.float32(), "0.1"),
        (Decimal("1." + "1" * 30), pa.decimal128(38, 30), "1." + "1" * 30),
        ([0.1], pa.list_(pa.float32()), "[0.1]"),
        ("a", pa.dictionary(pa.int8(), pa.string()), "a"),
    ]
    found = [texts(make(pa.table({"v": pa.array([v, None], kind)}))) for v, kind, _ in cases]
    assert found == [[text, None] for *_, text in cases]


@pytest.mark.parametrize("library", ["arrow", "polars", "pandas_on_arrow"])
def test_nested_values_keep_their_meaning_in_a_slice(library):
    instant = pa.timestamp("ns", "Europe/Berlin")
    cases = [
        ({"t": [NANOS]}, pa.struct([("t", pa.list_(instant))]), f'{{"t": ["{IN_BERLIN}"]}}'),
        ([("a", 0.1)], pa.map_(pa.string(), pa.float32()), '{"a": 0.1}'),
        ([1, None], pa.list_(pa.time64("ns"), 2), '["00:00:00.000000001", null]'),
    ]
    for value, kind, text in cases:
        table = pa.table({"v": pa.array([value, None, value, value], kind)}).slice(1, 2)
        assert texts(LIBRARIES[library](table)) == [None, text]


def test_an_interval_keeps_its_months_and_nanoseconds():
    spans = pa.array([(13, -1, 1000), (1, 0, 1)], pa.month_day_nano_interval())
    assert texts(pa.table({"v": spans})) == [
        "1 year 1 mon -1 days +00:00:00.000001",
        "1 months 0 days 00:00:00.000000001",
    ]


def test_each_way_of_pandas_to_say_missing_is_null():
    mixed = pd.Series([None, np.nan, pd.NA, pd.NaT], dtype=object)
    assert texts(pd.DataFrame({"v": mixed})) == [None] * 4
    for kind in ("Float32", "float32", "Sparse[float32]"):
        assert texts(pd.DataFrame({"v": pd.Series([0.1, None], dtype=kind)})) == ["0.1", None]
    assert texts(pd.DataFrame({"v": pd.Series([2**62 + 1, None], dtype="Int64")})) == [
        str(2**62 + 1),
        None,
    ]


def test_keys_in_a_series_or_an_array_keep_their_nanoseconds():
    array = pa.array([NANOS], pa.timestamp("ns", "Europe/Berlin"))
    for keys in (array, pa.chunked_array([array]), array.to_pandas(), pl.from_arrow(array)):
        assert texts(keys, ("at",)) == [IN_BERLIN]


def test_a_named_index_is_a_column():
    frame = pd.DataFrame({"n": [1]}, pd.DatetimeIndex([datetime(2025, 1, 2)], name="at"))
    (batch,) = Feed(frame).batches()
    assert (batch.names, batch.columns) == (("at", "n"), [(datetime(2025, 1, 2),), (1,)])


@libraries
@pytest.mark.parametrize("form", ["plain", "view", "dictionary", "list"])
def test_a_batch_is_bounded_in_bytes_where_large_rows_follow_small_ones(make, form):
    array = pa.array(["a"] * 3000 + ["x" * 2**19] * 24)
    array = {
        "plain": array,
        "view": array.cast(pa.string_view()),
        "dictionary": array.dictionary_encode(),
        "list": pa.ListArray.from_arrays(range(len(array) + 1), array),
    }[form]
    batches = list(Feed(make(pa.table({"v": array}))).batches())
    sizes = [sum(len("".join(value)) for value in batch.columns[0]) for batch in batches]
    assert (sum(map(len, batches)), max(sizes) < 2**22, len(batches) < 30) == (3024, True, True)
