"""One cause that hits many work items of a job is one alert."""

import json
import os
from contextlib import suppress

import pytest

from etlmanage import ControlDb, WorkFailed, job_instance
from etlmanage.monitor.alerts.causes import Causes
from tests.support import cli, sql
from tests.support.history import Boom, backdate, consume, fail, ok, succeed

only_sqlite = pytest.mark.servers("sqlite")

LONG = "could not connect to the server because it is shutting down, " * 4


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        (
            "Instance 7 failed at 03:00: disk full.",
            "Instance 1,204 failed at 04:10: disk full.",
            True,
        ),
        ("no table sales_de.", "no table SALES_FR.", True),
        ("de failed at noon.", "at failed at noon.", True),
        ("no file for de.", "no file for North America.", True),
        ("request 0f3a9c77 failed.", "request 91bb20e1 failed.", True),
        ("It has 1 more row.", "It has 2 more rows.", True),
        (f"de: {LONG}"[:200] + "...", f"North America: {LONG}"[:200] + "...", True),
        ("KeyError: 'amount'.", "KeyError: 'price'.", False),
        ("disk full.", "disk full of errors.", False),
        (f"de: {LONG}"[:200] + "...", f"timeout: {LONG}"[:200] + "...", False),
    ],
)
def test_texts_have_one_cause_if_only_names_and_numbers_differ(one, other, is_same):
    causes = Causes(["de", "fr", "at", "North America", None])
    assert causes.are_same("failed", one, other) is is_same
    assert not causes.of("failed", one).is_same(causes.of("increments 3", one))


@only_sqlite
def test_the_first_sends_the_alert_and_the_last_its_end(receiver):
    items = ["de", "fr", "at", "17"]
    for item in items:
        fail("load", f"no table sales_{item}", work_item=item)
    fail("load", "disk full", work_item="it")
    fail("export", "no table sales_de", work_item="de")
    cli("check")
    assert receiver.titles == [
        f"{job} has a problem" for job in ("load [de]", "load [it]", "export [de]")
    ]
    assert "etlmanage check load" in receiver.bodies[0]

    for item in items[:-1]:
        succeed("load", work_item=item)
    fail("load", "no table sales_de", work_item="de")  # it comes back while the cause is open
    succeed("load", work_item="de")
    cli("check")
    assert len(receiver.titles) == 3
    succeed("load", work_item="17")
    assert receiver.titles[3:] == ["load has one less"]
    assert receiver.last.startswith("This is over for every work item")
    succeed("load", work_item="it")
    fail("load", "no table sales_fr", work_item="fr")
    assert receiver.titles[4:] == ["load [it] is well again", "load [fr] has a problem"]


@only_sqlite
def test_a_work_item_that_sent_nothing_tells_of_its_next_cause(receiver):
    for item in ("de", "fr"):
        fail("load", "server down", work_item=item)
    succeed("load", work_item="de")
    for _ in range(2):
        fail("load", "disk full", work_item="fr")
    assert receiver.titles == ["load [de] has a problem", "load [fr] has a problem"]
    assert "disk full" in receiver.last and "over for every work item" in receiver.last
    succeed("load", work_item="fr")
    assert receiver.titles[2:] == ["load [fr] is well again"]


@only_sqlite
def test_the_sender_tells_of_its_next_cause_only_if_others_share_the_first(receiver):
    for cause in ("no route", "server down"):
        fail("alone", cause, work_item="de")
    for item in ("de", "fr"):
        fail("load", "server down", work_item=item)
    for _ in range(2):
        fail("load", "disk full", work_item="de")
    assert receiver.titles == ["alone [de] has a problem", *["load [de] has a problem"] * 2]
    assert "disk full" in receiver.last and "over" not in receiver.last


@only_sqlite
@pytest.mark.parametrize("command", ["abandon", "retire"])
def test_a_problem_that_a_command_has_ended_keeps_no_alert_back(receiver, command):
    id = fail("load", work_item="de")
    ok(command, id if command == "abandon" else "load")
    fail("load", work_item="fr")
    assert receiver.titles == ["load [de] has a problem", "load [fr] has a problem"]


