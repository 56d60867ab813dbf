"""step, parallel, partitions and map, in one process."""

import sys
import threading
from datetime import date
from decimal import Decimal
from functools import partial

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, UsageError, WorkFailed, current_job, job_instance
from tests.support import rows, sql
from tests.support.steps import Boom, fail, load, load_item, outputs, statuses, unresolved

sqlite_only = pytest.mark.servers("sqlite")


@pytest.fixture
def nightly(control_url, target_url):
    rows.create_table(target_url)
    return partial(job_instance, "nightly", params={"day": 1}, target=target_url, tables=["loaded"])


def test_resume_skips_finished_steps_and_returns_their_results(nightly, control_url, target_url):
    result = {"day": date(2024, 1, 1), "sum": Decimal("1.10"), "pair": (1, None)}
    ran, got = [], []

    def extract(step):
        ran.append(step.name)
        load(step, 1)
        return result

    def group(step, last):
        step.step("inner", lambda inner: ran.append(inner.name) or load(inner, 2))
        return step.step("last", last, 3)

    def run(last):
        with nightly() as job:
            got.append(job.step("extract", extract))
            job.step("group", group, last)

    with pytest.raises(Boom):
        run(lambda step, n: fail(load(step, n)))
    assert rows.numbers(target_url) == [1, 2]
    run(load)

    assert ran == ["nightly/extract", "nightly/group/inner"]
    assert got == [result, result]
    assert rows.numbers(target_url) == [1, 2, 3]
    assert outputs(control_url, "nightly") == [2, 1]
    assert outputs(control_url, "nightly/group") == [1, 1]
    assert unresolved(control_url) == []

    run(load)  # after a success, the same params are new work
    assert rows.numbers(target_url) == [1, 1, 2, 2, 3, 3]


def test_a_step_is_a_child_whose_counts_roll_up_once(control_url):
    def partition(step, n):
        assert current_job() is step
        assert (step.params, step.work_item, step.root_id) == ({"day": 1}, "de", job.id)
        step.count(output=n, pages=1)

    with job_instance("nightly", params={"day": 1}, work_item="de") as job:
        job.count(output=100)
        job.step("group", lambda step: step.partitions("p", partition, [1, 2]) and None)
        job.map(lambda item: item.count(output=item.key), job.items("i", [10, 20]))
    with job_instance("nightly", work_item="de") as later:
        assert later.previous().counts == {"output": 133, "pages": 2}

    assert outputs(control_url, "nightly/group") == [3]
    assert sql(control_url, "SELECT sum(count_output) FROM etl_daily_trend") == [(133,)]


def test_one_failure_lets_the_others_finish(nightly, control_url, target_url):
    together = threading.Barrier(3, timeout=30)

    def meet(step, n):
        together.wait()
        load(step, n)
        return fail() if n == 2 else n

    with pytest.raises(WorkFailed, match="nightly/b: Boom: on purpose") as caught:
        with nightly() as job:
            job.parallel({name: partial(meet, n=n) for n, name in enumerate("abc", 1)})
    assert [type(error) for error in caught.value.failures.values()] == [Boom]
    assert rows.numbers(target_url) == [1, 3]
    assert statuses(control_url)["nightly/b"] == "failed"

    with nightly() as job:
        assert job.parallel({"a": fail, "b": lambda step: load(step, 2), "c": fail}) == {
            "a": 1,
            "b": 2,
            "c": 3,
        }
    assert rows.numbers(target_url) == [1, 2, 3]


def test_a_step_with_a_source_is_never_skipped(nightly, target_url):
    def inbox(step, keys):
        step.map(load_item, step.items("inbox", keys))

    with pytest.raises(Boom), nightly() as job:
        job.step("group", lambda step: step.step("inbox", inbox, [1, 2]))
        fail()
    with nightly() as job:
        job.step("group", lambda step: step.step("inbox", inbox, [1, 2, 3]))

    assert rows.numbers(target_url) == [1, 2, 3]


