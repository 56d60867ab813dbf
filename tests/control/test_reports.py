"""What the views and the listings say."""

import re
from contextlib import suppress
from datetime import datetime, timezone

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, job_instance
from etlmanage.ledger.schema.tables import instance, talend_instance
from tests.support import engine, sql
from tests.support.history import (
    Boom,
    backdate,
    consume,
    day,
    fail,
    listed,
    load_days,
    ok,
    pick,
    refused,
    succeed,
)

pytestmark = pytest.mark.each_server  # each server has views of its own

HANGS = """
    from etlmanage import job_instance

    with job_instance("load") as job:
        for window in job.offset_windows("ids", start=0, end=10):
            with window:
                print("loading", job.id)
                input()
"""


def test_views_show_a_run_whose_lease_ran_out_as_dead(control_url, script):
    process = script.spawn(HANGS)
    process.wait_for("loading")
    assert sql(control_url, "SELECT status, open_increments FROM etl_job_status") == [
        ("running", 1)
    ]
    process.kill()
    sql(control_url, sa.update(instance).values(lease_expires_at=day(1)))

    for query, expected in {
        "status, return_code FROM etl_instances": ("dead", 999),
        "status FROM etl_increments": ("failed",),
        "status FROM etl_lineage": ("failed",),
        "status FROM etl_gaps": ("failed",),
        "status, unresolved_runs, failed_increments FROM etl_job_status": ("dead", 1, 1),
        "status FROM etl_failures": ("dead",),
        "runs, failures FROM etl_daily_trend": (1, 1),
        "status FROM etl_instance": ("running",),
    }.items():
        assert sql(control_url, f"SELECT {query}") == [expected], query


def test_a_status_query_sees_a_killed_process_at_once(control_url, script):
    process = script.spawn(HANGS)
    process.wait_for("loading")
    process.kill()
    assert pick(listed("list"), "status", "return_code", "duration_seconds") == [
        ("dead", 999, None)
    ]


def test_a_user_who_may_only_read_can_look(server, control_url, script):
    process = script.spawn(HANGS)
    process.wait_for("loading")
    process.kill()
    if server.name == "sqlite":
        reader = f"sqlite:///file:{sa.make_url(control_url).database}?mode=ro&uri=true"
    else:
        reader = server.new_role(control_url, "SELECT")
    assert pick(listed("status", "--url", reader), "job", "status") == [("load", "running")]
    assert "Cannot use the control database" in refused("retire", "load", "--url", reader)


def test_status_gives_the_last_run_the_last_success_and_the_mark(control_url):
    good = load_days("load", until=3)
    bad = load_days("load", until=6, fail_on=4)
    succeed("Other", work_item="b")
    succeed("Other", work_item="a")

    *others, load = listed("status")
    assert pick(others, "job", "work_item") == [("Other", "a"), ("Other", "b")]
    assert pick([load], "status", "last_instance_id", "last_success_id") == [("failed", bad, good)]
    assert pick([load], "open_increments", "failed_increments", "unresolved_runs") == [(1, 1, 1)]
    assert load["time_mark"] == "2024-03-04T00:00:00.000000+00:00"
    assert load["is_overdue"] is False
    assert ok("mark", "load") == "2024-03-04T00:00:00+00:00\n"


def test_behind_runs_from_the_mark_to_the_end_or_to_now(control_url):
    load_days("finished", until=3)
    load_days("stuck", until=6, fail_on=4)
    with job_instance("untouched") as job:
        job.time_windows("days", start=day(1), lag=0)
        job.offset_windows("ids", start=10, end=25)

    finished, stuck, untouched = listed("status")
    assert pick([finished, stuck], "behind_seconds") == [0, 2 * 86_400]
    since_start = (datetime.now(timezone.utc) - day(1)).total_seconds()
    assert untouched["behind_seconds"] == pytest.approx(since_start, abs=60)
    assert untouched["behind_offsets"] == 15


def test_a_queued_replay_is_open_work_but_no_gap_and_moves_no_mark(control_url):
    load_days("load", until=4)
    ControlDb().replay("load", start=day(1), end=day(2))
    [status] = ControlDb().status()
    assert (status["open_increments"], status["time_mark"]) == (1, day(4))
    assert listed("report", "gaps") == []


def test_steps_show_under_their_job_and_count_once(control_url):
    def extract(step):
        for window in step.time_windows("days", start=day(1), end=day(4), size="1d"):
            with window:
                if window.start == day(3):
                    raise Boom
                window.count(output=10)

    with suppress(Boom), job_instance("nightly") as job:
        job.step("extract", extract)

    assert pick(ControlDb().status(), "job", "open_increments", "time_mark") == [
        ("nightly", 1, day(3))
    ]
    trend = listed("report", "trend")
    assert pick(trend, "job", "runs", "failures", "count_output") == [("nightly", 1, 1, 20)]
    assert pick(listed("report", "failures"), "id") == [job.id]
    assert "Name that: nightly" in refused("check", "nightly/extract", code=2)
    assert pick(listed("list", "nightly"), "job") == ["nightly"]
    assert pick(listed("list", "nightly", "--steps"), "is_step") == [True, False]
    assert pick(listed("list", "--no-steps"), "job") == ["nightly"]
    assert pick(listed("increments", "nightly", "--source", "days"), "status") == [
        "done",
        "done",
        "failed",
    ]


