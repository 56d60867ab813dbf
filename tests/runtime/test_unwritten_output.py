"""An increment is not done with output that never reached its transaction."""

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Session

from etlmanage import UsageError, job_instance
from tests.support import sql
from tests.support.loads import load_one, statuses
from tests.support.rows import numbers, put

with_savepoints = pytest.mark.servers("sqlite", "postgresql", "mariadb")


class Base(DeclarativeBase):
    pass


class Loaded(Base):
    __tablename__ = "loaded"
    n = sa.Column(sa.BigInteger, primary_key=True, autoincrement=False)
    increment_id = sa.Column(sa.BigInteger)


def load(target, write, name="load", **options):
    def body(item):
        write(item, [Loaded(n=n, increment_id=item.id) for n in range(3)])
        item.count(output=3)

    load_one(target, body, name, tables=["loaded"], **options)


def left_open(item, objects):
    Session(item.connection).add_all(objects)


def closed(item, objects):
    with Session(item.connection) as session:
        session.add_all(objects)


def merged(item, objects):
    with Session(item.connection) as session:
        for one in objects:
            session.merge(one)  # each flushes the one before


def beside_a_log(item, objects):
    item.connection.execute(sa.text("INSERT INTO loaded VALUES (-1, 0)"))
    closed(item, objects)


def past_a_checkpoint(item, objects):
    with Session(item.connection) as session:
        session.add_all(objects)
        item.checkpoint(3)
        session.commit()


def test_objects_that_a_session_has_not_flushed_stop_the_increment(target):
    for write in (left_open, closed, merged, beside_a_log, past_a_checkpoint):
        with pytest.raises(UsageError, match=r"not flushed.*session\.commit"):
            load(target, write, write.__name__)
        assert (numbers(target), statuses(write.__name__)) == ([], ["failed"])


@with_savepoints
def test_a_session_whose_savepoint_is_never_committed_stops_the_increment(target):
    def write(item, objects):
        item.connection.execute(sa.text("INSERT INTO loaded VALUES (-1, 0)"))
        with Session(item.connection, join_transaction_mode="create_savepoint") as session:
            session.add_all(objects)
            session.flush()

    with pytest.raises(UsageError, match="not flushed or committed 3"):
        load(target, write)


@pytest.mark.parametrize("end", [Session.commit, Session.flush])
def test_a_session_that_is_committed_or_flushed_loads_its_objects(target, end):
    def write(item, objects):
        with Session(item.connection) as session:
            session.add_all(objects)
            end(session)

    load(target, write)
    assert numbers(target) == [0, 1, 2]


@pytest.mark.parametrize("atomic", [False, True])
def test_output_that_is_counted_and_not_written_stops_a_first_load(target, atomic):
    with pytest.raises(UsageError, match="wrote nothing through its connection"):
        with job_instance("load", target=target, tables=["loaded"], atomic=atomic) as job:
            for item in job.items("keys", [1, 2]):
                with item:
                    put(item, [1]) if item.key == 1 else item.count(output=1)
    assert statuses("load")[1] == "failed"


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "mariadb")
def test_rows_of_a_connection_of_its_own_are_not_loaded_twice_once_the_script_is_mended(target):
    def own(item, objects):
        sql(target, f"INSERT INTO loaded VALUES (0, {item.id})")

    with pytest.raises(UsageError, match="connection of your own"):
        load(target, own)
    load_one(target, lambda item: put(item, [0]), tables=["loaded"])
    assert numbers(target) == [0]


def test_right_ways_to_count_are_not_stopped(target):
    options = {"target": target, "tables": ["loaded"]}
    with job_instance("total at the end", **options) as job:
        for chunk in job.chunks([1, 2], 1):
            job.dbapi.cursor().execute(f"INSERT INTO loaded VALUES ({chunk[0]}, 0)")
        job.count(output=2)
    with job_instance("all were there", **options) as job:
        job.connection.execute(sa.text("INSERT INTO loaded SELECT * FROM loaded WHERE n < 0"))
        job.count(output=2)
    with job_instance("by its steps", **options) as job:
        job.step("part", lambda step: put(step, [3]))
        job.chunked("export", read=lambda step: [1], write=lambda step, items: None)
        job.count(output=1)
    with job_instance("elsewhere", cleanup=print, **options) as job:
        job.count(output=1)
    assert numbers(target) == [1, 2, 3]


@with_savepoints
def test_a_last_row_that_a_savepoint_undoes_is_no_reason_to_stop(target):
    def body(item):
        put(item, [1])
        with item.connection.begin_nested() as savepoint:
            put(item, [2])
            savepoint.rollback()

    load_one(target, body, tables=["loaded"])
    assert numbers(target) == [1]


@pytest.mark.servers("postgresql", "sqlite")
def test_a_step_of_an_atomic_job_may_find_all_its_rows_there(target):
    def insert(step):
        once = "INSERT INTO loaded SELECT 1, 0 WHERE NOT EXISTS (SELECT 1 FROM loaded)"
        step.connection.execute(sa.text(once))
        step.count(output=1)

    with job_instance("load", target=target, tables=["loaded"], atomic=True) as job:
        job.partitions("twice", lambda step, key: insert(step), [1, 2])
    assert numbers(target) == [1]


@pytest.mark.servers("postgresql")
def test_a_failed_flush_raises_its_own_error(target):
    sql(target, "ALTER TABLE loaded ADD CHECK (n < 2)")

    def write(item, objects):
        with Session(item.connection) as session, session.begin():
            session.add_all(objects)

    with pytest.raises(sa.exc.IntegrityError):
        load(target, write)
