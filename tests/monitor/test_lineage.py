"""What real processes send through the real OpenLineage client."""

import json
import os

import pytest

from etlmanage import ControlDb, job_instance
from tests.monitor.backend import Backend, checked
from tests.support import cli, free_port, sql
from tests.support.runs import runs

pytestmark = pytest.mark.servers("sqlite")

GAVE_UP = "down or too slow"
ONE_RUN = """
    import sys
    from etlmanage import job_instance

    with job_instance("load"):
        pass
    print(*sys.modules)
"""
FAMILY = """
    import multiprocessing, subprocess, sys
    from concurrent.futures import ProcessPoolExecutor
    from etlmanage import job_instance

    def work(step, key=None):
        step.count(output=1)

    if __name__ == "__main__":
        with job_instance("nightly") as job:
            for how in sys.argv[1:]:
                if how == "subprocess":
                    child = "import etlmanage\\nwith etlmanage.job_instance('export'): pass"
                    subprocess.run([sys.executable, "-c", child], check=True)
                elif how == "nested":
                    with job_instance("import", work_item="north") as nested:
                        nested.step("read", work)
                elif how == "threads":
                    job.partitions(how, work, range(10))
                else:
                    start = multiprocessing.get_context(how.rstrip("123"))
                    with ProcessPoolExecutor(1, start) as pool:
                        job.partitions(how, work, "a", executor=pool)
"""


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("OPENLINEAGE")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.fixture
def backend(control_url):
    with job_instance("first"):  # makes the schema, which takes a script longer
        pass
    with Backend() as server:
        server.env = {"OPENLINEAGE_URL": server.url}
        yield server


def names(datasets):
    return [(one["namespace"], one["name"]) for one in datasets]


def test_steps_workers_nested_jobs_and_subprocesses_name_their_parent(backend, script, control_url):
    env = {**backend.env, "OPENLINEAGE_NAMESPACE": "etl"}
    done = script.run(FAMILY, "fork", "nested", "spawn", "subprocess", env=env)
    _, root, *children = recorded = runs(control_url)
    assert len(children) == 5 and GAVE_UP not in done.stderr
    events = {run.guid: [] for run in recorded[1:]}
    for one in backend.events:
        events[one["run"]["runId"]].append(one)
    assert all(
        [one["eventType"] for one in two] == ["START", "COMPLETE"] for two in events.values()
    )
    assert "parent" not in backend.last("nightly")["run"]["facets"]
    for run in children:
        for one in events[run.guid]:
            parent, above = one["run"]["facets"]["parent"], events[run.parent_guid][0]
            assert parent["run"]["runId"] == run.parent_guid
            assert names([parent["job"]]) == names([above["job"]])
            assert parent["root"]["run"]["runId"] == root.guid
            assert names([parent["root"]["job"]]) == [("etl", "nightly")]
    assert "import/read [north] COMPLETE" in backend.story()


