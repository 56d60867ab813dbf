"""Jobs of every kind, which the first release leaves in every state and the current code finishes.

Run as a program, this module writes the scene. It must keep to that release's public API.

Each unit of work is four rows, and is named for what befalls it in the release: its fate. A row
carries the letter of the round that wrote it, so "oonn" is a unit of which the old code committed
half, and the new code the rest.
"""

import os
import signal
import sys
import threading
import traceback
from contextlib import contextmanager, nullcontext, suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path

import sqlalchemy as sa

from etlmanage import ControlDb, WorkFailed, job_instance
from tests.support.databases import engine, sql

OLD = "o"
ROWS = range(4)
FIRST_DAY = date(2024, 3, 1)
RESULT = {"day": FIRST_DAY, "sum": Decimal("1.50"), "pair": (1, "é"), "raw": b"\x00\xff"}

# A kill ends a run, so each kind of source has two work items. These are their units, in order.
UNITS = {
    "mixed": [
        *("done", "replayed", "retracted", "skipped", "given_up"),
        *("failed", "checkpointed", "chunked", "killed", "untouched"),
    ],
    "in_doubt": ["unrecorded", "untouched"],
}
KEYS = {
    "texts": lambda place: f"Größe '{place}'",
    "dates": lambda place: FIRST_DAY + timedelta(place),
    "tuples": lambda place: ("eu", place, FIRST_DAY),
}
WINDOWS = ["times", "times_db", "offsets", "offsets_db"]
SOURCES = [*WINDOWS, "files", *KEYS, "upstream", "unmarked"]
CURSORS = ["done", "retracted", "checkpointed", "killed", "unrecorded"]
PLAIN = ["done", "replayed", "retracted", "failed", "checkpointed", "chunked"]
PARTITIONS = ["done", "failed", "checkpointed", "chunked", "killed", "untouched"]
ATOMIC = ["failed", "killed", "unrecorded"]
PARAMS = {
    "plain": lambda letter: {"day": FIRST_DAY, "regions": ["eu", "us"], "full": True},
    "password": lambda letter: {"day": "2024-03-01", "password": f"renewed-{letter}-4711"},
    "keys": lambda letter: {"account_key": 90210417, "api_key": "k-51Hq7x9Zp"},
    "approved": lambda letter: None,
    "killed": lambda letter: {"day": "2024-03-01"},
    "unrecorded": lambda letter: {"day": "2024-03-01"},
}
SECOND_STEP = {
    item: item if item in ("killed", "unrecorded") else "checkpointed" for item in PARAMS
}

