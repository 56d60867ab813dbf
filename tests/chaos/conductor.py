"""Keeps workers going, and deals out faults among them.

Faults are paced by the workers' progress, not by the clock, so a slow machine gives the same mix.
"""

import gc
import itertools
import operator
import random
import signal
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module

import sqlalchemy as sa

from etlmanage import ControlDb, EtlManageError, job_instance
from tests.chaos import jobs, worker
from tests.chaos.journal import Journal
from tests.chaos.shop import Shop
from tests.support import engine, sql, wait_until

WEIGHTS = {
    "kill": 34,
    "term": 16,
    "pause": 6,
    "force": 10,
    "overtake": 5,
    "expire": 14,
    "stall": 1,
    "stop": 2,
    "replay": 14,
    "retract": 4,
    "backdate": 4,
    "purge": 6,
    "edit": 5,
    "alter": 5,
    "create": 2,
    "truncate": 0.5,
    "rename": 1,
    "restart": 1,
    "crash": 1.5,
}
CREW = 4
"""Workers that run at a time, not counting frozen ones."""
MOST_EVENTS_BETWEEN_FAULTS = 14
LONGEST_FREEZE = {"pause": 0.3, "force": 1.5, "overtake": 2.5, "expire": 2.5, "stall": 20}
"""Seconds. A stall outlasts etlmanage's waits for a lock, and its limit on idle transactions."""
ORPHANS_LINGER = 1.0
HANG = 240
"""Seconds without a note after which a worker counts as hung."""


def deal(seed, kinds):
    """Each kind once, so that a short run has them all, and then by their weights."""
    chance = random.Random(seed)
    yield from chance.sample(kinds, len(kinds))
    while True:
        yield from chance.choices(kinds, [WEIGHTS[kind] for kind in kinds])


@dataclass(eq=False)
class Worker:
    number: int
    job: str | None
    """None for an operator's command."""
    fork: worker.Fork
    remote: bool = False
    began: float = field(default_factory=time.monotonic)
    heard: float = field(default_factory=time.monotonic)
    ended: float | None = None
    seen: Counter = field(default_factory=Counter)
    last: str | None = None
    """What it noted last."""
    instance: int | None = None
    forced: bool = False
    doomed: bool = False
    thaw: object = None
    """While it is frozen: says when to wake it."""
    hit_at_commit: int | None = None
    """For a mirror: at which of the points around its commits the next signal is to meet it."""
    fault: str | None = None
    """What an operator's command counts as, once it is granted."""

    @property
    def is_at_work(self):
        return self.seen["launch"] and not (self.seen["exit"] or self.ended)