def test_map_loads_each_increment_once_and_resumes_from_checkpoints(nightly, target_url):
    def copy(window, broken=None):
        for chunk in window.chunks(range(window.start, window.end), 2):
            rows.put(window, chunk)
            if broken in chunk:
                fail()
        return window.start

    def run(function):
        with nightly() as job:
            return job.map(function, job.offset_windows("ids", start=0, end=job_end, size=4))

    job_end = 12
    with pytest.raises(WorkFailed, match=r"\(4 to 8\): Boom"):
        run(partial(copy, broken=7))
    assert rows.numbers(target_url) == [0, 1, 2, 3, 4, 5, 8, 9, 10, 11]

    job_end = 20
    assert run(copy) == [4, 12, 16]
    assert rows.numbers(target_url) == list(range(20))
    assert len(rows.increment_ids(target_url)) == 5


def test_a_replayed_step_replaces_its_rows_and_the_others_stay(nightly, control_url, target_url):
    def run(add):
        with nightly() as job:
            job.step("first", load, 1 + add)
            job.step("group", lambda step: step.partitions("p", load, [2, 3]) and None)
            job.step("more", lambda step: step.step("last", load, 4 + add))

    run(0)
    [(id,)] = sql(target_url, "SELECT increment_id FROM loaded WHERE n = 4")
    ControlDb().replay("nightly", increment=id)
    run(10)

    assert rows.numbers(target_url) == [1, 2, 3, 14]
    assert sql(target_url, "SELECT increment_id FROM loaded WHERE n = 14") == [(id,)]
    assert unresolved(control_url) == []


@pytest.mark.servers("sqlite", "duckdb")
def test_parallel_writers_to_a_file_take_turns(nightly, target_url):
    def next_number(step, _):
        highest = step.connection.scalar(sa.text("SELECT count(*) FROM loaded"))
        load(step, highest)

    with nightly() as job:
        job.partitions("p", next_number, range(12), workers=12)

    assert rows.numbers(target_url) == list(range(12))


@sqlite_only
def test_workers_bounds_how_many_run_at_once(control_url):
    seats, pair = threading.Semaphore(2), threading.Barrier(2, timeout=30)

    def sit(step, _):
        assert seats.acquire(blocking=False)
        pair.wait()
        seats.release()

    with job_instance("nightly") as job:
        assert len(job.partitions("p", sit, range(8), workers=2)) == 8


@sqlite_only
def test_map_keeps_the_order_of_a_job_that_upserts(control_url):
    def increments_under_way(item):
        return [status for (status,) in sql(control_url, "SELECT status FROM etl_increments")]

    with job_instance("nightly", upserts=True) as job:
        seen = job.map(increments_under_way, job.items("i", range(6)))

    assert [sorted(one) for one in seen] == [["done"] * n + ["running"] for n in range(6)]


@sqlite_only
def test_a_caught_failure_fails_the_job_unless_a_second_try_mends_it(nightly, target_url):
    with pytest.raises(WorkFailed, match="nightly/a"), nightly(params={"day": 0}) as job:
        with pytest.raises(Boom):
            job.step("a", fail)

    with nightly() as job:
        with pytest.raises(Boom):
            job.step("a", fail)
        job.step("a", load, 1)

        with pytest.raises(WorkFailed):
            job.partitions("p", lambda step, n: load(step, n) if n == 2 else fail(), [2, 3])
        assert job.partitions("p", load, [2, 3]) == {2: 2, 3: 3}

        plan = job.items("i", [4, 5])
        with pytest.raises(WorkFailed):
            job.map(fail, plan)
        with next(iter(plan)) as item:
            load_item(item)
        assert job.map(load_item, plan) == [5]

    assert rows.numbers(target_url) == [1, 2, 3, 4, 5]


@sqlite_only
def test_a_step_that_exits_cleanly_is_finished(nightly, control_url, target_url):
    def leave(step):
        load(step, 1)
        sys.exit(0)

    with pytest.raises(Boom), nightly() as job:
        job.parallel({"a": leave})
        fail()
    with pytest.raises(SystemExit), nightly() as job:
        job.parallel({"a": leave})
        job.step("b", leave)
        fail()

    assert rows.numbers(target_url) == [1, 1]
    assert set(statuses(control_url).values()) == {"succeeded"}


