"""A successor takes over from the killed, the paused and the frozen; workers share a source."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from etlmanage import ControlDb, Locked, job_instance
from tests.support import ROOT, sql
from tests.support.rows import create_table, increment_ids, numbers, put
from tests.support.runs import (
    PAUSE,
    PAUSING_LOAD,
    endings,
    let_leases_run_out,
    move_to_another_host,
    paused,
    runs,
    wait_until_frozen,
)

ALL = list(range(6))


def load(target_url, **options):
    with job_instance("load", target=target_url, tables=["loaded"], **options) as job:
        for window in job.offset_windows("ids", start=0, end=6, size=2):
            with window:
                put(window, range(window.start, window.end))


def freezing_at(statement, nth, on):
    """PAUSING_LOAD without its pause: it freezes at the `nth` statement that starts so."""
    return f"""
    import os, signal, sys, sqlalchemy as sa
    sys.path.append({str(ROOT)!r})
    from tests.support.crashes import on_control_statements
    seen = []

    @sa.event.listens_for(sa.Engine, "{on}_cursor_execute")
    def freeze(connection, cursor, statement, *_):
        if statement.startswith({statement!r}):
            seen.append(statement)
            if len(seen) == {nth}:
                signal.raise_signal(signal.SIGSTOP)

    on_control_statements({on}=freeze)
    """ + PAUSING_LOAD.replace(PAUSE, "pass")


def test_after_kill_9_the_next_start_resumes(control_url, target_url, script):
    create_table(target_url)
    paused(script, PAUSING_LOAD, target_url).kill()
    load(target_url)
    assert numbers(target_url) == ALL
    assert endings(control_url) == [("dead", 999), ("succeeded", 0)]
    assert [run.count_output for run in runs(control_url)] == [2, 4]


def test_killed_between_target_and_ledger_the_increment_is_done(control_url, target_url, script):
    create_table(target_url)
    source = freezing_at("UPDATE etl_increment SET status", 2, "before")
    process = script.spawn(source, target_url)
    wait_until_frozen(process)
    process.kill()
    assert numbers(target_url) == [0, 1, 2, 3]
    load(target_url)
    assert numbers(target_url) == ALL
    ledger = sql(control_url, "SELECT status, attempts, count_output FROM etl_increments")
    assert ledger == [("done", 1, 2)] * 3
    assert [run.count_output for run in runs(control_url)] == [4, 2]


@pytest.mark.each_server
@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb", "pgbouncer")
def test_a_paused_process_that_was_taken_over_commits_nothing(control_url, target_url, script):
    source = """
        import signal, sys
        from etlmanage import job_instance
        from tests.support.rows import put

        with job_instance("load", target=sys.argv[1], tables=["loaded"]) as job:
            for window in job.offset_windows("ids", start=0, end=6, size=2):
                with window:
                    signal.raise_signal(signal.SIGSTOP)
                    put(window, range(window.start, window.end))
    """
    create_table(target_url)
    sleeper = script.spawn(source, target_url)
    wait_until_frozen(sleeper)
    move_to_another_host(control_url)
    let_leases_run_out(control_url)
    load(target_url)
    before = runs(control_url), sql(control_url, "SELECT * FROM etl_increment ORDER BY id")

    sleeper.signal(signal.SIGCONT)
    assert sleeper.wait() == 1
    assert "Superseded" in sleeper.stderr.splitlines()[-1]
    assert numbers(target_url) == ALL
    assert (
        runs(control_url),
        sql(control_url, "SELECT * FROM etl_increment ORDER BY id"),
    ) == before
    assert endings(control_url) == [("dead", 999), ("succeeded", 0)]


def test_a_frozen_holder_of_locks_in_the_target_gives_an_error_and_no_hang(
    sqlite, postgres, mariadb, script, tmp_path
):
    """All cases at once, because each has to sit out the 10 seconds."""

    def case(server, target_url, holds):
        url = server.new_database()
        sql(target_url, "CREATE TABLE loaded (n BIGINT PRIMARY KEY, increment_id BIGINT)")
        source = freezing_at(f"INSERT INTO {holds}", 2, "after")
        frozen = script.spawn(source, target_url, env={"ETLMANAGE_URL": url})
        wait_until_frozen(frozen)
        ControlDb(url).stop(runs(url)[0].id, force=True)
        with pytest.raises(Locked, match=r"frozen.*run again"):
            load(target_url, url=url)
        frozen.kill()
        load(target_url, url=url)
        assert numbers(target_url) == ALL
        assert [status for status, _ in endings(url)] == ["dead", "failed", "succeeded"]

    cases = [
        (server, server.new_database(), holds)
        for server in (postgres, mariadb)
        for holds in ("etl_receipt ", "loaded ")
    ]
    cases.append((sqlite, sqlite.new_database(), "loaded "))
    cases.append((sqlite, f"duckdb:///{tmp_path}/warehouse.duckdb", "loaded "))
    with ThreadPoolExecutor(len(cases)) as pool:
        for outcome in [pool.submit(case, *one) for one in cases]:
            outcome.result(timeout=90)


@pytest.mark.each_server
@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_a_process_frozen_inside_a_control_transaction_holds_no_one_up_for_ever(
    control_url, target_url, script, server, monkeypatch
):
    create_table(target_url)
    ControlDb().upgrade()  # or a slow migration would meet the shorter limit
    # The real limits, 15 and 40 seconds, would only make the test slow.
    shorter = "\n    import etlmanage.servers.base\n    etlmanage.servers.base.IDLE_LIMIT = 1"
    source = shorter + freezing_at("UPDATE etl_source SET offset_frontier", 2, "after")
    frozen = script.spawn(source, target_url)
    wait_until_frozen(frozen)
    if server.name == "sqlite":  # there is no server that could end its transaction
        monkeypatch.setattr("etlmanage.db.database.LOCK_PATIENCE", 1)
        monkeypatch.setattr("etlmanage.servers.sqlite.connections.LOCK_WAIT", 0.2)
        with pytest.raises(Locked, match="end it if it is frozen"):
            load(target_url)
        frozen.kill()
    else:
        ControlDb().stop(runs(control_url)[0].id, force=True)
    load(target_url)
    if server.name != "sqlite":
        frozen.signal(signal.SIGCONT)
        assert frozen.wait() == 1
        assert "Superseded" in frozen.stderr
    assert numbers(target_url) == ALL
    assert endings(control_url) == [("dead", 999), ("succeeded", 0)]


WORKERS = """
    import multiprocessing, os, signal, sys
    import etlmanage.ledger.schema.migrate, psycopg, pymysql  # once, and not in each process
    from etlmanage import job_instance
    from tests.support.rows import put

    def work(dies):
        with job_instance("load", target=sys.argv[1], concurrent=True) as job:
            windows = job.offset_windows("ids", start=0, end=16, size=2)
            for n, window in enumerate(windows):
                with window:
                    if n == 0:
                        barrier.wait()  # each holds an increment at the same time
                    put(window, range(window.start, window.end))
                    if dies:
                        os.kill(os.getpid(), signal.SIGKILL)
            victim_is_gone.wait()
            for item in job.items("keys", range(16, 22)):
                with item:
                    put(item, [item.key])
            for window in windows:
                with window:
                    put(window, range(window.start, window.end))

    fork = multiprocessing.get_context("fork")
    barrier, victim_is_gone = fork.Barrier(4, timeout=60), fork.Event()
    workers = [fork.Process(target=work, args=[n == 0]) for n in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
        victim_is_gone.set()
        print(worker.exitcode)
"""


def test_concurrent_workers_share_a_source_and_take_over_from_one_that_dies(
    control_url, target_url, script
):
    create_table(target_url)
    workers = script.run(WORKERS, target_url)
    assert workers.lines == ["-9", "0", "0", "0"], workers.stderr
    assert numbers(target_url) == list(range(22))
    assert len(increment_ids(target_url)) == 14
    assert sorted(endings(control_url)) == [("dead", 999)] + [("succeeded", 0)] * 3
    assert sum(run.count_output for run in runs(control_url)) == 22
