"""Alerts, as a receiver on the loopback address gets them."""

import json
import logging
import os
import threading
from contextlib import suppress

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, job_instance
from etlmanage.monitor.alerts import outbox, receivers
from tests.monitor.backend import TOKEN, Receiver
from tests.support import cli, free_port, sql
from tests.support.history import backdate, fail, load_days, ok, succeed

only_sqlite = pytest.mark.servers("sqlite")
HOLDS = """
    from etlmanage import job_instance
    with job_instance("load"):
        print("in")
        input()
"""


def test_failures_in_a_row_are_one_message_and_their_end_another(receiver):
    load_days("load", 2)
    first = load_days("load", 5, fail_on=3)
    for _ in range(2):
        load_days("load", 5, fail_on=3)
        assert cli("check").exit_code == 1
    assert receiver.titles == ["load has a problem"]
    for part in ("day 3 is bad", f"See etlmanage show {first}", "etlmanage skip load"):
        assert part in receiver.last
    for _ in range(2):
        load_days("load", 5)
        ok("check")
    assert receiver.titles == ["load has a problem", "load is well again"]
    assert "This is over" in receiver.last


def test_a_failure_after_a_success_is_new_though_an_old_one_is_open(receiver):
    ids = [fail("load", params={"day": day}) for day in (1, 2)]
    succeed("load", params={"day": 3})
    ids.append(fail("load", "another cause", params={"day": 4}))
    assert (receiver.titles, "another cause" in receiver.last) == (["load has a problem"] * 2, True)
    for id in ids:
        cli("check")
        assert len(receiver.titles) == 2
        ok("abandon", id)
    ok("check")
    assert receiver.titles[2:] == ["load is well again"]


def test_a_retry_that_is_still_running_is_no_end(receiver):
    fail("load")
    with pytest.raises(KeyError), job_instance("load"):
        cli("check")
        raise KeyError
    assert receiver.titles == ["load has a problem"]


def test_check_tells_of_the_overdue_and_of_the_retired(receiver, control_url):
    backdate(control_url, [succeed("load", expect_every="1h", work_item="north")], days=3)
    assert ControlDb().check() and not receiver.bodies
    for _ in range(2):
        cli("check")
    assert "Check its scheduler" in receiver.last and "north" in receiver.titles[0]
    ok("retire", "load")
    ok("check")
    assert len(receiver.titles) == 2 and "This is over" in receiver.last


def test_processes_that_see_a_death_at_once_send_one_message(receiver, script):
    held = script.spawn(HOLDS)
    held.wait_for("in")
    held.kill()
    at_once = """
        from etlmanage import ControlDb
        from etlmanage.monitor.alerts import receivers
        ControlDb().report("gaps")
        print("ready")
        input()
        ControlDb().notify()
    """
    checks = [script.spawn(at_once) for _ in range(3)]
    for one in checks:
        one.wait_for("ready")
    for one in checks:
        one.send()
    assert [(one.wait(), one.stderr) for one in checks] == [(0, "")] * 3
    assert receiver.titles == ["load has a problem"] and "found dead" in receiver.last


@only_sqlite
def test_the_next_run_tells_of_a_death_before_it_works(receiver, script):
    held = script.spawn(HOLDS)
    held.wait_for("in")
    held.kill()
    with job_instance("load"):
        assert receiver.titles == ["load has a problem"]
    assert receiver.titles[1:] == ["load is well again"]


@pytest.mark.parametrize("trouble", ["refuses", "fails", "hangs"])
def test_check_delivers_what_a_receiver_missed_and_only_to_that(receiver, monkeypatch, trouble):
    monkeypatch.setattr(receivers, "SECONDS", 1 if trouble == "hangs" else 60)
    with Receiver() as other:
        other.status = {"fails": 500}.get(trouble)
        broken = f"json://127.0.0.1:{free_port()}/" if trouble == "refuses" else other.address
        os.environ["ETLMANAGE_NOTIFY"] = f"{broken}, {receiver.address}"
        fail("load")
        succeed("load")
        assert ControlDb().status()[0]["status"] == "succeeded"
        other.status, other.bodies = 200, []
        os.environ["ETLMANAGE_NOTIFY"] = f"{other.address} {receiver.address}"
        for _ in range(2):
            ok("check")
        assert other.titles == receiver.titles == ["load has a problem", "load is well again"]
    assert sql(os.environ["ETLMANAGE_URL"], "SELECT count(*) FROM etl_alert") == [(0,)]


@only_sqlite
def test_a_receiver_that_hangs_changes_no_exit_code(receiver, script):
    receiver.status = None
    os.environ["ETLMANAGE_NOTIFY"] += "?rto=600"
    source = """
        from etlmanage import job_instance
        from etlmanage.monitor.alerts import receivers
        receivers.SECONDS = 0.5
        with job_instance("load"):
            raise SystemExit(7)
    """
    ended = script.run(source, check=False)
    assert (ended.returncode, "did not take an alert" in ended.stderr) == (7, True)


