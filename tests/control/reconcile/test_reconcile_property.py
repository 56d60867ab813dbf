"""Random loads, failures, replays, backups and restores end with every row exactly once."""

import os
import random
import re
from contextlib import suppress

import pytest

from etlmanage import ControlDb, LedgerMismatch, WorkFailed, job_instance
from tests.support.loads import Boom, ledger, read
from tests.support.rows import create_table, numbers, put

SEEDS = int(os.environ.get("TEST_HISTORIES", 1))
KINDS = 3


class History:
    """A job with three kinds of source, and a consumer, on one target."""

    def __init__(self, seed, target, backups, new_database):
        self.random = random.Random(seed)
        self.target, self.backups, self.new_database = target, backups, new_database
        self.available = 0
        self.failing = 0.15
        self.restores = {}

    def write(self, increment, ns, table="loaded"):
        for chunk in increment.chunks(ns, 2):
            put(increment, chunk, table)
            self.maybe_fail()

    def maybe_fail(self):
        if self.random.random() < self.failing:
            raise Boom

    def produce(self, job):
        for window in job.offset_windows("ids", start=0, end=self.available, size=3):
            with suppress(Boom), window:
                self.write(window, range(window.start, window.end))
        for item in job.items("keys", range(0, self.available, 4)):
            with suppress(Boom), item:
                self.write(item, range(1000 + item.key, 1004 + item.key))
        for changes in job.cursor("changes", start=0):
            with suppress(Boom), changes:
                for n in range(changes.position, self.available, 2):
                    put(changes, [2000 + n, 2001 + n])
                    self.maybe_fail()
                    changes.checkpoint(n + 2)

    def consume(self, job):
        for taken in job.upstream("load"):
            with suppress(Boom), taken:
                self.write(taken, sorted(read(taken, "loaded")), "core")

    def run(self, name):
        body, table = (self.produce, "loaded") if name == "load" else (self.consume, "core")
        reconciled = set()
        while True:
            try:
                with (
                    suppress(WorkFailed),
                    job_instance(name, target=self.target, tables=[table]) as job,
                ):
                    body(job)
                return
            except LedgerMismatch as error:
                named = re.search(r"etlmanage reconcile (\w+)", str(error))[1]
                assert named not in reconciled
                reconciled.add(named)
                ControlDb().reconcile(named, self.target)

    def load(self):
        self.available += 4
        self.run("load")

    def use(self):
        self.run("core")

    def replay(self):
        name = self.random.choice(["load", "core"])
        self.run(name)
        done = [r["id"] for r in ledger(name) if r["status"] == "done" and r["source"] != "changes"]
        if done:
            id = self.random.choice(done)
            ControlDb().replay(name, increment=id)
            if self.random.random() < 0.2:
                ControlDb().replay(name, increment=id, cancel=True)

    def back_up(self):
        url = self.random.choice([self.target, os.environ["ETLMANAGE_URL"]])
        self.restores[url] = self.backups.take(url)

    def restore(self):
        if self.restores:
            url = self.random.choice(list(self.restores))
            self.restores[url]()
            if url == self.target:  # a copy of the ledger from before now has another future
                self.restores = {url: self.restores[url]}

    def lose_control(self):
        self.restores.pop(os.environ["ETLMANAGE_URL"], None)
        os.environ["ETLMANAGE_URL"] = self.new_database()


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.exhaustive("duckdb")
def test_any_history_ends_with_every_row_once(target, backups, new_database, _run, seed):
    create_table(target, "core")
    history = History(f"{_run} {seed}", target, backups, new_database)
    history.load()
    weights = {"load": 4, "use": 3, "replay": 2, "back_up": 3, "restore": 3, "lose_control": 1}
    for event in history.random.choices(list(weights), list(weights.values()), k=20):
        print(event)
        getattr(history, event)()
    history.failing = 0
    history.load()
    history.use()
    expected = [1000 * kind + n for kind in range(KINDS) for n in range(history.available)]
    assert numbers(target) == expected
    assert numbers(target, "core") == expected
