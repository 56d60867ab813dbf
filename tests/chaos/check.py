"""The promises, judged by the rows in the target and by what the workers noted.

The control database is read only to be compared with these. This module does not import etlmanage.
"""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from itertools import product

from tests.support import sql

SOURCED = ("windows", "chunks", "items", "mapped")
COPIES = ("copy", "keyed_copy")
CONSUMERS = {"core": "windows", "mart": "core", "follower": "keyed"}
MIRRORS = ("mirror", "atomic_mirror")
CONSUMERS |= {f"{job}_user": job for job in (*COPIES, "mirror")}
BATCHED = ("sourceless", "threads", "processes", "atomic")

# What a fault may make of a run. Anything else, LedgerMismatch included, is a false alarm or a bug.
EXPECTED_ERRORS = {
    "AlreadyRunning",
    "Superseded",
    "Stopped",
    "Locked",
    "DatabaseError",
    "WorkFailed",
    "ReplayRefused",  # a consumer met the rows of a retraction that is not yet in the ledger
    "SourceError",  # a worker that was held up brought an older end than the mark
    "BrokenProcessPool",
    "disconnect",  # of the script's own statement
}


def read(url, table):
    return [row._asdict() for row in sql(url, f"SELECT * FROM {table}")]


def mirrored_values(row):
    """What a mirror must have of a row. An integer is not its text."""
    own = ("increment_id", "row_hash")
    return tuple(sorted((name, value) for name, value in row.items() if name not in own))


