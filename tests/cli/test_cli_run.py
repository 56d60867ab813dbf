"""`etlmanage run`, with real programs and real signals."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from etlmanage import ControlDb
from tests.support import cli, wait_until
from tests.support.history import listed, ok, pick, refused

only_sqlite = pytest.mark.servers("sqlite")

# The `true` keeps the shell there as a parent, and it passes no signal on.
UNDER_A_SHELL = ["sh", "-c", 'python "$0"; true']
TIDIES_UP = """
    import os, signal, sys

    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
    print(os.getpid())
    print("got", signal.sigwait([signal.SIGTERM, signal.SIGINT]).name)
    input()
    print("pending", len(signal.sigpending()))
"""


def outcome():
    return pick(listed("list"), "status", "return_code")


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def start(script, *options):
    command = [*UNDER_A_SHELL, script.write(TIDIES_UP)]
    wrapper = script.command("etlmanage", "run", "load", *options, "--", *command)
    return wrapper, int(wrapper.wait_for())


def test_the_program_is_recorded_with_its_options_and_without_its_secrets(control_url):
    options = ["--work-item", "de", "--param", "day=a=b", "--version", "2", "--external-id", "x"]
    ok(
        "run",
        "dump",
        *options,
        "--expect-every",
        "1h",
        "--",
        "true",
        "--password",
        "hunter22",
        "a b",
    )
    [run] = listed("list")
    assert run["command"] == "true --password *** 'a b'"
    assert pick([run], "status", "work_item", "version", "external_id") == [
        ("succeeded", "de", "2", "x")
    ]
    assert json.loads(run["params"]) == {"day": "a=b"}
    assert listed("status")[0]["expect_seconds"] == 3600


@pytest.mark.parametrize(
    ("line", "code", "message"), [("exit 3", 3, "Exited with 3"), ("kill -9 $$", 137, "signal 9")]
)
def test_the_exit_code_is_passed_on(control_url, line, code, message):
    assert cli("run", "load", "--", "sh", "-c", line).exit_code == code
    [run] = listed("list")
    assert pick([run], "status", "return_code", "traceback") == [("failed", code, None)]
    assert message in run["message"]


@only_sqlite
def test_a_program_that_cannot_start_is_a_clear_error_and_a_failed_run(control_url, tmp_path):
    plain, headless = tmp_path / "plain.sh", tmp_path / "headless.sh"
    plain.write_text("true")
    headless.write_text("#!/bin/sh\r\ntrue")
    headless.chmod(0o755)
    assert "no program 'pg_dmp'" in refused("run", "a", "--", "pg_dmp", code=127)
    assert "sh -c" in refused("run", "a", "--", "ls -l", code=127)
    assert "executable" in refused("run", "a", "--", plain, code=126)
    assert "#! line" in refused("run", "a", "--", headless, code=126)
    assert outcome() == [("failed", 126)] * 2 + [("failed", 127)] * 2
    assert "COMMAND" in refused("run", "a", code=2)
    assert "NAME=VALUE" in refused("run", "a", "--param", "day", "--", "true", code=2)


def test_a_job_inside_is_a_child_in_the_database_of_the_working_directory(script, tmp_path):
    inner = "from etlmanage import job_instance\nwith job_instance('inner'): print(input())"
    path = script.write(inner, "elsewhere/inner.py")
    wrapper = script.command(
        "etlmanage", "run", "outer", "--", "python", path, env={"ETLMANAGE_ATOMIC": 1}
    )
    wrapper.send("through")
    assert (wrapper.wait(), wrapper.lines) == (0, ["through"])
    inner, outer = ControlDb(f"sqlite:///{tmp_path}/etlmanage.db").instances()
    assert (inner["job"], inner["parent_id"]) == ("inner", outer["id"])
    assert outer["version"] is None  # not the commit of the folder that etlmanage is installed in


@only_sqlite
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda one: one.name)
def test_a_signal_reaches_all_that_the_program_started(control_url, script, number):
    wrapper, pid = start(script)
    wrapper.signal(number)
    wrapper.wait_for(f"got {number.name}")
    assert outcome() == [("running", None)]
    wrapper.send()
    assert (wrapper.wait(), wrapper.stderr) == (128 + number, "")
    assert has_ended(pid)
    assert outcome() == [("stopped", 128 + number)]


def test_stop_reaches_the_program_and_no_second_one_starts_until_it_ends(
    control_url, script, tmp_path
):
    wrapper, _ = start(script)
    [run] = listed("list")
    stop = script.command("etlmanage", "stop", run["id"])
    wrapper.wait_for("got SIGTERM")
    assert "already running" in refused("run", "load", "--", "touch", tmp_path / "ran")
    wrapper.send()
    assert (wrapper.wait(), stop.wait()) == (143, 0)
    assert outcome() == [("stopped", 143)]
    assert not (tmp_path / "ran").exists()


@only_sqlite
@pytest.mark.parametrize("asked_first", [False, True])
def test_nothing_outlives_a_killed_wrapper(control_url, script, asked_first):
    wrapper, pid = start(script)
    if asked_first:  # as schedulers do; it ends the shell, and leaves its child without a parent
        wrapper.signal(signal.SIGTERM)
        wrapper.wait_for("got SIGTERM")
    wrapper.signal(signal.SIGKILL)
    wait_until(lambda: has_ended(pid))
    ok("run", "load", "--", "true")
    assert outcome() == [("succeeded", 0), ("dead", 999)]


@only_sqlite
def test_stop_by_force_declares_the_death(control_url, script):
    start(script)
    assert "dead" in ok("stop", listed("list")[0]["id"], "--force")
    assert outcome() == [("dead", 999)]


@only_sqlite
def test_on_a_terminal_the_program_reads_it_and_gets_one_ctrl_c(control_url, script):
    ours, theirs = pty.openpty()
    command = [Path(sys.executable).with_name("etlmanage"), "run", "load", "--", sys.executable]
    with (
        subprocess.Popen(
            ["setsid", "--ctty", *command, script.write(TIDIES_UP)],
            stdin=theirs,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "PYTHONUNBUFFERED": "1"},
        ) as wrapper,
        open(ours, "wb", buffering=0) as keyboard,
    ):
        os.close(theirs)
        wrapper.stdout.readline()
        keyboard.write(b"\x03")
        assert wrapper.stdout.readline() == "got SIGINT\n"
        ok("stop", listed("list")[0]["id"])  # takes long enough for a second signal to arrive
        keyboard.write(b"\n")
        assert wrapper.stdout.readline() == "pending 0\n"
        assert wrapper.wait() == 130
