"""What a replay must not do to rows: through a foreign key, a search path, or their order."""

from contextlib import suppress

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, ReplayRefused, WorkFailed, job_instance
from tests.support import engine, sql
from tests.support.loads import Boom, failing_at, ledger, load_one, load_windows, statuses
from tests.support.rows import create_table, numbers, put
from tests.support.steps import fail, load

with_keys = pytest.mark.servers("sqlite", "postgresql", "mariadb")


def enforcing(url):
    found = engine(url)
    if url.startswith("sqlite"):
        sa.event.listen(found, "connect", lambda db, _: db.execute("PRAGMA foreign_keys = ON"))
    return found


def replay_first(job="load", **options):
    ControlDb().replay(job, increment=ledger(job)[0]["id"], **options)


def parent(target):
    sql(target, "CREATE TABLE parent (n BIGINT PRIMARY KEY, increment_id BIGINT)")

    def run(n=1, **options):
        body = lambda item: put(item, [n], "parent")  # noqa: E731
        load_one(enforcing(target), body, tables=["parent"], **options)

    run()
    return run


@pytest.mark.servers("sqlite", "postgresql")
@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("action", ["replay", "retract"])
def test_breaking_a_deferred_key_is_refused_and_blocks_nothing(target, atomic, action):
    run = parent(target)
    sql(target, "CREATE TABLE child (n BIGINT REFERENCES parent DEFERRABLE INITIALLY DEFERRED)")
    sql(target, "INSERT INTO child VALUES (1)")
    getattr(ControlDb(), action)("load", increment=ledger("load")[0]["id"])
    with pytest.raises(ReplayRefused, match="foreign key"):
        run(2, atomic=atomic)
    run(3, atomic=atomic)
    assert (numbers(target, "parent"), ControlDb().check()) == ([1], [])
    assert statuses("load")[0] == "done"


def refers(table, to, action, columns=""):
    key = f"FOREIGN KEY (n) REFERENCES {to} (n) ON DELETE {action}"
    return f"CREATE TABLE {table} (n BIGINT UNIQUE{columns}, {key})"


@with_keys
@pytest.mark.parametrize("action", ["CASCADE", "SET NULL"])
def test_rows_of_another_increment_are_safe_at_any_depth(target, action):
    run = parent(target)
    sql(target, refers("child", "parent", "CASCADE"))
    sql(target, refers("grandchild", "child", action, ", increment_id BIGINT"))
    sql(target, "INSERT INTO child VALUES (1)")
    sql(target, "INSERT INTO grandchild VALUES (1, 999)")
    replay_first(allow_shrink=True)
    with pytest.raises(ReplayRefused, match=f"{action}.*increment 999 in grandchild"):
        run()
    assert numbers(target, "grandchild") == [1]


@pytest.mark.servers("postgresql")
def test_rows_of_another_increment_are_safe_in_another_schema(target):
    run = parent(target)
    sql(target, "CREATE SCHEMA mart")
    sql(target, refers("mart.child", "public.parent", "CASCADE", ", increment_id BIGINT"))
    sql(target, "INSERT INTO mart.child VALUES (1, 999)")
    replay_first()
    with pytest.raises(ReplayRefused, match=r"999 in mart\.child"):
        run()


@pytest.mark.each_server
@with_keys
def test_rows_without_an_id_that_a_cascade_takes_must_be_written_again(target):
    run = parent(target)
    inline = "CREATE TABLE child (n BIGINT REFERENCES parent (n) ON DELETE CASCADE)"
    sql(target, inline if target.startswith("sqlite") else refers("child", "parent", "CASCADE"))
    sql(target, "INSERT INTO child VALUES (1)")
    replay_first()
    with pytest.raises(ReplayRefused, match=r"1 row with 0 in child .*foreign key"):
        run()

    def both(item):
        put(item, [2], "parent")
        item.connection.execute(sa.text("INSERT INTO child VALUES (2)"))

    replay_first()
    load_one(enforcing(target), both, tables=["parent"])
    assert numbers(target, "child") == [2]


