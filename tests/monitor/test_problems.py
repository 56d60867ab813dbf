"""`etlmanage check` and `retire`."""

import json
import re
import shlex
import sys
from datetime import datetime, timedelta, timezone

import pytest
import sqlalchemy as sa
from prometheus_client.parser import text_string_to_metric_families

from etlmanage import ControlDb, UnfinishedRun, job_instance
from etlmanage.ledger.schema.tables import finding, source
from etlmanage.ledger.schema.tables import job as job_table
from tests.support import cli, sql
from tests.support.history import (
    Boom,
    backdate,
    day,
    fail,
    listed,
    load_days,
    ok,
    pick,
    refused,
    succeed,
)
from tests.support.rows import numbers, put


def problems():
    result = cli("check", "--format", "json")
    found = json.loads(result.stdout)
    assert result.exit_code == (1 if found else 0)
    return found


def follow(move):
    """Run the last command that a problem suggests."""
    ok(*shlex.split(move.rpartition("etlmanage ")[2]))


def test_a_healthy_warehouse_gives_no_output_and_exit_code_0(control_url):
    succeed("a", expect_every="1h")
    fail("b")
    succeed("b")
    with job_instance("running"):
        assert ok("check") == ""


def test_a_failed_run_is_one_line_until_it_is_abandoned(control_url):
    id = fail("load", "first line\nsecond line")
    result = cli("check")
    [line] = result.stdout.splitlines()
    assert result.exit_code == 1
    assert line.startswith(f"load: Instance {id} failed") and "first line" in line
    follow(line)
    assert problems() == []


def test_a_later_success_with_other_params_does_not_hide_a_failure(control_url):
    monday = fail("load", params={"day": "Monday"})
    succeed("load", params={"day": "Tuesday"})
    assert pick(problems(), "kind", "instance_id") == [("failed", monday)]
    assert "etlmanage check" in ok("status")
    succeed("load", params={"day": "Monday"})
    assert problems() == []


def test_a_run_that_was_refused_before_its_work_is_reported(control_url):
    with pytest.raises(Boom), job_instance("nightly") as job:
        job.step("extract", lambda step: 1)
        raise Boom
    with pytest.raises(UnfinishedRun):
        succeed("nightly")
    assert ["UnfinishedRun" in text for text in pick(problems(), "text")] == [False, True]


def test_a_killed_run_is_dead(control_url, script):
    script.run(
        """
        import os
        from etlmanage import job_instance

        with job_instance("load"):
            os._exit(0)
        """
    )
    assert pick(problems(), "job", "kind") == [("load", "dead")]


def test_a_failed_increment_outlasts_its_run_until_it_is_skipped(control_url):
    ok("abandon", load_days("load", until=4, fail_on=2, work_item="south east"))
    [problem] = problems()
    assert problem["kind"] == "increments" and "day 2 is bad" in problem["text"]
    follow(problem["move"])
    assert problems() == []


def test_a_source_that_is_held_back_is_reported(control_url):
    load_days("load", until=2)
    sql(control_url, sa.update(source).values(held_by="pid 4410", held_since=day(9)))
    [problem] = problems()
    assert problem["kind"] == "held_back"
    assert "since 2024-03-09 00:00 UTC by pid 4410" in problem["text"]
    assert "held back" in ok("status")


@pytest.mark.parametrize(("minutes", "is_reported"), [(14, False), (16, True)])
def test_a_source_is_held_back_only_after_15_minutes(control_url, minutes, is_reported):
    load_days("load", until=2)
    since = datetime.now(timezone.utc) - timedelta(minutes=minutes)
    sql(control_url, sa.update(source).values(held_by="pid 4410", held_since=since))
    assert pick(problems(), "kind") == (["held_back"] if is_reported else [])
    assert ("held back" in ok("status")) is is_reported


def test_an_increment_that_a_finding_has_failed_is_no_second_problem(control_url):
    run = load_days("load", until=4, fail_on=2)
    assert pick(problems(), "kind") == ["failed", "increments"]
    [(job_id,)] = sql(control_url, sa.select(job_table.c.id))
    stop = {"kind": "target_changed", "stops": True, "message": "Changed.", "move": "Accept it."}
    whose = {"job_id": job_id, "family_id": job_id, "instance_id": run, "found_at": day(9)}
    sql(control_url, sa.insert(finding).values(key_hash="0" * 32, seen="", **stop, **whose))
    assert pick(problems(), "kind") == ["target_changed"]


@pytest.mark.parametrize("command", ["resume", "abandon"])
def test_a_run_that_reconcile_cannot_judge_is_not_called_dead(
    target, new_database, monkeypatch, command
):
    def run():
        with job_instance("load", target=target, tables=["loaded"]) as job:
            for window in job.offset_windows("ids", start=0, end=1):
                with window:
                    put(window, [1])
            job.step("after", put, [2])

    run()
    monkeypatch.setenv("ETLMANAGE_URL", new_database())
    ok("reconcile", "load", "--target", target)
    [problem] = problems()
    assert problem["kind"] == "unknown"
    assert "is unknown" in problem["text"] and "dead" not in problem["text"]
    ok(*re.search(rf"etlmanage ({command}) (\d+)", problem["move"]).groups())
    run()
    assert problems() == []
    assert numbers(target) == {"resume": [1, 2], "abandon": [1, 2, 2]}[command]


