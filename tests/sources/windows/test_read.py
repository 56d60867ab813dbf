"""`window.read()`."""

import copy
import json
import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pandas
import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, DatabaseError, UsageError, job_instance
from tests.support import engine, sql
from tests.support.loads import Boom, ledger
from tests.support.rows import numbers

TABLE = sa.Table(
    "numbers", sa.MetaData(), sa.Column("n", sa.Integer), sa.Column("step", sa.Integer)
)
ONLY_N = sa.select(TABLE.c.n)


@pytest.fixture
def source(new_database):
    """200 rows, ten at each step, the highest first."""
    sql(url := new_database(), "CREATE TABLE numbers (n INT PRIMARY KEY, step INT)")
    sql(url, TABLE.insert().values([{"n": n, "step": n // 10} for n in reversed(range(200))]))
    return url


def windows(job, source, column="numbers.step", **options):
    return job.offset_windows("steps", db=source, column=column, start=0, **options)


def test_it_gives_all_columns_in_order_while_the_script_uses_the_connection(source, control_url):
    with job_instance("load") as job:
        [found] = job.map(
            lambda window: [
                (row, row.n, window.source.scalar(sa.select(sa.literal(1))))
                for row in window.read()
            ],
            windows(job, source),
        )
    assert found == [({"n": n, "step": n // 10}, n, 1) for n in range(200)]
    assert ledger("load")[0]["count_input"] == 200


def test_a_query_gets_the_condition_and_may_sum(source, target):
    total = sa.select(sa.func.sum(TABLE.c.n).label("n"))
    with job_instance("load", target=target, tables=["loaded"]) as job:
        for window in windows(job, source, TABLE.c.step, size=10):
            with window:
                window.write("loaded", window.read(ONLY_N.where(TABLE.c.n.in_([5, 150, -1]))))
                window.write("loaded", window.read(total))
                assert len(list(window.read(total.group_by(TABLE.c.n % 2)))) == 2
                assert (
                    len(list(window.read(sa.select(sa.text("n")).select_from(sa.text("numbers")))))
                    == 100
                )
    assert numbers(target) == [5, 150, sum(range(100)), sum(range(100, 200))]
    assert [(one["count_input"], one["count_output"]) for one in ledger("load")] == [(104, 2)] * 2


def test_chunks_of_it_resume_also_where_source_and_target_are_one_database(target):
    sql(target, "CREATE TABLE numbers (n INT PRIMARY KEY, step INT)")
    with engine(target).begin() as db:
        db.execute(TABLE.insert(), [{"n": n, "step": 0} for n in range(200)])

    def load(fail_at):
        with job_instance("load", target=target, tables=["loaded"]) as job:
            for window in windows(job, target, lag=0):
                with window:
                    for rows in window.chunks(window.read(), 30):
                        window.write("loaded", [{"n": row["n"]} for row in rows])
                        if rows[0].n == fail_at:
                            raise Boom

    with pytest.raises(Boom):
        load(60)
    assert numbers(target) == list(range(60))
    load(None)
    [window] = ledger("load")
    assert (numbers(target), window["count_input"]) == (list(range(200)), 200)


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_misuse_and_a_failing_source_are_named(source, target):
    with job_instance("load", target=target, tables=["loaded"]) as job:
        for window in windows(job, source):
            with window:
                window.write("loaded", rows := window.read(ONLY_N))
                with pytest.raises(UsageError, match="only once"):
                    window.write("loaded", rows)
                with pytest.raises(UsageError, match="takes a select"):
                    window.read(sa.text("SELECT n FROM numbers"))
                late = window.read()
            with pytest.raises(UsageError, match="only inside"):
                list(late)
    with pytest.raises(DatabaseError, match="the source"):
        with job_instance("load", target=target, tables=["loaded"]) as job:
            ControlDb().replay("load", all=True)
            for window in windows(job, source):
                with window:
                    window.write("loaded", window.read(ONLY_N.where(sa.text("nothing = 1"))))


def copy_in_worker(window):
    return window.write("loaded", ({"n": row.n} for row in window.read()))


@pytest.mark.servers("postgresql")
def test_it_works_in_other_processes_and_from_postgresql_fetches_no_row_into_python(source, target):
    with job_instance("load", target=target, tables=["loaded"]) as job:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            assert job.map(copy_in_worker, windows(job, source, TABLE.c.step), executor=pool) == [
                200
            ]
    sql(
        target,
        "CREATE TABLE seen (n numeric, statement text DEFAULT current_query(), increment_id int)",
    )
    with job_instance("pipe", target=target, tables=["seen"]) as job:
        job.map(lambda window: window.write("seen", window.read(ONLY_N)), windows(job, source))
    assert sql(target, "SELECT count(*) FROM seen WHERE statement LIKE '%binary%'") == [(200,)]


METHODS = [name for name in dir(dict) if not name.startswith("_")]


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize("name", METHODS)
def test_a_column_named_like_a_method_of_dict_is_never_taken_for_the_method(name, target):
    sql(target, f'CREATE TABLE numbers (n INT PRIMARY KEY, step INT, "{name}" INT)')
    sql(target, f'CREATE TABLE copied (n INT, step INT, "{name}" INT, increment_id INT)')
    sql(target, "INSERT INTO numbers VALUES (1, 0, 7)")
    plain = {"n": 1, "step": 0, name: 7}
    with job_instance("load", target=target, tables=["copied"]) as job:
        for window in windows(job, target, lag=0):
            with window:
                for rows in window.chunks(window.read(), 5):
                    window.write("copied", rows)
    assert sql(target, f'SELECT n, "{name}" FROM copied') == [(1, 7)]
    [row] = rows
    for same in (row, pickle.loads(pickle.dumps(row)), copy.copy(row)):
        assert (same, same.n, same[name], {**same}) == (plain, 1, 7, plain)
        with pytest.raises(UsageError, match=rf"a column '{name}'.*row\['{name}'\]"):
            getattr(same, name)
    for convert, calls in [
        (dict, "keys"),
        (lambda row: json.loads(json.dumps(row)), "items"),
        (lambda row: pandas.DataFrame([row]).to_dict("records")[0], "keys"),
    ]:
        if name == calls:
            with pytest.raises(UsageError, match=f"a column '{name}'"):
                convert(row)
        else:
            assert convert(row) == plain
    del row[name]
    assert callable(getattr(row, name))
