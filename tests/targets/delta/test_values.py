"""What `write()` makes of values in a Delta table."""

from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sqlalchemy as sa
from deltalake import DeltaTable

from etlmanage import RowsRefused, job_instance
from etlmanage.targets.delta.columns import Columns
from etlmanage.values.rows.feeds import Feed

NOON = datetime(2025, 1, 2, 12)
IN_PARIS = NOON.replace(tzinfo=timezone(timedelta(hours=1)))
UTC = pa.timestamp("us", "UTC")


def write(lake, *feeds, table="loaded"):
    with job_instance("load", target=lake.url, tables=["loaded"]) as job:
        for rows in feeds:
            job.write(table, rows)
    return [{k: v for k, v in row.items() if k != "increment_id"} for row in lake.rows()]


def converted(kind, values):
    columns = Columns("t", pa.schema([("increment_id", pa.int64()), ("v", kind)]), may_add=False)
    return next(columns.fitted(Feed([{"v": v} for v in values]), 1, None))["v"].to_pylist()


def test_a_new_table_takes_its_types_from_the_values(lake):
    same = {"i": 2**62, "f": 1.5, "s": "é", "b": b"\0", "yes": True, "day": NOON.date()}
    same |= {"naive": NOON, "aware": IN_PARIS, "money": Decimal("1.25"), "a name": 1}
    others = {"id": UUID(int=1), "clock": time(1, 2), "doc": {"a": [NOON.date()]}}
    texts = {"id": str(UUID(int=1)), "clock": "01:02:00", "doc": '{"a": ["2025-01-02"]}'}
    assert write(lake, [same | others]) == [same | texts]


def test_all_rows_of_a_commit_decide_a_type_and_later_columns_are_added(lake):
    rows = [{"n": 1, "late": None}] * 100 + [{"n": 1.5, "late": None}]
    assert sum(row["n"] for row in write(lake, rows)) == 101.5
    assert {"n": 2.0, "late": "x"} in write(lake, [{"N": 2, "late": "x"}])


def test_a_declared_table_gives_the_types(lake):
    kinds = {"price": sa.Numeric(8, 2), "share": sa.Float, "gone": sa.DateTime}
    table = sa.Table("loaded", sa.MetaData(), *(sa.Column(*one) for one in kinds.items()))
    write(lake, [{"price": 1, "share": 1, "gone": None}], table=table)
    assert pa.schema(lake.table().schema().to_arrow()).types[1:] == [
        pa.decimal128(8, 2),
        pa.float64(),
        pa.timestamp("us"),
    ]


def test_frames_and_arrow_data_go_in(lake):
    arrow = pa.table(
        {
            "n": pa.array([3], pa.uint8()),
            "at": pa.array([NOON], pa.timestamp("ns")),
            "kind": pa.array(["a"]).dictionary_encode(),
            "parts": [[{"x": 1}]],
            "increment_id": [-1],
        }
    )
    frames = pd.DataFrame({"n": [1, None], "at": [NOON, None]}), pl.DataFrame({"n": [2]})
    rows = {row["n"]: row for row in write(lake, arrow, *frames)}
    assert rows[3] == {"n": 3, "at": NOON, "kind": "a", "parts": [{"x": 1}]}
    assert (set(rows), rows[1]["at"]) == ({1, 2, 3, None}, NOON)
    assert min(row["increment_id"] for row in lake.rows()) > 0


def test_a_generated_column_is_left_to_the_table(lake):
    twice = pa.field("twice", pa.int64(), metadata={"delta.generationExpression": "n * 2"})
    columns = [("n", pa.int64()), twice, ("increment_id", pa.int64())]
    DeltaTable.create(lake.path("loaded"), pa.schema(columns))
    assert write(lake, [{"n": 2}]) == [{"n": 2, "twice": 4}]


def test_a_failed_write_leaves_nothing_and_the_job_can_go_on(lake):
    with job_instance("load", target=lake.url, tables=["loaded"]) as job:
        job.write("loaded", [{"n": 1}])
        with pytest.raises(RowsRefused, match="Column n of loaded"):
            job.write("loaded", [{"n": 2}] * 32 + [{"n": "two"}])
        job.write("loaded", [{"n": 3}])
    assert lake.numbers() == [1, 3]


def test_more_rows_than_stay_in_memory_arrive_whole(lake):
    rows = write(lake, ({"n": n, "text": "x" * 2**16} for n in range(400)))
    assert sorted(row["n"] for row in rows) == list(range(400))


@pytest.mark.parametrize(
    ("kind", "values", "stored"),
    [
        (pa.int32(), [1.0, "2", None, Decimal(3)], [1, 2, None, 3]),
        (pa.bool_(), [0, 1], [False, True]),
        (pa.decimal128(5, 2), [1, Decimal("2.5"), 0.25], [1, Decimal("2.5"), Decimal("0.25")]),
        (pa.timestamp("us"), [NOON.date(), NOON], [datetime(2025, 1, 2), NOON]),
        (UTC, ["2025-01-02 11:00:00", "2025-01-02T12:00:00+01:00", IN_PARIS], [IN_PARIS] * 3),
        (UTC, [datetime(2025, 1, 2, 11), IN_PARIS], [IN_PARIS] * 2),
        (pa.date32(), ["2025-01-02", datetime(2025, 1, 2)], [date(2025, 1, 2)] * 2),
        (pa.list_(pa.int32()), [[1, 2], None], [[1, 2], None]),
        (pa.map_(pa.string(), pa.int64()), [{"a": 1}], [[("a", 1)]]),
    ],
    ids=str,
)
def test_values_are_converted_to_a_column_s_type(kind, values, stored):
    assert converted(kind, values) == stored


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (pa.int64(), 1.5),
        (pa.int32(), 2**40),
        (pa.int64(), 2**70),
        (pa.int64(), NOON),
        (pa.bool_(), 2),
        (pa.date32(), NOON),
        (UTC, 5),
        (pa.decimal128(3, 2), Decimal(100)),
        (pa.decimal128(3, 2), 100.0),
        (pa.list_(pa.int64()), [1.5]),
        (pa.struct([("a", pa.int64())]), {"a": 1, "b": 2}),
        (pa.string(), object),
    ],
    ids=str,
)
def test_a_value_that_would_be_changed_is_refused(kind, value):
    with pytest.raises(RowsRefused, match=r"t cannot take column v .* of row 1"):
        converted(kind, [value])
