"""AirflowSkipException, without Airflow: `make airflow` raises the real one."""

from contextlib import suppress

import pytest

from etlmanage import ControlDb, WorkFailed, job_instance
from tests.support.rows import numbers, put
from tests.support.runs import runs

pytestmark = pytest.mark.servers("sqlite")

Skip = type("AirflowSkipException", (Exception,), {"__module__": "airflow.sdk.exceptions"})


def skip(step=None, key=None):
    raise Skip("a holiday")


def load(target, **options):
    return job_instance("load", target=target, tables=["loaded"], **options)


def test_a_skip_succeeds_and_commits_nothing_more(target, control_url):
    with pytest.raises(Skip), load(target) as job:
        put(job, [1])
        skip()
    [run] = runs(control_url)
    assert (run.status, run.return_code, run.open_since) == ("succeeded", 0, None)
    assert (run.message, run.count_output) == ("AirflowSkipException: a holiday", 0)
    assert numbers(target) == ControlDb().check() == []
    with job_instance("next") as job:
        assert len(job.upstream("load")) == 0


def test_after_a_skip_in_a_step_the_next_run_starts_afresh_and_clears_what_was_half_done(target):
    def half(step):
        put(step, [2])
        step.checkpoint("page 1")
        put(step, [3])
        skip()

    with pytest.raises(Skip), load(target) as job:
        job.step("first", lambda step: put(step, [1]))
        job.step("second", half)
    assert (numbers(target), ControlDb().check()) == ([1, 2], [])
    with load(target) as job:
        assert job.step("first", lambda step: "again") == "again"
    assert numbers(target) == [1]


def test_steps_side_by_side_hand_the_skip_on_unless_one_has_failed(control_url):
    with pytest.raises(Skip), job_instance("load") as job:
        job.parallel({"skips": skip, "works": lambda step: None})
    assert ControlDb().check() == []
    with pytest.raises(WorkFailed), job_instance("load") as job:
        job.parallel({"skips": skip, "fails": lambda step: 1 / 0})
    assert [one.kind for one in ControlDb().check()] == ["failed"]


def test_a_skip_hides_no_failure(control_url):
    with pytest.raises(WorkFailed, match="ZeroDivision"), job_instance("load") as job:
        with suppress(ZeroDivisionError):
            job.step("fails", lambda step: 1 / 0)
        skip()
    assert [one.kind for one in ControlDb().check()] == ["failed"]


def test_only_airflows_own_exception_and_its_subclasses_are_a_skip(control_url):
    for kind in (type("Holiday", (Skip,), {}), type("AirflowSkipException", (Exception,), {})):
        with pytest.raises(kind), job_instance("load"):
            raise kind
    assert [run.status for run in runs(control_url)] == ["succeeded", "failed"]


@pytest.mark.parametrize("how", ["loop", "map", "atomic step"])
def test_an_increment_that_a_skip_cuts_short_is_left_for_the_next_run(target, how):
    def work(item):
        put(item, [item.key])
        if item.key == holiday:
            skip()

    def loop(job):
        for item in job.items("keys", [1, 2]):
            with item:
                work(item)

    def run():
        with load(target, atomic=how == "atomic step") as job:
            if how == "map":
                job.map(work, job.items("keys", [1, 2]))
            elif how == "loop":
                loop(job)
            else:
                job.step("loop", loop)

    holiday = 2
    with pytest.raises(Skip):
        run()
    assert (numbers(target), ControlDb().check()) == ([] if how == "atomic step" else [1], [])
    holiday = None
    run()
    assert (numbers(target), ControlDb().check()) == ([1, 2], [])
