"""The overview and the search."""

import logging
import re
import signal
from contextlib import suppress
from urllib.parse import urlencode

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, WorkFailed, job_instance
from etlmanage.dashboard import create_app, limits
from etlmanage.monitor.problems import CheckResult, Problem
from tests.dashboard.visits import everything, get, job_path, link, only_sqlite, words
from tests.support import cli, sql
from tests.support.history import backdate, fail, succeed
from tests.support.runs import let_leases_run_out, move_to_another_host

HOLDS = """
    from etlmanage import job_instance
    with job_instance("held") as job:
        for item in job.items("keys", ["k"]):
            with item:
                print(job.id, item.id)
                input()
"""


def problems(page):
    found = re.findall(r'data-kind="(\w+)">(.*?)<small>(.*?)</small>', page, re.DOTALL)
    return [(kind, words(text), words(move)) for kind, text, move in found]


def checked(url=None):
    return [(one.kind, one.text, one.move) for one in ControlDb(url).check()]


def pills(paths, client=None):
    return [re.search(r'class="pill (\w+)', get(path, client=client))[1] for path in paths]


def hold(url, script):
    """A process inside an item, and the pages that show it."""
    process = script.spawn(HOLDS)
    run, item = process.wait_for().split()
    return process, ["/", job_path(url, "held"), f"/instances/{run}", f"/increments/{item}"]


def test_overview_puts_the_worst_first_and_says_what_check_says(control_url):
    for name in ("a_fine", "b_gone"):
        with job_instance(name):
            pass
    ControlDb().retire("b_gone")
    with job_instance("y_late", expect_every=1):
        pass
    sql(control_url, "UPDATE etl_job SET expect_seconds = 0 WHERE name = 'y_late'")
    with suppress(ValueError), job_instance("z_broken", work_item="DE"):
        raise ValueError("bad row")
    with job_instance("m_busy"):
        page, problems = words(get("/")), ControlDb().check()
    assert re.findall(r"\b[a-z]_[a-z]+", page)[0] == "z_broken"
    order = ["z_broken", "y_late", "m_busy", "a_fine", "b_gone"]
    assert sorted(order, key=page.index) == order
    assert [one.kind for one in problems] == ["overdue", "failed"]
    assert all(one.text in page and one.move in page for one in problems)
    assert "2 jobs need attention" in page
    assert "z_broken" in get("/?q=+BROKEN+de") and "y_late" not in get("/?q=broken")
    assert "y_late" in get("/?health=late") and "z_broken" not in get("/?health=late")


def test_failed_item_of_a_running_job_is_a_problem(control_url):
    with suppress(WorkFailed), job_instance("a") as job:
        for item in job.items("keys", ["bad", "good"]):
            with suppress(KeyError), item:
                if item.key == "bad":
                    raise KeyError("no such customer")
                shown = [get("/"), get(job_path(control_url, "a"))]
                found = checked()
    assert [kind for kind, _, _ in found] == ["increments"]
    assert list(map(problems, shown)) == [found, found] and "1 job needs attention" in shown[0]


@only_sqlite
def test_every_problem_is_shown_whatever_its_kind(control_url, monkeypatch):
    for day in range(5):
        fail("a", params={"day": day})
    assert problems(get("/")) == checked() and len(checked()) == 5
    succeed("b")
    new = Problem(
        job="b",
        work_item=None,
        kind="novel",
        instance_id=999,
        text="Too <few>.",
        move="Look & see.",
    )
    [b] = ControlDb().status("b")
    found = CheckResult(statuses=[b], topics={b["job_id"]: [("novel", new)]})
    monkeypatch.setattr("etlmanage.monitor.problems.check", lambda *_: found)
    assert problems(get("/?health=broken")) == [("novel", "Too <few>.", "Look & see.")]
    assert "/instances/999" not in get("/")  # as if purged


@pytest.mark.parametrize("host", ["this", "another"])
def test_after_a_kill_the_overview_says_what_check_says(control_url, script, host):
    process, paths = hold(control_url, script)
    if host == "this":
        process.signal(signal.SIGSTOP)
        let_leases_run_out(control_url)
    else:
        move_to_another_host(control_url)
        process.kill()
    assert problems(get("/")) == checked() == [] and pills(paths) == ["running"] * 4
    if host == "this":
        process.kill()
    else:
        let_leases_run_out(control_url)
    assert pills(paths[2:]) == ["dead", "failed"]  # before anything has recorded it
    shown = problems(get("/"))
    assert shown == checked() and [kind for kind, _, _ in shown] == ["dead", "increments"]
    assert pills(paths) == ["dead", "dead", "dead", "failed"]


