"""The pages of an instance and of an increment."""

import re
from contextlib import suppress
from datetime import date

import pytest

from etlmanage import ControlDb, ReplayRefused, WorkFailed, job_instance
from etlmanage.dashboard import limits
from etlmanage.system import process
from tests.dashboard.visits import cells, get, job_path, load, only_sqlite, times, words
from tests.support import sql
from tests.support.history import backdate, consume, fail, succeed


def bars(page):
    """The depth and the words of each row of the timeline, without its id."""
    found = re.findall(r'class="name depth(\d)">(.*?)<small>\d+</small>(.*?)<svg', page, re.DOTALL)
    return [(int(depth), words(name + state)) for depth, name, state in found]


def failed_parts(page):
    card = page.split('class="card stats"')[0].partition('id="failed"')[2]
    return re.findall(r'<a href="[^"]*">(.*?)</a>', card)


def lineage(page):
    return re.findall(r'class="node (\w+)', page)


def test_instance_shows_steps_counters_skipped_items_and_traceback(control_url):
    with suppress(ZeroDivisionError), job_instance("a", params={"password": "hunter22"}) as job:
        job.step("extract", lambda step: step.count(output=1234, pages=7))
        job.chunked(
            "clean",
            read=lambda _: ["1", "eleven"],
            process=int,
            write=lambda *_: None,
            skip=ValueError,
        )
        job.count(output=1 // 0)
    page = get(f"/instances/{job.id}")
    assert re.findall(r'class="name depth(\d)">(\w+)', page) == [
        ("0", "a"),
        ("1", "extract"),
        ("1", "clean"),
    ]
    bars = [tuple(map(float, bar)) for bar in re.findall(r'x="(.*)%" width="(.*)%"', page)]
    assert bars[0] == (0, 100) and 0 < bars[1][0] < bars[2][0] < 100
    for text in ("Output 1,23", "pages 7", "eleven", "invalid literal", "job.count(output=1 // 0)"):
        assert text in words(page)
    assert "Parameter password" in page and "hunter22" not in page
    assert "extract" in get(job_path(control_url, "a/extract"))


def test_failed_run_keeps_its_increment_after_a_retry(control_url):
    first = load("a", lambda job: job.items("s", ["k"]), fail=[0])
    load("a", lambda job: job.items("s", ["k"]))
    assert re.search(r'title="k: increment \d+, failed"', get(f"/instances/{first}"))


def test_lineage_leads_up_and_down_from_the_id_in_a_row(control_url):
    load("staging", times("2024-01-01", "2024-01-02"))
    load("core", lambda job: job.upstream("staging"))
    run = load("summary", lambda job: job.upstream("core"))
    ControlDb().replay("staging", start="2024-01-01", end="2024-01-02", reason="VAT fix")
    load("staging", times("2024-01-01", "2024-01-02"))
    staging, core, _ = sorted(id for (id,) in sql(control_url, "SELECT id FROM etl_increment"))
    page = get(f"/?q=+%23{core}+")
    assert re.findall(r"<b>(\w+)</b>", page) == ["staging", "core", "summary"]
    assert "2024-01-01 to 2024-01-02" in page and "input has changed since" in page
    assert "Replay requested" in get(f"/increments/{staging}")
    assert f"<title>Instance {run} " in get(f"/increments/{run}")


@pytest.mark.parametrize("kind", ["windows", "partitions", "map"])
def test_failed_part_is_shown_first_however_many_went_well(control_url, monkeypatch, kind):
    monkeypatch.setattr(limits, "ROWS", 3)

    def work(number):
        if number == 6:
            raise KeyError("no such customer")

    def run(work):
        with suppress(WorkFailed), job_instance("a", params={"day": 1}) as job:
            if kind == "windows":
                for window in job.offset_windows("s", start=0, end=8, size=1):
                    with suppress(KeyError), window:
                        work(window.start)
            elif kind == "map":
                job.map(lambda item: work(item.key), job.items("s", range(8)), workers=1)
            else:
                job.partitions(
                    "p",
                    lambda step, key: step.step("inner", lambda _: work(key)),
                    range(8),
                    workers=1,
                )
        return job.id

    expected = {"windows": ["6 to 7"], "map": ["s: 6"], "partitions": ["p/6/inner", "p/6"]}[kind]
    path = f"/instances/{run(work)}"
    before_retry = get(path)
    run(lambda number: None)
    for page in (before_retry, get(path)):
        assert failed_parts(page) == expected and "Cut at" in page
        assert (1, f"{expected[-1]} failed") in bars(page)


@only_sqlite
def test_cause_of_an_atomic_jobs_failure_comes_first(control_url, target, monkeypatch):
    monkeypatch.setattr(limits, "ROWS", 3)
    with suppress(KeyError), job_instance("a", target=target, atomic=True) as job:
        for window in job.offset_windows("s", start=0, end=8, size=1):
            with window:
                if window.start == 6:
                    raise KeyError("no such customer")
    assert failed_parts(get(f"/instances/{job.id}"))[0] == "6 to 7"


@only_sqlite
def test_busy_step_does_not_crowd_out_the_names_of_the_others(control_url, monkeypatch):
    monkeypatch.setattr(limits, "ROWS", 3)

    def busy(step):
        for item in step.items("many", range(9)):
            with item:
                pass

    with job_instance("a") as job:
        job.step("busy", busy)
        job.map(lambda item: None, job.items("s", ["x", "y"]), workers=1)
    assert bars(get(f"/instances/{job.id}"))[-2:] == [(1, "s: x"), (1, "s: y")]


def test_timeline_is_in_order_of_start_and_names_each_part(control_url, tmp_path):
    for name in ("north.csv", "south.csv"):
        (tmp_path / name).write_text(name)

    def windows(run, name, end):
        for window in run.offset_windows(name, start=0, end=end, size=1):
            with window:
                pass

    with job_instance("a") as job:
        job.step("first", lambda step: None)
        windows(job, "ids", 1)
        job.step("second", windows, "ids", 1)
        windows(job, "other", 1)
        job.map(lambda file: None, job.files("inbox", tmp_path / "*.csv", settle=0), workers=1)
    *others, north, south = bars(get(f"/instances/{job.id}"))
    assert others == [
        (0, "a"),
        (1, "first"),
        (1, "ids: 0 to 1"),
        (1, "second"),
        (2, "0 to 1"),
        (1, "other: 0 to 1"),
    ]
    assert re.fullmatch(r"inbox: .*north.csv", north[1]) and south[1].endswith("south.csv")


@pytest.mark.parametrize("action", ["replay", "retract"])
def test_consumers_wait_until_they_have_followed(control_url, tmp_path, action):
    (tmp_path / "one.csv").write_text("1")
    steps = [
        lambda: load("staging", lambda job: job.files("inbox", tmp_path / "*.csv", settle=0)),
        lambda: consume("core", "staging"),
        lambda: consume("summary", "core"),
    ]
    for step in steps:
        step()
    file, _, last = sorted(id for (id,) in sql(control_url, "SELECT id FROM etl_increment"))
    path, then = f"/increments/{file}", f"{action}ed"
    assert lineage(get(path)) == ["done"] * 3
    getattr(ControlDb(), action)("staging", increment=file)
    assert (
        lineage(get(path))
        == lineage(get(f"/increments/{last}"))
        == ["queued", "waiting", "waiting"]
    )
    steps[0]()
    assert lineage(get(path)) == [then, "waiting", "waiting"]
    steps[1]()
    assert lineage(get(path))[2] == "waiting"
    steps[2]()
    is_stale = any(one["is_stale"] for one in ControlDb().trace(last))
    assert lineage(get(path)) == [then, *["waiting" if is_stale else then] * 2]
    assert not is_stale


def test_no_link_leads_to_a_purged_run(control_url):
    def items(job):
        return job.items("s", ["k"])

    old = [load("a", items, fail=[0]), load("a", items), consume("b", "a"), fail("a"), succeed("a")]
    backdate(control_url, old, days=40)
    fail("a"), succeed("a"), consume("b", "a")
    ControlDb().purge("30d")
    assert "purge has dropped it" in get(f"/instances/{old[1]}", 404)
    waiting, seen = (
        [f"/increments/{id}" for (id,) in sql(control_url, "SELECT id FROM etl_increment")],
        {},
    )
    while waiting:
        if (path := waiting.pop()) not in seen:
            seen[path] = get(path)
            waiting += re.findall(r'href="(/(?:instances|increments)/\d+)', seen[path])
    assert any(f"by instance {old[1]} (purged)" in words(page) for page in seen.values())


@only_sqlite
def test_params_are_plain_text(control_url):
    params = {
        "day": date(2024, 3, 1),
        "db": {"host": "shop", "ports": [1, 2]},
        "in": ["a,b", {"c": ""}],
        "x": None,
    }
    page = words(get(f"/instances/{succeed('a', params=params)}"))
    assert re.findall(r"Parameter (.*?)(?= Parameter| Version| Command| Host)", page) == [
        *(
            "day 2024-03-01",
            "db.host shop",
            "db.ports 1, 2",
            "in[0] a,b",
            "in[1].c (empty)",
            "x (none)",
        )
    ]
    assert "Parameter" not in get(f"/instances/{succeed('b')}")


def test_resumed_run_says_why_its_increment_has_more_rows(control_url):
    for rows in (60, 40):
        with suppress(KeyError), job_instance("a") as job:
            for item in job.items("s", ["k"]):
                with item:
                    item.count(output=rows)
                    item.checkpoint({"day": date(2024, 3, 1)})
                    if rows == 60:
                        raise KeyError("no such customer")
    page = words(get(f"/instances/{job.id}"))
    assert "Output 40 These counts are what this run added" in page
    assert f"increment {item.id} has 100 output rows" in page and "100 all tries" in page
    page = words(get(f"/increments/{item.id}"))
    assert "Output 100 It was resumed." in page and "Checkpoint day: 2024-03-01" in page


def write_days(etl, rows_by_day, **options):
    """Load a day of March for each list of ids. Returns the run's id."""
    etl.sql("CREATE TABLE IF NOT EXISTS t (id INTEGER, increment_id BIGINT)")
    with (
        suppress(ReplayRefused),
        job_instance("a", target=etl.target, tables=["t"], **options) as job,
    ):
        for window in times("2024-03-01", f"2024-03-0{len(rows_by_day) + 1}")(job):
            with window:
                window.write("t", [{"id": id} for id in rows_by_day[window.start.day - 1]])
    return job.id


@pytest.mark.parametrize("atomic", [False, True])
def test_refused_replay_shows_as_refused_until_one_succeeds(etl, atomic):
    write_days(etl, [[1, 2, 3], [4]], atomic=atomic)
    day = {"start": "2024-03-01", "end": "2024-03-02"}
    etl.replay("a", **day)
    page = get(f"/instances/{write_days(etl, [[1], [4]], atomic=atomic)}")
    assert failed_parts(page) == ["2024-03-01 to 2024-03-02 UTC"]
    assert bars(page)[1] == (1, "2024-03-01 to 2024-03-02 UTC refused")
    assert "<span>3</span>" not in page.split('class="scroll timeline"')[1]
    assert cells(get("/jobs/1"))[:2] == ["refused", "done"]
    increment = words(get(re.search(r"/increments/\d+", page)[0]))
    assert "The last attempt changed nothing" in increment and "Output 3" in increment
    etl.replay("a", **day, allow_shrink=True)
    write_days(etl, [[1], [4]], atomic=atomic)
    assert cells(get("/jobs/1"))[:2] == ["replayed", "done"]


def test_rows_that_later_increments_took_do_not_look_lost(etl):
    days = [[1, 2, 3, 4, 5], [4, 5]]
    etl.sql("CREATE TABLE t (id INTEGER PRIMARY KEY, increment_id BIGINT)")
    write_days(etl, days, keys={"t": "id"})
    etl.verify("a")
    write_days(etl, days, keys={"t": "id"})
    first, second = sorted(row["id"] for row in etl.increments("a"))
    page = words(get(f"/increments/{first}"))
    assert "Rows in the target 5, now 3 Taken by later increments 2 rows" in page
    assert "Taken by" not in get(f"/increments/{second}")


def test_run_says_who_resumed_or_abandoned_it_when_and_why(control_url):
    other, run = fail("a", params={"day": 1}), fail("a", params={"day": 2})
    ControlDb().resume(run)
    ControlDb().abandon(run, reason="Loaded <by> hand")
    page = words(get(f"/instances/{run}"))
    by = rf"by {re.escape(process.actor())} at \d{{4}}-\d\d-\d\d [\d:]{{8}}"
    assert re.search(rf"Approved for resuming {by}\. Abandoned {by}: Loaded <by> hand", page)
    assert f"Instance {run} failed abandoned" in page
    assert "bandoned" not in get(f"/instances/{other}")
