"""The scripts under test. Each job writes whole numbers to a table of its own.

A job has `tables=` only if it is replayed, because clearing could hide a row that is loaded twice.
"""

import multiprocessing
import random
import signal
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from unittest.mock import patch

import sqlalchemy as sa

from etlmanage.mirror import feed
from etlmanage.system import faults
from etlmanage.values.rows import feeds
from tests.chaos.journal import now

SIZE = 6
"""Rows in each increment of a source."""

BATCH = 8
"""Rows that each piece of work without a source writes."""

journal = source_url = shop = lake = None
"""Globals, so that the processes of a pool inherit them."""


@dataclass(frozen=True)
class Script:
    body: Callable
    options: dict = field(default_factory=dict)
    seats: int = 1
    """How many workers the conductor runs at a time."""


def table(job):
    names = ("batch", "n", "increment_id", "run", "root", "stamp")
    return sa.table(f"rows_{job}", *(sa.column(name, sa.BigInteger) for name in names))


def dawdle(longest=0.02):
    """Leave time for a fault to land inside the transaction."""
    time.sleep(random.random() * longest)


def write(job, holder, numbers, **columns):
    """Write rows through `holder`: an increment of `job`, or `job` itself."""
    same = {
        "batch": 0,
        "increment_id": job.increment_id if holder is job else holder.id,
        "run": job.id,
        "root": job.root_id,
        "stamp": now(),
        **columns,
    }
    into = TABLES[job.name.partition("/")[0]]
    rows = [{"n": n, **same} for n in numbers]
    if lake:
        holder.write(into.name, rows)
    else:
        holder.connection.execute(sa.insert(into), rows)
    dawdle()


def put(job, holder, numbers, **columns):
    write(job, holder, numbers, **columns)
    if not lake:  # where write() has counted them
        holder.count(output=len(numbers))


def numbers_of(key):
    return range(key * SIZE, (key + 1) * SIZE)


def each(plan, load, key=lambda increment: increment.key):
    asked = now()
    for increment in plan:
        facts = {"id": increment.id, "key": key(increment), "replay": increment.is_replay}
        with increment:
            journal.note("begin", asked=asked, **facts)
            load(increment)
        journal.note("done", **facts)
        asked = now()