@pytest.mark.each_server
def test_a_role_that_may_only_read_sees_a_death_too(server, control_url, script):
    process, paths = hold(control_url, script)
    if server.name == "sqlite":
        url = f"sqlite:///file:{sa.make_url(control_url).database}?mode=ro&uri=true"
    else:
        url = server.new_role(control_url, "SELECT")
    client = create_app(url).test_client()
    process.kill()
    before = everything(control_url)
    assert pills(paths, client) == ["dead", "dead", "dead", "failed"]
    page = get("/", client=client)
    assert problems(page) == checked(url) and "is dead, as its process shows" in page
    assert everything(control_url) == before
    move_to_another_host(control_url)
    let_leases_run_out(control_url)
    assert pills(paths, client) == ["dead", "dead", "dead", "failed"]
    page = get("/", client=client)
    assert problems(page) == checked(url) != [] and "as its process shows" not in page


def test_search_offers_every_match(control_url):
    with job_instance("other") as job:
        job.step("extract", lambda step: None)
    id = job.id
    succeed("tenant", work_item=id)
    succeed(f"load_{id}")
    fail("invoices", work_item="New York")
    succeed("invoices", work_item="Paris")

    def found(text):
        page = get(f"/?{urlencode({'q': text})}")
        links = re.findall(r'<(?:li>(?:Step )?|h2>)<a href="[^"]*">(.*?)</a>', page)
        return sorted(map(words, links))

    assert found(id) == [f"Increment {id}", f"Instance {id}", f"load_{id}", f"tenant {id}"]
    printed = cli("check").stdout.split()[:3]
    for text in (" ".join(printed), "invoices --work-item 'New York'", "york INVOICES"):
        assert found(text) == ["invoices New York"]
    assert found("other/extract") == found("extract") == ["other/extract"]
    assert found("other") == ["other"]
    for text in (f"%23{id}", f"increment+{id}"):
        assert f"<title>Increment {id} " in get(f"/?q={text}")


@only_sqlite
def test_pages_of_jobs_lead_both_ways_and_an_empty_group_says_so(control_url, monkeypatch):
    monkeypatch.setattr(limits, "JOBS", 2)
    for name in "abcde":
        succeed(name)

    def names(page):
        return "".join(re.findall(r"<h2><a [^>]*>(\w)", page))

    page, seen = get("/"), []
    for button in ("Next", "Next", "Previous", "Previous"):
        page = get(link(page, button))
        seen.append(names(page))
    assert seen == ["cd", "e", "cd", "ab"] and not link(page, "Previous")
    assert names(get("/?skip=99")) == "e" and names(get("/?skip=-1")) == "ab"
    assert "No job is late." in get("/?health=late")


def test_pages_show_findings_and_logs(control_url):
    small = succeed("load", expect_rows=(1, None))
    with suppress(KeyError), job_instance("other") as failed:
        logging.warning("<b>last words</b>")
        raise KeyError
    assert [kind for kind, _, _ in problems(get(f"/instances/{small}"))] == ["volume"]
    assert "&lt;b&gt;last words" in get(f"/instances/{failed.id}")
    assert problems(get("/")) == checked()


@only_sqlite
def test_exact_match_comes_first_however_well_it_is(control_url):
    for name in ("a_orders", "daily_orders"):
        fail(name)
    fail("orders", work_item="DE")
    succeed("orders")
    for work_item in (107, 17, 27):
        fail("load", work_item=work_item)
    succeed("load", work_item=7)
    with job_instance("other") as job:
        for name in ("a_extract", "extract", "orders_too"):
            job.step(name, lambda step: None)

    def found(text):
        page = get(f"/?{urlencode({'q': text})}")
        return list(map(words, re.findall(r'<(?:li>Step |h2>)<a href="[^"]*">(.*?)</a>', page)))

    assert found("Orders") == [
        "orders",
        "orders DE",
        "a_orders",
        "daily_orders",
        "other/orders_too",
    ]
    for text in ("load 7", "7 load", "load --work-item '7'"):
        assert found(text) == ["load 7", "load 107", "load 17", "load 27"]
    assert found("extract") == ["other/extract", "other/a_extract"]


@only_sqlite
def test_one_long_run_does_not_flatten_the_strip(control_url):
    for run, seconds in [(succeed, 5), (succeed, 10), (succeed, 10), (succeed, 900), (fail, 9000)]:
        backdate(control_url, [run("a")], days=1, seconds=seconds)
    heights = re.findall(r'width="4.4" height="([\d.]+)"', get("/"))
    assert [round(float(height)) for height in heights] == [28, 28, 28, 28, 16]
