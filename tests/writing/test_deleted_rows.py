"""`delete_missing` beside late rows, and keys that only look like the source's."""

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, job_instance
from etlmanage.targets.base_write import MOST_NEW_KEYS
from tests.support import sql
from tests.support.days import S, plain, problems, through_python

pytest_plugins = ["tests.support.days"]
on_sqlite = pytest.mark.servers("sqlite")


def run(days, body=plain, present=None, **options):
    """Returns how many rows were deleted."""
    with days.job(**options) as job:
        for window in days.windows(job):
            with window:
                body(window)
        return job.delete_missing("o", present or sql(days.source, "SELECT id FROM s"))


def replay_day_1():
    ControlDb().replay("copy", start="2024-01-01", end="2024-01-02")


@pytest.fixture
def keyed(days):
    run(days.with_keys())
    return days


@pytest.mark.parametrize("how", ["mended", "replayed", "atomic"])
def test_a_run_that_loads_a_window_again_deletes_its_missing_rows_but_no_new_one(keyed, how):
    keyed.purge(2)
    keyed.move(3, 1)
    for id in (5, 6):
        keyed.add(id)
    if how == "replayed":
        replay_day_1()
    # The list is older than row 6, and than the return of row 3.
    assert run(keyed, present=[1, 4, 5], atomic=how == "atomic") == 1
    assert (keyed.rows(), problems()) == ([1, 3, 4, 5, 6], [])
    assert (run(keyed), problems()) == (0, [])


@on_sqlite
def test_a_step_deletes_what_another_step_has_replayed(days):
    def load(step):
        for window in days.windows(step):
            with window:
                through_python(window)

    def run_steps():
        with days.job() as job:
            job.step("load", load)
            job.step("delete", lambda step: step.delete_missing("o", [1, 3, 4]))

    days.with_keys()
    run_steps()
    days.purge(2)
    days.add(5)
    ControlDb().replay("copy/load", start="2024-01-01", end="2024-01-02")
    run_steps()
    assert days.rows() == [1, 3, 4, 5]


@on_sqlite
def test_a_window_whose_mending_is_refused_is_not_spared(keyed):
    keyed.purge(2)
    for id in (5, 6):
        keyed.add(id)
    assert run(keyed, through_python) == 1
    assert (keyed.rows(), problems()) == ([1, 3, 4], ["late_rows"])


@on_sqlite
def test_a_window_that_gains_too_many_keys_to_remember_is_spared(keyed):
    many = [{"id": id} for id in range(10, 10 + MOST_NEW_KEYS)]
    replay_day_1()
    assert run(keyed, lambda window: window.write("o", many), [1, 3, 4]) == 0
    assert len(keyed.rows()) == 4 + MOST_NEW_KEYS


@pytest.mark.servers("duckdb")
def test_a_new_key_that_python_cannot_hold_exactly_is_safe(target):
    sql(target, "CREATE TABLE t (id TIMESTAMP_NS, increment_id BIGINT)")
    rows = [{"id": "2024-01-01 00:00:00"}]

    def load():
        with job_instance("copy", target=target, keys={"t": "id"}) as job:
            for window in job.offset_windows("ids", start=0, end=1, size=1):
                with window:
                    window.write("t", rows)
            return job.delete_missing("t", rows[:1])

    load()
    rows.append({"id": "2024-01-02 00:00:00.123456789"})
    ControlDb().replay("copy", start=0, end=1)
    assert (load(), sql(target, "SELECT count(*) FROM t")) == (0, [(2,)])


@on_sqlite
def test_a_deleted_row_that_is_restored_with_its_old_date_returns(keyed):
    keyed.purge(2)
    assert run(keyed) == 1
    keyed.add(2)
    assert (run(keyed), keyed.rows(), problems()) == (0, [1, 2, 3, 4], [])


@on_sqlite
@pytest.mark.parametrize("way", ["query", "python"])
def test_a_column_that_is_only_named_like_the_key_keeps_its_latest_value(days, way):
    def latest(window):
        if way == "query":
            window.write("o", window.read(sa.select(S.c.who.label("id"), S.c.v)))
        else:
            window.write("o", [{"id": row.who, "v": row.v} for row in window.read()])

    days.with_keys().purge(1, 2, 3, 4)
    days.add(1, 1, who="7")
    days.add(2, 2, who="7")
    for _ in range(3):
        days.run(latest)
        assert (days.rows("v"), problems()) == ([2], [])


@on_sqlite
@pytest.mark.parametrize("key", ["id", "who"])
def test_an_earlier_row_comes_back_whatever_the_name_of_the_consumers_key(days, key):
    sql(days.target, f"CREATE TABLE latest ({key} INT PRIMARY KEY, v INT, increment_id BIGINT)")
    orders = sa.text(f"SELECT who AS {key}, v FROM o WHERE increment_id = :id")

    def latest():
        with job_instance("latest", target=days.target, keys={"latest": key}) as job:
            for taken in job.upstream("copy"):
                with taken:
                    taken.write("latest", taken.connection.execute(orders, {"id": taken.key}))
        return sql(days.target, f"SELECT {key}, v FROM latest")

    days.with_keys().purge(1, 2, 3, 4)
    days.add(1, 1, who="7")
    days.add(2, 2, who="7")
    run(days)
    assert latest() == [(7, 2)]
    days.purge(2)
    run(days)
    assert (latest(), problems()) == ([(7, 1)], [])
