"""No list is cut short without saying so, and without a way to the rest."""

import re
from contextlib import suppress

from etlmanage import ControlDb, WorkFailed, job_instance
from etlmanage.dashboard import limits
from tests.dashboard.visits import get, job_path, link, load, only_sqlite, words
from tests.support import sql


def expect_the_rest_behind_a_link(path, pattern, name, total):
    page = get(path)
    assert len(re.findall(pattern, page)) == 2
    note = re.search(rf"The first 2 of {total} {name}\..*?</a>", page, re.DOTALL)[0]
    whole = get(link(note, "Show all"))
    assert len(re.findall(pattern, whole)) == total and f"of {total} {name}." not in whole
    assert f'id="{name}"' in whole


def shorten(monkeypatch):
    for name in ("JOBS", "SHORT_LIST", "SENTENCES", "ROWS"):
        monkeypatch.setattr(limits, name, 2)


def test_run_has_the_findings_of_all_its_steps_even_of_those_left_out(
    control_url, monkeypatch, tmp_path
):
    shorten(monkeypatch)

    shop = f"sqlite:///{tmp_path / 'shop.db'}"
    sql(shop, "CREATE TABLE t (id INTEGER PRIMARY KEY)")

    def read(step, number):
        for window in step.offset_windows("s", db=shop, column="t.id", start=0):
            with window:
                window.count(output=len(list(window.read())))

    for rows in ("(1), (9)", "(5)"):  # the second is late for each partition
        sql(shop, f"INSERT INTO t VALUES {rows}")
        with job_instance("a") as job:
            job.partitions("p", read, range(5), workers=1)
    expect_the_rest_behind_a_link(f"/instances/{job.id}", "data-kind=", "findings", 5)


@only_sqlite
def test_counters_steps_sources_and_resumed_increments(control_url, monkeypatch):
    shorten(monkeypatch)
    monkeypatch.setattr(limits, "LEDGERS", 1)
    for fails in (True, False):
        with suppress(WorkFailed), job_instance("a", params={"day": 1}) as job:
            for name in "xyz":
                job.step(f"part_{name}", lambda step: None)
                for item in job.items(name, ["k"]):
                    with suppress(KeyError), item:
                        item.count(own_1=1, own_2=1, own_3=1)
                        item.checkpoint(1)
                        if fails:
                            raise KeyError("no such customer")
    run, of_job = f"/instances/{job.id}", job_path(control_url, "a")
    expect_the_rest_behind_a_link(run, "<dt>own_", "counters", 3)
    expect_the_rest_behind_a_link(f"/increments/{item.id}", "<dt>own_", "counters", 3)
    expect_the_rest_behind_a_link(of_job, ">part_.</a>", "steps", 3)
    expect_the_rest_behind_a_link(of_job, r"#source-\d+\">[xyz]<", "sources", 3)
    expect_the_rest_behind_a_link("/?q=part", "<li>Step", "steps", 3)
    monkeypatch.setattr(limits, "ROWS", 9)
    expect_the_rest_behind_a_link(run, "With theirs", "increments", 3)


@only_sqlite
def test_history_and_open_increments_say_so_only_when_they_are_cut(control_url, monkeypatch):
    shorten(monkeypatch)
    for tries in range(1, 5):
        load("a", lambda job, tries=tries: job.items("s", range(tries)), fail=range(tries))
        first = min(row["id"] for row in ControlDb().increments("a"))
        history = words(get(f"/increments/{first}"))
        assert len(re.findall(r"Attempt \d", history)) == min(tries - 1, 2)
        assert ("etl_attempts have them all" in history) == (tries > 3)
        assert ("etlmanage increments lists them all" in get("/jobs/1")) == (tries > 2)
