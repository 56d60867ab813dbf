"""How a replay takes the old output back: tables=, cleanup= and upserts=, and the guards."""

import pytest
import sqlalchemy as sa

from etlmanage import CannotClear, ControlDb, ReplayRefused, UsageError, job_instance
from tests.support import engine, sql
from tests.support.loads import Boom, failing_at, ledger, load_windows, statuses
from tests.support.rows import create_table, numbers, put


def starts(windows):
    return [one.start for one in windows]


def test_a_job_that_cannot_clear_is_refused_unless_its_rows_may_stay(target):
    control = ControlDb()
    load_windows(target, 10, tables=())
    for request in (control.replay, control.retract):
        with pytest.raises(CannotClear, match="--keep-rows"):
            request("load", start=0, end=10)
    control.replay("load", start=0, end=10, keep_rows=True)
    load_windows(target, 10, tables=(), rows=lambda start, end: [10])
    assert numbers(target) == list(range(11))

    load_windows(target, 10)
    control.replay("load", start=0, end=10)
    for tables in ((), ["lodaed"]):  # the script has changed since the request
        with pytest.raises(CannotClear):
            load_windows(target, 10, tables=tables)
    assert numbers(target) == list(range(11))


def test_a_replay_that_would_shrink_is_rolled_back_and_blocks_nothing(target):
    def moved_on(start, end):
        return range(start, start + 1)

    load_windows(target, 10)
    ControlDb().replay("load", start=0, end=10)
    with pytest.raises(ReplayRefused, match=r"replaced 10 rows with 1.*--allow-shrink"):
        load_windows(target, 20, rows=moved_on)
    assert (numbers(target), statuses("load")) == (list(range(10)), ["done"])
    assert ledger("load")[0]["count_output"] == 10
    assert starts(load_windows(target, 20)) == [10]

    ControlDb().replay("load", start=0, end=10, allow_shrink=True)
    load_windows(target, 20, rows=moved_on)
    assert numbers(target) == [0, *range(10, 20)]
    ControlDb().replay("load", start=0, end=10)  # the permission was for that replay alone
    with pytest.raises(ReplayRefused):
        load_windows(target, 20, rows=lambda start, end: [])


def test_a_replay_whose_rows_do_not_carry_its_id_is_rolled_back(target):
    def load():
        with job_instance("load", target=target, tables=["loaded"]) as job:
            for item in job.items("keys", [1]):
                with item:
                    item.connection.execute(sa.text("INSERT INTO loaded (n) VALUES (1)"))
                    item.count(output=1)

    load()
    ControlDb().replay("load", increment=ledger("load")[0]["id"], allow_shrink=True)
    with pytest.raises(ReplayRefused, match="no row in tables= carries its id"):
        load()
    load()
    assert numbers(target) == [1]


def test_cleanup_is_called_before_a_replay_a_retraction_and_a_retry(control_url):
    store, control = {}, ControlDb()

    def load(fail=False):
        with job_instance("load", cleanup=lambda item: store.pop(item.id, None)) as job:
            for item in job.items("keys", ["a", "b"]):
                with item:
                    store.setdefault(item.id, []).append(item.key)
                    if fail:
                        raise Boom

    with pytest.raises(Boom):
        load(fail=True)
    load()
    a, b = store
    control.replay("load", increment=a)
    with pytest.raises(Boom):
        load(fail=True)
    control.replay("load", increment=a)
    with pytest.raises(UsageError, match="cleanup= may have taken its output away"):
        control.replay("load", increment=a, cancel=True)
    control.retract("load", increment=b)
    load()
    assert store == {a: ["a"]}


def test_with_upserts_every_later_increment_follows(target):
    def load(**options):
        return starts(load_windows(target, 40, tables=(), upserts=True, **options))

    control = ControlDb()
    load()
    assert starts(control.replay("load", start=10, end=20).later) == [20, 30]
    assert load() == [10, 20, 30]
    control.replay("load", start=10, end=20, only=True)
    assert load() == [10]
    with pytest.raises(CannotClear, match="leave its rows in place"):
        control.retract("load", start=10, end=20)

    control.replay("load", start=0, end=10)
    control.replay("load", start=20, end=30)
    assert starts(control.replay("load", start=0, end=10, cancel=True).later) == [10]
    with pytest.raises(Boom):
        load(rows=failing_at(30))
    assert statuses("load") == ["done", "done", "done", "failed"]
    assert load() == [30]


def test_with_upserts_old_values_never_overwrite_half_of_a_later_increment(control_url):
    with pytest.raises(Boom), job_instance("load", upserts=True) as job:
        for item in job.items("keys", [1, 2]):
            with item:
                item.checkpoint("half")
                if item.key == 2:
                    raise Boom
    first = ledger("load")[0]["id"]
    with pytest.raises(UsageError, match=r"half loaded.*--only"):
        ControlDb().replay("load", increment=first)
    ControlDb().replay("load", increment=first, only=True)
    assert statuses("load") == ["queued", "failed"]


@pytest.mark.each_server
@pytest.mark.servers("sqlite", "postgresql", "mariadb")
@pytest.mark.parametrize("on_delete", ["", "ON DELETE CASCADE"])
def test_foreign_keys_decide_the_order_and_never_take_other_rows_along(target, on_delete):
    sql(target, "CREATE TABLE parent (n BIGINT PRIMARY KEY, increment_id BIGINT)")
    refers = f"FOREIGN KEY (n) REFERENCES parent (n) {on_delete}"
    sql(target, f"CREATE TABLE child (n BIGINT, increment_id BIGINT, {refers})")
    database = engine(target)
    if database.name == "sqlite":
        sa.event.listen(database, "connect", lambda db, _: db.execute("PRAGMA foreign_keys = ON"))

    def load(*keys):
        with job_instance("load", target=database, tables=["parent", "child"]) as job:
            for item in job.items("keys", keys):
                with item:
                    put(item, [1] * (item.key == "order"), "parent")
                    put(item, [1], "child")

    load("order")
    order = ledger("load")[0]["id"]
    ControlDb().replay("load", increment=order)
    load("late line")
    ControlDb().replay("load", increment=order)
    with pytest.raises(ReplayRefused, match=f"Increment {order} was not cleared"):
        load()
    assert (numbers(target, "child"), statuses("load")) == ([1, 1], ["done", "done"])


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "duckdb")
def test_tables_are_found_by_schema_and_in_any_letter_case(target):
    sql(target, "CREATE SCHEMA core")
    create_table(target, "core.loaded")
    for _ in range(2):
        with job_instance("load", target=target, tables=["Core.Loaded", "LOADED"]) as job:
            for item in job.items("keys", [1]):
                with item:
                    put(item, [1])
                    put(item, [2], "core.loaded")
        ControlDb().replay("load", increment=item.id)
    assert (numbers(target), numbers(target, "core.loaded")) == ([1], [2])