@pytest.mark.each_server
@pytest.mark.servers("sqlite", "postgresql")
def test_inputs_outputs_and_counts(backend, script, target, tmp_path, server):
    script.write("1\n2", "in/a.csv")
    source = """
        import sys
        from etlmanage import job_instance
        from tests.support.rows import put

        def read(step):
            for file in step.files("inbox", "in/*.csv", settle=0):
                with file:
                    put(file, [1, 2])
                    file.count(input=3, pages=1)

        for _ in "12":
            with job_instance("load", target=sys.argv[1], tables=["loaded"]) as job:
                job.step("read", read)
        with job_instance("report", target=sys.argv[1], tables=["daily", "weekly"]) as job:
            len(job.upstream("load"))
            len(job.unmarked_rows("new", column="raw.taken_by", size=5))
            len(job.offset_windows("ids", start=0, db=sys.argv[1], column="orders.id"))
            job.count(output=5)
    """
    for table in ("daily", "weekly"):
        sql(target, f"CREATE TABLE {table} (increment_id BIGINT)")
    sql(target, "CREATE TABLE raw (id INTEGER PRIMARY KEY, taken_by BIGINT)")
    key = "INTEGER PRIMARY KEY AUTOINCREMENT" if server.name == "sqlite" else "SERIAL PRIMARY KEY"
    sql(target, f"CREATE TABLE orders (id {key})")
    script.run(source, target, env=backend.env)

    def tables(*tables):
        if server.name == "sqlite":
            return [(target.replace("////", "///"), one) for one in tables]
        place, database = target.rpartition("@")[2].split("/")
        return [(f"postgres://{place}", f"{database}.public.{one}") for one in tables]

    _, loaded, _, idle = [one for one in backend.events if one["job"]["name"] == "load"]
    for one in (loaded, idle):
        assert names(one["inputs"]) == [("file", f"{tmp_path}/in")]
        assert names(one["outputs"]) == tables("loaded")
    assert loaded["inputs"][0]["inputFacets"]["inputStatistics"]["rowCount"] == 3
    assert loaded["outputs"][0]["outputFacets"]["outputStatistics"]["rowCount"] == 2
    assert loaded["run"]["facets"]["etlmanage_instance"]["counts"]["pages"] == 1
    assert backend.last("load/read")["outputs"] == []

    report = backend.last("report")
    assert names(report["inputs"]) == tables("loaded", "orders", "raw")
    assert names(report["outputs"]) == tables("daily", "weekly")
    assert [one["outputFacets"] for one in report["outputs"]] == [{}, {}]
    assert report["run"]["facets"]["etlmanage_instance"]["counts"]["output"] == 5


@pytest.mark.servers("sqlite")
def test_a_mirror_reads_and_writes_its_tables(backend, script, target, new_database):
    source = """
        import sys
        from etlmanage import job_instance

        with job_instance("shop", target=sys.argv[2]) as job:
            job.mirror(sys.argv[1], ["orders", {"clients": "customers"}])
        with job_instance("report", cleanup=print) as job:
            len(job.upstream("shop", source="orders"))
    """
    shop = new_database()
    for table in ("orders", "customers"):
        sql(shop, f"CREATE TABLE {table} (id INTEGER)")
    script.run(source, shop, target, env=backend.env)

    def tables(url, *tables):
        return [(url.replace("////", "///"), one) for one in tables]

    assert names(backend.last("shop")["inputs"]) == tables(shop, "customers", "orders")
    assert names(backend.last("shop")["outputs"]) == tables(target, "clients", "orders")
    assert names(backend.last("report")["inputs"]) == tables(target, "orders")


def test_each_ending_is_sent_without_secrets(backend, script, target):
    source = """
        import contextlib, os, sys
        from etlmanage import job_instance

        key = "k-51" + "Hq7"
        with contextlib.suppress(OSError), job_instance("fails", params={"api_key": key}):
            raise OSError(f"refused {key} at ftp://me:{'hunter' + '22'}@files/")
        with contextlib.suppress(KeyboardInterrupt):
            with job_instance("stops", target=sys.argv[1], atomic=True) as job:
                job.step("undone", lambda step: None)
                raise KeyboardInterrupt
        with job_instance("dies"):
            if not (child := os.fork()):
                with job_instance("killed"):
                    os.fork() or os._exit(0)  # a fork waits until START is sent
                    os._exit(9)
            os.waitpid(child, 0)
        with job_instance("killed"):
            pass
    """
    script.run(source, target, env=backend.env)
    assert [one for one in backend.story() if not one.startswith("dies")] == [
        *("fails START", "fails FAIL", "stops START", "stops/undone START"),
        *("stops/undone ABORT", "stops ABORT"),
        *("killed START", "killed FAIL", "killed START", "killed COMPLETE"),
    ]
    facets = backend.last("fails")["run"]["facets"]
    assert facets["errorMessage"]["message"] == "OSError: refused *** at ftp://me:***@files/"
    assert facets["errorMessage"]["stackTrace"].startswith("Traceback")
    assert facets["etlmanage_instance"]["params"] == {"api_key": "***"}
    assert not any(secret in "".join(backend.bodies) for secret in ("k-51Hq7", "hunter22"))
    began, died, *_ = (one["run"] for one in backend.events if one["job"]["name"] == "killed")
    assert began["runId"] == died["runId"]
    assert "is gone" in died["facets"]["errorMessage"]["message"]


