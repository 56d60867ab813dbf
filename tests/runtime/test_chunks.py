"""`chunks` skips what was committed, and only if it can prove that those are the same items."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, pairwise
from queue import SimpleQueue
from threading import Thread

import pandas as pd
import pytest
import sqlalchemy as sa

from etlmanage import CannotClear, SourceError, UsageError, WorkFailed, job_instance
from etlmanage.db import close_all
from tests.support import sql
from tests.support.rows import create_table, numbers, put


class Boom(Exception):
    pass


def load(target, items, *, fail_at=None, size=3, before=None, **options):
    """Returns the items that the loop was given."""
    given = []
    with suppress(Boom), job_instance("load", target=target, **options) as job:
        if before:
            before(job)
        for chunk in job.chunks(items, size):
            given += chunk
            put(job, chunk)
            if fail_at in chunk:
                raise Boom
    return given


def test_a_resumed_run_skips_what_was_committed_whatever_its_chunk_size(target):
    load(target, range(10), fail_at=7)
    assert numbers(target) == list(range(6))
    assert load(target, iter(range(12)), size=4) == list(range(6, 12))
    assert numbers(target) == list(range(12))


@pytest.mark.parametrize("kind", [list, iter])
def test_other_items_clear_the_increment_and_start_it_over(target, kind):
    load(target, range(10), fail_at=7, tables=["loaded"])
    changed = [99, *range(10)]
    assert load(target, kind(changed), tables=["loaded"]) == changed
    assert numbers(target) == sorted(changed)


def test_fewer_items_are_other_items(target):
    load(target, range(10), fail_at=7, tables=["loaded"])
    load(target, range(4), tables=["loaded"])
    assert numbers(target) == list(range(4))


def test_other_items_stop_a_job_that_cannot_clear(target):
    load(target, range(10), fail_at=7)
    with pytest.raises(CannotClear, match="not those of the earlier attempt"):
        load(target, range(1, 10))
    assert numbers(target) == list(range(6))


def test_work_ahead_of_the_loop_is_done_once(control_url, target):
    sql(target, "INSERT INTO loaded VALUES (-5, 0)")

    def empty_then_header(job):
        job.connection.execute(sa.text("DELETE FROM loaded"))
        put(job, [-1])

    load(target, range(10), fail_at=7, before=empty_then_header)
    load(target, range(10), before=empty_then_header)
    assert numbers(target) == [-1, *range(10)]
    assert sql(control_url, "SELECT count_output FROM etl_increment") == [(11,)]


def test_starting_over_does_not_lose_the_work_ahead_of_the_loop(target):
    options = {"before": lambda job: put(job, [-1]), "tables": ["loaded"]}
    load(target, range(10), fail_at=7, **options)
    with pytest.raises(SourceError, match="Run the job again"):
        load(target, range(1, 10), **options)
    load(target, range(1, 10), **options)
    assert numbers(target) == [-1, *range(1, 10)]


def test_leaving_the_loop_early_leaves_the_work_unfinished(target):
    with pytest.raises(WorkFailed, match="early"), job_instance("load", target=target) as job:
        for chunk in job.chunks(range(10), 3):
            put(job, chunk)
            if 4 in chunk:
                break
    assert numbers(target) == [0, 1, 2]
    load(target, range(10))
    assert numbers(target) == list(range(10))


def test_calls_that_a_resumed_run_would_misread_are_refused(control_url):
    with job_instance("load") as job:
        with pytest.raises(UsageError, match="at least 1"):
            job.chunks([1], 0)
        for _ in job.chunks([1]):
            with pytest.raises(UsageError, match="part of a chunk"):
                job.checkpoint(1)
        with pytest.raises(UsageError, match="two chunks"):
            job.chunks([2])
        job.checkpoint("second part")
        assert list(job.chunks([2])) == [[2]]


@dataclass
class Order:
    id: int


class Plain:
    def __init__(self, id):
        self.id = id


def long_frame(id):
    return pd.DataFrame({"n": [*range(500), id, *range(500)]})


MAKERS = [Order, Plain, long_frame, lambda id: {(1, 2): id}, lambda id: {id, "a", "b"}, bytes]


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize("make", MAKERS)
def test_items_are_compared_by_content(control_url, make):
    def first_chunk_then_fail(ids):
        with pytest.raises(Boom), job_instance("load") as job:
            for place, _ in enumerate(job.chunks(map(make, ids), 1)):
                if place:
                    raise Boom
                job.checkpoint()
        return job.position

    assert first_chunk_then_fail([1, 2, 3]) == 1
    assert first_chunk_then_fail([1, 2, 3]) == 2
    with pytest.raises(CannotClear):
        first_chunk_then_fail([1, 7, 3])


def by_executor(chunks):
    with ThreadPoolExecutor(2) as pool:
        yield from pool.map(list, chunks)


def one_ahead(chunks):
    return (chunk for chunk, _ in pairwise(chain(chunks, [None])))


def by_thread(chunks):
    ready = SimpleQueue()
    thread = Thread(target=lambda: [*map(ready.put, chunks), ready.put(None)])
    thread.start()
    try:
        yield from iter(ready.get, None)
    finally:
        thread.join()


def handed_on(chunks):
    yield from (chunk for chunk in chunks)


def handed_on_to_an_executor(chunks):
    return by_executor(handed_on(chunks))


def after_the_first(chunks):
    yield next(chunks)
    yield from list(chunks)


@pytest.mark.parametrize("header", [[], [-1]])
def test_reading_ahead_loses_no_chunk(target, header):
    def run(name, ahead, fail_at=None):
        with job_instance(name, target=target) as job:
            for item in job.items("keys", ["only"]):
                with item:
                    put(item, header)
                    for chunk in ahead(item.chunks(range(10), 2)):
                        if fail_at in chunk:
                            raise Boom
                        put(item, chunk)

    for ahead in (by_executor, list, one_ahead, by_thread, after_the_first):
        with pytest.raises(Boom):
            run(ahead.__name__, ahead, fail_at=4)
        run(ahead.__name__, ahead)
        assert numbers(target) == [*header, *range(10)], ahead
        sql(target, "DELETE FROM loaded")


def by_comprehension(chunks):
    return [chunk for chunk in chunks]  # noqa: C416


def by_loop(chunks):
    kept = []
    for chunk in chunks:
        kept.append(chunk)
    return kept


AHEAD = [by_executor, list, by_thread, handed_on_to_an_executor, by_comprehension, by_loop]


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize("confirms", [True, False])
@pytest.mark.parametrize("ahead", [*AHEAD, one_ahead, after_the_first, iter, handed_on])
def test_reading_ahead_without_a_target_loses_no_chunk(control_url, ahead, confirms):
    sent = []
    for fail_at in (4, None):
        with suppress(Boom), job_instance("send") as job:
            for chunk in ahead(job.chunks(range(10), 2)):
                if fail_at in chunk:
                    raise Boom
                sent += chunk
                if confirms:
                    job.checkpoint()
    assert set(sent) == set(range(10))
    if confirms and ahead in (iter, handed_on):
        assert len(sent) == 10, "a plain loop resumes at its chunk"


def test_a_loop_that_confirms_nothing_is_told_so_and_still_skips_what_was_committed(
    control_url, caplog
):
    with pytest.raises(Boom), job_instance("send") as job:
        for chunk in job.chunks(range(6), 2):
            job.checkpoint()
            if 2 in chunk:
                raise Boom
    assert "Call checkpoint()" not in caplog.text
    with job_instance("send") as job:
        assert list(job.chunks(range(6), 2)) == [[2, 3], [4, 5]]
    assert caplog.text.count("Call checkpoint()") == 1


def test_chunks_that_were_read_ahead_after_the_first_are_not_committed_by_a_step(target):
    def write(step, chunks, fails):
        if fails:
            raise Boom
        put(step, chain(*chunks))

    for fails in (True, False):
        with suppress(Boom), job_instance("load", target=target, params={"day": 1}) as job:
            chunks = job.chunks(range(10), 2)
            put(job, next(chunks, []))
            job.step("rest", write, list(chunks), fails)
    assert numbers(target) == list(range(10))


def test_a_loop_that_filters_whole_chunks_loads_each_row_once_and_may_be_followed_by_a_step(target):
    for fail_at in (8, None):
        with suppress(Boom), job_instance("load", target=target, params={"day": 1}) as job:
            for chunk in job.chunks(range(10), 2):
                if fail_at in chunk:
                    raise Boom
                put(job, [n for n in chunk if n not in (2, 3)])
            job.step("after", lambda step: put(step, [99]))
    assert numbers(target) == [0, 1, *range(4, 10), 99]


def test_chunks_that_are_written_through_the_driver_are_checkpoints(target):
    with pytest.raises(Boom), job_instance("load", target=target) as job:
        cursor = job.dbapi.cursor()
        for chunk in job.chunks(range(10), 1):
            cursor.execute(f"INSERT INTO loaded VALUES ({chunk[0]}, 0)")
            if chunk == [3]:
                raise Boom
    assert numbers(target) == [0, 1, 2]


def test_chunks_that_were_read_ahead_for_a_step_are_not_committed_before_it(target):
    with pytest.raises(UsageError, match="uncommitted work"):
        with job_instance("load", target=target) as job:
            put(job, [-1])
            chunks = list(job.chunks(range(10), 2))
            job.step("write", lambda step: put(step, chain(*chunks)))
    assert numbers(target) == []


LOOKUPS = {
    "sqlite": "SELECT * FROM json_each('[1]')",
    "postgresql": "SELECT nextval('keys')",
    "mysql": "SELECT 'delete'",
    "duckdb": "SELECT 'delete'",
}


@pytest.mark.each_server
@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb")
@pytest.mark.parametrize("how", ["lookup", "temporary table"])
def test_a_chunk_that_reaches_no_lasting_table_is_no_checkpoint(target, how):
    kind = sa.make_url(target).get_backend_name()
    if kind == "postgresql":
        sql(target, "CREATE SEQUENCE keys")
    for fail_at in (6, None):
        close_all()  # as a new process would, without the temporary table
        with suppress(Boom), job_instance("load", target=target) as job:
            kept, run = [], job.connection.exec_driver_sql
            for chunk in job.chunks(range(10), 2):
                if fail_at in chunk:
                    raise Boom
                kept += chunk
                if how == "lookup":
                    run(LOOKUPS[kind]).all()
                else:
                    run("CREATE TEMPORARY TABLE IF NOT EXISTS stage (n INT)")
                    run(f"INSERT INTO stage VALUES ({chunk[0]})")
            put(job, kept)
    assert numbers(target) == list(range(10))


@pytest.mark.servers("mariadb", "sqlite", "duckdb")
def test_rows_that_are_streamed_from_the_target_itself_all_arrive(target):
    create_table(target, "source")
    sql(target, "INSERT INTO source VALUES " + ", ".join(f"({n}, 0)" for n in range(9)))
    with job_instance("load", target=target) as job:
        query = sa.text("SELECT n FROM source ORDER BY n").execution_options(yield_per=2)
        for chunk in job.chunks(job.connection.scalars(query), 2):
            put(job, chunk)
    assert numbers(target) == list(range(9))