def each_window(job, end, load):
    plan = job.offset_windows("numbers", start=0, end=end * SIZE, size=SIZE)
    each(plan, load, key=lambda window: window.start // SIZE)


def windows(job, end):
    each_window(job, end, lambda window: put(job, window, range(window.start, window.end)))


def chunks(job, end):
    def load(window):
        for chunk in window.chunks(range(window.start, window.end), 2):
            put(job, window, chunk)

    each_window(job, end, load)


def in_halves(item, load):
    first, second = numbers_of(item.key)[: SIZE // 2], numbers_of(item.key)[SIZE // 2 :]
    if item.position is None:
        load(first)
        item.checkpoint("half")
        journal.note("checkpoint", id=item.id)
    load(second)


def items(job, end):
    each(job.items("keys", range(end)), lambda item: in_halves(item, partial(put, job, item)))


def untargeted(job, end):
    def send(item, numbers):
        journal.note("sent", id=item.id, numbers=list(numbers))
        item.count(output=len(numbers))
        dawdle()

    each(job.items("keys", range(end)), lambda item: in_halves(item, partial(send, item)))


def mapped(job, end):
    def load(item):
        journal.note("step")
        put(job, item, numbers_of(item.key))

    job.map(load, job.items("keys", range(end)), workers=2)


def consume(producer, job, end):
    def read(taken):
        if lake:
            found = lake.rows(TABLES[producer].name, f"increment_id = {taken.key}")
            return sorted((row["n"], row["stamp"]) for row in found)
        c = TABLES[producer].c
        query = sa.select(c.n, c.stamp).where(taken.where(c.increment_id)).order_by(c.n)
        return taken.connection.execute(query).all()

    def load(taken):
        for chunk in taken.chunks(read(taken), SIZE // 2):
            for n, stamp in chunk:
                put(job, taken, [n], stamp=stamp)

    each(job.upstream(producer), load)


def tracked(job, end):
    """Its source has all numbers but a gap in each window, which the conductor fills late."""

    def load(window):
        same = {"run": job.id, "root": job.root_id, "stamp": now()}
        for chunk in window.chunks(window.read(), 3):
            window.write("rows_tracked", [{**row, **same} for row in chunk])
            dawdle()

    where = {"db": source_url, "column": "numbers.n", "replay_late": "1d"}
    plan = job.offset_windows("numbers", start=0, end=end * SIZE, size=SIZE, **where)
    each(plan, load, key=lambda window: window.start // SIZE)


def plain_copy(job, end):
    """Its source lacks half of each window. The conductor adds rows late, and purges others."""

    def load(window):
        window.write(TABLES[job.name].name, window.read())
        dawdle(0.5 if window.is_replay else 0.02)  # mendings are few

    where = {"db": source_url, "column": "originals.n"}
    plan = job.offset_windows("originals", start=0, end=end * SIZE, size=SIZE, **where)
    each(plan, load, key=lambda window: window.start // SIZE)


def keys_of(window):
    """Half of them are new. The others were new two windows before, and are updated."""
    new = range(window * SIZE, window * SIZE + SIZE // 2)
    return [*new, *(n - 2 * SIZE for n in new if window >= 2)]


def is_deleted(n):
    return n % SIZE == 0


def keyed(job, end):
    """`batch` is the window that wrote a row last. A key is deleted once no window can write it."""

    def load(window):
        number = window.start // SIZE
        same = {"batch": number, "run": job.id, "root": job.root_id, "stamp": now()}
        for chunk in window.chunks(keys_of(number), 2):
            window.write("rows_keyed", [{"n": n, **same} for n in chunk])
            dawdle()

    each_window(job, end, load)
    present = (n for n in range(end * SIZE) if not is_deleted(n) or n // SIZE + 2 >= end)
    job.delete_missing("rows_keyed", present, max_share=1)


def mirror(job, end):
    """Each job has its own copy of the shop. A first load commits every three rows."""

    def at_commit(point):
        if point.startswith(("before target", "after target")):
            journal.note("commit", point=point)
            dawdle(0.05)

    tables = {f"{job.name}_{name}": name for name in shop.tables}
    with (
        patch.object(feed, "PART_BYTES", 1),
        patch.object(feeds, "_MOST_ROWS", 3),
        patch.object(faults, "hooks", [at_commit]),
    ):
        job.mirror(shop.url, tables, workers=random.choice([1, 2]))


def consume_mirror(job, end):
    def load(taken):
        query = f"SELECT n, stamp FROM {taken.upstream.source} WHERE increment_id = {taken.key}"
        same = {"run": job.id, "root": job.root_id}
        rows = taken.connection.execute(sa.text(query)).mappings().all()
        taken.write("rows_mirror_user", [{**row, **same} for row in rows])
        dawdle()

    each(job.upstream("mirror"), load)


def closing(job, batch, n):
    """Write the last row of a job or step without a source, which commits only if it succeeds."""
    journal.note("closing", id=job.id, n=n)
    put(job, job, [n], batch=batch)


def sourceless(job, end):
    journal.note("batch", batch=job.increment_id)
    for chunk in job.chunks(range(BATCH - 1), 3):
        put(job, job, chunk, batch=job.increment_id)
    closing(job, job.increment_id, BATCH - 1)


def open_batch(step):
    """Its result names the batch, so a finished step that ran again would leave one incomplete."""
    closing(step, step.id, 0)
    return step.id


def partition(batch, step, n):
    closing(step, batch, n)


def partitioned(job, executor):
    batch = job.step("open", open_batch)
    journal.note("batch", batch=batch)
    job.partitions("part", partial(partition, batch), [1, 2, 3], executor=executor, workers=2)
    job.chunked(
        "rest",
        read=lambda step: range(4, BATCH),
        write=lambda step, numbers: write(step, step, numbers, batch=batch),
        size=2,
    )


def threads(job, end):
    partitioned(job, None)


def processes(job, end):
    # A pool's workers wait for ever once their parent is killed.
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(2, context, initializer=signal.alarm, initargs=[300]) as pool:
        partitioned(job, pool)


def atomic(job, end):
    """Its source's rows are batch 0."""

    def keyed(step):
        for item in step.items("keys", range(end)):
            with item:
                put(step, item, numbers_of(item.key))

    batch = job.step("open", open_batch)
    job.step("keyed", keyed)
    put(job, job, range(1, BATCH - 1), batch=batch)
    closing(job, batch, BATCH - 1)


def cleared(job):
    return {"tables": [f"rows_{job}"]}


ONE_PIECE = {"params": {"piece": "always the same"}}  # so that each run resumes the one before

# A consumer comes after its producer.
SCRIPTS = {
    "windows": Script(windows, {"concurrent": True, **cleared("windows")}, seats=3),
    "core": Script(partial(consume, "windows"), cleared("core")),
    "mart": Script(partial(consume, "core"), cleared("mart")),
    "keyed": Script(keyed, {"keys": {"rows_keyed": "n"}}),
    "follower": Script(partial(consume, "keyed"), cleared("follower")),
    "tracked": Script(tracked, cleared("tracked")),
    "copy": Script(plain_copy, cleared("copy")),
    "copy_user": Script(partial(consume, "copy"), cleared("copy_user")),
    "keyed_copy": Script(plain_copy, {"keys": {"rows_keyed_copy": "n"}}),
    "keyed_copy_user": Script(partial(consume, "keyed_copy"), cleared("keyed_copy_user")),
    "mirror": Script(mirror),
    "mirror_user": Script(consume_mirror, cleared("mirror_user")),
    "atomic_mirror": Script(mirror, {"atomic": True}),
    "chunks": Script(chunks),
    "items": Script(items, cleared("items")),
    "mapped": Script(mapped),
    "untargeted": Script(untargeted, {"target": None}),
    "sourceless": Script(sourceless),
    "threads": Script(threads, ONE_PIECE),
    "processes": Script(processes, ONE_PIECE),
    "atomic": Script(atomic, {"atomic": True, **ONE_PIECE}),
}
TABLES = {name: table(name) for name, script in SCRIPTS.items() if script.body is not mirror}
REPLAYED = ("windows", "items")


def copies():
    return [name for name, script in SCRIPTS.items() if script.body is plain_copy]


def mirrors():
    return [name for name, script in SCRIPTS.items() if script.body is mirror]


def move_to(delta_lake):
    """Keep the jobs that Delta can take, each with its table declared, as it requires."""
    global lake
    lake = delta_lake
    for name in ("keyed", "follower", "keyed_copy", "keyed_copy_user", "atomic", "mirror_user"):
        del SCRIPTS[name], TABLES[name]
    for name in mirrors():
        del SCRIPTS[name]
    for name, script in SCRIPTS.items():
        if name != "untargeted":
            SCRIPTS[name] = replace(script, options=script.options | cleared(name))
