"""Replay, retract and skip of a source's increments: what is selected, and what is on record."""

from contextlib import suppress
from datetime import datetime, timezone

import pytest

from etlmanage import ControlDb, NotFound, UsageError, job_instance
from etlmanage.db import close_all
from tests.support import sql
from tests.support.loads import Boom, failing_at, ledger, load_windows, statuses
from tests.support.rows import increment_ids, numbers, put

# DuckDB is slow to open, so only the tests that turn on the kind of target add it.
pytestmark = pytest.mark.servers("sqlite", "postgresql", "mariadb")


def starts(windows):
    return [one.start for one in windows]


def requests(control_url):
    found = "SELECT action, increment_id, reason FROM etl_request ORDER BY id"
    return [tuple(row) for row in sql(control_url, found)]


def test_a_replay_has_the_same_id_and_bounds_comes_first_and_leaves_the_mark(target):
    control = ControlDb()
    first = load_windows(target)
    control.replay("load", increment=first[1].id)
    assert control.mark("load") == 30
    with job_instance("load", target=target, tables=["loaded"]) as job:
        plan = job.offset_windows("ids", start=0, end=40, size=10)
        assert [(one.id, one.is_replay) for one in plan.pending] == [
            (first[1].id, True),
            (None, False),
        ]
    again, new = load_windows(target, 40)
    assert (again.id, again.start, again.end, again.is_replay) == (first[1].id, 10, 20, True)
    assert (new.start, new.is_replay) == (30, False)
    assert numbers(target) == list(range(40))
    assert [row["count_output"] for row in ledger("load")] == [10] * 4

    run = ledger("load")[0]["instance_id"]
    control.replay("load", instance=run)  # also what a later run has replayed since
    assert starts(load_windows(target, 40)) == [0, 10, 20]
    control.replay("load", start=19, end=30)
    assert starts(load_windows(target, 40)) == [10, 20]
    assert (numbers(target), control.mark("load")) == (list(range(40)), 40)


def test_a_range_of_days_is_read_in_the_zone_of_the_source(control_url):
    def load():
        days = []
        with job_instance("load", upserts=True) as job:
            settings = {"size": "1d", "timezone": "Europe/Berlin"}
            for day in job.time_windows("t", start="2024-03-30", end="2024-04-02", **settings):
                with day:
                    days.append(day.start.astimezone(timezone.utc).isoformat()[:13])
        return days

    load()
    mark = ControlDb().mark("load")
    ControlDb().replay("load", start="2024-03-29", end="2024-04-01", only=True)
    assert load() == ["2024-03-28T23", "2024-03-29T23", "2024-03-30T23"]
    assert ControlDb().mark("load") == mark == datetime(2024, 4, 1, 22, tzinfo=timezone.utc)


def test_a_dry_run_changes_nothing_and_a_cancel_undoes_the_request(target, control_url):
    control = ControlDb()
    ids = [one.id for one in load_windows(target, 40, start=20)]
    touched = control.replay("load", start=10, end=30, dry_run=True)
    assert (starts(touched.backfill), starts(touched.selected)) == ([10], [20])
    assert [job.tables for job in touched.jobs.values()] == ["loaded"]
    assert (statuses("load"), requests(control_url)) == (["done", "done"], [])

    control.replay("load", increment=ids[0], reason="bad rates, password=hunter22")
    control.retract("load", increment=ids[1], reason="test data")
    with pytest.raises(NotFound, match="No replay is waiting"):
        control.replay("load", increment=ids[1], cancel=True)
    control.replay("load", increment=ids[0], cancel=True, dry_run=True)
    assert statuses("load") == ["queued", "queued"]
    control.replay("load", increment=ids[0], cancel=True, reason="they were right")
    control.retract("load", start=0, end=99, cancel=True)
    assert (load_windows(target, 40, start=20), numbers(target)) == ([], list(range(20, 40)))

    [(action, id, reason), *rest] = requests(control_url)
    assert (action, id) == ("replay", ids[0])
    assert reason.startswith("bad rates") and "hunter22" not in reason
    assert rest == [
        ("retract", ids[1], "test data"),
        ("cancel", ids[0], "they were right"),
        ("cancel", ids[1], None),
    ]
    unsigned = "SELECT 1 FROM etl_request WHERE requested_by NOT LIKE '%@%' OR requested_at IS NULL"
    assert sql(control_url, unsigned) == []


def test_a_range_before_the_first_window_is_a_backfill(target):
    control = ControlDb()
    load_windows(target, 50, start=40, tables=())  # a backfill clears nothing
    assert starts(control.replay("load", start=15, end=30).backfill) == [15, 25]
    assert control.mark("load") == 50
    load_windows(target, 50, start=40, tables=())
    assert numbers(target) == [*range(15, 30), *range(40, 50)]

    load_windows(target, 50, start=40)
    control.replay("load", start=0, end=10)
    control.replay("load", start=0, end=10, cancel=True)
    assert load_windows(target, 50, start=40) == []
    control.replay("load", start=0, end=45)
    assert starts(load_windows(target, 50, start=40)) == [0, 10, 15, 25, 30, 40]
    assert (numbers(target), control.mark("load")) == (list(range(50)), 50)


def test_a_retracted_increment_is_cleared_even_by_a_script_that_sees_nothing_pending(target):
    load_windows(target)
    ControlDb().retract("load", start=10, end=20)
    with job_instance("load", target=target, tables=["loaded"]) as job:
        assert not job.offset_windows("ids", start=0, end=30, size=10)
    assert numbers(target) == [*range(10), *range(20, 30)]
    assert (statuses("load"), ControlDb().mark("load")) == (["done", "skipped", "done"], 30)
    assert load_windows(target) == []


