"""Values that Delta or Firebird might change, and a backup that lies beside its table."""

import shutil
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pytest
import sqlalchemy as sa
from deltalake import DeltaTable

from etlmanage import ControlDb, RowsRefused, job_instance
from tests.support import engine, sql
from tests.targets.delta.test_delta import load


def back_up(lake):
    shutil.copytree(lake.path("loaded"), lake.path("loaded_backup"))


def write(lake, *batches):
    with job_instance("load", target=lake.url, tables=["loaded"]) as job:
        for rows in batches:
            job.write("loaded", rows)


def make(lake, kind, **options):
    schema = pa.schema([("n", kind), ("increment_id", pa.int64())])
    DeltaTable.create(lake.path("loaded"), schema, **options)


def test_a_copy_of_the_table_does_not_make_reconcile_undo_a_replay(lake):
    load(lake)
    back_up(lake)
    ControlDb().replay("load", start=0, end=2)
    load(lake, shift=10)
    ControlDb().reconcile("load", lake.url)
    load(lake, shift=20)
    assert lake.numbers() == [2, 3, 4, 5, 10, 11]


def test_a_copy_of_the_table_does_not_stop_a_consumer(lake):
    load(lake)
    back_up(lake)
    ControlDb().replay("load", start=0, end=2)
    load(lake, shift=10)
    with job_instance("copy", target=lake.url, tables=["copy"]) as job:
        for taken in job.upstream("load"):
            with taken:
                taken.write("copy", lake.rows(where=f"increment_id = {taken.key}"))
    assert lake.numbers("copy") == [2, 3, 4, 5, 10, 11]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (pa.map_(pa.string(), pa.int64()), {"a": 1.5}),
        (pa.decimal128(5, 0), 0.129),
        (pa.float32(), 1e300),
        (pa.float64(), Decimal("12345678901234567.89")),
        (pa.list_(pa.date32()), [datetime(2025, 1, 2, 3)]),
    ],
    ids=["map", "rounded_to_whole", "infinite", "decimal_in_double", "list_of_dates"],
)
def test_a_value_that_would_change_is_refused(lake, kind, value):
    make(lake, kind)
    with pytest.raises(RowsRefused):
        write(lake, [{"n": value}])


@pytest.mark.parametrize(
    ("kind", "value", "stored"),
    [
        (pa.decimal128(38, 18), 19.99, Decimal("19.99")),
        (pa.float64(), Decimal("19.99"), 19.99),
        (pa.decimal128(5, 2), 0.129, Decimal("0.13")),
    ],
)
def test_floats_and_decimals_keep_the_digits_that_the_column_declares(lake, kind, value, stored):
    make(lake, kind)
    write(lake, [{"n": value}])
    assert lake.numbers() == [stored]


def test_a_float_in_another_write_does_not_change_a_decimal_of_a_new_table(lake):
    exact = Decimal("12345678901234567.89")
    with pytest.raises(RowsRefused):
        write(lake, [{"n": exact}], [{"n": 0.5}])


@pytest.mark.parametrize(
    ("first", "later"), [([], [1]), ({"x": 1, "y": None}, {"x": 1, "y": 2})], ids=["list", "struct"]
)
def test_a_nested_part_without_a_value_yet_does_not_block_the_table(lake, first, later):
    with pytest.raises(RowsRefused, match="no value yet"):
        write(lake, pa.table({"n": [first]}))
    write(lake, pa.table({"n": [later]}))
    assert later in [row["n"] for row in lake.rows()]


def test_an_empty_text_in_a_partition_column_is_refused(lake):
    make(lake, pa.string(), partition_by=["n"])
    with pytest.raises(RowsRefused):
        write(lake, [{"n": ""}], [{"n": "a"}])


@pytest.mark.servers("firebird")
def test_times_that_sqlalchemy_has_stored_in_sqlite_reach_firebird(target, tmp_path):
    shop, noon = f"sqlite:///{tmp_path}/shop.db", datetime(2025, 1, 2, 12)
    columns = sa.Column("id", sa.Integer, primary_key=True), sa.Column("stamp", sa.DateTime)
    orders = sa.Table("orders", sa.MetaData(), *columns)
    with engine(shop).begin() as db:
        orders.create(db)
        db.execute(orders.insert(), {"id": 1, "stamp": noon})
    sql(target, "CREATE TABLE orders (id INT, stamp TIMESTAMP, increment_id BIGINT)")
    with job_instance("load", target=target, tables=["orders"]) as job:
        for window in job.offset_windows("ids", db=shop, column="orders.id", start=0):
            with window:
                window.write("orders", window.read())
    assert [tuple(row) for row in sql(target, "SELECT id, stamp FROM orders")] == [(1, noon)]
