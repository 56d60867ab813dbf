"""`reconcile --all`: every job that has receipts in a target."""

import os

import pytest

from etlmanage import AlreadyRunning, ControlDb, WorkFailed, job_instance
from tests.support.history import ok, refused
from tests.support.lakes import Lake
from tests.support.loads import consume, load_windows, statuses
from tests.support.rows import create_table, numbers

only_sqlite = pytest.mark.servers("sqlite")


def test_every_job_goes_on_where_it_was_after_the_control_database_is_lost(target, new_database):
    create_table(target, "copied")

    def run(end):
        load_windows(target, end)
        load_windows(target, 100 + end, start=100, work_item="north")
        consume(target, "copied")  # by name it comes before the job that it consumes

    run(20)
    os.environ["ETLMANAGE_URL"] = new_database()
    assert ok("reconcile", "--all", "--target", target).splitlines() == [
        f"The ledger of {job} agrees with the target. Increments: 4 added."
        for job in ("copied", "load")
    ]
    assert ok("reconcile", "--all", "--target", target).count("none changed") == 2
    run(30)
    assert numbers(target) == numbers(target, "copied") == [*range(30), *range(100, 130)]
    assert ControlDb().check() == []


@only_sqlite
def test_the_jobs_of_every_delta_table_are_found(control_url, new_database, tmp_path):
    lake = Lake(f"delta+file://{tmp_path}/lake")

    def run(end):
        for name in ("orders", "rates"):
            with job_instance(name, target=lake.url, tables=[name]) as job:
                for item in job.items("numbers", range(end)):
                    with item:
                        item.write(name, [{"n": item.key}])

    run(2)
    (tmp_path / "lake" / "no_table").mkdir()
    os.environ["ETLMANAGE_URL"] = new_database()
    changes = ControlDb().reconcile_all(lake.url)
    assert {name: change.added for name, change in changes.items()} == {"orders": 2, "rates": 2}
    run(3)
    assert lake.numbers("orders") == lake.numbers("rates") == [0, 1, 2]


@only_sqlite
def test_a_backup_with_a_jobs_old_name_makes_no_second_job(target, backups):
    load_windows(target, 10)
    restore = backups.take(target)
    ok("rename", "job", "load", "orders")
    load_windows(target, 20, name="orders")
    restore()
    assert list(ControlDb().reconcile_all(target)) == ["orders"]
    load_windows(target, 20, name="orders")
    assert numbers(target) == list(range(20))


@only_sqlite
def test_a_rename_whose_receipts_are_in_another_target_is_left_to_its_next_run(
    target, new_database
):
    create_table(other := new_database())
    load_windows(target, 10)
    load_windows(other, 10, name="old")
    ok("rename", "job", "old", "new")
    assert list(ControlDb().reconcile_all(target)) == ["load"]
    load_windows(other, 20, name="new")
    assert (numbers(other), ControlDb().check()) == (list(range(20)), [])
    assert list(ControlDb().reconcile_all(other)) == ["new"]


@only_sqlite
def test_a_job_that_is_refused_stops_no_other(target, backups):
    create_table(target, "other")
    load_windows(target, 10, name="a", tables=["other"], rows=lambda *_: [])
    load_windows(target, 10, name="b")
    restore = backups.take(target)
    load_windows(target, 20, name="b")
    restore()
    with job_instance("a"), pytest.raises(WorkFailed, match="1 of 2 jobs, and not a") as raised:
        ControlDb().reconcile_all(target)
    assert isinstance(raised.value.failures["a"], AlreadyRunning)
    assert statuses("b").count("done") == 1


@only_sqlite
def test_bad_input_is_refused(target):
    assert "No job has receipts" in refused("reconcile", "--all", "--target", target)
    assert "Name a job" in refused("reconcile", "--target", target, code=2)
    for more in (["load"], ["--work-item", "de"]):
        assert "Leave it out" in refused("reconcile", *more, "--all", "--target", target, code=2)
