"""Facts that both a view and Python work out are held equal here."""

import random
from contextlib import suppress

import pytest

from etlmanage import ControlDb, EtlManageError, job_instance
from etlmanage.dashboard import lineage, queries
from etlmanage.db import Role, open_database
from etlmanage.ledger import sources as stored
from etlmanage.ledger.ledger import Ledger
from etlmanage.ledger.runs import instances, liveness
from etlmanage.sources.upstream import offers as upstream_offers
from etlmanage.sources.upstream.offers import find_producers
from tests.dashboard.visits import load, times
from tests.support import sql
from tests.support.history import consume
from tests.support.runs import (
    WAITING_JOB,
    let_leases_run_out,
    move_to_another_host,
    paused,
)

pytestmark = pytest.mark.each_server  # each server has views of its own


def offers(connection):
    [consumer] = stored.where(connection, stored.c.upstream_job == "produce")
    producers = find_producers(connection, consumer)
    untaken = upstream_offers.open_offers(connection, producers, {}, None)
    return [offer for offer in untaken if offer.is_ready]


@pytest.mark.parametrize("seed", range(2))
def test_the_backlog_of_a_consumer(control_url, seed):
    rng, keys, seen = random.Random(seed), [0], set()

    def run(name, plan):
        with suppress(KeyError), job_instance(name, cleanup=lambda increment: None) as job:
            for increment in plan(job):
                with increment:
                    if rng.random() < 0.15:
                        raise KeyError

    def produce():
        keys.extend(range(len(keys), len(keys) + rng.randrange(3)))
        run("produce", lambda job: job.items("keys", keys))

    def consume():
        run("consume", lambda job: job.upstream("produce"))

    def ask():
        id = rng.choice([one["id"] for one in ControlDb().increments("produce")])
        with suppress(EtlManageError):
            rng.choice([ControlDb().replay, ControlDb().retract])("produce", increment=id)

    for act in (produce, consume, *rng.choices([produce, produce, consume, ask, ask], k=25)):
        act()
        for status in (one for one in ControlDb().status() if one["job"] == "consume"):
            waiting = len(Ledger(open_database(control_url, Role.CONTROL)).read(offers))
            assert status["waiting_increments"] == waiting
            seen.add(waiting)
    assert len(seen) > 2


def test_the_death_of_a_run_on_another_host(control_url, script):
    def verdicts():
        [run] = Ledger(open_database(control_url, Role.CONTROL)).read(instances.running)
        [(status,)] = sql(control_url, "SELECT status FROM etl_instances")
        return status, liveness.seems_dead(run)

    process = paused(script, WAITING_JOB)
    move_to_another_host(control_url)
    assert verdicts() == ("running", False)
    let_leases_run_out(control_url)  # long before its first renewal
    assert verdicts() == ("dead", True)
    process.kill()


@pytest.mark.servers("sqlite")
def test_the_windows_that_an_increment_has_waited_for(control_url):
    """The dashboard does not read `etl_waits`, which goes through the awaited job's history."""
    end = "2024-03-04"
    load("orders", times("2024-03-01", end))
    load("short", times("2024-02-29", end, "12h"))
    load("astride", times("2024-02-28", "2024-03-05", "36h"))
    consume("revenue", "orders", wait_for=["short", "astride"])
    ids = [id for (id,) in sql(control_url, "SELECT id FROM etl_increment")]

    def by_dashboard(connection):
        forward, backward = set(), set()
        for row in queries.increments(connection, ids):
            windows = lineage.awaited_windows(connection, row, 100)
            forward.update((row["id"], window["id"]) for window in windows)
            if row["time_start"]:
                consumers = queries.waiting_consumers(connection, row, 100)
                backward.update((consumer["id"], row["id"]) for consumer in consumers)
        return forward, backward

    in_view = {*map(tuple, sql(control_url, "SELECT increment_id, awaited_id FROM etl_waits"))}
    assert len(in_view) == 10
    assert Ledger(open_database(control_url, Role.CONTROL)).read(by_dashboard) == (in_view, in_view)
