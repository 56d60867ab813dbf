"""`make airflow`: runs the manual's DAGs in a real Airflow, whose logs stay in build/."""

import shutil
import sys
from importlib.metadata import version
from pathlib import Path

from etlmanage import ControlDb
from tests.airflow.cluster import Airflow, eventually
from tests.monitor.backend import Backend
from tests.support import ROOT


def statuses(airflow, run_id):
    runs = list(ControlDb(airflow.control).instances("report"))
    return [run["status"] for run in reversed(runs) if run["external_id"] == run_id]


def problems(airflow):
    return [problem.kind for problem in ControlDb(airflow.control).check()]


def the_scheduled_run_succeeds(airflow, dag="report"):
    airflow.call("PATCH", dag, is_paused=False)
    [run] = eventually(lambda: airflow.call("GET", f"{dag}/dagRuns")["dag_runs"][:1], "a run")
    assert airflow.ending(run_id := run["dag_run_id"], dag) == "success"
    assert airflow.journal(run_id)[-2:] == ["extracts", f"publishes {run_id}"]


def a_retry_resumes_its_own_run_and_the_next_hour_does_not(airflow, dag="report"):
    one, two = f"{dag}_01", f"{dag}_02"
    (broken := airflow.folder / f"{one}.broken").touch()
    airflow.trigger(one, "2025-03-01T01:00:00Z", dag)
    assert airflow.ending(one, dag) == "failed"
    airflow.trigger(two, "2025-03-01T02:00:00Z", dag)
    assert airflow.ending(two, dag) == "success"
    assert airflow.journal(two) == ["extracts", f"publishes {two}"]
    assert problems(airflow) == ["failed"]

    broken.unlink()
    airflow.call("POST", f"{dag}/dagRuns/{one}/clear", dry_run=False)
    assert airflow.ending(one, dag) == "success"
    assert airflow.journal(one) == ["extracts", f"publishes {one}"]
    assert statuses(airflow, one) == ["failed", "failed", "succeeded"]
    assert problems(airflow) == []


def a_run_needs_no_logical_date(airflow):
    airflow.trigger("undated")
    assert airflow.ending("undated") == "success"


def a_skip_is_no_problem(airflow):
    airflow.trigger("skips")
    assert airflow.ending("skips") == "skipped"
    assert (statuses(airflow, "skips"), problems(airflow)) == (["succeeded"], [])


def the_recipe_for_a_separate_environment_does_the_same(airflow):
    the_scheduled_run_succeeds(airflow, "report_script")
    a_retry_resumes_its_own_run_and_the_next_hour_does_not(airflow, "report_script")


def a_task_that_is_marked_failed_is_stopped(airflow):
    airflow.trigger("hangs")
    eventually(lambda: "waits" in airflow.journal("hangs"), "the task")
    airflow.call("PATCH", "report/dagRuns/hangs/taskInstances/build", new_state="failed")
    eventually(lambda: statuses(airflow, "hangs") != ["running"], "the stop")
    assert statuses(airflow, "hangs") == ["stopped"]


def without_a_url_the_task_fails_and_creates_nothing(airflow):
    task = airflow.cli("tasks", "test", "report", "build", ETLMANAGE_URL=None)
    task.wait()
    assert "Set ETLMANAGE_URL" in task.output, task.output
    assert not list(Path(sys.prefix).rglob("etlmanage.db"))


def main():
    folder = ROOT / "build" / "airflow-home"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    print(f"Airflow {version('apache-airflow')}, SQLAlchemy {version('sqlalchemy')}", flush=True)
    with Backend() as lineage, Airflow(folder, {"OPENLINEAGE_URL": lineage.url}) as airflow:
        airflow.start()
        for check in (
            the_scheduled_run_succeeds,
            a_retry_resumes_its_own_run_and_the_next_hour_does_not,
            a_run_needs_no_logical_date,
            a_skip_is_no_problem,
            the_recipe_for_a_separate_environment_does_the_same,
            a_task_that_is_marked_failed_is_stopped,
            without_a_url_the_task_fails_and_creates_nothing,
        ):
            check(airflow)
            print("passed:", check.__name__.replace("_", " "), flush=True)
        runs = list(ControlDb(airflow.control).instances("report"))
        sent = [one["run"]["runId"] for one in lineage.events if one["job"]["name"] == "report"]
        assert sorted(sent) == sorted([run["guid"] for run in runs] * 2)
        print(f"passed: each of {len(runs)} runs sent its start and its end to OpenLineage")


if __name__ == "__main__":
    main()
