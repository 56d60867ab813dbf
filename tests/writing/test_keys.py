"""Tables with keys: who may overwrite a row, replays, deletions, and the consumers of all that."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sqlalchemy as sa

from etlmanage import (
    ControlDb,
    DatabaseError,
    ReplayRefused,
    RowsRefused,
    SourceError,
    UsageError,
    job_instance,
)
from tests.support import engine, sql, wait_until
from tests.support.loads import Boom, consume, ledger, statuses
from tests.support.orders import Orders, create_copy, create_source
from tests.support.rows import create_table, numbers

KEYS = {"orders": "id"}


@pytest.fixture
def dwh(target):
    sql(target, "CREATE TABLE orders (id INT PRIMARY KEY, n INT, increment_id BIGINT)")
    return target


def rows_of(pairs):
    return [{"id": id, "n": n} for id, n in (pairs.items() if isinstance(pairs, dict) else pairs)]


def copy(dwh, *windows, present=None, name="copy", start=0, share=0.5, **options):
    """Each window is `{id: n}`. Returns what `delete_missing` did, if there is `present`."""
    with job_instance(name, target=dwh, keys=KEYS, **options) as job:
        for window in job.offset_windows("versions", start=start, end=len(windows), size=1):
            with window:
                window.write("orders", rows_of(windows[window.start]))
        return None if present is None else job.delete_missing("orders", present, max_share=share)


def orders(dwh, table="orders"):
    return dict(map(tuple, sql(dwh, f"SELECT id, n FROM {table}")))


def replay(window, **options):
    ControlDb().replay("copy", start=window, end=window + 1, **options)


def test_rows_are_updated_in_place_and_the_last_of_equal_keys_wins(dwh):
    first = [(n % 40, n) for n in range(100)]
    copy(dwh, first, [(1, 5), (50, 1), (1, 6)])
    assert orders(dwh) == dict(first) | {1: 6, 50: 1}
    assert [one["count_output"] for one in ledger("copy")] == [40, 2]


def test_an_earlier_increment_never_overwrites_a_later_ones_row(dwh):
    windows = [{1: 0, 4: 0}, {1: 10, 2: 10}, {1: 20}]
    copy(dwh, *windows, start=1)
    replay(0)  # a backfill has a higher id, and an earlier range
    replay(1)
    copy(dwh, windows[0], {1: 11, 2: 11}, windows[2])
    assert orders(dwh) == {1: 20, 2: 11, 4: 0}
    assert [one["generation"] for one in ledger("copy")] == [2, 1, 1]


def test_a_consumers_increments_rank_as_their_upstreams_do(target, dwh):
    def stage():
        with job_instance("stage", target=dwh, tables=["loaded"]) as job:
            for window in job.offset_windows("ids", start=1, end=2, size=1):
                with window:
                    window.write("loaded", [{"n": window.start}])

    def latest():
        with job_instance("latest", target=dwh, keys=KEYS) as job:
            for taken in job.upstream("stage"):
                with taken:
                    mine = sa.select(sa.literal(7).label("id"), sa.column("n"))
                    query = mine.select_from(sa.table("loaded")).where(taken.where())
                    taken.write("orders", taken.connection.execute(query))

    stage()
    ControlDb().replay("stage", start=0, end=1)
    stage()
    latest()
    assert orders(dwh) == {7: 1}
    ControlDb().retract("stage", start=1, end=2)  # the earlier value comes back
    stage()
    latest()
    assert orders(dwh) == {7: 0}


def test_a_row_of_another_job_or_work_item_is_not_overwritten_and_nobodys_is(dwh):
    for row in ("1, 0, NULL", "2, 0, 987654"):
        sql(dwh, f"INSERT INTO orders VALUES ({row})")
    copy(dwh, {1: 1, 2: 1}, work_item="north")
    for other in ({"work_item": "south"}, {"name": "other"}):
        with pytest.raises(UsageError, match=r"would overwrite a row of copy \[north\] in orders"):
            copy(dwh, {}, {2: 9, 3: 9}, start=1, **other)
    assert orders(dwh) == {1: 1, 2: 1}


def test_a_replay_deletes_what_it_does_not_write_again_only_if_it_may_shrink(dwh):
    copy(dwh, {1: 1, 2: 1, 3: 1})
    replay(0)
    copy(dwh, {1: 2})
    assert orders(dwh) == {1: 2, 2: 1, 3: 1}
    replay(0, allow_shrink=True)
    copy(dwh, {2: 3, 4: 3})
    assert orders(dwh) == {2: 3, 4: 3}
    ControlDb().retract("copy", start=0, end=1)
    copy(dwh, {})
    assert orders(dwh) == {}


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "mariadb", "firebird")
def test_children_survive_a_replay_and_their_consumers_hear_of_a_cascade(dwh):
    key = "FOREIGN KEY (n) REFERENCES orders (id) ON DELETE CASCADE"
    sql(dwh, f"CREATE TABLE line (n INT, increment_id BIGINT, {key})")
    copy(dwh, {1: 1, 2: 1, 3: 1})
    with job_instance("lines", target=dwh, tables=["line"]) as job:
        job.write("line", [{"n": 1}, {"n": 2}])
    consume(dwh, "loaded", "lines", "line")
    replay(0)
    copy(dwh, {1: 2, 2: 2, 3: 2})
    replay(0, allow_shrink=True)
    with pytest.raises(ReplayRefused, match="would also delete rows of increment"):
        copy(dwh, {2: 3, 3: 3})
    assert numbers(dwh, "line") == [1, 2]
    copy(dwh, {}, present=[2, 3])
    consume(dwh, "loaded", "lines", "line")
    assert numbers(dwh) == [2]


def test_the_row_of_an_earlier_file_comes_back_or_the_retraction_is_refused(dwh, tmp_path):
    def load():
        with job_instance("files", target=dwh, keys=KEYS) as job:
            for file in job.files("in", tmp_path / "*.csv", settle=0):
                with file:
                    file.write("orders", pd.read_csv(file.path))

    for name, lines in {"a": "1,10\n2,10", "b": "1,20", "c": "1,30\n3,30"}.items():
        (tmp_path / f"{name}.csv").write_text(f"id,n\n{lines}\n")
    load()
    a, b, c = (one["id"] for one in ledger("files"))
    ControlDb().retract("files", increment=c)
    load()
    assert orders(dwh) == {1: 20, 2: 10}
    os.rename(tmp_path / "a.csv", tmp_path / "a.old")
    ControlDb().retract("files", increment=b)
    with pytest.raises(ReplayRefused, match=f"increment {a} .* is gone or has changed"):
        load()
    assert orders(dwh) == {1: 20, 2: 10}


def test_a_row_that_moves_back_to_an_earlier_window_is_not_lost(dwh):
    copy(dwh, {1: 1}, {2: 1})
    replay(0)
    replay(1, allow_shrink=True)
    copy(dwh, {1: 1, 2: 5}, {})
    assert orders(dwh) == {1: 1, 2: 5}


def test_consumers_follow_updates_and_deletions_through_two_levels(dwh):
    def follow():
        return consume(dwh, "loaded", "copy", "orders"), consume(dwh, "mart", "loaded")

    create_table(dwh, "mart")
    windows = [{1: 1, 2: 2, 3: 3}, {4: 4}, {1: 10}]
    copy(dwh, *windows[:2])
    follow()
    assert copy(dwh, *windows, present=[1, 2, 4]) == 1
    [status] = ControlDb().status("loaded")
    stale = sql(os.environ["ETLMANAGE_URL"], "SELECT count(*) FROM etl_lineage WHERE is_stale")
    assert (status["waiting_increments"], stale) == (2, [(1,)])
    assert [[one.is_replay for one in handed] for handed in follow()] == [[True, False]] * 2
    assert numbers(dwh) == numbers(dwh, "mart") == [2, 4, 10]
    assert copy(dwh, *windows, present=[1, 2, 4]) == 0
    assert follow() == ([], [])
    assert [one["count_deleted"] for one in ledger("copy")] == [0, 0, 1, 0, 0]
    assert ControlDb().check() == []


def test_what_a_failed_increment_took_at_a_checkpoint_reaches_the_consumers(dwh):
    copy(dwh, {1: 1, 2: 2})
    consume(dwh, "loaded", "copy", "orders")
    with pytest.raises(Boom), job_instance("copy", target=dwh, keys=KEYS) as job:
        for window in job.offset_windows("versions", start=0, end=2, size=1):
            with window:
                for chunk in window.chunks(rows_of({1: 10, 2: 20}), 1):
                    window.write("orders", chunk)
                    if chunk[0]["id"] == 2:
                        raise Boom
    consume(dwh, "loaded", "copy", "orders")
    assert (orders(dwh), numbers(dwh)) == ({1: 10, 2: 2}, [2])


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
@pytest.mark.parametrize("order", [("copy", "loaded"), ("loaded", "copy")])
def test_consumers_stay_right_when_the_control_database_is_lost(dwh, new_database, order):
    copy(dwh, {1: 1, 2: 2, 3: 3})
    consume(dwh, "loaded", "copy", "orders")
    copy(dwh, {}, {1: 10}, present=[1, 2])
    os.environ["ETLMANAGE_URL"] = new_database()
    for name in order:
        ControlDb().reconcile(name, dwh)
    consume(dwh, "loaded", "copy", "orders")
    assert numbers(dwh) == [2, 10]


def test_consumers_stay_right_when_the_target_is_restored(dwh, backups):
    copy(dwh, {1: 1, 2: 2, 3: 3})
    consume(dwh, "loaded", "copy", "orders")
    restore = backups.take(dwh)
    copy(dwh, {}, {1: 10}, present=[1, 2])
    consume(dwh, "loaded", "copy", "orders")
    restore()
    for name in ("copy", "loaded"):
        ControlDb().reconcile(name, dwh)
    consume(dwh, "loaded", "copy", "orders")
    copy(dwh, {}, {1: 10}, present=[1, 2])
    consume(dwh, "loaded", "copy", "orders")
    assert (numbers(dwh), ControlDb().check()) == ([2, 10], [])


def test_a_history_ignores_what_happens_to_an_increment_later(dwh):
    def keep_history():
        with job_instance("history", target=dwh) as job:
            for taken in job.upstream("copy", follow_replays=False):
                with taken:
                    kept = f"SELECT n, {taken.id} FROM orders WHERE increment_id = {taken.key}"
                    taken.connection.exec_driver_sql(f"INSERT INTO loaded {kept}")

    copy(dwh, {1: 1, 2: 2}, {3: 3})
    keep_history()
    assert ControlDb().replay("copy", start=0, end=1, allow_shrink=True).consumers == []
    ControlDb().retract("copy", start=1, end=2)
    copy(dwh, {1: 1}, {}, {1: 10})
    assert ControlDb().status("history")[0]["waiting_increments"] == 1
    keep_history()
    assert (numbers(dwh), statuses("history")) == ([1, 2, 3, 10], ["done"] * 3)


def test_delete_missing_spares_other_jobs_and_this_runs_rows_and_refuses_too_many(dwh):
    copy(dwh, {1: 1, 2: 1, 3: 1, 4: 1}, work_item="north")
    copy(dwh, {8: 1, 9: 1}, work_item="south")
    with pytest.raises(SourceError, match=r"4 of this job's 4 rows .* max_share=0\.5"):
        copy(dwh, {}, present=[None], work_item="north")
    assert copy(dwh, {}, {5: 1}, present=(id for id in ("1", 2, 3, None)), work_item="north") == 1
    assert sorted(orders(dwh)) == [1, 2, 3, 5, 8, 9]
    assert copy(dwh, {}, {}, present=[], share=1, work_item="north") == 4
    assert sorted(orders(dwh)) == [8, 9]


def test_delete_missing_takes_keys_in_any_form(target):
    sql(target, "CREATE TABLE t (a INT, b VARCHAR(5), increment_id BIGINT, PRIMARY KEY (a, b))")
    sql(target, "CREATE TABLE u (a INT PRIMARY KEY, increment_id BIGINT)")
    both, keys = {"b": ["x", "y"], "a": [1, 1], "more": [0, 0]}, {"t": ("a", "B"), "u": "a"}
    with job_instance("load", target=target, keys=keys) as job:
        job.write("t", [{"a": 1, "b": b} for b in "xyz"])
        job.write("u", [{"a": a} for a in (1, 2, 3)])
    with job_instance("load", target=target, keys=keys) as job:

        def ask(columns, table):
            return job.connection.exec_driver_sql(f"SELECT {columns} FROM {table}")

        pairs = [[(1, "x"), (1, "y")], pd.DataFrame(both), pl.DataFrame(both), pa.table(both)]
        assert [job.delete_missing("t", one) for one in pairs] == [1, 0, 0, 0]
        ones = [{1, 2}, pd.Series([1, 2]), pl.Series([1, 2]), pa.array([1, 2]), {1: "x", 2: "y"}]
        assert [job.delete_missing("u", one) for one in ones] == [1, 0, 0, 0, 0]
        assert job.delete_missing("t", ask("b, a", "t")) == 0
        assert job.delete_missing("t", ask("a AS x, b AS y", "t").all()) == 0
        assert job.delete_missing("u", ask("a AS other", "u")) == 0
        assert job.delete_missing("u", ask("a", "u").scalars()) == 0


@pytest.mark.each_server
@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb", "firebird")
def test_delete_missing_matches_a_key_in_upper_case_by_name(control_url, target_url):
    columns = [sa.Column(name, sa.Integer, primary_key=True) for name in ("Shop", "No")]
    table = sa.Table("t", sa.MetaData(), *columns, sa.Column("increment_id", sa.BigInteger))
    table.create(engine(target_url))
    keys = {"t": ("Shop", "No")}
    pairs = [(1, 2), (3, 3), (4, 4)]
    with job_instance("load", target=target_url, keys=keys) as job:
        job.write("t", [{"Shop": shop, "No": no} for shop, no in pairs])
    with job_instance("load", target=target_url, keys=keys) as job:
        for names in [("No", "Shop"), ("no", "shop"), ("NO", "SHOP", "more")]:
            present = [dict(zip(names, (no, shop, 0), strict=False)) for shop, no in pairs]
            assert job.delete_missing("t", present) == 0
        assert job.delete_missing("t", [{"no": 2, "shop": 1}, {"no": 3, "shop": 3}]) == 1


def test_delete_missing_refuses_a_table_of_several_sources_and_works_before_the_loop(dwh):
    def run(*sources):
        with job_instance("copy", target=dwh, keys=KEYS) as job:
            job.delete_missing("orders", [1, 2])
            for source in sources:
                for item in job.items(str(source), [source]):
                    with item:
                        item.write("orders", rows_of({source: 0}))
                        with pytest.raises(UsageError, match="after the loop"):
                            job.delete_missing("orders", [])

    run(1, 2)
    with pytest.raises(UsageError, match=r"several sources of this job \('1', '2'\)"):
        run()


@pytest.mark.each_server
def test_what_would_break_the_key_is_refused(_run, dwh):
    for rows, message in ([{"n": 1}], "lack its key 'id'"), ([{"id": None}], "'id'"):
        with pytest.raises(RowsRefused, match=message):
            with job_instance("copy", target=dwh, keys=KEYS) as job:
                job.write("orders", rows)
    for statement in (sa.text('insert into "orders"(id) VALUES (1)'), sa.table("orders").insert()):
        with pytest.raises(UsageError, match="only write"):
            with job_instance("copy", target=dwh, keys=KEYS) as job:
                job.connection.execute(statement)
    if _run != "duckdb":
        with pytest.raises(UsageError, match=r"CREATE UNIQUE INDEX loaded_key ON loaded \(n\)"):
            with job_instance("copy", target=dwh, keys={"loaded": "n"}) as job:
                job.write("loaded", [{"n": 1}])
    for keys in (["orders"], {"orders": ()}, {"orders": 5}):
        with pytest.raises(UsageError, match="Write keys="):
            job_instance("copy", target=dwh, keys=keys)


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "mariadb")
def test_workers_that_insert_the_same_keys_at_once_keep_the_later_rows(dwh):
    together = threading.Barrier(2)

    def load(window):
        together.wait(30)
        window.write(
            "orders",
            rows_of(
                dict.fromkeys(
                    range(window.start // 2 * 500, window.start // 2 * 500 + 500), window.start
                )
            ),
        )

    with job_instance("copy", target=dwh, keys=KEYS) as job, ThreadPoolExecutor(2) as pool:
        job.map(
            load, job.offset_windows("versions", start=0, end=6, size=1), executor=pool, workers=2
        )
    assert orders(dwh) == {id: id // 500 * 2 + 1 for id in range(1500)}


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "mariadb")
@pytest.mark.parametrize("size", [3, 300])
def test_work_items_that_share_a_table_lock_only_their_own_rows(dwh, size):
    ids = {"de": range(0, 2 * size, 2), "fr": range(1, 2 * size, 2)}
    for item, own in ids.items():
        copy(dwh, dict.fromkeys(own, 0), work_item=item)
    together = threading.Barrier(2, timeout=20)

    def load(item):
        own = ids[item]
        with job_instance("copy", target=dwh, keys=KEYS, work_item=item, atomic=True) as job:
            for window in job.offset_windows("versions", start=0, end=2, size=1):
                with window:
                    window.write("orders", rows_of(dict.fromkeys(own[2:], 1)))
            together.wait()
            deleted = job.delete_missing("orders", own[1:])
            together.wait()  # so neither has waited for the other's commit
            return deleted

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(load, ids)) == [1, 1]
    assert orders(dwh) == {2: 0, 3: 0} | dict.fromkeys(range(4, 2 * size), 1)


@pytest.mark.servers("mariadb")
@pytest.mark.parametrize("is_caught", [False, True])
def test_a_write_that_is_the_victim_of_a_deadlock_says_so(dwh, is_caught):
    copy(dwh, dict.fromkeys(range(200), 0))
    waits = "SHOW GLOBAL STATUS LIKE 'Innodb_row_lock_current_waits'"

    def write_last(window):
        if not is_caught:
            window.write("orders", rows_of({1: 1}))
            return
        with pytest.raises(DatabaseError, match="Deadlock"), window.connection.begin_nested():
            window.write("orders", rows_of({1: 1}))

    said = "ROLLBACK ONLY" if is_caught else r"Deadlock found.* Run again\."
    with engine(dwh).connect() as other, ThreadPoolExecutor(1) as pool:
        # The server spares the transaction that has changed more.
        other.exec_driver_sql("UPDATE orders SET n = 9 WHERE id BETWEEN 1 AND 150")
        with pytest.raises(DatabaseError, match=said):
            with job_instance("copy", target=dwh, keys=KEYS) as job:
                for window in job.offset_windows("versions", start=0, end=2, size=1):
                    with window:
                        window.write("orders", rows_of({199: 1}))
                        pool.submit(other.exec_driver_sql, "UPDATE orders SET n = 9 WHERE id = 199")
                        wait_until(lambda: int(sql(dwh, waits)[0][1]))
                        write_last(window)
    assert (set(orders(dwh).values()), statuses("copy")) == ({0}, ["done", "failed"])
    copy(dwh, {}, {1: 1, 199: 1})
    assert (sum(orders(dwh).values()), ControlDb().check()) == (2, [])


@pytest.mark.servers("postgresql")
@pytest.mark.parametrize("key", ["PRIMARY KEY", "UNIQUE DEFERRABLE INITIALLY DEFERRED"])
def test_a_row_that_is_updated_during_the_first_load_is_there_once(control_url, new_database, key):
    orders = Orders(create_source(new_database()), new_database())
    create_copy(orders.target, key=key)
    orders.add(1, 2, 11, 21)

    def body(window):
        window.write("copy", window.read())
        sql(orders.source, "UPDATE orders SET n = 12 WHERE id = 1")

    orders.load(keys={"copy": "id"}, body=body)
    assert (orders.copied(), ControlDb().check()) == ([2, 11, 12, 21], [])


@pytest.mark.servers("postgresql")
def test_a_source_that_fails_partway_loads_nothing(control_url, new_database):
    orders = Orders(create_source(new_database()), new_database())
    create_copy(orders.target)
    sql(orders.source, "INSERT INTO orders SELECT id, 1 FROM generate_series(1, 30000) id")
    odd = sa.select(sa.literal_column("id / (id - 20000)").label("id"), sa.column("n"))
    with pytest.raises(DatabaseError, match="Cannot read the source: division by zero"):
        orders.load(body=lambda w: w.write("copy", w.read(odd.select_from(sa.table("orders")))))
    assert orders.copied() == []
