"""A control database that fails, and one that is reached through a pooler or the user's engine."""

import itertools
import logging
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, DatabaseError, LedgerMismatch, job_instance
from tests.support import engine, sql, wait_until
from tests.support.proxy import Proxy
from tests.support.rows import create_table, numbers, put
from tests.support.runs import PAUSING_LOAD, endings, runs

on_servers = pytest.mark.servers("postgresql", "mariadb")
ALL = list(range(6))
LOGS_RETRIES = """
    import logging, sys
    logging.getLogger("etlmanage").addHandler(logging.StreamHandler(sys.stdout))
    logging.getLogger("etlmanage").setLevel(logging.DEBUG)
"""


@pytest.fixture
def warehouse(tmp_path):
    """A target that the control database's troubles do not touch."""
    create_table(url := f"sqlite:///{tmp_path}/warehouse.db")
    return url


def load(target, *, midway=lambda: None, **options):
    with job_instance("load", target=target, tables=["loaded"], **options) as job:
        for window in job.offset_windows("ids", start=0, end=6, size=2):
            with window:
                put(window, range(window.start, window.end))
                if window.start == 2:
                    midway()


@pytest.mark.each_server
@on_servers
def test_a_run_sits_out_a_restart_and_a_crash(control_url, warehouse, server, script):
    source = PAUSING_LOAD.replace("window.start == 2", "window.start >= 2")
    process = script.spawn(LOGS_RETRIES + source, warehouse)
    for crash in (False, True):
        process.wait_for("paused")
        server.stop(crash=crash)
        process.send()
        process.wait_for("trying again")
        server.start()
    assert process.wait() == 0
    assert numbers(warehouse) == ALL
    assert endings(control_url) == [("succeeded", 0)]
    assert runs(control_url)[0].count_output == 6


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "mariadb", "pgbouncer")
def test_dropped_idle_connections_go_unnoticed(control_url, target_url, server):
    def drop(url):
        if server.name == "mariadb":
            sessions = "SELECT id FROM information_schema.processlist WHERE db = DATABASE()"
            for (id,) in sql(url, f"{sessions} AND id <> CONNECTION_ID()"):
                with suppress(sa.exc.OperationalError):  # it has ended by itself
                    sql(url, f"KILL {id}")
        else:
            others = "datname = current_database() AND pid <> pg_backend_pid()"
            sql(url, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")

    create_table(target_url)
    with job_instance("load", target=target_url) as job:
        for item in job.items("keys", ALL[:3]):
            drop(target_url)
            with item:
                put(item, [item.key])
                drop(control_url)
        drop(control_url)
    drop(control_url)
    with job_instance("load"):
        pass
    assert numbers(target_url) == ALL[:3]
    assert endings(control_url) == [("succeeded", 0)] * 2


@pytest.mark.each_server
@on_servers
@pytest.mark.parametrize("how", ["never", "before", "late"])
def test_a_connection_cut_at_any_commit_changes_nothing(control_url, how):
    def work(name):
        seen = []
        with job_instance(name, url=proxy.url) as job:
            plan = job.offset_windows("ids", start=0, end=1)
            for window in plan:
                with suppress(KeyError), window:
                    window.count(output=1)
                    window.checkpoint(1)
                    raise KeyError
            for window in plan:
                with window:
                    seen.append((window.attempt, window.position))
                    window.count(output=1)
            job.count(pages=1)
        assert seen == [(2, 1)]

    with Proxy(control_url) as proxy:
        work("uncut")
        for commit in itertools.count(1):
            proxy.cut_at_commit(commit, how)
            work(f"cut at {commit}")
            if not proxy.has_cut:
                break
    assert commit > 7
    found = sql(control_url, "SELECT status, count_output FROM etl_instances")
    assert found == [("succeeded", 2)] * (commit + 1)
    found = sql(control_url, "SELECT status, attempts, count_output FROM etl_increments")
    assert found == [("done", 2, 2)] * (commit + 1)
    assert sql(control_url, "SELECT value FROM etl_counter") == [(1,)] * (commit + 1)


FILLS_ITS_DISK = """
    import resource, sys
    from etlmanage import job_instance

    with job_instance("load"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
"""


def test_down_at_the_end_fails_loudly_and_the_next_start_recovers(
    postgres, mariadb, script, tmp_path, monkeypatch, caplog
):
    """All cases at once, because each has to sit out the 10 seconds of retries."""
    monkeypatch.setenv("ETLMANAGE_LEASE", "1")

    def case(server, error):
        url, target_url = server.new_database(), server.new_database()
        create_table(target_url)
        with Proxy(url) as proxy:
            with pytest.raises(type(error) if error else DatabaseError) as raised:
                with job_instance("load", url=proxy.url, target=target_url) as job:
                    if not error:
                        put(job, [1])
                    proxy.down = True
                    if error:
                        raise error
            assert raised.value is error or "could not be recorded" in str(raised.value)
            assert numbers(target_url) == ([] if error else [1])
            proxy.down = False  # a process that lives on delivers the record by itself
            wait_until(lambda: endings(url) == [("failed", 1) if error else ("succeeded", 0)])

    full = f"sqlite:///{tmp_path}/full.db"
    process = script.spawn(FILLS_ITS_DISK, env={"ETLMANAGE_URL": full})
    with ThreadPoolExecutor(4) as pool:
        cases = itertools.product([postgres, mariadb], [None, KeyError("its own")])
        for outcome in [pool.submit(case, *one) for one in cases]:
            outcome.result()
    # SQLAlchemy's pool logs an error too if the outage hits a connection on its way back.
    loud = [text for *by, text in caplog.record_tuples if by == ["etlmanage", logging.ERROR]]
    assert ["could not be recorded" in text for text in loud] == [True, True], loud

    assert process.wait() != 0
    with job_instance("load", url=full):
        pass
    assert endings(full) == [("dead", 999), ("succeeded", 0)]


@pytest.mark.servers("sqlite")
def test_a_run_sits_out_a_full_disk(control_url, script):
    process = script.spawn(LOGS_RETRIES + FILLS_ITS_DISK)
    process.wait_for("trying again")
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert process.wait() == 0
    assert endings(control_url) == [("succeeded", 0)]


@pytest.mark.each_server
@on_servers
def test_down_at_the_start_the_block_does_not_run(control_url):
    with Proxy(control_url) as proxy:
        proxy.down = True
        with pytest.raises(DatabaseError, match="Check that the server is up") as raised:
            with job_instance("load", url=proxy.url):
                pytest.fail("the block ran")
    assert "s3cr" not in str(raised.value)


@pytest.mark.each_server
def test_a_read_only_control_database_can_be_read_and_runs_nothing(control_url, server):
    with job_instance("load"):
        pass
    if server.name == "sqlite":
        read_only = f"sqlite:///file:{sa.make_url(control_url).database}?mode=ro&uri=true"
    else:
        read_only = server.new_role(control_url, "SELECT")
    with pytest.raises(DatabaseError, match=r"(readonly|denied).*Check that"):
        with job_instance("load", url=read_only):
            pytest.fail("the block ran")
    assert [run["status"] for run in ControlDb(read_only).instances()] == ["succeeded"]


def test_a_lost_control_database_means_no_second_copy(control_url, target_url, new_database):
    create_table(target_url)
    load(target_url)
    with pytest.raises(LedgerMismatch, match="etlmanage reconcile load"):
        load(target_url, url=new_database())
    assert numbers(target_url) == ALL


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "pgbouncer")
@pytest.mark.parametrize("isolation", [None, "AUTOCOMMIT", "SERIALIZABLE"])
def test_the_users_own_engines_work_and_stay_as_they_were(control_url, target_url, isolation):
    def own(url):
        options = {"isolation_level": isolation} if isolation else {}
        return engine(url, poolclass=sa.QueuePool, connect_args={}, **options)

    def fail():
        raise KeyError

    create_table(target_url)
    control, target = own(control_url), own(target_url)
    with pytest.raises(KeyError):
        load(target, url=control, midway=fail)
    assert numbers(target_url) == [0, 1]
    for _ in range(7):  # often enough for psycopg to prepare its statements
        load(target, url=control)
    assert numbers(target_url) == ALL
    assert endings(control_url) == [("failed", 1)] + [("succeeded", 0)] * 7

    create_table(control_url)
    for one, url in ((control, control_url), (target, target_url)):
        with one.connect() as connection:
            connection.exec_driver_sql("INSERT INTO loaded VALUES (99, 0)")
        assert (99 in numbers(url)) == (isolation == "AUTOCOMMIT")
        one.dispose()
