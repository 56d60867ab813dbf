"""A table that a plain copy has made gains and widens columns. No other table does."""

from importlib import import_module

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, Locked, RowsRefused
from etlmanage.db import Role, open_database
from etlmanage.targets.sql.own.copies import CopyTable
from etlmanage.targets.sql.own.tables import Shape
from etlmanage.targets.table_names import TableName
from etlmanage.values.types import DOUBLE, SINGLE, ColumnType, Family
from tests.support import sql
from tests.support.column_copies import execute
from tests.support.history import ok
from tests.support.loads import Boom

once = pytest.mark.servers("sqlite")
KEYED = {"keys": {"t": "id"}}


@pytest.mark.parametrize("atomic", [False, True])
def test_columns_are_added_and_widened_and_keep_their_values(shop, atomic):
    shop.load(**KEYED)
    holders = shop.rows("increment_id")
    shop.widen()
    shop.add(21, id=2**40, price=0.1234, note="'new'")
    shop.load(atomic=atomic, **KEYED)
    assert (shop.rows("id"), shop.prices()) == ([1, 11, 2**40], [1.25, 1.25, 0.1234])
    assert (shop.rows("note"), shop.rows("increment_id")[:2]) == ([None, None, "new"], holders)
    assert (shop.key(), shop.is_indexed()) == (["id"], True)
    shop.change("ALTER TABLE s ADD more INT")  # the table is still etlmanage's
    shop.add(31, more=7)
    shop.load(**KEYED)
    assert shop.rows("more")[-1] == 7


@pytest.mark.servers("postgresql")
@pytest.mark.parametrize("index", ["", "CREATE INDEX mine ON t (price)"])
@pytest.mark.parametrize("key", ["INT", "BIGINT"])
def test_duckdb_widens_a_key_and_an_indexed_column(shop, tmp_path, index, key):
    shop.target = f"duckdb:///{tmp_path}/warehouse.duckdb"
    shop.change(f"ALTER TABLE s ALTER id TYPE {key}")
    shop.load()
    if index:
        sql(shop.target, index)
    shop.widen()
    shop.add(21, id=2**40, price=0.1234)
    shop.load()
    assert (shop.rows("id"), shop.prices()) == ([1, 11, 2**40], [1.25, 1.25, 0.1234])
    assert len(sql(shop.target, "SELECT 1 FROM duckdb_indexes()")) == bool(index)


@pytest.mark.parametrize("how", [{}, KEYED], ids=["appended", "keyed"])
def test_a_replay_widens_the_table_that_it_has_begun_to_clear(shop, how):
    shop.load(**how)
    shop.widen()
    shop.change("UPDATE s SET price = 0.1234, note = 'new'")
    ok("replay", "copy", "--all")
    shop.load(**how)
    assert (shop.prices(), shop.rows("note")) == ([0.1234] * 2, ["new"] * 2)
    assert ControlDb().check() == []


@pytest.mark.servers("sqlite", "mariadb")
def test_a_mending_widens_the_table(shop):
    shop.load()
    shop.widen()
    shop.add(2, price=0.1234)
    shop.load()
    assert shop.prices() == [1.25, 0.1234, 1.25]


@once
def test_a_replay_whose_ddl_has_failed_commits_nothing(shop, monkeypatch):
    def go_on(window):
        with pytest.raises(Boom):
            window.write("t", window.read())

    def fail(name):
        if name == "before target ddl":
            raise Boom

    shop.load()
    shop.widen()
    ok("replay", "copy", "--all", "--allow-shrink")
    monkeypatch.setattr("etlmanage.system.faults.hooks", [fail])
    with pytest.raises(ValueError, match=r"A write\(\) failed"):
        shop.load(go_on)
    assert shop.rows() == [1, 11]


@pytest.mark.each_server
def test_a_script_that_has_used_the_table_does_not_wait_for_itself(shop, _run, monkeypatch):
    def look_first(window):
        window.connection.exec_driver_sql("DELETE FROM t WHERE n = 1")
        window.write("t", window.read())

    shop.load()
    shop.widen()
    shop.add(21, price=0.1234)
    if _run == "mariadb":
        monkeypatch.setattr(import_module("etlmanage.servers.mariadb.server"), "LOCK_WAIT", 1)
        with pytest.raises(Locked, match="perhaps this job's own") as refusal:
            shop.load(look_first)
        execute(shop.target, *str(refusal.value).partition("ended, run: ")[2].split("; "))
    shop.load(look_first)
    assert shop.prices() == [1.25, 0.1234]


