"""A plain copy creates its table, unless that could hide a mistake or a loss."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
import sqlalchemy as sa

from etlmanage import (
    ControlDb,
    DatabaseError,
    LedgerMismatch,
    RowsRefused,
    UsageError,
    job_instance,
)
from etlmanage.system import faults
from tests.support import engine, sql
from tests.support.column_copies import execute, with_settings
from tests.support.history import ok
from tests.support.loads import Boom

once = pytest.mark.servers("sqlite")


def plain(window):
    window.write("t", window.read())


def run_advice(url, error, after):
    execute(url, *str(error).partition(after)[2].split("; "))


@pytest.mark.parametrize("atomic", [False, True])
def test_the_table_has_the_sources_columns_and_key_and_an_index(shop, atomic):
    shop.load(atomic=atomic)
    assert list(shop.fields()) == ["id", "n", "price", "increment_id"]
    assert shop.fields()["price"].type.scale == 2
    assert (shop.key(), shop.is_indexed(), shop.prices()) == (["id"], True, [1.25, 1.25])


@once
def test_an_empty_first_window_creates_it(shop):
    shop.load(shop.copy_nothing)
    assert (shop.rows(), shop.key()) == ([], ["id"])


@once
def test_some_columns_make_a_table_of_those_and_a_scripts_own_rows_make_none(shop):
    with pytest.raises(UsageError, match=r"t is not in the target .* Create it"):
        shop.load(lambda window: window.write("t", list(window.read())))
    some = sa.select(sa.column("n"), sa.column("price")).select_from(sa.table("s"))
    shop.load(lambda window: window.write("t", window.read(some)))
    assert list(shop.fields()) == ["n", "price", "increment_id"]
    assert (shop.key(), shop.rows()) == ([], [1, 11])


@pytest.mark.servers("sqlite", "mariadb")
def test_the_key_is_that_of_keys_also_if_it_is_text_without_a_limit(shop):
    shop.change("ALTER TABLE s ADD code LONGTEXT", "UPDATE s SET code = 'a'")
    with pytest.raises(RowsRefused, match="keys= names 'cod' for t, and the rows have no such"):
        shop.load(keys={"t": "cod"})
    shop.load(keys={"t": "Code"})
    shop.add(21, code="'A'")
    shop.load(keys={"t": "Code"})
    assert (shop.key(), shop.rows()) == (["code"], [11, 21])


@once
def test_a_copy_of_a_copy_has_one_increment_id(shop):
    shop.change("ALTER TABLE s ADD increment_id TEXT DEFAULT 'theirs'")
    shop.load()
    assert [type(id) for id in shop.rows("increment_id")] == [int, int]


@pytest.mark.each_server
def test_names_stay_names(shop):
    quote = engine(shop.source).dialect.identifier_preparer.quote_identifier
    odd = quote('a :b; "c" `d`')
    execute(shop.source, f"ALTER TABLE s ADD {odd} INT")
    shop.load(table="Or'der s")
    assert 'a :b; "c" `d`' in shop.fields("Or'der s")


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "duckdb")
def test_its_schema_is_made_too(shop):
    shop.load(table="raw.t")
    shop.widen()
    shop.add(21, id=2**40)
    shop.load(table="raw.t")
    assert shop.rows(table="raw.t") == [1, 11, 21]


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "mariadb")
def test_work_items_create_and_widen_one_table_at_once(shop):
    def load_all():
        def load(item):
            shop.load(work_item=str(item), plan={"where": f"n % 10 = {item}"})

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(load, [1, 2, 3]))

    shop.add(2, 3)
    load_all()
    shop.widen()
    shop.add(21, 22, 23, price=0.1234)
    load_all()
    assert shop.prices() == [1.25] * 4 + [0.1234] * 3


@pytest.mark.parametrize("point", ["before target ddl", "after target ddl"])
@pytest.mark.servers("sqlite", "mariadb")
def test_a_failure_around_the_ddl_loses_nothing(shop, point, monkeypatch):
    def fail(name):
        if name == point:
            raise Boom

    for numbers in ([1, 11], [1, 11, 21]):
        with monkeypatch.context() as patch, pytest.raises(Boom):
            patch.setattr(faults, "hooks", [fail])
            shop.load()
        shop.load()
        assert shop.rows() == numbers
        if 21 not in numbers:
            shop.widen()
            shop.add(21, price=0.1234)


@once
def test_a_table_that_was_rolled_back_with_its_job_is_made_again(shop):
    def fail_later(window):
        plain(window)
        if window.start:
            raise Boom

    with pytest.raises(Boom):
        shop.load(fail_later, atomic=True)
    shop.load(atomic=True)
    assert shop.rows() == [1, 11]


@pytest.mark.parametrize("is_keyed", [False, True])
def test_one_block_creates_several_tables(shop, is_keyed):
    def thrice(window):
        for table in "tuv":
            window.write(table, window.read())

    how = {"keys": dict.fromkeys("tuv", "id")} if is_keyed else {"tables": list("tuv")}
    shop.load(thrice, **how)
    assert shop.rows() == shop.rows(table="v") == [1, 11]


def test_it_is_made_in_time_for_a_script_that_has_begun_the_transaction(shop):
    def read_first(window):
        window.connection.exec_driver_sql("SELECT * FROM etl_receipt_owner").all()
        plain(window)

    shop.load(read_first, keys={"t": "id"})
    assert shop.rows() == [1, 11]


# When it is not created.


@once
@pytest.mark.parametrize(("way", "numbers"), [("accept", [21]), ("reset", [1, 11, 21])])
@pytest.mark.parametrize("how", [{}, {"keys": {"t": "id"}}])
def test_a_dropped_table_stops_the_job_and_is_made_anew_only_when_asked(shop, way, numbers, how):
    shop.load(**how)
    sql(shop.target, "ALTER TABLE t RENAME TO old")
    shop.add(21)
    with pytest.raises(LedgerMismatch, match=r"\(emptied\). Start over with a new table"):
        shop.load(**how)
    assert not shop.fields()
    ok(way, "copy", *(["--reason", "it is right"] if way == "accept" else ["--yes"]))
    shop.load(**how)
    assert (shop.rows(), ControlDb().check()) == (numbers, [])


@once
def test_a_table_that_is_dropped_during_a_run_is_not_made_anew(shop):
    def drop_first(window):
        sql(shop.target, "DROP TABLE t")
        plain(window)

    shop.load()
    shop.add(21)
    with pytest.raises(LedgerMismatch, match="emptied"):
        shop.load(drop_first)
    assert not shop.fields()


@once
def test_a_users_table_is_not_made_anew(shop):
    sql(shop.target, "CREATE TABLE t (id INT, n INT, price TEXT, increment_id BIGINT)")
    shop.load()
    sql(shop.target, "DROP TABLE t")
    ok("reset", "copy", "--yes")
    with pytest.raises(UsageError, match="It has been there, and was not etlmanage's") as refusal:
        shop.load()
    run_advice(shop.target, refusal.value, "Or create it: ")
    shop.load()
    assert shop.rows() == [1, 11]


@once
def test_another_name_does_not_split_the_rows_over_two_tables(shop):
    shop.load()
    shop.add(21)
    with pytest.raises(UsageError, match=r"would lack the rows .* etlmanage reset copy --source s"):
        shop.load(table="tt")
    ok("reset", "copy", "--source", "s", "--yes")
    shop.load(table="tt")
    assert shop.rows(table="tt") == [1, 11, 21]


@once
def test_a_target_that_was_restored_to_before_the_table_gets_it_again(shop, backups):
    with job_instance("first", target=shop.target):
        pass
    restore = backups.take(shop.target)
    shop.load()
    shop.load()
    restore()
    ok("reconcile", "copy", "--target", shop.target)
    shop.load()
    assert shop.rows() == [1, 11]


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "duckdb")
def test_no_table_is_made_under_a_search_path_of_the_scripts(shop):
    def as_tenant(window):
        window.connection.exec_driver_sql("SET search_path = 'tenant'")
        plain(window)

    sql(shop.target, "CREATE SCHEMA tenant")
    with pytest.raises(UsageError, match=r"t is not in the target .* Create it"):
        shop.load(as_tenant)


@once
def test_a_mirrors_table_is_not_touched(shop):
    with job_instance("mirror", target=shop.target) as job:
        job.mirror(shop.source)
    with pytest.raises(UsageError, match="s is the mirror of mirror, so it was not touched"):
        shop.load(table="s")
    assert shop.rows(table="s") == [1, 11]


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "mariadb")
def test_a_role_that_may_not_create_it_is_given_the_statements(shop, server):
    with job_instance("first", target=shop.target):
        pass
    writer = server.new_role(shop.target, "SELECT, INSERT, UPDATE, DELETE")
    with pytest.raises(DatabaseError, match="or have a DBA run: CREATE TABLE") as refusal:
        shop.load(target=writer)
    run_advice(shop.target, refusal.value, "have a DBA run: ")
    shop.load()
    assert shop.rows() == [1, 11]


@pytest.mark.servers("firebird")
def test_another_server_gets_no_table_and_a_statement_that_it_takes(shop):
    with pytest.raises(UsageError, match=r"t is not in the target .* Create it"):
        shop.load()
    sql(shop.target, "CREATE TABLE t (id INT, increment_id BIGINT)")
    with pytest.raises(RowsRefused, match=r"ADD price NUMERIC\(8, 2\)") as refusal:
        shop.load()
    run_advice(shop.target, refusal.value, "values need: ")
    shop.load()
    assert shop.prices() == [1.25, 1.25]


# Zones.


@pytest.mark.servers("postgresql")
@pytest.mark.parametrize("into", ["sqlite", "mariadb"])
def test_an_instant_is_in_utc_and_a_time_stays_as_it_is(shop, into, request):
    shop.change(
        "ALTER TABLE s ADD instant TIMESTAMPTZ DEFAULT '2025-06-01 12:00+02'",
        "ALTER TABLE s ADD wall TIMESTAMP DEFAULT '2025-06-01 12:00'",
    )
    shop.source = with_settings(shop.source, timezone="Asia/Tokyo")
    shop.target = request.getfixturevalue(into).new_database()
    shop.load()
    shop.add(21)
    shop.load()
    for column, hour in [("instant", 10), ("wall", 12)]:
        times = {datetime.fromisoformat(str(value)) for value in shop.rows(column)}
        assert times == {datetime(2025, 6, 1, hour)}


@pytest.mark.servers("postgresql")
def test_a_time_gains_no_zone_unless_the_script_names_one(shop):
    shop.change("ALTER TABLE s ADD at TIMESTAMPTZ")
    shop.load()
    shop.change("ALTER TABLE s ALTER at TYPE TIMESTAMP")
    shop.add(21, at="'2025-06-01 12:00'")
    with pytest.raises(RowsRefused, match="instants in at, where the source now has times without"):
        shop.load()
    shop.load(lambda window: window.write("t", window.read(), timezone="Asia/Tokyo"))
    assert shop.rows("at AT TIME ZONE 'UTC'")[-1] == datetime(2025, 6, 1, 3)
