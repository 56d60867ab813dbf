"""Jobs under asyncio, and functions that would return before their work is done."""

import asyncio
import functools

import pytest
from sqlalchemy.ext.asyncio import create_async_engine

from etlmanage import ControlDb, UsageError, WorkFailed, job_instance
from tests.support.loads import ledger, statuses
from tests.support.rows import numbers, put

NOT_DONE = "work has not been done"


async def coroutine(*_):
    pass


def generator(*_):
    yield


async def async_generator(*_):
    yield


class AsyncCallable:
    async def __call__(self, *_):
        pass


LAZY = [coroutine, generator, async_generator, functools.partial(coroutine), AsyncCallable()]
HIDDEN = [lambda *_: coroutine(), lambda *_: generator(), lambda *_: map(print, [1])]


@pytest.mark.parametrize("function", LAZY)
def test_a_function_that_would_only_promise_its_work_is_refused_at_once(function, tmp_path):
    with pytest.raises(UsageError, match=NOT_DONE):
        job_instance("load", cleanup=function)
    with job_instance("load", url=f"sqlite:///{tmp_path}/control.db") as job:
        for call in (
            lambda: job.step("a", function),
            lambda: job.parallel({"a": function}),
            lambda: job.partitions("a", function, [1]),
            lambda: job.map(function, job.items("keys", [1])),
            lambda: job.chunked("a", read=lambda step: [1], write=function),
        ):
            with pytest.raises(UsageError, match=NOT_DONE):
                call()


def test_a_promise_that_a_lambda_hides_is_not_taken_for_the_work(control_url):
    def run(name, function, **options):
        with job_instance(name, **options) as job:
            job.map(function, job.items("keys", [1]))

    for number, hidden in enumerate(HIDDEN):
        name = f"job {number}"
        with pytest.raises(WorkFailed, match=NOT_DONE):
            run(name, hidden)
        run(name, print, cleanup=print)
        ControlDb().replay(name, increment=ledger(name)[0]["id"])
        with pytest.raises(WorkFailed, match=NOT_DONE):
            run(name, print, cleanup=hidden)
        assert statuses(name) == ["failed"]


def test_a_decorator_that_hides_a_coroutine_is_not_recorded_as_a_success(control_url):
    with pytest.raises(UsageError, match=NOT_DONE):
        job_instance("load")(HIDDEN[0])()
    assert ControlDb().status()[0]["status"] == "failed"


def test_a_count_goes_to_the_increment_of_the_task_that_makes_it(control_url):
    async def main():
        both = asyncio.Event()

        async def load(plan):
            with next(plan) as item:
                both.set() if item.key == 2 else await both.wait()
                await asyncio.sleep(0)
                job.count(output=item.key)
                await asyncio.to_thread(job.count, input=item.key)

        async def beside():
            job.count(pages=1)

        with job_instance("load") as job:
            plan = iter(job.items("keys", [1, 2]))
            await asyncio.gather(load(plan), beside(), load(plan))

    asyncio.run(main())
    found = [(one["count_output"], one["count_input"], one["counters"]) for one in ledger("load")]
    assert found == [(1, 1, None), (2, 2, None)]


def test_async_with_and_async_for_work(target):
    async def main():
        async with job_instance("load", target=target) as job:
            async for item in job.items("keys", [1, 2]):
                async with item:
                    await asyncio.sleep(0)
                    put(item, [item.key])

    asyncio.run(main())
    assert (numbers(target), statuses("load")) == ([1, 2], ["done", "done"])


def test_an_async_engine_is_refused_in_words():
    engine = create_async_engine("postgresql+psycopg://etl@127.0.0.1/dwh")
    for given in (engine, engine.sync_engine, "sqlite+aiosqlite:///dwh.db"):
        with pytest.raises(UsageError, match="async"):
            job_instance("load", target=given)


def test_a_task_that_outlives_its_failed_job_does_not_finish_its_increment(target):
    async def load(item, go):
        async with item:
            put(item, [item.key])
            await go.wait()

    async def main():
        go = asyncio.Event()
        with pytest.raises(KeyError), job_instance("load", target=target) as job:
            task = asyncio.create_task(load(next(iter(job.items("keys", [1]))), go))
            await asyncio.sleep(0)
            raise KeyError
        go.set()
        with pytest.raises(WorkFailed, match="rolled back"):
            await task
        with job_instance("load", target=target) as job:
            for item in job.items("keys", [1]):
                await load(item, go)

    asyncio.run(main())
    assert numbers(target) == [1]
