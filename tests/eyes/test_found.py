"""Faults found by using alerts, logs and expect_rows as the manual describes them."""

# ruff: noqa: F811

import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest

from etlmanage import ControlDb, job_instance
from tests.listeners.test_notify import receiver  # noqa: F401
from tests.runtime.test_logs import kept
from tests.support import cli
from tests.support.history import backdate, fail, ok, succeed

pytestmark = [pytest.mark.usefixtures("control_url"), pytest.mark.servers("sqlite")]
log = logging.getLogger("shop")
COMMAND = os.path.join(os.path.dirname(sys.executable), "etlmanage")


def kinds():
    return [one.kind for one in ControlDb().check()]


def test_a_run_without_expect_rows_does_not_end_a_volume_problem(receiver):
    succeed("load", {"output": 0}, expect_rows=(1, None))
    succeed("load", {"output": 0})
    assert receiver.titles == ["load has a problem"]


def test_an_empty_load_after_a_failed_try_is_reported():
    """A job without a source starts over, so the failed try's rows say nothing of this one."""
    with suppress(KeyError), job_instance("load", expect_rows=(1, None)) as job:
        job.count(output=100)
        raise KeyError
    succeed("load", {"output": 0}, expect_rows=(1, None))
    assert kinds() == ["volume"]


def test_a_run_that_is_stopped_by_its_user_does_not_hide_a_later_failure(receiver):
    with suppress(KeyboardInterrupt), job_instance("load"):
        raise KeyboardInterrupt
    fail("load", "disk full")
    assert "disk full" in receiver.last


def test_a_failure_that_was_abandoned_does_not_hide_the_next(receiver):
    ok("abandon", fail("load", "first"))
    fail("load", "second")
    assert "second" in receiver.last


def test_a_volume_that_was_accepted_does_not_hide_the_next(receiver):
    succeed("load", {"output": 0}, expect_rows=(1, None))
    ok("accept", "load", "--reason", "a holiday")
    second = succeed("load", {"output": 0}, expect_rows=(1, None))
    assert f"Instance {second}" in receiver.last


def test_a_findings_move_has_the_new_name_after_a_rename(receiver):
    succeed("load", {"output": 0}, expect_rows=(1, None))
    ok("rename", "job", "load", "orders")
    out = cli("check").output
    assert len(receiver.titles) == 1 and "accept orders" in out


def test_a_failed_nested_job_is_told_while_its_parent_goes_on(receiver):
    with job_instance("outer"):
        fail("inner")
        time.sleep(1)
        assert receiver.titles == ["inner has a problem"]


def test_a_failed_program_is_told_with_its_cause(receiver, script):
    script.command("etlmanage", "run", "load", "--", "no-such-program").wait()
    script.command("etlmanage", "run", "other", "--", "sh", "-c", "kill -9 $$").wait()
    assert "signal 9" in receiver.last


JSON = """
    import json, logging
    from etlmanage import job_instance

    class Json(logging.Formatter):
        def format(self, record):
            return json.dumps({"level": record.levelname, "text": record.getMessage()})

    handler = logging.StreamHandler()
    handler.setFormatter(Json())
    logging.basicConfig(handlers=[handler], level="INFO")
    with job_instance("load"):
        logging.getLogger("shop").warning("said")
        raise KeyError
"""


def test_a_json_formatter_leaves_a_log(script):
    assert "said" in script.run(JSON, check=False).stderr
    assert kept() == ["said"]


def test_what_a_formatter_redacts_is_not_stored(script):
    source = """
        import logging
        from etlmanage import job_instance

        class Redacting(logging.Formatter):
            def format(self, record):
                return super().format(record).replace("4111111111111111", "****")

        handler = logging.StreamHandler()
        handler.setFormatter(Redacting())
        logging.basicConfig(handlers=[handler])
        with job_instance("load"):
            logging.getLogger("shop").warning("card 4111111111111111")
            raise KeyError
    """
    assert "4111" not in script.run(source, check=False).stderr
    assert "4111" not in str(kept())


