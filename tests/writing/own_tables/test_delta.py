"""A plain copy's Delta table has the source's types."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from deltalake import DeltaTable

from etlmanage import ControlDb, RowsRefused
from tests.support.history import ok

pytestmark = pytest.mark.servers("postgresql")


def types(lake):
    return {field.name: str(field.type) for field in pa.schema(lake.table("t").schema().to_arrow())}


@pytest.mark.parametrize("is_empty", [False, True])
def test_the_first_window_gives_it_the_sources_types(shop, lake, is_empty):
    shop.change("ALTER TABLE s ADD small SMALLINT", "ALTER TABLE s ADD big BIGINT")
    shop.load(shop.copy_nothing if is_empty else None, target=lake.url)
    assert types(lake) == {
        "increment_id": "int64",
        "id": "int32",
        "n": "int32",
        "price": "decimal128(8, 2)",
        "small": "int16",
        "big": "int64",
    }


def test_it_is_widened_and_its_receipts_still_hold(shop, lake):
    shop.load(target=lake.url)
    lake.table("t").delete("n = 1")  # after another overwrite, this would set a receipt back
    shop.widen()
    shop.add(21, id=2**40, price=0.1234, note="'new'")
    shop.load(target=lake.url)
    assert (types(lake)["id"], types(lake)["price"]) == ("int64", "decimal128(12, 4)")
    assert sorted(float(row["price"]) for row in lake.rows("t")) == [0.1234, 1.25]
    shop.change("ALTER TABLE s ADD more INT")
    ok("replay", "copy", "--all")
    shop.load(target=lake.url)
    assert (lake.numbers("t"), "more" in types(lake), ControlDb().check()) == (
        [1, 11, 21],
        True,
        [],
    )


def test_work_items_widen_it_at_once(shop, lake):
    def load(item):
        shop.load(target=lake.url, work_item=str(item), plan={"where": f"n % 10 = {item}"})

    load(1)
    shop.widen()
    shop.add(22, 23, 24, price=0.1234)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(load, [2, 3, 4]))
    assert lake.numbers("t") == [1, 11, 22, 23, 24]


def test_a_users_table_is_not_widened(shop, lake):
    columns = {"id": pa.int16(), "n": pa.int16(), "price": pa.decimal128(8, 2)}
    DeltaTable.create(lake.path("t"), pa.schema({**columns, "increment_id": pa.int64()}))
    shop.add(21, id=2**20)
    with pytest.raises(RowsRefused, match="id"):
        shop.load(target=lake.url)
    assert (lake.numbers("t"), types(lake)["id"]) == ([1, 11], "int16")


def test_rows_that_the_script_may_have_changed_get_long_integers(shop, lake):
    shop.load(lambda window: window.write("t", list(window.read())), target=lake.url)
    assert types(lake)["id"] == "int64"