def test_a_message_outlasts_a_sender_that_dies_and_not_a_week(receiver, control_url, monkeypatch):
    receiver.status = 500
    fail("load")
    receiver.status, receiver.bodies = 200, []
    sql(control_url, sa.update(outbox.alert).values(claimed_until=outbox.now(60)))
    cli("check")
    assert not receiver.bodies
    sql(control_url, sa.update(outbox.alert).values(claimed_until=outbox.now(-1)))
    cli("check")
    assert receiver.titles == ["load has a problem"]
    receiver.status = 500
    monkeypatch.setattr(outbox, "KEPT_SECONDS", -1)
    succeed("load")
    assert sql(control_url, "SELECT count(*) FROM etl_alert") == [(0,)]


@only_sqlite
def test_text_stays_text_and_secrets_stay_out(receiver, caplog, control_url):
    caplog.set_level(logging.DEBUG)
    with Receiver() as chat:
        chat.status = 500
        hook = f"mmost://127.0.0.1:{chat.server_port}/{TOKEN}"
        unknown = "nosuch://user:hunter2pw@host"
        os.environ["ETLMANAGE_NOTIFY"] = f"{receiver.address}?format=html,{hook};{unknown}"
        text = f"<b>@channel</b> <!here> [x](http://y) a@b.example password=hunter22 {hook}"
        id = fail("load", text)
    assert "&lt;b&gt;" in receiver.last and "<b>" not in receiver.last
    said = json.loads(chat.bodies[0])["text"]
    assert "a@b.example" in said and not any(one in said for one in ("@chan", "<!here", "](http"))
    assert "URL 2 of" in caplog.text and "URL 3 of" in caplog.text
    stored = sql(control_url, "SELECT * FROM etl_alert"), ControlDb().show(id).instance
    for secret in (TOKEN, "hunter2"):
        assert secret not in f"{caplog.text} {said} {receiver.last} {stored}"


@only_sqlite
def test_a_run_without_news_imports_no_apprise(receiver, script):
    source = "import etlmanage, sys\nwith etlmanage.job_instance('load'): pass\nprint(*sys.modules)"
    assert "apprise" not in script.run(source).stdout
    assert "alerts.listener" not in script.run(source, env={"ETLMANAGE_NOTIFY": None}).stdout


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "mariadb")
def test_a_check_that_may_only_read_says_that_it_sent_nothing(receiver, server, caplog):
    url, address = os.environ["ETLMANAGE_URL"], os.environ.pop("ETLMANAGE_NOTIFY")
    fail("load")
    os.environ.update(ETLMANAGE_NOTIFY=address, ETLMANAGE_URL=server.new_role(url, "SELECT"))
    assert (cli("check").exit_code, receiver.bodies) == (1, [])
    assert "No alert was sent" in caplog.text


def test_a_failure_that_was_abandoned_does_not_hide_the_next(receiver):
    ok("abandon", fail("load", "first"))
    fail("load", "second")
    assert "second" in receiver.last


def test_a_volume_that_was_accepted_does_not_hide_the_next(receiver):
    succeed("load", {"output": 0}, expect_rows=(1, None))
    ok("accept", "load", "--reason", "a holiday")
    second = succeed("load", {"output": 0}, expect_rows=(1, None))
    assert f"Instance {second}" in receiver.last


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


@only_sqlite
def test_a_run_that_is_stopped_by_its_user_does_not_hide_a_later_failure(receiver):
    with suppress(KeyboardInterrupt), job_instance("load"):
        raise KeyboardInterrupt
    fail("load", "disk full")
    assert "disk full" in receiver.last


@only_sqlite
def test_a_findings_move_has_the_new_name_after_a_rename(receiver):
    succeed("load", {"output": 0}, expect_rows=(1, None))
    ok("rename", "job", "load", "orders")
    out = cli("check").output
    assert len(receiver.titles) == 1 and "accept orders" in out


@only_sqlite
def test_a_failed_nested_job_is_told_while_its_parent_goes_on(receiver):
    with job_instance("outer"):
        fail("inner")
        assert receiver.titles == ["inner has a problem"]


@only_sqlite
def test_a_failed_program_is_told_with_its_cause(receiver, script):
    script.command("etlmanage", "run", "load", "--", "no-such-program").wait()
    script.command("etlmanage", "run", "other", "--", "sh", "-c", "kill -9 $$").wait()
    assert "no program" in receiver.bodies[0] and "signal 9" in receiver.last


@only_sqlite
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


@only_sqlite
def test_a_retired_job_is_not_called_well(receiver):
    fail("load")
    ok("retire", "load")
    cli("check")
    assert receiver.titles[1:] == ["load is retired"]
