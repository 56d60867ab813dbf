"""job.chunked: a reader, a processor and a writer."""

import os
import re
import time
import weakref
from functools import partial
from itertools import pairwise

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, DatabaseError, UsageError, WorkFailed, job_instance
from tests.support import ROOT, rows, sql
from tests.support.steps import Boom, fail, outputs

sqlite_only = pytest.mark.servers("sqlite")


def write(step, numbers):
    found = [{"n": n, "id": step.increment_id} for n in numbers]
    step.connection.execute(sa.text("INSERT INTO loaded VALUES (:n, :id)"), found)


@pytest.fixture
def clean(control_url, target_url):
    sql(target_url, "CREATE TABLE loaded (n BIGINT UNIQUE CHECK (n <> 13), increment_id BIGINT)")

    def run(items, atomic=False, **options):
        with job_instance("nightly", target=target_url, tables=["loaded"], atomic=atomic) as job:
            defaults = {"read": lambda step: iter(items), "write": write, "size": 3}
            return job.chunked("clean", **defaults | options)

    return run


def skipped(url):
    return sql(url, "SELECT place, item, error FROM etl_skipped_items ORDER BY place")


def test_items_are_filtered_or_skipped_and_the_limit_holds_across_resumes(
    clean, control_url, target_url
):
    items = ["1", "x", "", "2", "3", "4", "y", "password=hunter22", "5"]
    run = partial(clean, items, process=lambda text: int(text) if text else None, skip=ValueError)

    for _ in range(2):
        with pytest.raises(WorkFailed, match=r"More than 2 items were skipped.* item 8"):
            run(skip_limit=2)
        assert rows.numbers(target_url) == [1, 2, 3, 4]

    assert run(skip_limit=3) == {"input": 9, "output": 5, "rejected": 3, "filtered": 1}
    assert rows.numbers(target_url) == [1, 2, 3, 4, 5]
    assert outputs(control_url, "nightly") == [4, 0, 1]
    kept = skipped(control_url)
    assert [place for place, *_ in kept] == [1, 6, 7]
    assert kept[0][1:] == ("'x'", "ValueError: invalid literal for int() with base 10: 'x'")
    assert "hunter22" not in str(kept)


def test_the_items_that_the_writer_fails_on_are_found_and_skipped(clean, control_url, target_url):
    counts = clean([13, 1, 2, 1, 3, 13, 4, 2, 5], size=6, skip=sa.exc.DBAPIError)

    assert counts == {"input": 9, "output": 5, "rejected": 4, "filtered": 0}
    assert rows.numbers(target_url) == [1, 2, 3, 4, 5]
    assert [row[:2] for row in skipped(control_url)] == [(0, "13"), (3, "1"), (5, "13"), (7, "2")]


def test_a_retried_write_leaves_neither_rows_nor_counts_behind(clean, control_url, target_url):
    failures = [TimeoutError(), None, TimeoutError(), None]

    def flaky(step, numbers):
        write(step, numbers)
        step.count(updated=1)
        if error := failures.pop(0):
            raise error

    clean(range(6), write=flaky, retry=TimeoutError)

    assert rows.numbers(target_url) == list(range(6))
    assert sql(control_url, "SELECT DISTINCT count_updated FROM etl_instances") == [(2,)]


def test_the_reader_may_stream_from_the_target(clean, target_url):
    rows.create_table(target_url, "raw")
    for n in range(20, 30):
        sql(target_url, f"INSERT INTO raw (n) VALUES ({n})")

    clean((), read=lambda step: step.connection.scalars(sa.text("SELECT n FROM raw ORDER BY n")))

    assert rows.numbers(target_url) == list(range(20, 30))


@pytest.mark.each_server
def test_an_atomic_job_skips_writes_only_where_it_can_undo_them(clean, target_url):
    run = partial(clean, [1, 2, 3, 4, 13, 5], atomic=True, skip=sa.exc.DBAPIError)
    if target_url.startswith("duckdb"):
        with pytest.raises(DatabaseError, match="no savepoints"):
            run()
        assert rows.numbers(target_url) == []
    else:
        assert run()["rejected"] == 1
        assert rows.numbers(target_url) == [1, 2, 3, 4, 5]