def test_status_counts_what_waits_for_a_consumer(control_url):
    def waiting():
        return {row["job"]: row["waiting_increments"] for row in ControlDb().status()}

    def run_consumers():
        consume("all", "stage")
        consume("one", "stage", work_item="de", source="days")

    load_days("stage", until=3, work_item="de")
    run_consumers()
    assert waiting() == {"all": 0, "one": 0, "stage": None}

    load_days("stage", until=6, fail_on=5, work_item="de")
    load_days("stage", until=2, work_item="fr")
    load_days("staged", until=9)
    assert waiting() == {"all": 3, "one": 2, "stage": None, "staged": None}

    run_consumers()
    ControlDb().replay("stage", work_item="de", start=day(1), end=day(2))
    ControlDb().retract("stage", work_item="de", start=day(2), end=day(3))
    load_days("stage", until=6, work_item="de")
    assert (waiting()["all"], waiting()["one"]) == (3, 3)
    run_consumers()
    assert (waiting()["all"], waiting()["one"]) == (0, 0)


def test_list_filters_by_status_time_and_work_item(control_url):
    old, bad, new = succeed("a"), fail("a"), succeed("b", work_item=7)
    started = backdate(control_url, [old], days=10)

    def ids(*filters):
        return pick(listed("list", *filters), "id")

    assert ids() == [new, bad, old]
    assert ids("--limit", 2) == ids("--since", "2d") == ids("--since", "1 Day") == [new, bad]
    assert ids("--status", "Failed, dead") == ids("a", "--since", "1h") == [bad]
    assert ids("--work-item", 7) == [new]
    assert ids("--until", started.isoformat()) == []
    assert ids("--since", started.isoformat(), "--until", "5d") == [old]
    assert "succeeded, failed" in refused("list", "--status", "green")
    assert "ambiguous" in refused("list", "--since", "01/02/2024")


def test_offsets_are_ordered_as_numbers(control_url):
    with job_instance("load") as job:
        for window in job.offset_windows("ids", start=9, end=13, size=2):
            with window:
                window.skip("not needed")
    expected = [("9", 9), ("11", 11)]
    assert pick(listed("report", "gaps"), "range_start", "offset_start") == expected
    assert pick(listed("increments", "load", "--limit", 1), "offset_start") == [11]


def test_gaps_are_what_failed_was_skipped_or_has_no_window(control_url):
    load_days("load", until=3)
    ControlDb().replay("load", start="2024-02-20", end="2024-02-21")
    ControlDb().set_mark("load", day(5), reason="loaded by hand")
    load_days("load", until=7, fail_on=6)

    gaps = listed("report", "gaps")
    assert [(gap["status"], gap["range_start"][5:10], gap["range_end"][5:10]) for gap in gaps] == [
        ("missing", "02-21", "03-01"),
        ("skipped", "03-03", "03-05"),
        ("failed", "03-06", "03-07"),
    ]
    assert pick(gaps, "reason") == [None, "loaded by hand", "Boom: day 6 is bad"]


def test_trend_and_slowest_time_the_successful_runs(control_url):
    for days, seconds in [(20, 10), (20, 30), (1, 80)]:
        start = backdate(control_url, [succeed("slow", {"output": 5})], days=days, seconds=seconds)
    backdate(control_url, [fail("slow")], days=1, seconds=999)
    backdate(control_url, [succeed("quick")], days=30, seconds=0.5)

    trend = listed("report", "trend", "slow")
    columns = ("runs", "failures", "avg_seconds", "max_seconds", "count_output")
    assert pick(trend, *columns) == [(2, 1, 80, 80, 5), (2, 0, 20, 30, 10)]
    assert pick(listed("report", "trend", "--since", "1w"), "day") == [start.date().isoformat()]
    assert pick(listed("report", "slowest"), "job", "avg_seconds", "recent_seconds") == [
        ("slow", 40, 80),
        ("quick", 0.5, None),
    ]
    assert "+300%" in ok("report", "slowest")


@pytest.mark.servers("postgresql", "mariadb")
def test_the_sessions_time_zone_changes_no_report(server, control_url):
    start = backdate(control_url, [succeed("a", expect_every="1w")], days=3)
    zone = {"postgresql": "SET TIME ZONE 'Pacific/Kiritimati'", "mariadb": "SET time_zone='+13:00'"}
    with engine(control_url).connect() as connection:
        connection.execute(sa.text(zone[server.name]))
        assert connection.scalar(sa.text("SELECT day FROM etl_daily_trend")) == start.date()


def test_the_test_clock_moves_the_views(etl):
    succeed("a", expect_every="1d")
    etl.advance("10d")
    assert etl.status()[0]["is_overdue"]
    assert etl.report("slowest")[0]["recent_seconds"] is None


