"""Which run resumes which, and what an operator can say about it."""

from functools import partial

import pytest

from etlmanage import CannotClear, ControlDb, UnfinishedRun, UsageError, job_instance
from tests.support import cli, rows, sql
from tests.support.steps import Boom, fail, load, load_item, outputs, statuses, unresolved

sqlite_only = pytest.mark.servers("sqlite")


@pytest.fixture
def nightly(control_url, target_url):
    """`nightly(10)` loads 11 in one step, and 12 and 13 in two chunks of another."""
    rows.create_table(target_url)

    def second(step, day, broken):
        for chunk in step.chunks([day + 2, day + 3], 1):
            rows.put(step, chunk)
            if broken and chunk == [day + 3]:
                fail()

    def run(day, broken=False, **options):
        options = {"target": target_url, "tables": ["loaded"], **options}
        with job_instance("nightly", **options) as job:
            run.id = job.id
            job.step("first", load, day + 1)
            job.step("second", second, day, broken)

    return run


def failed_run(nightly, day, **options):
    with pytest.raises(Boom):
        nightly(day, broken=True, **options)
    return nightly.id


def test_tuesday_does_not_skip_the_steps_that_monday_finished(nightly, control_url, target_url):
    monday = failed_run(nightly, 10)
    for _ in range(2):
        with pytest.raises(UnfinishedRun, match=f"nightly/first.*etlmanage resume {monday}"):
            nightly(20)
    assert rows.numbers(target_url) == [11, 12]
    assert statuses(control_url)["nightly"] == "failed"

    ControlDb().resume(monday)
    again = failed_run(nightly, 10)
    with pytest.raises(UnfinishedRun, match=f"etlmanage resume {again}"):  # approved once only
        nightly(20)
    nightly(10, resume=True)
    nightly(20)

    assert rows.numbers(target_url) == [11, 12, 13, 21, 22, 23]
    assert unresolved(control_url) == []


def test_starting_afresh_clears_half_done_work_and_keeps_finished_steps(
    nightly, control_url, target_url
):
    assert len(ControlDb().abandon(failed_run(nightly, 10))) == 1
    failed_run(nightly, 20)
    assert rows.numbers(target_url) == [11, 21, 22]

    nightly(30, resume=False)
    assert rows.numbers(target_url) == [11, 21, 31, 32, 33]
    assert unresolved(control_url) == []


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_params_say_which_run_is_resumed(nightly, control_url, target_url):
    monday = failed_run(nightly, 10, params={"day": 10})
    nightly(20, params={"day": 20})
    assert ("etl_instance", monday) in unresolved(control_url)
    assert [problem.job for problem in ControlDb().check()] != []

    nightly(10, params={"day": 10})
    assert rows.numbers(target_url) == [11, 12, 13, 21, 22, 23]
    assert ControlDb().check() == []


@sqlite_only
def test_half_done_work_that_cannot_be_cleared_stops_the_job(nightly, target_url):
    monday = failed_run(nightly, 10, tables=[])
    assert cli("abandon", monday).exit_code == 0
    with pytest.raises(CannotClear, match=f"etlmanage abandon {monday} --keep-rows"):
        nightly(20, tables=[])

    assert cli("abandon", monday, "--keep-rows").exit_code == 0
    nightly(20, tables=[])
    assert rows.numbers(target_url) == [11, 12, 21, 22, 23]


@sqlite_only
def test_cleanup_is_called_for_the_step_that_was_abandoned(control_url):
    cleaned, ids = [], []

    def upload(step):
        ids.append(step.increment_id)
        step.checkpoint("page 1")
        fail()

    nightly = partial(job_instance, "nightly", cleanup=lambda one: cleaned.append(one.id))
    with pytest.raises(Boom), nightly() as job:
        job.step("upload", upload)
    with nightly(resume=False) as job:
        assert job.step("upload", lambda step: step.position) is None

    assert cleaned == ids


@sqlite_only
def test_only_an_open_run_of_a_job_can_be_resumed_or_abandoned(nightly, control_url):
    monday = failed_run(nightly, 10)
    [(step,)] = sql(control_url, "SELECT id FROM etl_instances WHERE job = 'nightly/second'")
    assert cli("resume", monday).exit_code == 0
    nightly(10)

    for action in (ControlDb().resume, ControlDb().abandon):
        for id, message in [(step, "is a step"), (monday, "was resumed"), (nightly.id, "nothing")]:
            with pytest.raises(UsageError, match=message):
                action(id)


@sqlite_only
def test_steps_with_sources_need_no_decision(control_url, target_url):
    def run(keys, last):
        with job_instance("nightly", target=target_url) as job:
            job.step("inbox", lambda step: step.map(load_item, step.items("inbox", keys)))
            job.step("last", last)

    rows.create_table(target_url)
    with pytest.raises(Boom):
        run([1], fail)
    run([1, 2], lambda step: load(step, 3))

    assert rows.numbers(target_url) == [1, 2, 3]


KILLED_AFTER_COMMIT = """
    import sys
    import sqlalchemy as sa
    from etlmanage import job_instance
    from tests.support.steps import die, load

    def doomed(step):
        connection = step.connection

        @sa.event.listens_for(connection.engine, "reset")  # committed, and not yet in the ledger
        def after_commit(*_):
            die()

        return load(step, 1, 2)

    with job_instance("nightly", params={"day": 1}, target=sys.argv[1]) as job:
        job.step("group", lambda step: step.step("first", doomed))
"""


def test_a_step_killed_after_its_commit_is_finished(control_url, target_url, script):
    rows.create_table(target_url)
    assert script.run(KILLED_AFTER_COMMIT, target_url, check=False).returncode == -9
    assert statuses(control_url)["nightly/group/first"] == "running"

    with job_instance("nightly", params={"day": 1}, target=target_url) as job:
        assert job.step("group", lambda step: step.step("first", fail)) == 3

    assert rows.numbers(target_url) == [1, 2]
    assert statuses(control_url)["nightly/group/first"] == "succeeded"
    assert outputs(control_url, "nightly") == [2, 0]
