"""What users stored with the first release opens whole, and its work is finished exactly once.

That release writes the scene of tests/support/release_scene.py, and the current code takes over.
When a test here fails, mend the code or add a migration: users cannot write their data again.
"""

from collections import defaultdict
from functools import partial
from pathlib import Path

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, LedgerMismatch
from tests.support import engine, release_scene, sql
from tests.support.loads import load_windows, statuses
from tests.support.release_scene import (
    ATOMIC,
    CURSORS,
    PARAMS,
    PARTITIONS,
    PLAIN,
    SECOND_STEP,
    SOURCES,
    UNITS,
    Jobs,
    last_run,
)
from tests.support.rows import numbers

pytest_plugins = ["tests.support.release"]
pytestmark = pytest.mark.timeout(600)

VIEWS = """etl_job_status etl_instances etl_increments etl_sources etl_open_work etl_lineage
    etl_daily_trend etl_failures etl_slowest etl_gaps etl_attempts etl_requests etl_skipped_items
    job_instance_status"""

LEFT, FINISHED, REBUILT = range(3)
# Who wrote each of a unit's rows, the old code or the new: as the release left it, once the new
# code has finished it, and once that had only the receipts, which know of no queued request.
FATES = {
    "done": ("oooo", "oooo", "oooo"),
    "replayed": ("oooo", "nnnn", "oooo"),
    "retracted": ("oooo", "", "oooo"),
    "backfilled": ("", "nnnn", ""),
    "skipped": ("", "", ""),
    "given_up": ("oo", "oo", "oonn"),
    "failed": ("", "nnnn", "nnnn"),
    "checkpointed": ("oo", "oonn", "oonn"),
    "chunked": ("oo", "oonn", "oonn"),
    "killed": ("oo", "oonn", "oonn"),
    "unrecorded": ("oooo", "oooo", "oooo"),
    "untouched": ("", "nnnn", "nnnn"),
}


def expected(stage):
    units = {f"{kind}:{item}": UNITS[item] for kind in SOURCES for item in UNITS}
    for name in ("times:mixed", "offsets:mixed"):
        units[name] = [*units[name], "backfilled"]
    for item in PARAMS:
        units[f"steps:{item}"] = ["done", SECOND_STEP[item], "untouched"]
    units["plain"] = [*PLAIN, "killed", "unrecorded", "untouched"]
    units |= {"cursor": CURSORS, "partitions": PARTITIONS}
    units |= {"chunked": ["chunked"], "marked": ["untouched"]}
    rows = {(job, unit): FATES[unit][stage] for job in units for unit in units[job]}

    for item in UNITS:
        rows |= {(f"producer:{item}", str(place)): "oooo" for place in range(len(UNITS[item]))}
    for unit in ATOMIC:
        whole = FATES["unrecorded" if unit == "unrecorded" else "failed"][stage]
        rows |= {(f"atomic:{unit}", key): whole for key in ("first", "second")}
    for unit in UNITS["mixed"]:
        if FATES[unit][LEFT] == "oooo":
            rows["follower", unit] = FATES[unit][stage]
        elif len(FATES[unit][stage]) == 4:
            rows["follower", unit] = "nnnn"
    rows["retired", "checkpointed"] = "oo"
    if stage == REBUILT:
        rows["marked", "passed"] = "nnnn"  # no run had seen the mark
    return {unit: letters for unit, letters in rows.items() if letters}


def letters_of(rows):
    """By unit, who wrote each row. Fails if a row is there twice, or a later one alone."""
    found = defaultdict(str)
    for *unit, n, letter in sorted(rows):
        assert int(n) == len(found[tuple(unit)]), f"row {n} of {unit} is out of place"
        found[tuple(unit)] += letter
    return dict(found)


def loaded(target):
    return letters_of(map(tuple, sql(target, "SELECT job, unit, n, letter FROM loaded")))


def sent(folder):
    return letters_of(line.split() for line in (folder / "sent.txt").read_text().splitlines())


def increment_ids(target):
    return set(map(tuple, sql(target, "SELECT job, unit, increment_id FROM loaded")))


def read_views(url):
    with engine(url).connect() as connection:
        return {
            view: connection.execute(sa.text(f"SELECT * FROM {view}")).mappings().all()
            for view in VIEWS.split()
        }


def comparable(rows, columns):
    return sorted(([(name, row[name]) for name in columns] for row in rows), key=repr)


@pytest.fixture
def jobs(release, control_url, target_url, new_database, tmp_path):
    """Has the release write the scene. `jobs(letter)` gives its scripts, for the current code."""
    places = (target_url, new_database(), tmp_path)
    release_scene.prepare(*places)
    # With this lease the views show the last killed runs alike, however slow the test is.
    process = release.spawn(Path(release_scene.__file__), *places, env={"ETLMANAGE_LEASE": 86400})
    assert process.wait(timeout=400) == 0, process
    assert loaded(target_url) == expected(LEFT)
    with release_scene.kept_open(target_url):
        yield partial(Jobs, *places)