def test_a_table_that_a_user_has_put_in_its_place_is_not_altered(shop):
    shop.load()
    execute(
        shop.target,
        "CREATE TABLE mine AS SELECT id, n, price, increment_id + 0 AS increment_id FROM t",
        "DROP TABLE t",
        "ALTER TABLE mine RENAME TO t",
    )
    before = shop.fields()
    shop.widen()
    shop.add(21, note="'new'")
    with pytest.raises(RowsRefused, match=r"(?i)ADD COLUMN note (text|longtext|varchar)$") as error:
        shop.load()
    assert shop.fields() == before
    sql(shop.target, str(error.value).partition("values need: ")[2])
    shop.load()
    assert (shop.rows("note")[-1], shop.fields()["price"]) == ("new", before["price"])


@once
def test_rows_that_the_script_passes_on_name_their_type_and_its_own_do_not(shop):
    sql(shop.target, "CREATE TABLE t (id INT, n INT, increment_id BIGINT)")
    with pytest.raises(RowsRefused, match=r"ADD COLUMN price NUMERIC\(8, 2\)$"):
        shop.load(lambda window: window.write("t", list(window.read())))
    with pytest.raises(RowsRefused, match=r"ADD COLUMN price <type>$"):
        shop.load(lambda window: window.write("t", [{"price": 1}]))


@pytest.mark.each_server
@pytest.mark.servers("sqlite", "postgresql")
def test_a_column_stays_where_widening_would_harm_what_is_the_users(shop, _run, caplog):
    shop.load()
    if _run == "sqlite":
        sql(shop.target, "ALTER TABLE t ADD mine INT DEFAULT 5")
    else:
        sql(shop.target, "CREATE VIEW mine AS SELECT price FROM t")
    shop.widen()
    shop.add(21, note="'new'")
    shop.load()
    assert "t.price is narrower than its source's column" in caplog.text
    assert shop.rows("note")[-1] == "new"
    shop.add(31, price=0.1234)
    if _run == "sqlite":  # which holds more than a column declares
        shop.load()
        assert (shop.prices()[-1], shop.rows("mine")[-1]) == (0.1234, 5)
    else:
        with pytest.raises(RowsRefused, match="would be rounded"):
            shop.load()


@once
def test_a_float_is_not_rounded_to_places_that_nobody_has_declared(shop, tmp_path):
    shop.target = f"duckdb:///{tmp_path}/warehouse.duckdb"
    shop.change("ALTER TABLE s ADD any NUMERIC DEFAULT 1e-30")
    with pytest.raises(RowsRefused, match="which nobody has asked for"):
        shop.load()


def decimal(precision, scale):
    return ColumnType(family=Family.DECIMAL, precision=precision, scale=scale)


def kind(family, sql="", **limits):
    return ColumnType(family=family, sql=sql, **limits)


WIDER = {
    "postgresql": [
        ("numeric(8,2)", decimal(6, 4), "numeric(10,4)"),
        ("numeric(8,2)", decimal(4, 1), None),
        ("integer", decimal(None, None), "numeric"),
        ("real[]", kind(Family.ARRAY, element=kind(Family.FLOAT)), "double precision[]"),
        ("integer", kind(Family.TEXT), None),
        ("timestamp", kind(Family.INSTANT), None),
    ],
    "mariadb": [
        ("decimal(65,0)", decimal(10, 2), None),
        ("datetime", kind(Family.TIMESTAMP, scale=3), "datetime(3)"),
        ("datetime(6)", kind(Family.TIMESTAMP, scale=3), None),
        ("varchar(5) PRIMARY KEY", kind(Family.TEXT, length=9), "varchar(9)"),
        ("varchar(5) PRIMARY KEY", kind(Family.TEXT), None),
    ],
    "duckdb": [
        ("DECIMAL(38,20)", decimal(30, 2), None),
        ("TIMESTAMP_NS", kind(Family.TIMESTAMP, "TIMESTAMP", scale=6), None),
        ("DOUBLE", kind(Family.FLOAT, "FLOAT", precision=SINGLE), None),
        ("FLOAT", kind(Family.FLOAT, "DOUBLE", precision=DOUBLE), "DOUBLE"),
    ],
}


@pytest.mark.each_server
@pytest.mark.servers(*WIDER)
def test_a_column_is_only_given_a_type_that_holds_its_values(target_url, _run):
    database = open_database(target_url, Role.TARGET)
    for number, (old, new, expected) in enumerate(WIDER[_run]):
        sql(target_url, f"CREATE TABLE t{number} (v {old})")
        with database.connection() as connection:
            table = CopyTable(connection, TableName(None, f"t{number}"), database.server.name)
            wider = table.too_narrow(Shape(columns={"v": new}, key=()))
        assert wider.get("v") == expected, old


@pytest.mark.servers("postgresql")
def test_source_and_table_are_compared_once_in_a_run(shop):
    def note(_connection, _cursor, statement, *_):
        statements.append(statement)

    shop.load()
    shop.add(21, 31, 41)
    statements = []
    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        shop.load()
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)
    comparing = [text for text in statements if "pg_description" in text or "etl_table" in text]
    assert (len(comparing), len(shop.rows())) == (2, 5)  # the other is the first `emptied`'s
