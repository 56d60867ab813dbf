"""What a plan hands out, in which order, and what a block makes of a failure."""

import pytest

from etlmanage import UsageError, WorkFailed, job_instance
from tests.support import sql


def statuses(control_url):
    return sql(control_url, "SELECT item_key, status, attempts FROM etl_increment ORDER BY id")


def test_looking_at_a_plan_changes_nothing(control_url):
    with job_instance("load") as job:
        plan = job.items("items", ["a", "b"])
        assert (len(plan), bool(plan)) == (2, True)
        assert [(one.id, one.key) for one in plan.pending] == [(None, "a"), (None, "b")]
    assert statuses(control_url) == []


def test_a_caught_failure_lets_the_others_go_on_and_fails_the_run(control_url):
    with pytest.raises(WorkFailed, match="ZeroDivisionError") as raised:
        with job_instance("load") as job:
            for item in job.items("items", [1, 0, 2]):
                try:
                    with item:
                        job.count(input=1, inverse=int(1 / item.key))
                except ZeroDivisionError:
                    continue
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    assert statuses(control_url) == [("1", "done", 1), ("0", "failed", 1), ("2", "done", 1)]
    with job_instance("load") as job:
        assert job.previous("failed").counts == {"input": 2, "inverse": 1}
        assert [one.key for one in job.items("items", [3]).pending] == [0, 3]


def test_a_failure_that_a_second_pass_mends_does_not_fail_the_run(control_url):
    with job_instance("load") as job:
        plan = job.items("items", ["a"])
        with pytest.raises(KeyError), next(iter(plan)):
            raise KeyError
        with next(iter(plan)):
            pass
    assert statuses(control_url) == [("a", "done", 2)]


def test_asking_for_the_next_without_entering_is_an_error_and_loses_nothing(control_url):
    with pytest.raises(UsageError, match="never entered"), job_instance("load") as job:
        list(job.items("items", ["a", "b"]))
    with job_instance("load") as job:
        assert [one.key for one in job.items("items", ["a", "b"]).pending] == ["a", "b"]


def test_break_gives_the_increment_back_without_an_attempt(control_url):
    with job_instance("load") as job:
        for item in job.items("items", ["a", "b"]):
            id = item.id
            break
    assert statuses(control_url) == [("a", "queued", 0)]
    with job_instance("load") as job, next(iter(job.items("items", []))) as item:
        assert (item.id, item.attempt) == (id, 1)


def test_an_increment_is_of_no_use_outside_its_block(control_url):
    with job_instance("load") as job:
        for item in job.items("items", ["a"]):
            with pytest.raises(UsageError, match="inside its `with` block"):
                item.count(output=1)
            with item:
                pass
            with pytest.raises(UsageError, match="once"), item:
                pass
        with pytest.raises(UsageError, match="no increment of its own"):
            _ = job.increment_id


@pytest.mark.servers("sqlite")
def test_the_progress_bar_counts_increments_on_standard_error(control_url, capsys):
    with job_instance("load") as job:
        for item in job.items("[bold]items", ["a", "b"]).progress():
            with item:
                pass
    shown = capsys.readouterr()
    assert (shown.out, "[bold]items" in shown.err, "2/2" in shown.err) == ("", True, True)
