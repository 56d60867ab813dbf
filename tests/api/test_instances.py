"""What a run records, how it ends, and how its control database is found and set up."""

import asyncio
import getpass
import json
import os
import signal
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, timedelta, timezone

import pytest
import sqlalchemy as sa

from etlmanage import (
    AlreadyRunning,
    ControlDb,
    DatabaseError,
    Stopped,
    UsageError,
    WorkFailed,
    current_job,
    job_instance,
)
from tests.support import engine, sql, wait_until
from tests.support.rows import create_table, numbers, put
from tests.support.runs import PAUSE, PAUSING_LOAD, endings, paused, runs

on_sqlite = pytest.mark.servers("sqlite")  # for what no server has a part in


# What is recorded.


def test_every_field_is_recorded(control_url):
    before = datetime.now(timezone.utc) - timedelta(seconds=1)
    given = {"version": "1.4", "work_item": "de", "external_id": "manual__2024"}
    with job_instance("orders", params={"day": date(2024, 1, 2)}, **given) as job:
        assert endings(control_url) == [("running", None)]
        job.count(input=5, output=4, updated=3, rejected=2, deleted=1, pages=7)
        job.count(input=2**40)

    [run] = ControlDb().instances("orders")
    expected = given | {
        "id": job.id,
        "job": "orders",
        "status": "succeeded",
        "return_code": 0,
        "message": None,
        "traceback": None,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "os_user": getpass.getuser(),
        "guid": str(uuid.UUID(job.guid)),
        "parent_id": None,
        "parent_guid": None,
        "root_id": job.id,
        "root_guid": job.guid,
        "count_input": 2**40 + 5,
        "count_output": 4,
        "count_updated": 3,
        "count_rejected": 2,
        "count_deleted": 1,
    }
    assert {name: run[name] for name in expected} == expected
    assert json.loads(runs(control_url)[0].params) == {"day": "2024-01-02"}
    assert before <= run["started_at"] <= run["ended_at"] <= datetime.now(timezone.utc)
    assert run["peak_memory_bytes"] > 10**7
    assert sql(control_url, "SELECT name, value FROM etl_counter") == [("pages", 7)]


def test_previous_finds_the_latest_run_of_the_same_work_item(control_url):
    with job_instance("a") as good:
        assert good.previous() is None
        good.count(output=3, pages=2)
    with pytest.raises(KeyError), job_instance("a") as bad:
        raise KeyError
    with job_instance("a", work_item="other") as other:
        assert other.previous(None) is None
    with job_instance("a") as job:
        assert job.previous().id == good.id
        assert job.previous().counts == {"output": 3, "pages": 2}
        assert job.previous("FAILED").id == job.previous(None).id == bad.id
        with pytest.raises(UsageError, match="succeeded"):
            job.previous("ok")


@on_sqlite
def test_counts_from_many_threads_add_up(control_url):
    with job_instance("a") as job, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: [job.count(input=1) for _ in range(2000)], range(8)))
    assert runs(control_url)[0].count_input == 16_000


