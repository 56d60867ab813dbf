"""Random inserts, updates, deletions, replays and kills, against a keyed copy and its consumers.

ROUNDS=20 plays longer.
"""

import os
import random
import signal
from contextlib import suppress
from dataclasses import dataclass

import sqlalchemy as sa

from etlmanage import ControlDb, NotFound, job_instance
from etlmanage.db import close_all
from tests.support import sql
from tests.support.crashes import run_in_fork, warm_up

pytest_plugins = ["tests.support.crashes"]


@dataclass(frozen=True)
class Places:
    control: str
    source: str
    target: str

    def instance(self, name, **declared):
        return job_instance(name, url=self.control, target=self.target, version="1", **declared)


def copy(places):
    with places.instance("copy", keys={"copy": "id"}) as job:
        tracked = {"db": places.source, "column": "orders.version"}
        for window in job.offset_windows("orders", start=0, size=4, **tracked):
            with window:
                if window.start % 3:
                    window.write("copy", window.read())
                else:
                    for rows in window.chunks(window.read(), 2):
                        window.write("copy", rows)
        job.delete_missing("copy", sql(places.source, "SELECT id FROM orders"), max_share=1)


def follow(places, name, of, columns, **declared):
    with places.instance(name, **declared) as job:
        for taken in job.upstream(of):
            with taken:
                query = sa.select(sa.text(columns)).select_from(sa.table(of)).where(taken.where())
                taken.write(name, taken.connection.execute(query))


def core(places):
    follow(places, "core", "copy", "id, cents", keys={"core": "id"})


def sums(places):
    follow(places, "sums", "copy", "sum(cents) AS cents", tables=["sums"])


def mart(places):
    follow(places, "mart", "core", "sum(cents) AS cents", tables=["mart"])


JOBS = [copy, core, sums, mart]


def test_once_all_have_caught_up_the_copy_is_the_source_and_each_sum_is_true(
    _run, control_url, target_url, new_database, helper
):
    places, chance = Places(control_url, new_database(), target_url), random.Random(_run)
    sql(places.source, "CREATE TABLE orders (id INT PRIMARY KEY, cents INT, version INT)")
    for name in ("copy", "core", "sums", "mart"):
        key = "PRIMARY KEY" * (name in ("copy", "core"))
        sql(
            target_url,
            f"CREATE TABLE {name} (id INT {key}, cents INT, version INT, increment_id BIGINT)",
        )
    orders, versions, kills = {}, iter(range(10**6)), 0

    def change():
        id, version = chance.randrange(15), next(versions)
        sql(places.source, f"DELETE FROM orders WHERE id = {id}")
        orders[id] = chance.randrange(1000)
        sql(places.source, f"INSERT INTO orders VALUES ({id}, {orders[id]}, {version})")
        return id

    def catch_up():
        ControlDb().verify("copy") if len(orders) > 1 else None
        for job in (
            copy,
            *JOBS,
        ):  # a row of a window that it has just replayed is deleted next time
            helper(warm_up, job, places)
        helper(close_all)
        for name in ("copy", "core"):
            assert dict(map(tuple, sql(target_url, f"SELECT id, cents FROM {name}"))) == orders, (
                name
            )
        for name in ("sums", "mart"):
            assert sql(target_url, f"SELECT sum(cents) FROM {name}") == [(sum(orders.values()),)]

    change()
    catch_up()
    for _ in range(int(os.environ.get("ROUNDS", 1))):
        for _ in range(3 if _run == "duckdb" else 7):
            newest = [change() for _ in range(chance.randint(1, 5))][-1]
            if chance.random() < 0.5 and (id := chance.choice(list(orders))) != newest:
                sql(places.source, f"DELETE FROM orders WHERE id = {id}")
                del orders[id]
            if chance.random() < 0.4:
                start, shrinks = chance.randrange(next(versions)), chance.random() < 0.5
                with suppress(NotFound):  # no finished window lies there
                    ControlDb().replay("copy", start=start, end=start + 5, allow_shrink=shrinks)
            for job in (copy, *chance.sample(JOBS, 2)):
                code = helper(run_in_fork, job, places, chance.randint(4, 40))
                assert code in (0, -signal.SIGKILL)
                kills += code != 0
        catch_up()
    assert kills > 1
    assert ControlDb().check() == []