class Conductor:
    def __init__(self, url, target, servers, folder, *, seed, kinds, names, fencing):
        self.url, self.target, self.servers = url, target, servers
        self.journal = Journal(folder / "journal.jsonl")
        self.faults = Counter()
        self.ends = dict.fromkeys(jobs.SCRIPTS, 2)
        """How many increments of input each job has by now."""
        self._log = (folder / "stderr.log").open("a")
        self._random = random.Random(seed)
        self._deck = deal(seed, [k for k in kinds if servers or k not in ("restart", "crash")])
        self._names = names
        self._at_commits = [kind for kind in ("kill", "term", "force") if kind in kinds]
        self._fencing = fencing
        self._numbers = itertools.count(1)
        self._workers = {}
        self._done = {name: [] for name in jobs.REPLAYED}
        self._until_fault = 0
        self._is_calm = False
        self._called = {}
        """The present names of jobs that were renamed."""
        self._gaps = set()
        self._copied = {name: set() for name in jobs.copies()}
        """The windows that each plain copy has loaded."""
        self._purged = set()
        jobs.source_url = f"sqlite:///{folder}/source.db"
        jobs.shop = Shop(folder / "shop.db", self._random)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for one in self._workers.values():
            one.fork.reap()
        self._log.close()

    def warm_up(self):
        """Run each job here, so that forks start with their imports and compiled statements."""
        sql(jobs.source_url, "PRAGMA journal_mode = WAL")
        sql(jobs.source_url, "CREATE TABLE numbers (n INT PRIMARY KEY)")
        sql(
            jobs.source_url,
            "WITH RECURSIVE r (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM r WHERE n < 99999)"
            f" INSERT INTO numbers SELECT n FROM r WHERE n % {jobs.SIZE} <> 1",
        )
        sql(jobs.source_url, "CREATE TABLE originals (n INT PRIMARY KEY, stamp INT)")
        sql(
            jobs.source_url,
            f"INSERT INTO originals SELECT n, n FROM numbers WHERE n % {jobs.SIZE} NOT IN (2, 3)",
        )
        jobs.shop.add_table()
        if jobs.lake:
            return self._warm_up_for_a_lake()
        for name, table in jobs.TABLES.items():
            columns = ", ".join(f"{column.name} BIGINT" for column in table.c)
            sql(self.target, f"CREATE TABLE {table.name} ({columns})")
            if "keys" in jobs.SCRIPTS[name].options:
                sql(self.target, f"CREATE UNIQUE INDEX {name}_by_key ON {table.name} (n)")
            if self.servers:  # or MariaDB's delete would wait for the rows of other increments
                sql(self.target, f"CREATE INDEX {name}_by_id ON {table.name} (increment_id)")
        for name in jobs.SCRIPTS:
            self.journal.author = {"worker": next(self._numbers), "job": name}
            worker.run_job(self.journal, name, self.ends[name], url=self.url, target=self.target)
        self.journal.author = {}
        wait_until(lambda: threading.active_count() == 1)
        gc.freeze()
        return None

    def _warm_up_for_a_lake(self):
        """In forks, because the forks of a process that has used deltalake are slow to use it."""
        import_module("etlmanage.targets.delta.write")
        import_module("pandas")  # or pyarrow does, in each fork
        idle = threading.active_count()  # those that wait on moto
        with job_instance("warm", url=f"{jobs.source_url}.warm") as job:
            for window in job.offset_windows("numbers", start=0, end=1):
                with window:
                    pass
        wait_until(lambda: threading.active_count() <= idle)
        gc.freeze()
        for name in jobs.SCRIPTS:
            self._launch(name, role="first")
            self._wait_for_all(linger=0)
        self._is_calm = False

    def rage(self, faults, progress):
        kind = next(self._deck)
        while self.faults.total() < faults:
            self._tend()
            self._hire()
            self._hit_at_commits()
            if self._until_fault <= 0 and getattr(self, f"_{kind}")():
                kind = next(self._deck)
                self._until_fault = self._random.randint(1, MOST_EVENTS_BETWEEN_FAULTS)
                progress(self.faults.total())

    def calm(self, other_url):
        """Let all end, and give each job one run in peace. Then one, with the wrong ledger."""
        self._wait_for_all()
        time.sleep(worker.LEASE)  # concurrent workers do not wait for a lease to run out
        self._settle_tracked()
        self._settle_copies()
        twice = {"keyed"} & set(jobs.SCRIPTS)  # a row is deleted only by a run after its own
        for name in (*twice, *jobs.SCRIPTS):
            self._launch(name, role="last")
            self._wait_for_all(linger=0)
        self._launch("chunks", role="stranger", url=other_url)
        self._wait_for_all(linger=0)

    def _settle_tracked(self):
        """Do what its findings ask. A replay that met a fault has left `late_rows`."""
        control, name = ControlDb(self.url), self._called.get("tracked", "tracked")
        for _ in range(3):
            control.verify(name)
            self._launch("tracked", role="audit")
            self._wait_for_all(linger=0)
            found = control.findings(name)
            for one in found:
                self.journal.note("finding", kind=one["kind"], message=one["message"])
                which = {"increment": one["increment_id"]} if one["increment_id"] else {"all": True}
                control.replay(name, **which)
            if not found:
                return

    def _settle_copies(self):
        """A mending that met an error has left `late_rows`, which advises a `verify`."""
        for name in jobs.copies():
            ControlDb(self.url).verify(name)
            self._launch(name, role="audit")
        self._wait_for_all(linger=0)

    def _change_originals(self, added, purged=()):
        with engine(jobs.source_url).begin() as connection:
            for n in added:
                connection.exec_driver_sql(f"INSERT INTO originals VALUES ({n}, {n})")
            for n in purged:
                connection.exec_driver_sql(f"DELETE FROM originals WHERE n = {n}")
        self.journal.note("late", numbers=added)

    # Workers.

    def _fork(self, work, job, role, remote=False):
        number = next(self._numbers)

        def in_child():
            self.journal.author = {"worker": number, "job": job}
            if remote:
                worker.look_remote()
            if not self._fencing:
                worker.take_out_fencing()
            work()

        self.journal.note("fork", worker=number, job=job, role=role, remote=remote)
        self._workers[number] = Worker(number, job, worker.Fork(in_child, self._log), remote)
        return self._workers[number]

    def _launch(self, name, role, *, remote=False, url=None, wait=0):
        places = {"url": url or self.url, "target": self.target, "called": self._called.get(name)}
        run = partial(worker.run_job, self.journal, name, self.ends[name], wait=wait, **places)
        return self._fork(run, name, role, remote)

    def _ask(self, fault, command, *args, **options):
        work = partial(worker.operate, self.journal, self.url, command, *args, **options)
        self._fork(work, None, "operator").fault = fault

    def _hire(self):
        awake = [one.job for one in self._workers.values() if not (one.ended or one.thaw)]
        if len(list(filter(None, awake))) < CREW:
            rival = self._random.random() < 0.1  # a second start of a job that is running
            seats = [
                name
                for name in self._names
                for _ in range(jobs.SCRIPTS[name].seats + rival - awake.count(name))
            ]
            if seats:
                remote = self._random.random() < 0.4
                self._launch(self._random.choice(seats), "crew", remote=remote)

    def _tend(self, linger=ORPHANS_LINGER):
        time.sleep(self._random.uniform(0.002, 0.02))
        ended = [one for one in self._workers.values() if not one.ended and one.fork.has_ended]
        self._listen()
        now = time.monotonic()
        for one in ended:
            one.ended, one.thaw = now, None
        for one in list(self._workers.values()):
            if one.ended and now - one.ended >= linger:
                self._workers.pop(one.number).fork.reap()
            elif one.thaw and one.thaw():
                one.thaw = None
                one.fork.signal(signal.SIGCONT)
                self.journal.note("thaw", worker=one.number)
            elif not one.ended and now - one.heard > HANG:
                self.journal.note("hang", worker=one.number, job=one.job)
                one.fork.signal(signal.SIGUSR1)  # prints its stack
                one.ended = now

    def _listen(self):
        for event in self.journal.read():
            what, one = event["what"], self._workers.get(event.get("worker"))
            if what == "done" and event["job"] in self._done and not event["replay"]:
                self._done[event["job"]].append(event["id"])
            if what == "done" and event["job"] in self._copied:
                self._copied[event["job"]].add(event["key"])
            if what == "exit" and not event["errors"] and not self._is_calm:
                self.ends[event["job"]] += 3
            if what == "exit" and event["errors"] == ["emptied"] and not self._is_calm:
                self._ask(None, "replay", self._called.get("tracked", "tracked"), all=True)
            if one is None or what in ("fork", "fault", "thaw"):
                continue
            one.seen[what] += 1
            one.last, one.heard = what, time.monotonic()
            self._until_fault -= 1
            if what == "start":
                one.instance = event["id"]
            elif what == "granted" and one.fault:
                self._count(one.fault)

    def _wait_for_all(self, linger=ORPHANS_LINGER):
        self._is_calm = True
        while self._workers:
            self._tend(linger)

    # Faults. Each returns whether it found something to hit.

    def _count(self, kind, **facts):
        self.faults[kind] += 1
        self.journal.note("fault", kind=kind, **facts)

    def _victim(self, suits=lambda one: True):
        found = [one for one in self._workers.values() if one.is_at_work and suits(one)]
        return self._random.choice(found) if found else None

    def _hit(self, kind, one, number, *, group=True):
        """It counts only if the worker had still not left its job after the signal."""
        one.fork.signal(number, group=group)
        self._listen()
        if one.is_at_work:
            self._count(kind, worker=one.number)

    def _end(self, kind, number, suits):
        if one := self._victim(lambda one: not one.doomed and suits(one)):
            one.doomed = True
            self._hit(kind, one, number, group=self._random.random() < 0.5)
        return bool(one)

    def _kill(self, suits=lambda one: True):
        return self._end("kill", signal.SIGKILL, suits)

    def _term(self, suits=lambda one: True):
        return self._end("term", signal.SIGTERM, lambda one: suits(one) and not one.thaw)

    def _freeze(self, kind, suits):
        """Wake the worker once a successor has come a random way, or is stuck behind it."""
        if one := self._victim(lambda one: not (one.thaw or one.doomed) and suits(one)):
            self._hit(kind, one, signal.SIGSTOP)
            events = 3 if kind == "overtake" else self._random.randint(1, 6)  # launch, start, begin
            longest = LONGEST_FREEZE[kind]
            successor = self._launch(one.job, "successor", wait=longest)
            one.thaw = lambda: (
                successor.ended
                or successor.seen.total() > events
                or time.monotonic() - successor.began > longest
            )
        return one

    def _pause(self):
        return self._freeze("pause", lambda one: not one.remote)

    def _expire(self):
        return self._freeze("expire", lambda one: one.remote and one.instance)

    def _force(self, kind="force", suits=lambda one: one.instance):
        if one := self._freeze(kind, lambda one: suits(one) and not one.forced):
            one.forced = True
            self._ask(None, "stop", one.instance, force=True)
        return one

    def _overtake(self):
        """The case that the fencing is for: its successor loads what it has begun to load."""
        return self._force("overtake", lambda one: one.last == "begin")

    def _stall(self):
        return self._force("stall")

    def _stop(self):
        if one := self._victim(lambda one: one.instance):
            self._ask("stop", "stop", one.instance)
        return one

    @property
    def _has_open_request(self):
        asking = (one for one in self._workers.values() if one.fault in ("replay", "retract"))
        return any(not one.ended for one in asking)

    def _request(self, command):
        """One at a time, so that the check knows their order. Recent ids, so that they collide."""
        name = self._random.choice(jobs.REPLAYED)
        if self._has_open_request or not self._done[name]:
            return False
        self._ask(command, command, name, increment=self._random.choice(self._done[name][-8:]))
        return True

    def _replay(self):
        return self._request("replay")

    def _retract(self):
        return self._request("retract")

    def _backdate(self):
        end = self.ends["tracked"]
        if gaps := sorted(set(range(max(end - 12, 0), end)) - self._gaps):
            self._gaps.add(window := self._random.choice(gaps))
            sql(jobs.source_url, f"INSERT INTO numbers VALUES ({window * jobs.SIZE + 1})")
            self._count("backdate", n=window * jobs.SIZE + 1)
        return True

    def _purge(self):
        """A window loses one row and gains two. Its copies start, so that faults meet them."""
        if loaded := set.intersection(*self._copied.values()) - self._purged:
            self._purged.add(window := max(loaded))
            start = window * jobs.SIZE
            self._change_originals(added=[start + 1, start + 2], purged=[start])
            self._count("purge", n=start)
            for name in jobs.copies():
                self._launch(name, "crew", remote=self._random.random() < 0.4)
        return True

    def _change_shop(self, kind, **facts):
        """Start the mirrors. Their loads are short, so a signal is aimed at most of them."""
        self._count(kind, **facts)
        running = {one.job for one in self._workers.values() if not one.ended}
        for name in jobs.mirrors():
            if name not in running:
                self._launch(name, "crew", remote=self._random.random() < 0.4)
        for one in self._workers.values():
            if one.job in jobs.mirrors() and self._at_commits:
                one.hit_at_commit = one.seen["commit"] + self._random.choice([1, 1, 2, 3, 5, 8])
        return True

    def _hit_at_commits(self):
        for one in list(self._workers.values()):
            if one.hit_at_commit and one.seen["commit"] >= one.hit_at_commit:
                one.hit_at_commit = None
                fault = getattr(self, f"_{self._random.choice(self._at_commits)}")
                fault(suits=partial(operator.is_, one))

    def _edit(self):
        jobs.shop.change_rows()
        return self._change_shop("edit")

    def _alter(self):
        return self._change_shop("alter", how=jobs.shop.change_columns())

    def _create(self):
        jobs.shop.add_table()
        return self._change_shop("create")

    @property
    def _is_tracked_idle(self):
        """No run of it is under way, nor any command."""
        return not any(
            one.job in ("tracked", None) and not one.ended for one in self._workers.values()
        )

    def _truncate(self):
        if (is_idle := self._is_tracked_idle) and jobs.lake:
            self._count("truncate")
            emptying = worker.Fork(lambda: jobs.lake.table("rows_tracked").delete(), self._log)
            wait_until(lambda: emptying.has_ended)
            emptying.reap()
        elif is_idle:
            with suppress(sa.exc.OperationalError):  # a frozen worker holds the file
                with engine(self.target, **self._impatient).begin() as connection:
                    connection.exec_driver_sql("DELETE FROM rows_tracked")
                self._count("truncate")
        return is_idle

    @property
    def _impatient(self):
        return {"connect_args": {"timeout": 0.2}} if self.target.startswith("sqlite") else {}

    def _rename(self):
        if is_idle := self._is_tracked_idle:
            with suppress(EtlManageError):  # the lease of a killed run has yet to run out
                new = f"tracked {next(self._numbers)}"
                ControlDb(self.url).rename_job(self._called.get("tracked", "tracked"), new)
                self._called["tracked"] = new
                self._count("rename")
        return is_idle

    def _restart(self, crash=False):
        if self._has_open_request or not self._victim():  # its outcome would be unknown
            return False
        role, server = self._random.choice(list(self.servers.items()))
        self._count("crash" if crash else "restart", server=role)
        server.restart(crash=crash)
        self.journal.note("up", server=role)
        return True

    def _crash(self):
        return self._restart(crash=True)