def test_numbers_that_json_lacks_are_sent_and_printed_as_text(backend, script, control_url):
    def strictly(text):
        return json.loads(text, parse_constant=pytest.fail)

    source = """
        from math import inf, nan
        from etlmanage import job_instance

        with job_instance("odd", params={"limit": nan, "range": [-inf, 1.5, inf]}) as job:
            print(job.params["limit"])
    """
    assert script.run(source, env=backend.env).stdout == "nan\n"
    expected = {"limit": "NaN", "range": ["-Infinity", 1.5, "Infinity"]}
    facets = [strictly(body)["run"]["facets"]["etlmanage_instance"] for body in backend.bodies]
    assert [facet["params"] for facet in facets] == [expected, expected]
    [run] = strictly(cli("list", "odd", "--format", "json").stdout)
    assert strictly(run["params"]) == expected


def test_a_backend_that_hangs_is_waited_for_by_one_worker_and_the_job(backend, script, tmp_path):
    backend.status = None
    impatient = "from etlmanage.monitor.lineage import sender; sender.WAIT_SECONDS = 0.2"
    done = script.run(
        f"\n    {impatient}{FAMILY}", "threads", "fork1", "fork2", "fork3", env=backend.env
    )
    assert done.stderr.count(GAVE_UP) == 2  # each wait that runs out says so
    assert {run["status"] for run in ControlDb().instances()} == {"succeeded"}
    assert not list(tmp_path.glob("etlmanage-lineage-*"))


@pytest.mark.parametrize("trouble", ["refuses", "is down"])
def test_a_backend_in_trouble_changes_no_result_and_logs_no_secret(backend, script, trouble):
    backend.status = 401
    port = backend.server_port if trouble == "refuses" else free_port()
    env = {
        "OPENLINEAGE__TRANSPORT__TYPE": "http",
        "OPENLINEAGE__TRANSPORT__URL": f"http://me:hunter22@127.0.0.1:{port}",
        "OPENLINEAGE__TRANSPORT__ENDPOINT": "lineage?api_key=k-51Hq7",
        "OPENLINEAGE__TRANSPORT__RETRY__TOTAL": "1",
    }
    done = script.run(f"\n    import logging; logging.basicConfig(level='DEBUG'){ONE_RUN}", env=env)
    assert done.stderr.count("An OpenLineage event was not delivered") == 1
    assert "hunter22" not in done.stderr and "k-51Hq7" not in done.stderr
    assert [run["status"] for run in ControlDb().instances("load")] == ["succeeded"]


def test_a_config_file_holds_when_the_script_leaves_its_folder(backend, script, tmp_path):
    transport = {"type": "file", "log_file_path": f"{tmp_path}/events", "append": True}
    script.write(json.dumps({"transport": transport}), "openlineage.yml")
    script.run("""
        import os
        from etlmanage import job_instance

        with job_instance("outer"):
            os.chdir("/")
            with job_instance("inner"):
                pass
    """)
    events = [checked(json.loads(one)) for one in (tmp_path / "events").read_text().splitlines()]
    assert [one["eventType"] for one in events] == ["START", "START", "COMPLETE", "COMPLETE"]


@pytest.mark.parametrize("is_disabled", [False, True])
def test_a_job_that_does_not_use_it_imports_none_of_it(backend, script, is_disabled):
    env = {**backend.env, "OPENLINEAGE_DISABLED": "True"} if is_disabled else {}
    modules = script.run(ONE_RUN, env=env).stdout.split()
    assert "etlmanage.monitor.listeners" in modules
    assert [name for name in modules if "lineage" in name] == backend.bodies == []


def test_without_the_extra_the_run_goes_on_and_says_what_to_install(backend, script):
    done = script.run(
        f"\n    import sys; sys.modules['openlineage'] = None{ONE_RUN}", env=backend.env
    )
    assert "pip install '.[openlineage]'" in done.stderr


def test_a_command_sends_the_death_that_it_finds(backend, script):
    script.run(ONE_RUN.replace("pass", "import os; os._exit(0)"))
    assert script.command("etlmanage", "check", env=backend.env).wait() == 1
    assert backend.story() == ["load FAIL"]
