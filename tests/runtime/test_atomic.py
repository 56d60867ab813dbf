"""Atomic jobs: everything commits at once, or nothing does."""

import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, UsageError, WorkFailed, job_instance
from tests.support import rows, sql
from tests.support.steps import Boom, fail, load, load_item, outputs, running, statuses, unresolved

sqlite_only = pytest.mark.servers("sqlite")
EVERYTHING = [1, 2, 3, 4, 5, 6, 7, 8, 106, 107]


@pytest.fixture
def nightly(control_url, target_url):
    rows.create_table(target_url)
    return partial(job_instance, "nightly", target=target_url, tables=["loaded"], atomic=True)


def workflow(target, at_end=lambda job: None, **options):
    """Steps, partitions, chunks, a nested job with increments, and its consumer."""

    def in_chunks(step):
        for chunk in step.chunks([4, 5], 1):
            rows.put(step, chunk)

    declared = {"target": target, "tables": ["loaded"]}
    with job_instance("nightly", params={"day": 1}, **declared, **options) as job:
        job.step("first", load, 1)
        job.partitions("p", load, [2, 3])
        job.parallel({"chunks": in_chunks})
        with job_instance("staging", **declared) as staging:
            staging.map(load_item, staging.items("inbox", [6, 7]))
        with job_instance("core", **declared) as core:
            for taken in core.upstream("staging"):
                with taken:
                    found = sa.select(sa.column("n")).select_from(sa.table("loaded"))
                    load(taken, 100 + taken.connection.scalar(found.where(taken.where())))
        with job_instance("summary", **declared) as summary:
            load(summary, 8)
        at_end(job)


def done(url):
    return sql(url, "SELECT id FROM etl_increments WHERE status = 'done'")


def test_a_failure_undoes_everything_and_stays_on_record(nightly, control_url, target_url):
    def look_then_fail(job):
        assert done(control_url) == []
        assert set(statuses(control_url).values()) == {"running"}
        fail()

    with pytest.raises(Boom):
        workflow(target_url, look_then_fail, atomic=True)

    assert rows.numbers(target_url) == done(control_url) == running(control_url) == []
    found = statuses(control_url)
    assert found.pop("nightly") == "failed"
    assert set(found.values()) == {"rolled_back"}
    assert sql(control_url, "SELECT DISTINCT return_code, count_output FROM etl_instances") == [
        (1, 0)
    ]

    workflow(target_url, atomic=True)

    assert rows.numbers(target_url) == EVERYTHING
    assert set(statuses(control_url).values()) == {"succeeded"}
    counts = [outputs(control_url, job) for job in ("nightly", "staging", "core", "summary")]
    assert counts == [[0, 5], [0, 2], [0, 2], [0, 1]]
    assert unresolved(control_url) == []


@sqlite_only
@pytest.mark.parametrize(("setting", "left"), [("1", []), (" True ", []), ("0", EVERYTHING)])
def test_the_environment_switches_one_script(nightly, target_url, monkeypatch, setting, left):
    monkeypatch.setenv("ETLMANAGE_ATOMIC", setting)
    with pytest.raises(Boom):
        workflow(target_url, fail)

    assert rows.numbers(target_url) == left


def test_a_caught_failure_undoes_everything_too(nightly, control_url, target_url):
    def in_step(job):
        job.step("a", fail)

    def in_increment(job):
        with next(iter(job.items("i", [1]))):
            fail()

    def in_nested_job(job):
        with job_instance("nested", target=target_url):
            fail()

    for failing in (in_step, in_increment, in_nested_job):
        with pytest.raises(WorkFailed, match="inside an atomic job"), nightly() as job:
            job.step("first", load, 1)
            with pytest.raises(Boom):
                failing(job)
            with pytest.raises(WorkFailed):
                job.step("later", sys.exit, 1)

    assert rows.numbers(target_url) == running(control_url) == []


def test_replays_commit_with_the_rest_or_not_at_all(nightly, control_url, target_url):
    def run(add, last):
        with nightly() as job:
            job.map(lambda item: load(item, item.key + add), job.items("i", [1, 2]))
            last()

    run(0, int)
    ControlDb().replay("nightly", increment=rows.increment_ids(target_url))
    with pytest.raises(Boom):
        run(10, fail)
    assert rows.numbers(target_url) == [1, 2]

    run(10, int)
    assert rows.numbers(target_url) == [11, 12]
    assert unresolved(control_url) == []


@sqlite_only
def test_a_rollback_keeps_what_an_earlier_plain_run_had_committed(nightly, target_url):
    def nested(last):
        with job_instance("nested", target=target_url) as job:
            for chunk in job.chunks([1, 2], 1):
                rows.put(job, chunk)
                if chunk == [2]:
                    last()

    with pytest.raises(Boom):
        nested(fail)
    with pytest.raises(Boom), nightly():
        nested(int)
        fail()
    with nightly():
        nested(int)

    assert rows.numbers(target_url) == [1, 2]