@dataclass
class Evidence:
    size: int
    """Rows in an increment of a source."""
    batch: int
    """Rows in a piece of work without a source."""
    events: list
    rows: dict
    """The target's, by job."""
    instances: list
    increments: list
    shop: list = field(default_factory=list)
    """The rows of all tables in the mirrors' source."""

    @classmethod
    def gather(cls, url, target, tables, events, lake=None, **sizes):
        return cls(
            events=events,
            rows={
                job: lake.rows(table.name) if lake else read(target, table.name)
                for job, table in tables.items()
            },
            instances=read(url, "etl_instance"),
            increments=read(url, "etl_increment"),
            **sizes,
        )

    def gather_mirrors(self, shop, target):
        self.shop = [row for table in shop.tables for row in read(shop.url, table)]
        for job in MIRRORS:
            self.rows[job] = [row for name in shop.tables for row in read(target, f"{job}_{name}")]

    @staticmethod
    def is_of_mirror(increment):
        return "mirror_shop" in (increment["item_key"] or "")

    @classmethod
    def load(cls, path):
        return cls(**json.loads(path.read_text()))

    def save(self, path):
        path.write_text(json.dumps(asdict(self), default=str))

    def noted(self, what, **facts):
        wanted = {"what": what, **facts}.items()
        return [event for event in self.events if wanted <= event.items()]

    def by_worker(self, what):
        return {event["worker"]: event for event in self.noted(what)}

    def requests(self, job):
        """The replays and retractions that an operator was granted, oldest first."""
        granted = self.by_worker("granted")
        return [
            e for e in self.noted("ask", args=[job]) if e["worker"] in granted and "increment" in e
        ]

    def input_of(self, job):
        """The numbers that were offered to a job with a source, and not retracted."""
        last = {e["increment"]: e["command"] for e in self.requests(job)}
        gone = {e["key"] for e in self.noted("done", job=job) if last.get(e["id"]) == "retract"}
        end = max(e["end"] for e in self.noted("launch", job=job))
        return [n for n in range(end * self.size) if n // self.size not in gone]

    def latest_versions(self):
        """Each key of the keyed job that is not deleted, with the window that wrote it last."""
        end = max(e["end"] for e in self.noted("launch", job="keyed"))
        for window, place in product(range(end), range(self.size // 2)):
            is_updated = window + 2 < end
            if place or not is_updated:
                yield window * self.size + place, window + 2 * is_updated

    def comparisons(self):
        """For each job with a target: the rows that it must hold, and those that it holds."""

        def held(job, *columns):
            return Counter(tuple(row[name] for name in columns) for row in self.rows[job])

        for job in SOURCED:
            yield job, Counter((n,) for n in self.input_of(job)), held(job, "n")
        late = {e["n"] for e in self.noted("fault", kind="backdate")}
        there = (n for n in self.input_of("tracked") if n % self.size != 1 or n in late)
        yield "tracked", Counter((n,) for n in there), held("tracked", "n")
        added = {n for event in self.noted("late") for n in event["numbers"]}
        for job in (job for job in COPIES if job in self.rows):  # with the rows that were purged
            there = (n for n in self.input_of(job) if n % self.size not in (1, 2, 3) or n in added)
            yield job, Counter((n,) for n in there), held(job, "n")
        if "keyed" in self.rows:
            yield "keyed", Counter(self.latest_versions()), held("keyed", "n", "batch")
        for job in (job for job in MIRRORS if job in self.rows):
            wanted, copied = (map(mirrored_values, rows) for rows in (self.shop, self.rows[job]))
            yield job, Counter(wanted), Counter(copied)
        for job, producer in CONSUMERS.items():
            if job in self.rows:
                yield job, held(producer, "n", "stamp"), held(job, "n", "stamp")
        for job in (one for one in BATCHED if one in self.rows):
            batches = {one["batch"] for one in (*self.rows[job], *self.noted("batch", job=job))}
            whole = Counter((batch, n) for batch in batches - {0} for n in range(self.batch))
            if job == "atomic":
                whole.update((0, n) for n in self.input_of(job))
            yield job, whole, held(job, "batch", "n")


def nothing_is_skipped(evidence):
    for job, wanted, held in evidence.comparisons():
        for row in wanted - held:
            yield f"{job}: row {row} is missing"
    sent = {n for event in evidence.noted("sent") for n in event["numbers"]}
    for n in set(evidence.input_of("untargeted")) - sent:
        yield f"untargeted: {n} was never sent"
    for job in SOURCED:
        asked = {e["increment"]: e["at"] for e in evidence.requests(job)}
        stale = (
            row for row in evidence.rows[job] if row["stamp"] < asked.get(row["increment_id"], 0)
        )
        for id in {row["increment_id"] for row in stale}:
            yield f"{job}: increment {id} still has rows from before its replay or retraction"


def nothing_is_repeated(evidence):
    for job, wanted, held in evidence.comparisons():
        for row in held - wanted:
            yield f"{job}: row {row} is there {held[row]} times, and not {wanted[row]}"
    done, keys, ids = {}, {}, {}
    for event in evidence.noted("done", replay=False):
        if done.setdefault(event["id"], event) is not event:
            yield f"{event['job']}: increment {event['id']} was finished twice"
    for event in evidence.noted("begin"):
        job, id, key = event["job"], event["id"], event["key"]
        if keys.setdefault(id, key) != key or ids.setdefault((job, key), id) != id:
            yield f"{job}: increment {id} came back with another id or other bounds"
        if id in done and done[id]["at"] < event["asked"] and not event["replay"]:
            yield f"{job}: increment {id} was handed out after it had finished"


def the_record_is_true(evidence):
    yield from _statuses_match_the_workers(evidence)
    yield from _statuses_match_the_rows(evidence)
    yield from _ledger_matches_the_rows(evidence)


def _statuses_match_the_workers(evidence):
    runs = {run["id"]: run for run in evidence.instances}
    finished = {event["id"] for event in evidence.noted("finish")}
    exits, forks = evidence.by_worker("exit"), evidence.by_worker("fork")
    forced = {event["args"][0] for event in evidence.noted("ask", force=True)}
    for id, run in runs.items():
        if run["status"] == "running":
            yield f"instance {id} is still running"
        if run["status"] == "succeeded" and run["parent_id"] is None and id not in finished:
            yield f"instance {id} succeeded, but its script never came to the end"
    for worker, start in evidence.by_worker("start").items():
        id, status = start["id"], runs[start["id"]]["status"]
        errors = exits[worker]["errors"] if worker in exits else None
        if errors == [] and status != "succeeded":
            yield f"instance {id} is {status}, but its script ended well"
        if errors == ["Superseded"] and not forks[worker]["remote"] and id not in forced:
            yield f"instance {id} was taken for dead while it lived on the same machine"


def _statuses_match_the_rows(evidence):
    status = {run["id"]: run["status"] for run in evidence.instances}
    rows = [row for job in BATCHED for row in evidence.rows.get(job, ())]
    written = {(row["run"], row["n"]) for row in rows if row["batch"]}
    for event in evidence.noted("closing"):
        id, there = event["id"], (event["id"], event["n"]) in written
        if there != (status[id] == "succeeded"):
            row = "there" if there else "missing"
            yield f"instance {id} is {status[id]}, and its last row is {row}"
    atomic = evidence.rows.get("atomic", ())
    committed = {row[writer] for row in atomic for writer in ("run", "root")}
    for id in {id for id in committed if status[id] != "succeeded"}:
        yield f"the atomic instance {id} is {status[id]}, and some of its rows are there"
    instance_of = {worker: e["id"] for worker, e in evidence.by_worker("start").items()}
    successes = Counter(
        e["batch"]
        for e in evidence.noted("batch")
        if status[instance_of[e["worker"]]] == "succeeded"
    )
    for batch, times in successes.items():
        if times > 1:
            yield f"{times} runs succeeded on the one batch {batch}"


def _ledger_matches_the_rows(evidence):
    rows = Counter(row["increment_id"] for held in evidence.rows.values() for row in held)
    rows.update({e["id"]: evidence.size for e in evidence.noted("sent")})
    ledger = {one["id"]: one for one in evidence.increments}
    for id in rows.keys() - ledger.keys():
        yield f"increment {id} has rows, and is not in the ledger"
    purged = {event["n"] for event in evidence.noted("fault", kind="purge")}
    for job in COPIES:  # a mending counts what it has read, and leaves the other rows
        rows.subtract(
            row["increment_id"] for row in evidence.rows.get(job, ()) if row["n"] in purged
        )
    for id, one in ledger.items():
        if one["status"] != ("skipped" if one["retracted"] else "done"):
            yield f"increment {id} is {one['status']}"
        # A first load that goes on may delete rows of its own, which the source has lost meanwhile.
        written = one["target_rows" if evidence.is_of_mirror(one) else "count_output"]
        if written - one["rows_lost"] != rows[id]:
            yield f"increment {id} counts {written} rows, and has {rows[id]}"


def it_stops_only_with_cause(evidence):
    exits = evidence.by_worker("exit")
    for event in evidence.noted("hang"):
        yield f"worker {event['worker']} ({event['job']}) hung"
    [stranger] = evidence.noted("fork", role="stranger")
    refusal = exits.pop(stranger["worker"], {})
    if refusal.get("errors") != ["LedgerMismatch"] or "reconcile" not in refusal["message"]:
        yield f"a run with another control database was not told to reconcile: {refusal}"
    for event in evidence.noted("fork", role="last"):
        if exits.get(event["worker"], {}).get("errors") != []:
            yield f"worker {event['worker']} ({event['job']}) did not succeed, with no fault left"
    truncated = {"emptied"} if evidence.noted("fault", kind="truncate") else set()
    for event in evidence.noted("finding"):
        if event["kind"] not in {"late_rows", *truncated}:
            yield f"a finding without a cause: {event['message']}"
    for worker, event in exits.items():
        if odd := set(event["errors"]) - EXPECTED_ERRORS - truncated:
            yield f"worker {worker} ({event['job']}) raised {sorted(odd)}:\n{event['traceback']}"


PROMISES = {
    "No input is skipped": nothing_is_skipped,
    "No row is loaded twice": nothing_is_repeated,
    "The record is true": the_record_is_true,
    "It stops only with cause": it_stops_only_with_cause,
}


def breaches(evidence):
    """What is wrong, by promise."""
    return {name: list(promise(evidence)) for name, promise in PROMISES.items()}