@on_sqlite
def test_version_is_the_scripts_commit_and_memory_its_own(control_url, script, tmp_path):
    source = "import etlmanage\nwith etlmanage.job_instance('a'): pass"
    path = script.write(source, "repository/jobs/load.py")
    git = ["git", "-C", tmp_path / "repository", "-c", "user.name=a", "-c", "user.email=a@a.test"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-qm", "First", "--allow-empty"], check=True)
    large_scheduler = f"""
        import subprocess, sys
        ballast = b"x" * 400_000_000
        subprocess.run([sys.executable, {str(path)!r}], check=True)
    """
    script.run(large_scheduler)

    [run] = runs(control_url)
    assert run.version == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert 10**7 < run.peak_memory_bytes < 300_000_000


# Endings.


def test_each_exception_gets_its_ending_and_is_raised_unchanged(control_url):
    cases = [
        (ValueError("no rows"), "failed", 1, "ValueError: no rows"),
        (SystemExit(), "succeeded", 0, None),
        (SystemExit(0), "succeeded", 0, None),
        (SystemExit(3), "failed", 3, "Exited with 3."),
        (SystemExit(True), "failed", 1, "Exited with True."),
        (SystemExit("no input"), "failed", 1, "Exited with 'no input'."),
        (SystemExit(0.0), "failed", 1, "Exited with 0.0."),  # as the interpreter has it
        (KeyboardInterrupt(), "stopped", 130, "Interrupted by Ctrl-C."),
    ]
    for error, *expected in cases:
        with pytest.raises(type(error)) as raised, job_instance("a"):
            raise error
        assert raised.value is error
        run = runs(control_url)[-1]
        assert [run.status, run.return_code, run.message] == expected
        assert ("raise error" in (run.traceback or "")) == (run.status != "succeeded")


def test_a_caught_failure_of_an_increment_fails_the_run_at_its_end(control_url):
    done = []
    with pytest.raises(WorkFailed), job_instance("a") as job:
        for item in job.items("keys", ["x", "y"]):
            try:
                with item:
                    item.count(output=1)
                    done.append({"y": "y"}[item.key])
            except KeyError:
                pass
    [run] = runs(control_url)
    assert (done, run.status, run.return_code, run.count_output) == (["y"], "failed", 1, 1)


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb", "firebird")
@pytest.mark.parametrize("atomic", ["0", "1"], ids=["plain", "atomic"])
def test_sigterm_rolls_open_work_back(control_url, target_url, script, atomic):
    create_table(target_url)
    load = paused(script, PAUSING_LOAD, target_url, env={"ETLMANAGE_ATOMIC": atomic})
    load.signal(signal.SIGTERM)
    assert load.wait() == 143 and "Traceback" not in load.stderr
    assert endings(control_url) == [("stopped", 143)]
    assert numbers(target_url) == ([] if atomic == "1" else [0, 1])


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "mariadb")
def test_sigterm_interrupts_a_long_statement(control_url, target_url, script, server):
    create_table(target_url)
    sleep, sessions = {
        "postgresql": ("SELECT pg_sleep(100)", "SELECT query FROM pg_stat_activity"),
        "mariadb": ("SELECT SLEEP(100)", "SELECT info FROM information_schema.processlist"),
    }[server.name]
    statement = f"window.connection.exec_driver_sql({sleep!r})"
    load = script.spawn(PAUSING_LOAD.replace(PAUSE, statement), target_url)
    wait_until(lambda: (sleep,) in sql(target_url, sessions))
    load.signal(signal.SIGTERM)
    assert load.wait() == 143
    assert endings(control_url) == [("stopped", 143)]
    assert numbers(target_url) == [0, 1]


def test_a_commit_that_has_begun_is_finished_and_recorded_before_a_stop(control_url, target_url):
    create_table(target_url)
    with pytest.raises(Stopped), job_instance("load", target=target_url) as job:
        for item in job.items("keys", [1, 2]):
            with item:
                put(item, [item.key])
                sa.event.listen(
                    item.connection, "commit", lambda _: signal.raise_signal(signal.SIGTERM)
                )
    assert numbers(target_url) == [1]
    assert sql(control_url, "SELECT status, count_output FROM etl_increments") == [("done", 1)]
    assert endings(control_url) == [("stopped", 143)]


SIGNALLED = """
    import os, signal, sys
    from etlmanage import job_instance
    from tests.support.rows import put

    number = signal.{signal}
    {before}
    with job_instance("load", target=sys.argv[1]) as job:
        put(job, [1])
        {inside}
        try:
            signal.raise_signal(number)
        except {swallowed}:
            pass
"""
LEAVES_QUIETLY = "signal.signal(number, lambda *_: print('theirs') or sys.exit(0))"
ONLY_NOTES = "signal.signal(number, lambda *_: print('theirs'))"


@on_sqlite
@pytest.mark.parametrize(
    "how",
    [
        {"signal": "SIGINT"},
        {"signal": "SIGINT", "swallowed": "KeyboardInterrupt"},
        {"signal": "SIGINT", "before": LEAVES_QUIETLY},
        {"signal": "SIGTERM", "swallowed": "BaseException"},
        {"signal": "SIGTERM", "before": LEAVES_QUIETLY},
        {"signal": "SIGTERM", "before": ONLY_NOTES},
        {"signal": "SIGTERM", "inside": LEAVES_QUIETLY},
    ],
    ids=lambda how: "-".join([how["signal"], *list(how)[1:]]),
)
def test_a_signal_is_a_stop_whatever_the_script_makes_of_it(control_url, target_url, script, how):
    create_table(target_url)
    source = SIGNALLED.format_map({"before": "", "inside": "", "swallowed": "Exception"} | how)
    process = script.run(source, target_url, check=False)
    assert endings(control_url) == [("stopped", 128 + getattr(signal, how["signal"]))]
    assert numbers(target_url) == []
    assert ("theirs" in process.stdout) == ("theirs" in source)


