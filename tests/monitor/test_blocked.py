"""Jobs that another's problem holds up, and the graph of jobs."""

from contextlib import suppress
from datetime import datetime, timedelta, timezone

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, WorkFailed, job_instance
from etlmanage.db import Role, open_database
from etlmanage.ledger.ledger import Ledger
from etlmanage.ledger.schema.tables import source
from etlmanage.monitor.graph import job_graph
from etlmanage.monitor.problems import HELD_BACK_AFTER
from tests.support import cli, sql
from tests.support.history import Boom, backdate, consume, day, fail, load_days, ok, succeed
from tests.support.mirrors import Pair

on_sqlite = pytest.mark.servers("sqlite")


def blocked():
    """By job, what blocks it. That job must have a problem which names it."""
    rows = [row for row in ControlDb().status(retired=True) if row["blocked_by"]]
    problems = ControlDb().check()
    for row in rows:
        texts = [problem.text for problem in problems if problem.job == row["blocked_by"]]
        assert any(row["job"] in text.partition("It holds up ")[2] for text in texts)
    return {row["job"]: row["blocked_by"] for row in rows}


def load(plan, *, fails=False):
    for increment in plan:
        with increment:
            if fails:
                raise Boom


def test_a_failed_window_blocks_consumers_and_those_who_wait_at_any_depth(control_url):
    load_days("orders", until=4, fail_on=3)
    load_days("stock", until=4)
    consume("core", "orders")
    consume("summary", "core")
    consume("joined", "stock", wait_for="orders")
    consume("unrelated", "stock")
    assert blocked() == dict.fromkeys(["core", "joined", "summary"], "orders")
    for problem in ControlDb().check():
        assert problem.job == "orders"
        assert problem.text.endswith(" It holds up core, joined, summary.")
    assert ok("status").count("Blocked by orders.") == 3
    metrics = cli("check", "--format", "prometheus").stdout
    assert 'etlmanage_blocked{blocked_by="orders",etl_job="core",work_item=""} 1.0' in metrics
    assert 'etlmanage_blocked{blocked_by="",etl_job="stock",work_item=""} 0.0' in metrics
    load_days("orders", until=4)
    assert blocked() == {}


def held_back(url, *, by):
    since = datetime.now(timezone.utc) - HELD_BACK_AFTER - timedelta(seconds=by)
    sql(url, sa.update(source).where(source.c.kind == "time").values(held_by="x", held_since=since))


def overdue(url):
    backdate(url, [load_days("orders", until=2, expect_every="1h")], days=2)


def given_up(url):
    ControlDb().abandon(fail("orders"))


def retired(url):
    fail("orders")
    ControlDb().retire("orders")


@on_sqlite
@pytest.mark.parametrize(
    ("trouble", "expected"),
    [
        (lambda url: fail("orders"), {"core": "orders", "summary": "orders"}),
        (overdue, {"core": "orders", "summary": "orders"}),
        (lambda url: held_back(url, by=30), {"core": "orders", "summary": "orders"}),
        (lambda url: held_back(url, by=-30), {}),
        (given_up, {}),
        (retired, {"summary": "core"}),
        (lambda url: ControlDb().replay("orders", start=day(1), end=day(2)), {}),
    ],
)
def test_it_is_blocked_only_by_what_check_reports(control_url, trouble, expected):
    load_days("orders", until=2)
    consume("core", "orders", source="days")
    consume("summary", "core")
    trouble(control_url)
    assert blocked() == expected


@on_sqlite
def test_only_the_consumers_of_the_stopped_source_step_or_work_item_are_blocked(control_url):
    with suppress(Boom), job_instance("shop", work_item="de") as job:
        load(job.items("good", [1]))
        job.step("fine", lambda step: load(step.items("keys", [1])))
        job.step("plain", lambda step: None)
        job.step("broken", lambda step: load(step.items("bad", [1]), fails=True))
    succeed("shop", work_item="fr")
    consume("of good", "shop", source="good")
    consume("of fine", "shop/fine")
    consume("of fr", "shop", work_item="fr")
    consume("of bad", "shop", source="bad")
    consume("of broken", "shop/broken")
    consume("of plain", "shop/plain")
    consume("of all", "shop")
    with job_instance("two") as job:
        load(job.upstream("of bad"))
        load(job.items("own", [1]))
    consume("of own", "two", source="own")
    assert set(blocked()) == {"of bad", "of broken", "of plain", "of all", "two"}


@on_sqlite
def test_the_root_is_the_first_cause_and_what_is_out_of_use_is_not_blocked(control_url):
    fail("z")
    for consumer, producer in [("a", "z"), ("b", "a"), ("changed", "z"), ("gone", "z")]:
        consume(consumer, producer)
    fail("a")
    succeed("changed")
    ControlDb().retire("gone")
    assert blocked() == {"a": "z", "b": "z"}