def test_an_operator_skips_only_what_is_unfinished(target, control_url):
    control = ControlDb()
    with pytest.raises(Boom):
        load_windows(target, rows=failing_at(10))
    done, poison = (row["id"] for row in ledger("load"))
    with pytest.raises(UsageError, match="is not finished"):
        control.replay("load", increment=poison)
    with pytest.raises(NotFound, match="etlmanage retract"):
        control.skip("load", increment=done, reason="no")
    with pytest.raises(UsageError, match="needs a reason"):
        control.skip("load", increment=poison, reason=" ")
    assert starts(control.skip("load", start=0, end=99, reason="poison")) == [10]
    assert starts(load_windows(target)) == [20]
    assert requests(control_url) == [("skip", poison, "poison")]

    control.replay("load", increment=done)
    with pytest.raises(Boom):
        load_windows(target, rows=failing_at(0))
    control.skip("load", increment=done, reason="keep the old rows")
    control.replay("load", increment=poison)
    assert starts(load_windows(target)) == [10]
    assert (numbers(target), statuses("load")) == (list(range(30)), ["done"] * 3)


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb")
def test_a_script_skips_before_inside_and_after_the_block(target):
    def load():
        with job_instance("load", target=target, tables=["loaded"]) as job:
            for item in job.items("keys", [1, 2, 3, 4]):
                if item.key == 1:
                    item.skip("before")
                    continue
                try:
                    with item:
                        put(item, [item.key * item.attempt])
                        if item.key == 2:
                            item.skip("inside")
                        elif item.key == 3:
                            raise Boom
                except Boom:
                    item.skip("after")

    load()
    load()
    assert numbers(target) == [4]
    found = [(row["status"], row["reason"], row["count_output"]) for row in ledger("load")]
    assert found == [
        *(("skipped", reason, 0) for reason in ("before", "inside", "after")),
        ("done", None, 1),
    ]


def test_a_script_that_skips_a_replay_keeps_the_old_rows(target):
    load_windows(target)
    ControlDb().replay("load", start=0, end=30)
    with job_instance("load", target=target, tables=["loaded"]) as job:
        before, inside, after = range(0, 30, 10)
        for window in job.offset_windows("ids", start=0, end=30, size=10):
            if window.start != before:
                with suppress(Boom), window:
                    put(window, [99])
                    if window.start == after:
                        raise Boom
                    window.skip("inside")
            if window.start != inside:
                window.skip("outside")
    assert (load_windows(target), statuses("load")) == ([], ["done"] * 3)
    assert numbers(target) == list(range(30))


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb")
def test_a_replay_that_is_killed_halfway_leaves_the_old_rows(target, script):
    load = script.write("""
        import os, sys
        from etlmanage import job_instance
        from tests.support.rows import put
        with job_instance("load", target=sys.argv[1], tables=["loaded"]) as job:
            for window in job.offset_windows("ids", start=0, end=10):
                with window:
                    print(window.position)
                    for chunk in window.chunks(range(50, 60), 2):
                        put(window, chunk)
                        if 56 in chunk and window.attempt == 2:
                            os.kill(os.getpid(), 9)
    """)
    [window] = load_windows(target, 10)
    ControlDb().replay("load", increment=window.id)
    close_all()  # a DuckDB file has one process at a time
    assert script.run(load, target, check=False).returncode == -9
    assert numbers(target) == list(range(10))
    assert script.run(load, target).lines == ["None"]
    assert (numbers(target), increment_ids(target)) == (list(range(50, 60)), {window.id})


def test_what_is_being_worked_on_cannot_be_changed(control_url):
    control = ControlDb()
    for attempt in (1, 2):
        with job_instance("load", cleanup=lambda item: None) as job:
            for item in job.items("keys", ["a"]):
                with item, pytest.raises(UsageError, match=f"etlmanage stop {job.id}"):
                    if attempt == 1:
                        control.skip("load", increment=item.id, reason="no")
                    else:
                        control.replay("load", increment=item.id, cancel=True)
        control.replay("load", increment=item.id)


def test_a_selection_that_is_unclear_or_empty_says_what_to_give(control_url):
    for work_item in ("de", "fr"):
        with job_instance("load", work_item=work_item, upserts=True) as job:
            for plan in (job.items("keys", [1]), job.offset_windows("ids", start=0, end=5)):
                for increment in plan:
                    with increment:
                        pass
    with job_instance("other") as other:
        pass
    french = {"work_item": "fr", "source": "ids"}
    for selection, cause in (
        ({}, "in one way"),
        ({"instance": job.id, "increment": increment.id}, "in one way"),
        ({"start": 0}, "needs both"),
        ({"increment": "12"}, "whole number"),
        ({"increment": 10**30}, "has no increment"),
        ({"increment": other.id}, "It belongs to other"),
        ({"instance": other.id}, "is a run of other"),
        ({"instance": job.id, "source": "idz"}, "Did you mean 'ids'"),
        ({"start": 0, "end": 5}, "--work-item: de, fr"),
        ({"start": 0, "end": 5, "work_item": "fr"}, "--source: keys, ids"),
        ({"start": 0, "end": 5, **french, "source": "keys"}, "has no ranges"),
        ({"start": 5, "end": 5, **french}, "--to is exclusive"),
        ({"start": 5, "end": 9, **french}, "No finished increment"),
        ({"start": "yesterday", "end": 9, **french}, "yesterday"),
    ):
        with pytest.raises((UsageError, NotFound), match=cause):
            ControlDb().replay("load", **selection)
    assert requests(control_url) == []
    touched = ControlDb().replay("load", start="0", end="5", **french)
    assert [one.id for one in touched.selected] == [increment.id]
