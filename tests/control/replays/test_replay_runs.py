"""Replay of a job without a source, which is itself an increment, and of its steps."""

import pytest

from etlmanage import ControlDb, job_instance
from tests.support.loads import Boom, ledger, statuses
from tests.support.rows import increment_ids, numbers, put

# DuckDB is slow to open, so only the tests that turn on the kind of target add it.
pytestmark = pytest.mark.servers("sqlite", "postgresql", "mariadb")


def nightly(target, day, *, steps=("a", "b"), fail=None, add=0, params=True):
    """Each step, then the job, writes one row. Returns the job and the steps that ran."""
    ran = []

    def work(step, name):
        ran.append(name)
        put(step, [10 * day + "ab".index(name) + add])
        if name == fail:
            raise Boom

    given = {"day": day} if params else None
    with job_instance("nightly", params=given, target=target, tables=["loaded"]) as job:
        for name in steps:
            job.step(name, work, name)
        put(job, [10 * day + 9])
    return job, ran


def id_of(name):
    return next(row["id"] for row in ledger("nightly") if row["job"] == name)


def test_a_run_is_replayed_by_the_next_run_with_its_params(target):
    first, _ = nightly(target, 1, steps=())
    ControlDb().replay("nightly", instance=first.id)
    other, _ = nightly(target, 2, steps=())
    again, _ = nightly(target, 1, steps=())
    assert (other.is_replay, again.is_replay, again.increment_id) == (False, True, first.id)
    assert (numbers(target), increment_ids(target)) == ([19, 29], {first.id, other.id})

    ControlDb().retract("nightly", increment=first.id)
    nightly(target, 3, steps=())
    assert numbers(target) == [29, 39]


@pytest.mark.parametrize("params", [True, False])
def test_a_replayed_run_replays_its_steps_and_resumes_after_a_failure(target, params):
    first, _ = nightly(target, 1, params=params)
    ids = increment_ids(target)
    assert len(ControlDb().replay("nightly", instance=first.id).selected) == 3
    with pytest.raises(Boom):
        nightly(target, 1, params=params, fail="b", add=2)
    assert numbers(target) == [11, 12, 19]
    assert nightly(target, 1, params=params, add=2)[1] == ["b"]
    assert (numbers(target), increment_ids(target)) == ([12, 13, 19], ids)


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb")
def test_one_step_is_replayed_through_its_job(target):
    nightly(target, 1)
    ControlDb().replay("nightly/b", increment=id_of("nightly/b"))
    assert nightly(target, 1, add=2)[1] == ["b"]
    assert numbers(target) == [10, 13, 19]


@pytest.mark.parametrize("through", ["nightly", "nightly/b"])
def test_dropping_the_replay_of_a_step_leaves_the_next_run_to_new_work(target, through):
    control = ControlDb()
    nightly(target, 1, params=False)
    control.replay("nightly", increment=id_of("nightly/b"))
    control.replay("nightly", increment=id_of(through), cancel=True)
    assert statuses("nightly") == ["done"] * 3
    control.replay("nightly", increment=id_of("nightly/b"))
    control.skip("nightly", increment=id_of(through), reason="not needed")
    assert nightly(target, 2, params=False)[1] == ["a", "b"]
    assert numbers(target) == [10, 11, 19, 20, 21, 29]


@pytest.mark.parametrize("has_source", [False, True])
def test_the_replay_of_a_step_that_the_script_no_longer_has_holds_nothing_up(target, has_source):
    def run(*steps):
        ran = []
        with job_instance("nightly", target=target, tables=["loaded"]) as job:
            if has_source:
                job.items("keys", [])
            for name in steps:
                job.step(name, lambda step: ran.append(step.name))
        return ran

    run("a", "b")
    ControlDb().replay("nightly", increment=id_of("nightly/b"))
    run("a")
    assert run("a") == ["nightly/a"]
