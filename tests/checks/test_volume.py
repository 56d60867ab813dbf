"""`expect_rows`, and the gauges for rows."""

from contextlib import suppress

import pytest

from etlmanage import ControlDb, UsageError, job_instance
from tests.support import cli
from tests.support.history import Boom, load_days, ok, succeed

pytestmark = pytest.mark.usefixtures("control_url")


def problems_after(rows, expected):
    succeed("load", {"output": rows}, expect_rows=expected)
    return [one.kind for one in ControlDb().check()]


def test_a_run_outside_the_bounds_is_reported_until_accepted_or_normal():
    assert [problems_after(rows, (1, 100)) for rows in (1, 0, 100, 101)] == [[], ["volume"]] * 2
    assert "an output of 101, and the most expected is 100" in cli("check").stdout
    ok("accept", "load", "--reason", "a sale")
    ok("check")
    assert (problems_after(101, (1, 100)), problems_after(101, None)) == (["volume"], ["volume"])


def test_a_multiple_is_of_the_median_of_recent_runs_with_rows():
    expected = ("0.5x", " 5 X")
    assert not any(problems_after(rows, expected) for rows in (0, 10, 90_000, 100, 100, 100))
    assert [bool(problems_after(rows, expected)) for rows in (500, 501, 49, 50)] == [0, 1, 1, 0]
    assert all(problems_after(0, expected) for _ in range(12))
    assert "least expected is 50 (0.5 times the median" in cli("check").stdout


def test_neither_a_resumed_run_nor_a_replay_is_a_surprise():
    load_days("load", 4, fail_on=3, expect_rows=(30, 30))
    load_days("load", 4, expect_rows=(30, 30))
    ok("check")
    ControlDb().replay("load", all=True)
    load_days("load", 7, expect_rows=(30, 30))
    ok("check")
    with suppress(Boom), job_instance("load", expect_rows=(30, 30)):
        raise Boom
    assert [one.kind for one in ControlDb().check()] == ["failed"]


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize(
    "bad", [5, "5x", (1,), (-1, None), ("1,000", None), (True, 2), (9, 1), ("5x", None), (0, ".5x")]
)
def test_bad_bounds_are_refused(bad):
    with pytest.raises(UsageError, match=r"expect_rows=.*Give \(low, high\)"):
        job_instance("load", expect_rows=bad)


def test_prometheus_has_the_rows_and_the_duration():
    succeed("load", {"output": 7, "rejected": 2})
    text, labels = ok("check", "--format", "prometheus"), '{etl_job="load",work_item=""}'
    assert f"etlmanage_last_success_output_rows{labels} 7.0" in text
    assert f"etlmanage_last_success_rejected_rows{labels} 2.0" in text
    assert f"etlmanage_last_success_duration_seconds{labels}" in text


def test_an_empty_load_after_a_failed_try_is_reported():
    """A job without a source starts over, so the failed try's rows say nothing of this one."""
    with suppress(KeyError), job_instance("load", expect_rows=(1, None)) as job:
        job.count(output=100)
        raise KeyError
    assert problems_after(0, (1, None)) == ["volume"]