loaded = sa.table("loaded", *map(sa.column, ["job", "unit", "n", "letter", "increment_id"]))
tables = sa.MetaData()
inboxes = {
    item: sa.Table(
        f"inbox_{item}",
        tables,
        sa.Column("place", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("taken_by", sa.BigInteger),
    )
    for item in UNITS
}
shop_tables = sa.MetaData()
orders = {
    item: sa.Table(
        f"orders_{item}",
        shop_tables,
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("created_at", sa.DateTime),
    )
    for item in UNITS
}


class Boom(Exception):
    """A script's own failure."""


class Jobs:
    """The scripts. They fail and die only in the round `OLD`."""

    def __init__(self, target, shop, folder, letter):
        self.target, self.shop, self.folder, self.letter = target, shop, Path(folder), letter
        self.is_old = letter == OLD

    @contextmanager
    def job(self, name, work_item=None, **options):
        options |= {"work_item": work_item, "target": self.target, "tables": ["loaded"]}
        with kept_open(self.target), job_instance(name, **options) as job:
            yield job

    def put(self, holder, name, unit, numbers):
        self.insert(holder, name, unit, numbers)
        holder.count(output=len(numbers), writes=1)

    def insert(self, holder, name, unit, numbers):
        id = holder.increment_id if hasattr(type(holder), "increment_id") else holder.id
        row = {"job": name, "unit": unit, "letter": self.letter, "increment_id": id}
        holder.connection.execute(loaded.insert().values([{**row, "n": n} for n in numbers]))

    def load(self, holder, name, unit):
        """Write the unit's rows, or meet its fate."""
        put = partial(self.put, holder, name, unit)
        fate = unit if self.is_old else None
        if unit == "chunked":
            for chunk in holder.chunks([(n, RESULT["day"], "é") for n in ROWS], size=2):
                put([n for n, *_ in chunk])
                if fate and chunk[0][0]:
                    raise Boom
            return
        rest = ROWS
        if unit in ("checkpointed", "given_up", "killed"):
            if holder.position is None:
                put(ROWS[:2])
                holder.checkpoint(RESULT)
            assert holder.position == RESULT
            rest = ROWS[2:]
        put(rest)
        if fate == "skipped":
            holder.skip("not wanted")
        self.meet(fate)

    def meet(self, fate):
        if fate in ("failed", "checkpointed", "given_up"):
            raise Boom
        if fate == "killed":
            die()
        if fate == "unrecorded":
            sa.event.listen(sa.Engine, "before_cursor_execute", die_before_the_record)

    def plan(self, job, kind, item):
        """The job's plan, and a function that gives the place of an increment in it."""
        count, table = len(UNITS[item]), orders[item]
        if kind in ("times", "times_db"):
            where = {"db": engine(self.shop), "column": table.c.created_at} if "db" in kind else {}
            end = FIRST_DAY + timedelta(count)
            plan = job.time_windows(
                "days", start=FIRST_DAY, end=end, size="1d", timezone="Europe/Berlin", **where
            )
            return plan, lambda window: (window.start.date() - FIRST_DAY).days
        if kind in ("offsets", "offsets_db"):
            where = {"db": engine(self.shop), "column": table.c.id}
            where = where if "db" in kind else {"end": count + 1}
            return job.offset_windows("ids", start=1, size=1, **where), lambda one: one.start - 1
        if kind == "files":
            plan = job.files("drop", str(self.folder / item / "*.txt"), settle=0)
            return plan, lambda file: int(file.path.read_text())
        if kind in KEYS:
            keys = [KEYS[kind](place) for place in range(count)]
            return job.items("keys", keys), lambda one: keys.index(one.key)
        if kind == "upstream":
            plan = job.upstream("producer", work_item=item)
            return plan, lambda taken: int(taken.upstream.item_key)
        inbox = inboxes[item]
        plan = job.unmarked_rows("inbox", column=inbox.c.taken_by, size=1)
        return plan, lambda one: one.connection.scalar(sa.select(inbox.c.place).where(one.where()))

    def source(self, kind, item):
        with self.job(kind, item) as job:
            plan, place_of = self.plan(job, kind, item)
            for increment in plan:
                with suppress(Boom), increment:
                    place = place_of(increment)
                    unit = UNITS[item][place] if place >= 0 else "backfilled"
                    self.load(increment, f"{kind}:{item}", unit)

    def producer(self, item):
        with self.job("producer", item) as job:
            for one in job.items("places", range(len(UNITS[item]))):
                with one:
                    self.put(one, f"producer:{item}", str(one.key), ROWS)

    def follower(self):
        """Follows the replays and retractions of the job that it reads."""
        with self.job("follower") as job:
            for taken in job.upstream("texts", work_item="mixed"):
                with taken:
                    query = sa.select(loaded.c.unit, loaded.c.n).where(taken.where())
                    rows = taken.connection.execute(query).all()
                    self.put(taken, "follower", rows[0].unit, [row.n for row in rows])

    def cursor(self, unit):
        with self.job("cursor", unit) as job:
            for read in job.cursor("changes", start="page-0"):
                with read:
                    for n in ROWS[int(read.position.removeprefix("page-")) :]:
                        self.put(read, "cursor", unit, [n])
                        if self.is_old and n == 2 and unit != "unrecorded":
                            self.meet(unit)
                        read.checkpoint(f"page-{n + 1}")
                    if self.is_old:
                        self.meet(unit)

    def marked(self):
        with self.job("marked") as job:
            for window in job.offset_windows("numbers", start=0, end=2, size=1):
                with window:
                    self.load(window, "marked", ["passed", "untouched"][window.start])

    def atomic(self, unit):
        with self.job("atomic", unit, atomic=True) as job:
            for one in job.items("keys", ["first", "second"]):
                with one:
                    self.put(one, f"atomic:{unit}", one.key, ROWS)
            if self.is_old:
                self.meet(unit)

    def untargeted(self):
        """Appends its rows to a file, and keeps its checkpoints in the control database."""
        with job_instance("untargeted") as job:
            for one in job.items("keys", ["done", "checkpointed", "killed"]):
                with suppress(Boom), one:
                    for n in ROWS[one.position or 0 :]:
                        if self.is_old and n == 2:
                            self.meet(one.key)
                        with open(self.folder / "sent.txt", "a") as sent:
                            print(one.key, n, self.letter, file=sent)
                        one.checkpoint(n + 1)

    def plain(self, unit):
        """A job without a source."""
        item = "in_doubt" if unit in UNITS["in_doubt"] else "mixed"
        with self.job("plain", item, params={"unit": unit}) as job:
            self.load(job, "plain", unit)

    def steps(self, item):
        def step(step, unit):
            self.load(step, f"steps:{item}", unit)
            return RESULT

        with self.job("steps", item, params=PARAMS[item](self.letter)) as job:
            assert job.step("first", step, "done") == RESULT
            job.step("second", step, SECOND_STEP[item])
            job.step("third", step, "untouched")

    def partitions(self):
        def part(step, key):
            self.load(step, "partitions", key[0])
            return key

        keys = [(unit, FIRST_DAY) for unit in PARTITIONS]
        with self.job("partitions", params={"day": FIRST_DAY}) as job:
            results = job.partitions("part", part, keys, workers=1)
            assert results == {(unit, FIRST_DAY): (unit, FIRST_DAY) for unit in PARTITIONS}

    def chunked(self):
        def write(step, numbers):
            self.insert(step, "chunked", "chunked", numbers)
            if self.is_old and 2 in numbers:
                raise Boom

        lines = ["0", "n/a", "1", "2", "?", "3"]
        with self.job("chunked", params={"day": FIRST_DAY}) as job:
            counts = job.chunked(
                "clean", read=lambda step: lines, process=int, write=write, size=3, skip=ValueError
            )
            assert (counts["input"], counts["output"], counts["rejected"]) == (6, 4, 2)

    def retired(self):
        with self.job("retired") as job:
            self.load(job, "retired", "checkpointed")

    def run_sources(self):
        """Each job that has a source and a target. These may run any number of times."""
        for item in UNITS:
            self.producer(item)
            for kind in SOURCES:
                self.source(kind, item)
        for unit in CURSORS:
            self.cursor(unit)
        for unit in ATOMIC:
            self.atomic(unit)
        self.marked()
        self.follower()

    def resume_the_rest(self):
        """What is left of the jobs without a source. After a success it would be new work."""
        for unit in ("failed", "checkpointed", "chunked", "killed", "untouched"):
            self.plain(unit)
        for item in PARAMS:
            self.steps(item)
        self.partitions()
        self.chunked()


def kept_open(target):
    """Otherwise DuckDB opens and closes its file for each increment, which triples the time."""
    return engine(target).connect() if target.startswith("duckdb") else nullcontext()


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_before_the_record(connection, cursor, statement, *_):
    """The ledger is told only after the target has committed."""
    is_script = threading.current_thread() is threading.main_thread()
    if is_script and statement.startswith("UPDATE etl_increment "):
        die()


def run(function, *args):
    """Call a job that may fail."""
    with suppress(Boom, WorkFailed):
        function(*args)


def run_until_killed(function, *args, **options):
    """A fork costs far less than another Python."""
    if not (pid := os.fork()):
        try:
            function(*args, **options)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code == -signal.SIGKILL, f"{function.__name__}{args} was not killed"


def last_run(job, work_item=None):
    return max(row["id"] for row in ControlDb().instances(job, work_item=work_item))


def prepare(target, shop, folder):
    """Make the target's tables, and the input."""
    columns = "job VARCHAR(40), unit VARCHAR(20), n INTEGER, letter CHAR(1), increment_id BIGINT"
    sql(target, f"CREATE TABLE loaded ({columns})")
    tables.create_all(engine(target), checkfirst=False)
    shop_tables.create_all(engine(shop))
    for item, units in UNITS.items():
        places = range(len(units))
        sql(target, inboxes[item].insert().values([{"place": place} for place in places]))
        times = [{"created_at": datetime(2024, 3, 1 + place, 12)} for place in places]
        sql(shop, orders[item].insert().values(times))
        (folder / item).mkdir()
        for place in places:
            (folder / item / f"{place}.txt").write_text(str(place))


def write_scene(jobs):
    control = ControlDb()
    control.upgrade()

    for item in UNITS:
        jobs.producer(item)
    for kind in SOURCES:
        run_until_killed(jobs.source, kind, "mixed")
    jobs.follower()
    for kind in SOURCES:
        ids = [row["id"] for row in control.increments(kind, work_item="mixed")]
        id_of = dict(zip(UNITS["mixed"], ids, strict=False))
        control.replay(kind, increment=id_of["replayed"], reason="new rates")
        control.retract(kind, increment=id_of["retracted"], reason="test data")
        control.skip(kind, increment=id_of["given_up"], reason="corrupt")
    control.replay("times", work_item="mixed", start="2024-02-29", end="2024-03-01")
    control.replay("offsets", work_item="mixed", start=0, end=1)
    control.set_mark("marked", 1, source="numbers", reason="loaded by hand")

    for unit in CURSORS[:3]:
        run(jobs.cursor, unit)
    control.retract("cursor", instance=last_run("cursor", "retracted"))
    runs = {}
    for unit in PLAIN:
        run(jobs.plain, unit)
        runs[unit] = last_run("plain", "mixed")
    run_until_killed(jobs.plain, "killed")
    for item in PARAMS:
        if SECOND_STEP[item] == "checkpointed":
            run(jobs.steps, item)
    control.resume(last_run("steps", "approved"), reason="the same night")
    run_until_killed(jobs.partitions)
    run(jobs.chunked)
    run(jobs.atomic, "failed")
    run(jobs.retired)
    control.retire("retired", reason="replaced")
    control.replay("plain", instance=runs["replayed"])
    control.retract("plain", instance=runs["retracted"])

    # No command follows these kills, so the runs are still on record as running.
    for kind in SOURCES:
        run_until_killed(jobs.source, kind, "in_doubt")
    for unit in ("killed", "unrecorded"):
        run_until_killed(jobs.cursor, unit)
        run_until_killed(jobs.atomic, unit)
        run_until_killed(jobs.steps, unit)
    run_until_killed(jobs.plain, "unrecorded")
    run_until_killed(jobs.untargeted)


if __name__ == "__main__":
    write_scene(Jobs(*sys.argv[1:], OLD))