def test_a_cycle_ends_and_no_job_blocks_itself(control_url):
    for name, other in [("a", "b"), ("b", "a")]:
        with job_instance(name) as job:
            job.upstream(other)
    fail("a")
    assert blocked() == {"b": "a"}


@on_sqlite
def test_the_graph_folds_work_items_and_steps(control_url):
    load_days("orders", until=4, work_item="de")
    load_days("orders", until=4, fail_on=2, work_item="fr")
    load_days("rates", until=4)
    with job_instance("revenue") as job:
        job.step("join", lambda step: load(step.upstream("orders", wait_for="rates")))
    consume("report", "rates")
    consume("report", "revenue/join")

    graph = Ledger(open_database(control_url, Role.CONTROL)).read(job_graph, ControlDb().notify())
    assert [(node.job, node.state, node.as_of, node.blocked_by) for node in graph.nodes] == [
        ("orders", "broken", day(2), None),
        ("rates", "healthy", day(4), None),
        ("report", "blocked", day(2), "orders"),
        ("revenue", "blocked", day(2), "orders"),
    ]
    assert [item.work_item for item in graph.nodes[0].work_items] == ["fr", "de"]
    assert [(edge.producer, edge.consumer, edge.is_wait) for edge in graph.edges] == [
        ("orders", "revenue", False),
        ("rates", "revenue", True),
        ("revenue", "report", False),
    ]


def test_the_text_of_a_wait_names_only_the_jobs_that_are_still_behind(control_url):
    def waits_for():
        return ControlDb().status("revenue")[0]["waits_for"]

    load_days("orders", until=3)
    load_days("rates", until=2)
    consume("revenue", "orders", wait_for=["rates", "zölle"])
    assert waits_for() == "zölle to reach 2024-03-02 00:00 UTC"
    load_days("zölle", until=2)
    assert waits_for() is None
    consume("revenue", "orders", wait_for=["rates", "zölle"])
    load_days("rates", until=3, fail_on=2)
    assert waits_for() == "rates, zölle to reach 2024-03-03 00:00 UTC"
    ControlDb().rename("job", "rates", "fx")
    load_days("zölle", until=4)
    assert waits_for() == "fx to reach 2024-03-03 00:00 UTC"
    load_days("fx", until=3)
    assert waits_for() is None


def test_every_kind_of_missing_input_blocks_those_below(control_url):
    load_days("orders", until=2)
    with job_instance("old") as job:
        job.step("step", lambda step: None)
    consume("no job", "order")
    consume("no source", "orders", source="nights")
    consume("no awaited", "orders", wait_for="rates")
    consume("no step", "old/step")
    consume("well", "orders", source="days", wait_for="orders")
    ControlDb().retire("old")
    roots = ["no job", "no source", "no awaited", "no step"]
    for name in [*roots, "well"]:
        consume(f"below {name}", name)
    assert blocked() == {f"below {name}": name for name in roots}


def test_a_failed_run_blocks_while_it_is_open_whatever_has_succeeded_since(control_url):
    first = fail("export", params={"day": 1})
    succeed("export", params={"day": 2})
    consume("report", "export")
    assert blocked() == {"report": "export"}
    ControlDb().abandon(first)
    assert blocked() == {}


def test_a_mirror_of_the_target_is_blocked_by_those_who_write_what_it_reads(control_url, tmp_path):
    pair = Pair(f"sqlite:///{tmp_path}/shop.db", f"sqlite:///{tmp_path}/dwh.db").with_orders()
    pair.change("CREATE TABLE items (v INTEGER)")
    pair.in_target("CREATE TABLE rates (v INTEGER, increment_id BIGINT)")
    pair.mirror()
    script = {"target": pair.target, "tables": ["rates"]}
    succeed("rates", **script)

    def mirror(name, table):
        with job_instance(name, target=pair.target) as job:
            job.mirror(pair.target, {name: f"SELECT count(*) AS n FROM {table}"})

    def edges():
        ledger = Ledger(open_database(control_url, Role.CONTROL))
        graph = ledger.read(job_graph, ControlDb().notify())
        return {edge.consumer: edge.producer for edge in graph.edges}

    for table in ("orders", "items", "rates", "of_items"):
        mirror(f"of_{table}", table)
    below_items = {"of_items": "shop", "of_of_items": "shop"}
    assert blocked() == {}
    pair.in_target("CREATE TRIGGER no BEFORE INSERT ON items BEGIN SELECT raise(ABORT, 'no'); END")
    pair.change("INSERT INTO items VALUES (1)")
    with pytest.raises(WorkFailed):
        pair.mirror()
    fail("rates", **script)
    assert blocked() == {**below_items, "of_rates": "rates"}
    mirror("of_rates", "orders")
    assert blocked() == below_items
    from_shop = dict.fromkeys(["of_orders", "of_items", "of_rates"], "shop")
    assert edges() == {**from_shop, "of_of_items": "of_items"}