@on_sqlite
def test_the_scripts_handlers_are_put_back_and_ignored_signals_stay_ignored(control_url):
    before = signal.signal(signal.SIGTERM, signal.SIG_IGN), signal.getsignal(signal.SIGINT)
    try:
        with job_instance("outer"), job_instance("inner"):
            signal.raise_signal(signal.SIGTERM)
        assert signal.getsignal(signal.SIGINT) is before[1]
    finally:
        assert signal.signal(signal.SIGTERM, before[0]) is signal.SIG_IGN
    assert endings(control_url) == [("succeeded", 0)] * 2


@on_sqlite
def test_ctrl_c_under_asyncio_is_a_stop(control_url, script):
    source = """
        import asyncio
        from etlmanage import job_instance

        @job_instance("a")
        async def main():
            print("paused")
            await asyncio.sleep(100)

        asyncio.run(main())
    """
    process = paused(script, source)
    process.signal(signal.SIGINT)
    assert process.wait() == -signal.SIGINT
    assert endings(control_url) == [("stopped", 130)]


# Ways in.


def test_a_decorated_function_is_one_run_for_each_call(control_url):
    @job_instance("plain", concurrent=True)
    def double(n):
        """Doubles."""
        current_job().count(input=n)
        return 2 * n

    @job_instance("async")
    async def fails_later():
        await asyncio.sleep(0)
        raise KeyError(current_job().name)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(double, range(8))) == list(range(0, 16, 2))
    assert sorted(run.count_input for run in runs(control_url)) == list(range(8))
    assert endings(control_url) == [("succeeded", 0)] * 8
    assert double.__doc__ == "Doubles."
    with pytest.raises(KeyError, match="async"):
        asyncio.run(fails_later())
    assert endings(control_url, "async") == [("failed", 1)]
    with pytest.raises(UsageError, match="No job is running"):
        current_job()


# One live instance.

RACE = """
    import multiprocessing, sys
    # Imported once, and not in each process.
    import etlmanage.ledger.schema.migrate, psycopg, pymysql
    from sqlalchemy.dialects import mysql, postgresql, sqlite
    from etlmanage import AlreadyRunning, job_instance

    def start(name):
        barrier.wait()
        try:
            with job_instance(name):
                barrier.wait()
            return "ran"
        except AlreadyRunning:
            barrier.wait()
            return "refused"

    names = sys.argv[1:]
    if len(set(names)) > 1:
        with job_instance("first"):  # compiles the statements once
            pass
    fork = multiprocessing.get_context("fork")
    barrier = fork.Barrier(len(names), timeout=80)
    with fork.Pool(len(names)) as pool:
        print(*sorted(pool.map(start, names, chunksize=1)))
"""


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "pgbouncer")
@pytest.mark.empty_control
def test_of_ten_first_starts_one_runs(control_url, script):
    assert script.run(RACE, *["same"] * 10).stdout.split() == ["ran"] + ["refused"] * 9
    assert endings(control_url) == [("succeeded", 0)]


def test_thirty_jobs_that_start_at_once_all_succeed(control_url, script):
    assert script.run(RACE, *range(30)).stdout.split() == ["ran"] * 30
    assert endings(control_url) == [("succeeded", 0)] * 31


def test_a_second_start_is_refused_or_waits(control_url, caplog):
    def second(wait):
        with job_instance("a", wait=wait):
            return endings(control_url, "a")

    with ThreadPoolExecutor() as pool:
        with job_instance("a") as first:
            patient = pool.submit(second, "1m")
            with pytest.raises(AlreadyRunning, match=f"wait=.* etlmanage stop {first.id}$"):
                second(0)
            with pytest.raises(AlreadyRunning, match=r"Waited 0\.3 s"):
                second(0.3)
            assert not patient.done()
        assert patient.result() == [("succeeded", 0), ("running", None)]


def test_names_and_work_items_that_differ_at_all_do_not_block_each_other(control_url):
    with job_instance("a"), job_instance("A"), job_instance("ä"), job_instance("a", work_item="x"):
        with job_instance("a", work_item="X"), job_instance("a", work_item=7):
            with pytest.raises(AlreadyRunning), job_instance("a", work_item="7"):
                pass
    assert endings(control_url) == [("succeeded", 0)] * 6