def test_a_buffering_handler_leaves_a_log(script):
    source = """
        import logging, logging.handlers
        from etlmanage import job_instance
        logging.root.addHandler(logging.handlers.MemoryHandler(100, target=logging.StreamHandler()))
        with job_instance("load"):
            logging.getLogger("shop").warning("one")
            logging.getLogger("shop").error("two")
            raise KeyError
    """
    assert "one\ntwo" in script.run(source, check=False).stderr
    assert kept() == ["one", "two"]


def test_a_line_whose_argument_logs_is_kept(script):
    source = """
        import logging, sys
        from etlmanage import job_instance
        class Late:
            def __str__(self):
                logging.getLogger("orm").debug("lazy load")
                return "row"
        logging.basicConfig(level="DEBUG")
        with job_instance("load"):
            logging.getLogger("shop").error("bad %s", Late())
            raise KeyError
    """
    script.run(source, check=False)
    assert "bad row" in kept()


def test_a_program_under_run_keeps_the_order_of_its_output(script, tmp_path):
    line = "for i in 1 2 3 4 5 6 7 8; do echo out$i; echo err$i >&2; done"
    run = [COMMAND, "run", "load", "--", "sh", "-c", line]
    got = subprocess.run(run, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    assert got.split() == [f"{w}{i}" for i in range(1, 9) for w in ("out", "err")]


def test_sigterm_ends_a_run_whose_standard_error_nobody_reads():
    run = [COMMAND, "run", "load", "--", "sh", "-c", "echo in; yes >&2"]
    with subprocess.Popen(run, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as ran:
        try:
            ran.stdout.readline()
            time.sleep(0.5)
            ran.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                ran.wait(5)
            assert next(ControlDb().instances("load"))["status"] == "stopped"
        finally:
            ran.kill()


def test_colours_of_a_program_are_not_kept(script):
    script.command(
        "etlmanage", "run", "load", "--", "sh", "-c", r"printf '\033[31mbad\033[0m\n' >&2; exit 1"
    ).wait()
    assert kept() == ["bad"]


def test_a_programs_lines_have_their_time(script):
    script.command("etlmanage", "run", "load", "--", "sh", "-c", "echo bad >&2; exit 1").wait()
    assert re.fullmatch(r"\d\d:\d\d:\d\d bad", kept()[0])


def test_a_message_that_is_refused_does_not_block_those_of_other_jobs(
    receiver, control_url, monkeypatch
):
    class Picky(list):
        """As a filter on content would, it refuses one message and takes all others."""

        def append(self, body):
            receiver.status = 403 if "DROP TABLE" in body else 200
            if receiver.status == 200:
                super().append(body)

    receiver.bodies = Picky()
    fail("load", "error near DROP TABLE")
    backdate(control_url, [succeed("other", expect_every="1h")], days=3)
    for _ in range(3):
        cli("check")
    assert receiver.titles == ["other has a problem"]


def test_a_retired_job_is_not_called_well(receiver):
    fail("load")
    ok("retire", "load")
    cli("check")
    assert "load is well again" not in receiver.titles


def test_a_concurrent_run_that_fails_after_a_success_is_new(receiver):
    fail("load", "first", params={"n": 0}, concurrent=True)
    with suppress(KeyError), job_instance("load", params={"n": 1}, concurrent=True):
        (
            thread := threading.Thread(
                target=succeed, args=["load"], kwargs={"params": {"n": 2}, "concurrent": True}
            )
        ).start()
        thread.join()
        raise KeyError("late")
    assert "late" in receiver.last


def test_a_program_whose_reader_has_gone_gets_sigpipe():
    line = f"timeout 6 {COMMAND} run load -- sh -c 'yes >&2' 2>&1 | head -1"
    began = time.monotonic()
    subprocess.run(line, shell=True, capture_output=True)
    assert time.monotonic() - began < 6