def test_the_record_opens_whole_and_its_work_is_finished_once(
    jobs, control_url, target_url, tmp_path
):
    before, ids = read_views(control_url), increment_ids(target_url)
    status_of = {row["id"]: row["status"] for row in before["etl_increments"]}
    assert {status_of[id] for _, unit, id in ids if unit == "unrecorded"} == {"running"}
    control = ControlDb()
    control.upgrade()
    after = read_views(control_url)
    for view, rows in before.items():
        assert rows, f"the scene has nothing for {view}"
        columns = [name for name in rows[0] if name != "behind_seconds"]
        assert comparable(after[view], columns) == comparable(rows, columns), view

    jobs("n").run_sources()
    jobs("n").plain("replayed")
    jobs("n").resume_the_rest()
    jobs("n").untargeted()
    assert loaded(target_url) == expected(FINISHED)
    assert {one for one in ids if one[1] != "retracted"} <= increment_ids(target_url)
    assert control.check() == []

    jobs("x").run_sources()
    jobs("x").untargeted()
    assert loaded(target_url) == expected(FINISHED)
    assert sent(tmp_path) == {("done",): "oooo", ("checkpointed",): "oonn", ("killed",): "oonn"}

    for kind in SOURCES:
        for item in UNITS:
            done = list(control.increments(kind, work_item=item, status=["done"]))
            assert {row["count_output"] for row in done} == {4}
            control.replay(kind, work_item=item, increment=[row["id"] for row in done])
    control.replay("plain", increment=[id for *unit, id in ids if unit == ["plain", "done"]])
    steps = control.increments("steps", work_item="password")
    control.replay("steps", work_item="password", increment=[row["id"] for row in steps])
    jobs("r").run_sources()
    jobs("r").plain("done")
    jobs("r").steps("password")
    again = {
        (job, unit): "rrrr"
        for (job, unit), letters in expected(FINISHED).items()
        if len(letters) == 4 and job.partition(":")[0] in (*SOURCES, "follower")
    }
    again |= {("steps:password", unit): "rrrr" for unit in ("done", "checkpointed", "untouched")}
    assert loaded(target_url) == expected(FINISHED) | again | {("plain", "done"): "rrrr"}
    assert control.check() == []


def test_the_receipts_rebuild_a_lost_control_database(jobs, target_url, new_database, monkeypatch):
    ids = increment_ids(target_url)
    monkeypatch.setenv("ETLMANAGE_URL", new_database())
    with pytest.raises(LedgerMismatch):
        jobs("n").source("files", "mixed")

    # That run has drawn ids, so the rebuilding starts from an empty database again.
    monkeypatch.setenv("ETLMANAGE_URL", new_database())
    control = ControlDb()
    for name in sorted({job.partition(":")[0] for job, _ in expected(LEFT)}):
        control.reconcile(name, target_url)
    control.resume(last_run("steps", "approved"))  # requests were lost with the database
    control.retire("retired")

    jobs("n").run_sources()
    jobs("n").resume_the_rest()
    assert loaded(target_url) == expected(REBUILT)
    assert ids <= increment_ids(target_url)
    assert control.check() == []


def test_the_next_run_needs_no_upgrade_command(release, target):
    source = """
        import sys
        import etlmanage
        from tests.support.loads import failing_at, load_windows

        print(etlmanage.__file__)
        load_windows(sys.argv[1], rows=failing_at(20))
    """
    old = release.run(source, target, check=False)
    assert Path(old.lines[0]).is_relative_to(release.home)
    assert numbers(target) == list(range(20)), old
    assert [window.attempt for window in load_windows(target, 40)] == [2, 1]
    assert numbers(target) == list(range(40))
    assert statuses("load") == ["done"] * 4


def test_replays_that_the_release_queued_keep_their_causes(release, control_url):
    source = """
        from etlmanage import ControlDb, job_instance

        with job_instance("upserts", upserts=True) as job:
            for window in job.offset_windows("ids", start=0, end=3, size=1):
                with window:
                    pass
        ControlDb().replay("upserts", start=0, end=1)
        with job_instance("steps", cleanup=print) as job:
            step_id = job.step("step", lambda step: step.increment_id)
        ControlDb().replay("steps", increment=step_id)
        print(step_id)
    """
    step_id = int(release.run(source).lines[-1])
    assert len(ControlDb().replay("upserts", start=0, end=1, cancel=True).later) == 2
    assert len(ControlDb().replay("steps", increment=step_id, cancel=True).selected) == 2
    assert statuses("upserts") + statuses("steps") == ["done"] * 5