def test_trace_leads_through_every_upstream_job(control_url):
    load_days("stage", until=3, version="1.4")
    consume("core", "stage")
    consume("summary", "core")
    id = listed("increments", "summary")[-1]["id"]

    chain = listed("trace", id)
    assert pick(chain, "job") == ["summary", "core", "stage"]
    assert pick(chain, "upstream_id") == [*pick(chain, "increment_id")[1:], None]
    assert (chain[-1]["range_start"], chain[-1]["version"]) == ("2024-03-02T00:00:00+00:00", "1.4")
    assert re.search(r"(?s)summary.*Made from.*core.*Made from.*2024-03-02T00", ok("trace", id))

    ControlDb().replay("stage", start=day(2), end=day(3))
    load_days("stage", until=3)
    assert pick(listed("trace", id), "is_stale") == [False, True, False]


def test_trace_explains_an_instances_id(control_url):
    run = load_days("stage", until=3)
    assert pick(listed("trace", run), "instance_id") == [run] * 3
    assert listed("trace", run)[0]["increment_id"] is None

    ranged = {"time_range_start": datetime(2024, 3, 1), "time_range_end": datetime(2024, 3, 1, 6)}
    sql(control_url, sa.insert(talend_instance).values(instance_id=run, **ranged))
    assert listed("trace", run)[0]["range_end"] == "2024-03-01T06:00:00"  # as Talend wrote it
    for unknown in (9999, 10**30):
        assert f"has the id {unknown}" in refused("trace", unknown)


def test_show_has_the_tree_the_counters_skipped_items_and_the_traceback(control_url):
    with suppress(ZeroDivisionError), job_instance("nightly", params={"day": 1}) as job:
        job.count(late=3)
        job.chunked("clean", read=lambda _: "1x", process=int, write=print, skip=ValueError)
        job.step("load", lambda step: step.step("inner", lambda _: 1 / 0))

    page = ok("show", job.id)
    for part in ("late 3", '{"day": 1}', f"etlmanage abandon {job.id}", "'x'", "1 / 0"):
        assert part in page
    assert re.search(r"\d  load +failed.*\n(.*\n)? *\d+    inner +failed", page)
    rows = listed("show", job.id)
    assert pick(rows, "job") == ["nightly", "nightly/clean", "nightly/load", "nightly/load/inner"]
    assert f"nightly ({job.id}) > nightly/load" in ok("show", rows[-1]["id"])


def test_attempts_and_requests_are_on_record(control_url):
    first = load_days("load", until=2, fail_on=1)
    second = load_days("load", until=2)
    ok("replay", "load", "--instance", second, "--reason", "new rules")
    attempts = "SELECT instance_id, message FROM etl_attempts ORDER BY attempt"
    assert sql(control_url, attempts) == [(first, "Boom: day 1 is bad"), (second, None)]
    assert sql(control_url, "SELECT action, reason FROM etl_requests") == [("replay", "new rules")]


def work_of_status(server, url):
    """What the server counts while it answers, which unlike time is the same in every run."""
    query = "SELECT * FROM etl_job_status"
    with engine(url).connect() as connection:
        run = connection.exec_driver_sql
        if server.name == "sqlite":
            run(query).all()  # reads the schema
            steps = []
            connection.connection.set_progress_handler(lambda: steps.append(1), 10)
            run(query).all()
            return len(steps)
        if server.name == "postgresql":
            run("ANALYZE")
            plan = run(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {query}").scalar()[0]["Plan"]
            return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]
        run("ANALYZE TABLE etl_instance, etl_increment")
        reads = "SHOW SESSION STATUS WHERE variable_name REGEXP '^Handler_(read|icp_attempts)'"
        before = sum(int(number) for _, number in run(reads))
        run(query).all()
        return sum(int(number) for _, number in run(reads)) - before


def test_status_does_not_read_the_history(server, control_url):
    def add_history(first, last):
        """All of it belongs to the first job, so the others' last runs lie far behind it."""
        ids = f"(SELECT a.n * 200 + b.n AS id FROM n a, n b WHERE a.n BETWEEN {first} AND {last}) q"
        time = "'2024-01-01 00:00:00'"
        for statement in (
            "INSERT INTO etl_instance (id, guid, job_id, status, root_id, root_guid, origin_id,"
            f" started_at, ended_at) SELECT id, '', 1, 'failed', id, '', id, {time}, {time}",
            "INSERT INTO etl_increment (id, job_id, family_id, source_id, status, action, epoch,"
            f" created_at) SELECT id, 1, 1, 1, 'done', 'load', id, {time}",
        ):
            sql(control_url, f"{statement} FROM {ids}")
        sql(control_url, "UPDATE etl_source SET scan_from = :id", id=last * 200 + 195)

    load_days("stage", until=2)
    consume("core", "stage")
    sql(control_url, "CREATE TABLE n (n INTEGER)")
    sql(control_url, f"INSERT INTO n VALUES {', '.join(f'({n})' for n in range(200))}")
    add_history(1, 5)
    small = work_of_status(server, control_url)
    add_history(6, 100)
    assert 0 < work_of_status(server, control_url) <= 2 * small
    assert pick(ControlDb().status(), "waiting_increments") == [5, None]