# Finding the control database.

ONE_RUN = "import etlmanage\nwith etlmanage.job_instance('a'): pass"


def test_the_ledger_depends_on_the_scripts_folder_and_not_the_working_one(script, tmp_path):
    first = script.run(script.write(ONE_RUN, "etl/first.py"))
    assert f"Creating the control database {tmp_path}/etl/etlmanage.db" in first.stderr

    moves_and_spawns = """
        import multiprocessing, os
        from etlmanage import job_instance

        def work():
            with job_instance("worker"):
                pass

        if __name__ == "__main__":
            os.mkdir("elsewhere")
            os.chdir("elsewhere")
            work()
            worker = multiprocessing.get_context("spawn").Process(target=work)
            worker.start()
            worker.join()
    """
    (tmp_path / "link.py").symlink_to(script.write(moves_and_spawns, "etl/deep/second.py"))
    assert script.run(tmp_path / "link.py").output == ""

    script.write("import etlmanage", "etl/package/__init__.py")
    script.write(ONE_RUN, "etl/package/load.py")
    module = script.command(sys.executable, "-m", "package.load", env={"PYTHONPATH": "etl"})
    assert module.wait() == 0

    assert list(tmp_path.rglob("*.db")) == [tmp_path / "etl/etlmanage.db"]
    assert len(runs(f"sqlite:///{tmp_path}/etl/etlmanage.db")) == 4


def test_url_wins_over_the_enclosing_instance_and_that_over_the_environment(
    control_url, new_database
):
    other = new_database()
    with job_instance("outer", url=other) as outer:
        with job_instance("inner") as inner, job_instance("apart", url=control_url) as apart:
            assert (inner.parent_id, apart.parent_id) == (outer.id, None)
    assert [run.job for run in runs(other)] == ["outer", "inner"]
    assert [run.job for run in runs(control_url)] == ["apart"]


def test_a_deleted_control_file_is_made_anew(tmp_path):
    url = f"sqlite:///{tmp_path}/control.db"
    for _ in range(2):
        with job_instance("a", url=url) as job:
            assert job.previous() is None
        assert endings(url) == [("succeeded", 0)]
        for file in tmp_path.glob("control.db*"):
            file.unlink()


# Its schema.


def test_a_schema_that_is_too_new_is_refused(control_url):
    with job_instance("a"):
        pass
    sql(control_url, "UPDATE etl_version SET version_num = '9999'")
    with pytest.raises(DatabaseError, match=r"revision 9999.*Upgrade etlmanage"):
        with job_instance("a", url=engine(control_url)):
            pytest.fail("the block ran")
    assert len(runs(control_url)) == 1


@pytest.mark.empty_control
def test_a_migration_that_is_killed_again_and_again_is_completed(control_url, new_database, script):
    source = """
        import os, signal
        import sqlalchemy as sa
        import etlmanage.ledger.schema.migrate, psycopg, pymysql
        from etlmanage import job_instance

        for kill_at in ("CREATE TABLE etl_instance", "CREATE INDEX", "CREATE TABLE etl_increment",
                        "INSERT INTO etl_control", "INSERT INTO etl_version", "CREATE VIEW"):
            if pid := os.fork():
                print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                continue

            @sa.event.listens_for(sa.Engine, "after_cursor_execute")
            def die(connection, cursor, statement, *_):
                if statement.strip().startswith(kill_at):
                    os.kill(os.getpid(), signal.SIGKILL)

            with job_instance("a"):
                os._exit(0)
    """
    assert script.run(source).lines == ["-9"] * 6

    def schema(url):
        with job_instance("a", url=url):
            pass
        found = sa.inspect(engine(url))
        indexes = {t: {i["name"] for i in found.get_indexes(t)} for t in found.get_table_names()}
        return indexes, set(found.get_view_names()), len(sql(url, "SELECT * FROM etl_control"))

    assert schema(control_url) == schema(new_database())


@pytest.mark.servers("sqlite")
def test_a_stop_that_a_library_turns_into_its_own_error_still_exits_as_stopped(control_url):
    with pytest.raises(Stopped) as stop, job_instance("load"):
        try:
            signal.raise_signal(signal.SIGTERM)
        except Stopped:
            raise sa.exc.ResourceClosedError("This transaction is closed") from None
    assert stop.value.code == 143
    assert sql(control_url, "SELECT status FROM etl_instances") == [("stopped",)]