def test_one_table_cannot_hide_that_another_shrinks(target):
    create_table(target, "other")

    def run(here, there):
        body = lambda item: (put(item, here), put(item, there, "other"))  # noqa: E731
        load_one(target, body, tables=["loaded", "other"])

    run([1, 2], [1])
    replay_first()
    with pytest.raises(ReplayRefused, match="2 rows with 1 in loaded"):
        run([1], [1, 2, 3])
    assert numbers(target) == [1, 2]


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "duckdb", "mariadb")
@pytest.mark.parametrize("action", ["replay", "retract"])
def test_rows_that_a_search_path_led_to_another_schema_are_not_left_behind(
    target, new_database, action
):
    if target.startswith("mysql"):
        schema, home = (sa.make_url(url).database for url in (new_database(), target))
        there, back = f"USE {schema}", f"USE {home}"
    else:
        sql(target, f"CREATE SCHEMA {(schema := 'acme')}")
        there, back = "SET search_path = 'acme'", "RESET search_path"
    create_table(target, f"{schema}.loaded")

    def body(item):
        for text in (there, f"INSERT INTO loaded VALUES (1, {item.id})", back):
            item.connection.exec_driver_sql(text)

    def ask():
        getattr(ControlDb(), action)("load", increment=ledger("load")[0]["id"])

    load_one(target, body, tables=["loaded"])
    ask()
    with pytest.raises(ReplayRefused, match=rf'tables=\["{schema}.loaded"\]'):
        load_one(target, body, tables=["loaded"])
    assert numbers(target, f"{schema}.loaded") == [1]
    ask()
    load_one(target, body, tables=[f"{schema}.loaded"])
    assert numbers(target, f"{schema}.loaded") == ([1] if action == "replay" else [])


@pytest.mark.servers("mariadb")
def test_another_warehouse_on_the_server_with_the_same_ids_stops_no_replay(target, new_database):
    create_table(other := new_database())
    load_one(other, lambda item: put(item, [1]), url=new_database())
    load_one(target, print, tables=["loaded"])
    assert sql(other, "SELECT increment_id FROM loaded") == [(ledger("load")[0]["id"],)]
    replay_first()
    load_one(target, lambda item: put(item, [2]), tables=["loaded"])
    assert numbers(target) == [2]


def test_the_mark_stays_when_a_failed_replay_is_cancelled(target):
    control = ControlDb()
    load_windows(target)
    control.replay("load", start=10, end=20)
    with pytest.raises(Boom):
        load_windows(target, rows=failing_at(10))
    control.replay("load", start=10, end=20, cancel=True)
    assert control.mark("load") == 30


@pytest.mark.parametrize("how", ["caught", "mapped"])
def test_a_job_that_upserts_ends_with_the_newest_value_when_it_goes_on_after_a_failure(target, how):
    sql(target, "INSERT INTO loaded VALUES (0, 0)")

    def run(keys, broken=()):
        def upsert(item):
            item.connection.execute(sa.text(f"UPDATE loaded SET n = {item.key}"))
            return item.key in broken and fail()

        with job_instance("load", target=target, upserts=True) as job:
            plan = job.items("versions", keys)
            if how == "mapped":
                job.map(upsert, plan)
            for item in plan:
                with suppress(Exception), item:
                    upsert(item)

    for _ in range(2):
        with pytest.raises(WorkFailed):
            run([1, 2, 3, 4], broken=[1, 3])
    assert [one["generation"] for one in ledger("load")] == [0, 1, 0, 1]
    with pytest.raises(WorkFailed):
        run([1, 2, 3, 4], broken=[3])
    run([1, 2, 3, 4])
    assert (numbers(target), statuses("load")) == ([4], ["done"] * 4)


def test_a_replay_of_a_resumed_run_includes_the_steps_that_it_skipped(target):
    def run(base, second=load):
        with job_instance("load", target=target, tables=["loaded"], params={"day": 1}) as job:
            job.step("first", load, base + 1)
            job.step("second", second, base + 2)
        return job.id

    with pytest.raises(Exception, match="on purpose"):
        run(10, fail)
    ControlDb().replay("load", instance=run(10))
    run(20)
    assert numbers(target) == [21, 22]


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "duckdb")
def test_a_copy_in_another_schema_stops_a_replay_only_if_that_adds_to_it(target):
    def body(item, schemas=("", "backup.")):
        for schema in schemas:
            put(item, [1], f"{schema}loaded")

    sql(target, "CREATE SCHEMA backup")
    create_table(target, "backup.loaded")
    load_one(target, body, tables=["loaded"])
    replay_first()
    with pytest.raises(ReplayRefused, match=r"backup\.loaded"):
        load_one(target, body, tables=["loaded"])
    replay_first()
    load_one(target, lambda item: body(item, [""]), tables=["loaded"])
    assert numbers(target) == numbers(target, "backup.loaded") == [1]