def test_an_overdue_job_is_reported_until_it_is_retired_and_again_once_it_runs(control_url):
    backdate(control_url, [succeed("weekly", expect_every="1w")], days=3)
    backdate(control_url, [succeed("daily", expect_every="25h")], days=3)
    [problem] = problems()
    assert (problem["job"], problem["kind"]) == ("daily", "overdue")
    assert "every 1d 1h" in problem["text"]
    assert ok("check", "weekly") == ""

    follow(problem["move"])
    assert problems() == []
    assert pick(listed("status"), "job") == ["weekly"]
    assert pick(listed("status", "--all"), "job") == ["daily", "weekly"]
    ok("retire", "daily", "--undo")
    assert pick(problems(), "kind") == ["overdue"]

    ok("retire", "daily")
    fail("daily", expect_every="25h")
    assert pick(problems(), "kind") == ["failed", "overdue"]


def test_a_job_that_never_succeeded_is_overdue_from_its_first_start(control_url):
    with job_instance("hangs", expect_every=timedelta(hours=1)) as job:
        assert problems() == []
        sql(control_url, sa.update(job_table).values(created_at=day(1)))
        [problem] = ControlDb().check()
        assert "never has" in problem.text and problem.move.endswith(f"show {job.id}")
        assert f"etlmanage stop {job.id}" in refused("retire", "hangs")


def test_prometheus_gets_each_job_with_its_name_intact(control_url):
    name = 'say "hi" \\ {now}'
    load_days(name, until=4, fail_on=2)
    start = backdate(control_url, [succeed("fine", work_item="de")], days=1, seconds=0)

    result = cli("check", "--format", "prometheus")
    values = {
        (sample.name, sample.labels["etl_job"], sample.labels.get("kind")): sample.value
        for family in text_string_to_metric_families(result.stdout)
        for sample in family.samples
    }
    assert result.exit_code == 1
    assert values["etlmanage_problems", name, "failed"] == 1
    assert values["etlmanage_problems", "fine", "failed"] == 0
    assert values["etlmanage_failed_increments", name, None] == 1
    assert values["etlmanage_last_success_timestamp_seconds", "fine", None] == start.timestamp()
    assert ("etlmanage_last_success_timestamp_seconds", name, None) not in values


@pytest.mark.servers("sqlite")
@pytest.mark.empty_control
def test_a_check_that_cannot_be_made_exits_with_2(control_url, monkeypatch):
    assert "holds no control database" in refused("check", code=2)
    succeed("load")
    assert "Did you mean 'load'" in refused("check", "laod", code=2)
    assert "work item 'de'" in refused("check", "--work-item", "de", code=2)
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    assert "[prometheus]" in refused("check", "--format", "prometheus", code=2)


def test_verified_waits_for_the_late_rows_of_every_work_item(control_url):
    runs = [load_days("a", until=2, work_item=item) for item in "xy"]
    since = ControlDb().verify("a", work_item="y")
    ok("replay", "a", "--work-item", "y", "--instance", runs[1])
    sql(control_url, "UPDATE etl_increment SET cause = 'grown' WHERE status = 'queued'")
    assert "late rows" in ControlDb().verified("a", since).waiting[-1]


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize("command", ["resume", "abandon"])
def test_a_run_without_params_that_finished_a_step_is_to_be_resumed_first(control_url, command):
    calls = []

    def run(second):
        with job_instance("load") as job:
            job.step("a", lambda step: calls.append("a"))
            job.step("b", second)

    with pytest.raises(ZeroDivisionError):
        run(lambda step: 1 / 0)
    [problem] = problems()
    advised = re.findall(r"etlmanage (resume|abandon) (\d+)", problem["move"])
    assert [name for name, _ in advised] == ["resume", "abandon"]
    ok(command, dict(advised)[command])
    run(lambda step: None)
    assert (problems(), calls) == ([], ["a"] if command == "resume" else ["a", "a"])


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize("place", ["job", "step", "map"])
def test_an_atomic_job_blames_only_the_increment_that_failed(target, place):
    def write(item):
        item.write("loaded", [{"n": 6 // (3 - item.key)}])

    def load(run):
        for item in run.items("keys", [1, 2, 3]):
            with item:
                write(item)

    def run():
        with job_instance("load", target=target, tables=["loaded"], atomic=True) as job:
            if place == "map":
                job.map(write, job.items("keys", [1, 2, 3]))
            elif place == "step":
                job.step("step", load)
            else:
                load(job)

    with pytest.raises(Exception, match="by zero"):
        run()
    *others, third = sorted(listed("increments", "load"), key=lambda row: row["id"])
    assert pick(others, "status") == ["queued", "queued"]
    assert ok("increments", "load").count("Rolled back with instance") == 2
    [problem] = [problem for problem in problems() if problem["kind"] == "increments"]
    assert problem["text"].startswith(f"Increment {third['id']} of source")
    follow(problem["move"])
    run()
    assert (numbers(target), problems()) == ([3, 6], [])