@sqlite_only
def test_an_error_that_is_false_is_still_a_failure(control_url):
    class Problems(Exception):
        def __len__(self):
            return 0

    def step(_):
        raise Problems

    with pytest.raises(WorkFailed), job_instance("nightly") as job:
        job.parallel({"a": step})


@sqlite_only
def test_bad_calls_are_refused_before_any_work(nightly, control_url):
    with nightly() as job:
        job.step("a", load, 1)
        job.partitions("p", load, [1])
        job.step("x/y", load, 1)
        for message, call in [
            ("nightly/a comes twice", lambda: job.step("a", fail)),
            ("nightly/a comes twice", lambda: job.parallel({"b": fail, "a": fail})),
            ("nightly/p comes twice", lambda: job.partitions("p", fail, [2])),
            ("nightly/p comes twice", lambda: job.step("p/1", fail)),
            ("nightly/x comes twice", lambda: job.step("x", fail)),
            ("key B comes twice", lambda: job.partitions("q", fail, "ABB")),
            ("key 7 comes twice", lambda: job.partitions("q", fail, [7, "7"])),
            ("identifies nothing", lambda: job.partitions("q", fail, [1, None])),
            ("is a object", lambda: job.partitions("q", fail, [object()])),
            ("Shorten it", lambda: job.partitions("q", fail, ["k" * 600])),
            ("list or other iterable", lambda: job.partitions("q", fail, 4)),
            ("workers must be", lambda: job.partitions("q", fail, [1], workers=0)),
            ("get_executor", lambda: job.partitions("q", fail, [1], executor=4)),
            ("not empty", lambda: job.step(" ", fail)),
            ("without calling it", lambda: job.step("b", None)),
            ("steps by name", lambda: job.parallel([fail])),
            ("use partitions", lambda: job.map(fail, [1, 2])),
        ]:
            with pytest.raises(UsageError, match=message):
                call()
        assert job.partitions("q", load, [2]) == {2: 2}

    steps = {"nightly", "nightly/a", "nightly/p/1", "nightly/x/y", "nightly/q/2"}
    assert statuses(control_url) == dict.fromkeys(steps, "succeeded")


@sqlite_only
def test_a_result_that_is_not_json_fails_the_step_and_loses_nothing(nightly, target_url):
    with pytest.raises(UsageError, match="nightly/a cannot be stored as JSON: it holds a set"):
        with nightly() as job:
            job.step("a", lambda step: {load(step, 1)})
    with nightly() as job:
        assert job.step("a", load, 1) == 1

    assert rows.numbers(target_url) == [1]


@pytest.mark.servers("sqlite", "postgresql")
def test_a_step_cannot_finish_apart_from_its_rows(nightly, target_url):
    with pytest.raises(UsageError, match="while one of its steps"), nightly() as job:
        job.step("a", lambda step: load(job, 1))
    with pytest.raises(UsageError, match="uncommitted work"), nightly() as job:
        load(job, 1)
        job.step("a", load, 2)
    with pytest.raises(UsageError, match="cannot start inside increment"), nightly() as job:
        with next(iter(job.items("i", [1]))) as item:
            job.step("a", lambda step: load_item(item))
    with pytest.raises(WorkFailed, match="cannot start inside"), job_instance("plain") as job:
        job.map(lambda item: current_job().step("a", fail), job.items("i", [1]))

    assert rows.numbers(target_url) == []


@pytest.mark.parametrize("params", [{"day": 1}, None])
def test_a_step_that_an_operator_has_skipped_does_not_run_again(nightly, target_url, params):
    def half(step):
        rows.put(step, [1])
        step.checkpoint(1)
        raise Boom

    with pytest.raises(Boom), nightly(params=params) as job:
        job.step("half", half)
    [failed] = ControlDb().increments("nightly/half")
    ControlDb().skip("nightly/half", increment=failed["id"], reason="The rest is not needed.")
    with nightly(params=params) as job:
        assert job.step("half", half) is None
        job.step("next", rows.put, [2])
    assert rows.numbers(target_url) == [1, 2]