@pytest.mark.each_server
def test_what_would_break_the_transaction_is_refused(nightly, target_url):
    def nested():
        with job_instance("nested", target=target_url):
            pass

    with pytest.raises(Boom), nightly() as job, ThreadPoolExecutor(1) as threads:
        job.step("first", load, 1)
        for call in (nested, partial(job.step, "a", load, 2)):
            assert "switch atomic off" in str(threads.submit(call).exception())
        with pytest.raises(UsageError, match="another process cannot share"):
            job.parallel({"a": load}, executor=ProcessPoolExecutor())
        with pytest.raises(UsageError, match="would end the target's transaction"):
            job.connection.commit()
        commits = "TRUNCATE loaded" if target_url.startswith("mysql") else "/* done */ commit"
        with pytest.raises(UsageError, match="would end the target's transaction"):
            job.connection.execute(sa.text(commits))
        job.parallel({"b": lambda step: load(step, 2)}, executor=threads)  # one at a time, here
        fail()

    assert rows.numbers(target_url) == []


@sqlite_only
def test_a_subprocess_on_the_same_target_is_refused(nightly, target_url, script):
    source = "import sys, etlmanage\nwith etlmanage.job_instance('sub', target=sys.argv[1]): pass"
    with nightly():
        process = script.run(source, target_url, check=False)

    assert "cannot share that job's transaction" in process.stderr


@sqlite_only
def test_atomic_needs_a_target_and_a_clear_setting(nightly, monkeypatch):
    with pytest.raises(UsageError, match="Pass target="), job_instance("a", atomic=True):
        pass
    monkeypatch.setenv("ETLMANAGE_ATOMIC", "maybe")
    with pytest.raises(UsageError, match="1 or 0"), nightly(atomic=None):
        pass


INTERRUPTED = """
    import sys
    import sqlalchemy as sa
    from tests.support.steps import die
    from tests.runtime.test_atomic import workflow
    from tests.support.waiting import pause

    def wait(job):
        pause("waiting", job.id)

    def die_after_commit(job):
        sa.event.listen(job.connection.engine, "reset", lambda *_: die())

    workflow(sys.argv[1], globals()[sys.argv[2]], atomic=True)
"""


def test_a_kill_before_the_commit_leaves_nothing(nightly, control_url, target_url, script):
    process = script.spawn(INTERRUPTED, target_url, "wait")
    process.wait_for("waiting")
    process.kill()
    assert rows.numbers(target_url) == []

    workflow(target_url, atomic=True)

    assert rows.numbers(target_url) == EVERYTHING
    first = sql(control_url, "SELECT job, status FROM etl_instances ORDER BY id LIMIT 2")
    assert first == [("nightly", "dead"), ("nightly/first", "rolled_back")]
    assert unresolved(control_url) == []


def test_a_kill_after_the_commit_is_a_success(nightly, control_url, target_url, script):
    assert script.run(INTERRUPTED, target_url, "die_after_commit", check=False).returncode == -9
    assert (rows.numbers(target_url), done(control_url)) == (EVERYTHING, [])

    workflow(target_url, atomic=True)  # new work for the steps; the sources have none

    assert rows.numbers(target_url) == sorted([*EVERYTHING, 1, 2, 3, 4, 5, 8])
    assert outputs(control_url, "nightly") == [5, 5]
    assert outputs(control_url, "staging") == outputs(control_url, "core") == [2, 0]
    mine = "SELECT DISTINCT status FROM etl_instances WHERE job LIKE 'nightly%'"
    assert sql(control_url, mine) == [("succeeded",)]
    assert unresolved(control_url) == []


@pytest.mark.each_server
@pytest.mark.servers("sqlite", "postgresql")
def test_a_stop_rolls_back(nightly, control_url, target_url, script):
    process = script.spawn(INTERRUPTED, target_url, "wait")
    id = int(process.wait_for("waiting").split()[1])
    if target_url.startswith("sqlite"):
        process.signal(signal.SIGTERM)
    else:
        ControlDb().stop(id)

    assert process.wait() == 143
    assert rows.numbers(target_url) == running(control_url) == []
    found = statuses(control_url)
    assert (found.pop("nightly"), set(found.values())) == ("stopped", {"rolled_back"})


def test_its_steps_have_their_own_durations(target):
    with job_instance("load", target=target, atomic=True) as job:
        job.step("first", lambda step: None)
        job.step("second", lambda step: time.sleep(0.05))
    [first], [second] = (list(ControlDb().instances(f"load/{one}")) for one in ("first", "second"))
    assert first["started_at"] <= first["ended_at"] < second["ended_at"] - timedelta(seconds=0.02)
