"""Who is taken for dead and who is not: by the process on this machine, by the lease elsewhere."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from etlmanage import AlreadyRunning, ControlDb, Stopped, UsageError, job_instance
from tests.support import engine, sql, wait_until
from tests.support.rows import create_table, numbers
from tests.support.runs import (
    FREEZE,
    PAUSE,
    PAUSING_LOAD,
    WAITING_JOB,
    endings,
    let_leases_run_out,
    move_to_another_host,
    paused,
    runs,
    wait_until_frozen,
)

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user or host")


def start():
    with job_instance("load"):
        pass


def lease_end(url):
    return runs(url)[0].lease_expires_at


def test_a_killed_run_is_dead_at_once_even_as_a_zombie(control_url, script):
    process = paused(script, WAITING_JOB)
    with pytest.raises(AlreadyRunning, match=f"pid {process.pid}"):
        start()
    os.kill(process.pid, signal.SIGKILL)
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    start()
    assert endings(control_url) == [("dead", 999), ("succeeded", 0)]


def test_a_status_query_sees_a_death(control_url, script):
    paused(script, WAITING_JOB).kill()
    assert [run["status"] for run in ControlDb().instances("load")] == ["dead"]
    assert endings(control_url) == [("dead", 999)]


def test_a_reused_pid_keeps_no_run_alive(control_url, script):
    paused(script, WAITING_JOB).kill()
    for pid in (script.command("sleep", 100).pid, os.getpid()):
        revive = "UPDATE etl_instance SET pid = :pid, status = 'running', ended_at = NULL"
        sql(control_url, f"{revive}, open_since = started_at WHERE id = 1", pid=pid)
        start()
        assert endings(control_url)[0] == ("dead", 999)


def test_a_paused_process_on_this_machine_outlives_its_lease(control_url, script):
    process = script.spawn(WAITING_JOB.replace(PAUSE, FREEZE))
    wait_until_frozen(process)
    let_leases_run_out(control_url)
    with pytest.raises(AlreadyRunning):
        start()
    assert [run["status"] for run in ControlDb().instances("load")] == ["running"]
    process.signal(signal.SIGCONT)
    assert process.wait() == 0
    assert endings(control_url) == [("succeeded", 0)]


@as_root
@pytest.mark.servers("postgresql")
@pytest.mark.parametrize("hidepid", [0, 2], ids=["seen", "hidden"])
def test_another_users_process_is_alive_until_it_dies(control_url, script, hidepid):
    require_namespaces()
    source = """
        import os
        from etlmanage import AlreadyRunning, job_instance

        def start(name="load"):
            try:
                with job_instance(name):
                    print("ran")
            except AlreadyRunning:
                print("refused")

        start("other")  # imports what the other user may not be able to read
        os.setgid(65534)
        os.setuid(65534)
        start()
        input("paused\\n")
        start()
    """
    process = paused(script, WAITING_JOB)
    mount = f'mount -t proc -o hidepid={hidepid} proc /proc && exec "$@"'
    path = script.write(source)
    other = script.command("unshare", "-m", "sh", "-c", mount, "sh", sys.executable, path)
    other.wait_for("paused")
    process.kill()
    other.send()
    assert other.wait() == 0, other.stderr
    assert other.lines == ["ran", "refused", "paused", "ran"]


def require_namespaces():
    if subprocess.run(["unshare", "-pf", "--mount-proc", "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no new namespaces")


@as_root
def test_in_another_pid_namespace_only_the_lease_counts(control_url, script):
    require_namespaces()
    container = ["unshare", "-pf", "--mount-proc", sys.executable, script.write(WAITING_JOB)]
    process = script.command(*container, env={"ETLMANAGE_LEASE": 12})
    process.wait_for("paused")
    first = lease_end(control_url)
    wait_until(lambda: lease_end(control_url) > first)
    assert runs(control_url)[0].pid == 1
    with pytest.raises(AlreadyRunning):
        start()
    process.kill()
    with pytest.raises(AlreadyRunning):
        start()
    let_leases_run_out(control_url)
    with job_instance("load"):
        pass
    dead, successor = runs(control_url)
    assert (dead.status, dead.return_code) == ("dead", 999)
    assert "lease ran out" in dead.message
    assert successor.started_at > dead.lease_expires_at


def test_the_heartbeat_outlives_any_error(control_url, monkeypatch):
    monkeypatch.setenv("ETLMANAGE_LEASE", "0.2")
    own = engine(control_url)
    failures = [RuntimeError("the token service is away")]

    @sa.event.listens_for(own, "do_connect")
    def fail_once(*_):
        if failures and threading.current_thread() is not threading.main_thread():
            raise failures.pop()

    with job_instance("load", url=own):
        wait_until(lambda: not failures)
        first = lease_end(control_url)
        wait_until(lambda: lease_end(control_url) > first)


def test_a_run_that_succeeds_while_it_is_being_judged_stays_succeeded(control_url, script):
    process = paused(script, WAITING_JOB)
    own = engine(control_url)

    @sa.event.listens_for(own, "checkin")
    def end_after_it_was_seen_running(*_):
        if seen and process.returncode is None:
            process.send()
            assert process.wait() == 0

    @sa.event.listens_for(own, "after_cursor_execute")
    def note(connection, cursor, statement, *_):
        if "lease_expired" in statement:
            seen.append(statement)

    seen = []
    assert [run["status"] for run in ControlDb(own).instances("load")] == ["succeeded"]
    assert endings(control_url) == [("succeeded", 0)]


# stop


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
@pytest.mark.parametrize("atomic", ["0", "1"], ids=["plain", "atomic"])
def test_stop_rolls_open_work_back_on_any_host(control_url, target_url, script, atomic):
    create_table(target_url)
    load = paused(script, PAUSING_LOAD, target_url, env={"ETLMANAGE_ATOMIC": atomic})
    move_to_another_host(control_url)
    id = runs(control_url)[0].id
    ControlDb().stop(id)
    assert load.wait() == 143
    assert endings(control_url) == [("stopped", 143)]
    assert numbers(target_url) == ([] if atomic == "1" else [0, 1])
    with pytest.raises(UsageError, match="not running: its status is stopped"):
        ControlDb().stop(id)


def test_off_the_main_thread_a_stop_comes_at_the_next_commit(control_url, monkeypatch):
    monkeypatch.setenv("ETLMANAGE_LEASE", "0.4")
    started = threading.Event()

    def work():
        with job_instance("load") as job:
            started.set()
            wait_until(job.checkpoint)

    with ThreadPoolExecutor() as pool:
        worker = pool.submit(work)
        assert started.wait(60)
        ControlDb().stop(runs(control_url)[0].id)
        assert isinstance(worker.exception(), Stopped)
    assert endings(control_url) == [("stopped", 143)]


def test_stop_force_sends_no_signal_and_the_run_cannot_undo_it(control_url, script):
    process = paused(script, WAITING_JOB)
    run = ControlDb().stop(runs(control_url)[0].id, force=True)
    assert (run.status, run.return_code) == ("dead", 999)
    start()
    assert process.returncode is None
    process.send()
    assert process.wait() == 1
    assert "Superseded" in process.stderr
    assert endings(control_url) == [("dead", 999), ("succeeded", 0)]


def test_the_package_imports_without_what_only_unix_has(script):
    source = """
        import os, signal, sys
        import sqlalchemy

        del os.register_at_fork, os.getuid, signal.pthread_kill, signal.SIGKILL
        sys.modules["resource"] = sys.modules["fcntl"] = None
        from etlmanage import ControlDb, job_instance
    """
    script.run(source)