@sqlite_only
def test_retries_back_off_and_end(clean, target_url):
    calls = []

    def down(n):
        calls.append(time.monotonic())
        raise TimeoutError

    with pytest.raises(TimeoutError):
        clean([1], process=down, retry=TimeoutError, retry_limit=3)
    pauses = [later - earlier for earlier, later in pairwise(calls)]
    assert all(pause >= least for pause, least in zip(pauses, [0.1, 0.2, 0.4], strict=True))

    calls.clear()
    counts = clean([1], process=down, retry=TimeoutError, retry_limit=1, skip=OSError)
    assert (len(calls), counts["rejected"]) == (2, 1)


@sqlite_only
def test_any_other_error_fails_the_step_which_resumes_at_its_chunk(clean, target_url):
    with pytest.raises(Boom):
        clean(range(8), process=lambda n: fail() if n == 4 else n, skip=ValueError, retry=OSError)
    seen = []
    clean(range(8), process=lambda n: seen.append(n) or n)

    assert seen == [3, 4, 5, 6, 7]
    assert rows.numbers(target_url) == list(range(8))


@sqlite_only
def test_a_replay_forgets_the_items_that_no_longer_fail(clean, control_url, target_url):
    clean(["1", "x"], process=int, skip=ValueError)
    ControlDb().replay("nightly", increment=rows.increment_ids(target_url))
    clean(["1", "2"], process=int, skip=ValueError)

    assert (rows.numbers(target_url), skipped(control_url)) == ([1, 2], [])


@sqlite_only
def test_without_a_target_a_failed_write_is_not_repeated_item_by_item(control_url):
    sent = []

    def send(step, texts):
        sent.extend(map(int, texts))

    chunked = {"read": lambda step: "1x2", "write": send, "skip": ValueError}
    with pytest.raises(ValueError, match="invalid literal"), job_instance("batches") as job:
        job.chunked("send", **chunked)
    assert sent == [1]

    sent.clear()
    with job_instance("single") as job:
        assert job.chunked("send", **chunked, size=1)["rejected"] == 1
    assert sent == [1, 2]


@sqlite_only
@pytest.mark.parametrize("atomic", [False, True])
def test_no_item_is_held_after_its_chunk(clean, atomic):
    class Item:
        def __init__(self, n):
            self.n = n
            alive.add(self)

    def process(item):
        return fail() if item.n % 25 == 0 else Item(item.n)

    alive, held = weakref.WeakSet(), []

    def look(step, items):
        held.append({item.n // 10 for item in alive})

    clean(map(Item, range(100)), atomic, process=process, write=look, size=10, skip=Boom)

    assert held == [{chunk} for chunk in range(10)]


@sqlite_only
def test_bad_arguments_are_refused(clean, target_url):
    def lazy(step, numbers):
        yield write(step, numbers)

    for message, options in [
        ("read= must be a function", {"read": [1, 2]}),
        ("process= must be a function", {"process": "int"}),
        ("size must be", {"size": 0}),
        ("skip_limit", {"skip_limit": -1}),
        ("exception class", {"skip": [ValueError]}),
        ("exception class", {"retry": KeyboardInterrupt}),
        ("work has not been done", {"write": lazy, "skip": Exception}),
    ]:
        with pytest.raises(UsageError, match=message):
            clean([1, 2], **options)

    clean([1, 2])
    assert rows.numbers(target_url) == [1, 2]


TYPED = """
from etlmanage import Job

def read(step: Job) -> list[str]: return ["1"]
def parse(text: str) -> int | None: return int(text)
def halve(n: int) -> float: return n / 2
def write_ints(step: Job, items: list[int]) -> None: pass
def write_texts(step: Job, items: list[str]) -> None: pass

def run(job: Job) -> None:
    job.chunked("a", read=read, process=parse, write=write_ints)
    job.chunked("b", read=read, write=write_texts)
    job.chunked("c", read=read, process=parse, write=write_texts)  # wrong
    job.chunked("d", read=read, write=write_ints)  # wrong
    job.chunked("e", read=read, process=halve, write=write_ints)  # wrong
"""


def test_mypy_catches_a_writer_that_does_not_fit_its_processor(script):

    options = ["--follow-imports=silent", "--cache-dir", os.devnull]
    mypy = script.command(
        "mypy", *options, "--no-site-packages", script.write(TYPED), env={"MYPYPATH": ROOT}
    )

    assert mypy.wait() == 1
    wrong = {number for number, line in enumerate(TYPED.split("\n"), 1) if "# wrong" in line}
    assert set(map(int, re.findall(r":(\d+): error", mypy.stdout))) == wrong
