"""The `etl` fixture, as a user's tests meet it."""

from datetime import datetime, timedelta, timezone

import pytest

from etlmanage import NotFound, job_instance
from tests.support import rows
from tests.support.steps import Boom, fail, load

pytest_plugins = ["pytester"]


def load_days(etl):
    with job_instance("days", target=etl.target, expect_every="1d") as job:
        for window in job.time_windows("days", start="2020-01-01", size="1d", whole=True, lag=0):
            with window:
                window.count(output=1, pages=2)


def test_the_clock_ends_windows_and_dates_the_record(etl):
    etl.set_time("2020-01-05 12:00")
    load_days(etl)
    assert etl.last("days").counts == {"output": 4, "pages": 8}

    etl.advance("2d")
    assert [problem.job for problem in etl.check()] == ["days"]
    load_days(etl)

    last = etl.last("days")
    assert last.count_output == 2
    assert abs(last.started_at - datetime(2020, 1, 7, 12, tzinfo=timezone.utc)) < timedelta(hours=1)
    assert [row["status"] for row in etl.increments("days")] == ["done"] * 6
    assert etl.check() == []


def test_moving_the_clock_inside_a_run_does_not_end_it(etl):
    with job_instance("slow"):
        etl.advance("3h")
        assert etl.last("slow").status == "running"

    assert etl.last("slow").duration >= timedelta(hours=3)


def test_a_step_runs_alone_and_resumes(etl):
    def copy(step, broken):
        for chunk in step.chunks(step.params["numbers"], 1):
            rows.put(step, chunk)
            if broken in chunk:
                fail()
        return step.attempt

    etl.sql("CREATE TABLE loaded (n, increment_id)")
    with pytest.raises(Boom):
        etl.step(copy, 2, params={"numbers": [1, 2]})
    assert etl.last("test/step").message == "Boom: on purpose"

    assert etl.step(copy, None, params={"numbers": [1, 2]}) == 2
    assert etl.step(load, 3) == 3
    assert etl.sql("SELECT n FROM loaded WHERE n > ?", 0) == [(1,), (2,), (3,)]


def test_a_job_that_has_not_run_is_not_found(etl):
    with pytest.raises(NotFound, match="no job 'days'"):
        etl.last("days")


def test_each_of_a_users_tests_gets_its_own_database_and_never_the_real_one(pytester, monkeypatch):
    real = pytester.path / "real.db"
    monkeypatch.setenv("ETLMANAGE_URL", f"sqlite:///{real}")
    monkeypatch.setenv("ETLMANAGE_ATOMIC", "not for tests")
    pytester.makepyfile(
        """
        import os, subprocess, sys
        import pytest
        from etlmanage import job_instance

        @pytest.mark.parametrize("again", [False, True])
        def test_first_run(etl, again):
            assert etl.now.year > 2020
            etl.set_time("2020-01-01")
            with job_instance("orders") as job:
                assert job.previous() is None

        def test_script(etl):
            source = "import etlmanage\\nwith etlmanage.job_instance('script'): pass"
            subprocess.run([sys.executable, "-c", source], check=True)
            assert etl.last("script").status == "succeeded"

        def test_without_the_fixture():
            assert os.environ["ETLMANAGE_URL"].endswith("real.db")
        """
    )

    pytester.runpytest_subprocess("-W", "error").assert_outcomes(passed=4)
    assert list(pytester.path.glob("*.db")) == []
