"""Showing the mark and moving it forward."""

from contextlib import suppress
from datetime import datetime

import pytest

from etlmanage import ControlDb, NotFound, SourceError, UsageError, job_instance
from tests.support import sql
from tests.support.shop import utc


def days(end, fail_on=None, **options):
    """Run the job, and return the days of January that it loaded."""
    loaded = []
    with suppress(KeyError), job_instance("load", **options) as job:
        window_options = {"size": "1d", "timezone": "Europe/Berlin"}
        for window in job.time_windows("days", start="2024-01-01", end=end, **window_options):
            with window:
                if window.start.day == fail_on:
                    raise KeyError
                loaded.append(window.start.day)
    return loaded


def offsets(end):
    with job_instance("load") as job:
        return [(one.start, one.end) for one in job.offset_windows("ids", start=0, end=end).pending]


def test_the_mark_stands_before_the_first_unfinished_window_and_replay_leaves_it(control_url):
    days("2024-01-05", fail_on=3)
    assert ControlDb().mark("load") == utc(2024, 1, 2, 23)
    days("2024-01-05")
    ControlDb().replay("load", start="2024-01-01", end="2024-01-02", keep_rows=True)
    assert ControlDb().mark("load") == utc(2024, 1, 4, 23)


def test_what_the_mark_passes_is_on_record_as_skipped(control_url):
    days("2024-01-05", fail_on=2)
    for _ in range(2):
        assert ControlDb().set_mark("load", "2024-01-04", reason="by hand") == utc(2024, 1, 3, 23)
    assert days("2024-01-05") == [4]
    statuses = sql(control_url, "SELECT status FROM etl_increments ORDER BY id")
    assert [status for (status,) in statuses] == ["done", "skipped", "skipped", "done"]


@pytest.mark.parametrize(
    ("to", "message"),
    [
        ("2024-01-01", "only moves forward"),
        ("2099-01-01", "lies in the future"),
        ("2024-01-02 12:00", "cannot be passed halfway"),
        ("01/02/2024", "ambiguous"),
        (17, "Give a datetime"),
    ],
)
def test_a_mark_that_cannot_be_right_changes_nothing(control_url, to, message):
    days("2024-01-05", fail_on=2)
    with pytest.raises(UsageError, match=message):
        ControlDb().set_mark("load", to)
    assert days("2024-01-05") == [2, 3, 4]


def test_the_mark_does_not_pass_a_window_that_is_being_loaded(control_url):
    with job_instance("load") as job:
        with next(iter(job.offset_windows("ids", start=0, end=10))):
            with pytest.raises(UsageError, match="is running"):
                ControlDb().set_mark("load", 20)
    assert ControlDb().mark("load") == 10


def test_a_hand_kept_watermark_moves_over_before_the_first_run(control_url):
    control = ControlDb()
    control.set_mark("load", "2024-01-02T00:00+01:00", source="days")
    control.set_mark("load", "2024-01-03T00:00+01:00", source="days")
    assert control.set_mark("load", " 1000\n", source="ids") == 1000
    assert control.mark("load", source="ids") == 1000
    assert days("2024-01-05") == [3, 4]
    assert offsets(1200) == [(1000, 1200)]
    with pytest.raises(NotFound, match="no source 'dais'"):
        control.set_mark("load", "2024-01-06T00:00Z", source="dais")


def test_before_the_first_run_a_time_needs_its_offset(control_url):
    for to in ("2024-01-03", datetime(2024, 1, 3)):
        with pytest.raises(UsageError, match="Add its offset"):
            ControlDb().set_mark("load", to, source="days")
        ControlDb().set_mark("load", "2024-01-02T00:00+01:00", source="days")


def test_each_work_item_has_its_own_mark(control_url):
    days("2024-01-02", work_item="de")
    ControlDb().set_mark("load", "2024-01-03T00:00+01:00", source="days", work_item="fr")
    assert days("2024-01-04", work_item="de") == [2, 3]
    assert days("2024-01-04", work_item="fr") == [3]


def test_a_mark_above_the_sources_end_stops_the_job(control_url):
    ControlDb().set_mark("load", 5000, source="ids")
    with pytest.raises(SourceError, match="ends at 10, below the mark 5000"):
        offsets(10)


def test_only_windows_that_are_known_have_a_mark(control_url):
    with job_instance("load") as job:
        job.items("keys", [])
    for call in (ControlDb().mark, lambda job: ControlDb().set_mark(job, 1)):
        with pytest.raises(UsageError, match="has no mark"):
            call("load")
        with pytest.raises(NotFound, match="Did you mean 'load'"):
            call("lod")
    with pytest.raises(NotFound, match="no job 'load/step'"):
        ControlDb().set_mark("load/step", 1, source="ids")