@only_sqlite
def test_the_number_of_failed_increments_is_no_other_cause(receiver):
    for count, item in enumerate(["de", "fr"], 1):
        with suppress(Exception), job_instance("load", work_item=item) as job:
            for one in job.items(f"rows_{item}", range(count)):
                with suppress(Boom), one:
                    raise Boom("server down")
    texts = [problem.text for problem in ControlDb().check("load") if problem.kind == "increments"]
    assert ["and 1 more" in text for text in texts] == [False, True]
    assert receiver.titles == ["load [de] has a problem"]


@only_sqlite
def test_one_check_tells_once_of_many_that_are_overdue_and_once_of_their_end(receiver, control_url):
    runs = [succeed("load", expect_every="1h", work_item=item) for item in range(5)]
    backdate(control_url, runs, days=3)
    cli("check")
    address = os.environ.pop("ETLMANAGE_NOTIFY")
    for item in range(5):
        succeed("load", expect_every="1h", work_item=item)
    os.environ["ETLMANAGE_NOTIFY"] = address
    ok("check")
    assert receiver.titles == ["load [0] has a problem", "load [0] is well again"]


@only_sqlite
def test_an_end_does_not_overtake_a_beginning_that_was_not_delivered(receiver):
    receiver.status = 500
    for item in ("de", "fr"):
        fail("load", work_item=item)
    succeed("load", work_item="de")
    receiver.status, receiver.bodies = 200, []
    succeed("load", work_item="fr")
    assert receiver.titles == ["load [de] has a problem", "load is well again"]


@only_sqlite
def test_a_problem_that_0_2_has_alerted_stands_for_later_work_items(receiver, control_url):
    fail("load", work_item="de")
    [(told,)] = sql(control_url, "SELECT told FROM etl_job")
    of_0_2 = {topic: fields[:3] for topic, fields in json.loads(told).items()}
    sql(control_url, "UPDATE etl_job SET told = :told", told=json.dumps(of_0_2))
    fail("load", work_item="fr")
    assert receiver.titles == ["load [de] has a problem"]


AT_ONCE = """
    import multiprocessing
    from contextlib import suppress
    from etlmanage import job_instance
    from etlmanage.monitor.alerts import listener, receivers

    ITEMS = 6
    fork = multiprocessing.get_context("fork")
    together = fork.Barrier(ITEMS)

    def run(item):
        with suppress(KeyError), job_instance("load", work_item=item):
            together.wait()
            raise KeyError(f"no table for {item}")
        together.wait()
        with job_instance("load", work_item=item):
            together.wait()

    processes = [fork.Process(target=run, args=[f"shop{n}"]) for n in range(ITEMS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
"""


def test_work_items_that_fail_and_recover_at_once_in_separate_processes(receiver, script):
    assert "Traceback" not in script.run(AT_ONCE).stderr
    assert [json.loads(body)["type"] for body in receiver.bodies] == ["failure", "success"]


@only_sqlite
@pytest.mark.parametrize("message", ["disk full", LONG], ids=["short", "cut"])
def test_the_jobs_that_it_holds_up_are_no_part_of_a_cause(receiver, message):
    items = ["de", "North America", "it"]
    for item in items:
        succeed("load", work_item=item)
    consume("german", "load", work_item="de")
    consume("american", "load", work_item="North America")
    for item in items:
        fail("load", f"{item}: {message}", work_item=item)
    consume("italian", "load", work_item="it")
    cli("check")
    assert receiver.titles == ["load [de] has a problem"]


@only_sqlite
def test_a_name_that_reads_like_a_secret_garbles_no_alert(receiver):
    with suppress(WorkFailed), job_instance("load") as job:
        job.partitions("copy", lambda step, table: 1 / 0, ["password_resets"])
    assert "load/copy/password_resets: ZeroDivisionError: division by zero" in receiver.last
