"""As-of times. Rules are tested on SQLite, and one scene with each part of the views on all."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timezone

import pytest
from prometheus_client.parser import text_string_to_metric_families

from etlmanage import ControlDb, job_instance
from etlmanage.ledger.schema.tables import source
from tests.support import cli, engine, sql
from tests.support.history import Boom, consume, day, fail, listed, load_days, ok, succeed

on_sqlite = pytest.mark.servers("sqlite")


def as_of(name, work_item=None):
    [status] = ControlDb().status(name, work_item=work_item)
    return status["as_of"]


def start_of(run_id):
    return next(run["started_at"] for run in ControlDb().instances() if run["id"] == run_id)


def load(plan, fail_on=None):
    for increment in plan:
        with increment:
            if fail_on is not None and increment.key == fail_on:
                raise Boom


def run(name, work, **options):
    """Run `work(job)`, and return the run's start."""
    with suppress(Boom), job_instance(name, **options) as job:
        work(job)
    return start_of(job.id)


def load_items(name, keys, fail_on=None, **options):
    return run(name, lambda job: load(job.items("keys", keys), fail_on), **options)


def days(job, name, until):
    return job.time_windows(name, start=day(1), end=day(until), size="1d")


def test_each_kind_of_job_has_its_time_and_hands_it_on(control_url):
    load_days("orders", until=5, fail_on=3)
    loaded = load_items("customers", [1])
    load_items("customers", [1, 2], fail_on=2)
    refreshed = start_of(succeed("refresh"))
    expected = {"orders": day(3), "customers": loaded, "refresh": refreshed, "never": None}
    fail("never")
    for name, time_of_job in list(expected.items()):
        consume(f"{name} 2", name)
        consume(f"{name} 3", f"{name} 2")
        expected.update({f"{name} 2": time_of_job, f"{name} 3": time_of_job})
    assert {row["job"]: row["as_of"] for row in ControlDb().status()} == expected

    load_days("orders", until=5)
    assert (as_of("orders"), as_of("orders 2")) == (day(5), day(3))


@on_sqlite
def test_status_and_prometheus_show_it(control_url):
    load_days("orders", until=3)
    assert "2024-03-03 00:00" in ok("status")
    assert listed("status")[0]["as_of"].startswith("2024-03-03T00:00")
    metrics = text_string_to_metric_families(cli("check", "--format", "prometheus").stdout)
    [gauge] = [metric for metric in metrics if metric.name == "etlmanage_as_of_timestamp_seconds"]
    assert [sample.value for sample in gauge.samples] == [day(3).timestamp()]


def leaves_the_loop(job):
    with next(iter(job.items("keys", [1, 2, 3]))):
        pass


def leaves_the_chunks(job):
    for item in job.items("keys", [1, 2]):
        with item:
            next(iter(item.chunks(range(5), size=1)))


def skips(job):
    for item in job.items("keys", [1, 2]):
        item.skip("bad")


def fails_afterwards(job):
    load(job.items("keys", [1, 2]))
    raise Boom


@on_sqlite
@pytest.mark.parametrize(
    ("work", "moves_on"),
    [
        (lambda job: load(job.items("keys", [1])), True),
        (lambda job: len(job.items("keys", [1])), True),
        (lambda job: bool(job.items("keys", [1])), True),
        (lambda job: job.map(lambda item: None, job.items("keys", [1, 2, 3])), True),
        (skips, True),
        (fails_afterwards, True),
        (lambda job: job.items("keys", [1]), False),
        (lambda job: len(job.items("keys", [1, 2])), False),
        (lambda job: job.items("keys", [1, 2]).pending, False),
        (leaves_the_loop, False),
        (leaves_the_chunks, False),
    ],
)
def test_it_moves_on_only_if_a_run_has_looked_and_left_nothing(control_url, work, moves_on):
    first = load_items("load", [1])
    second = run("load", work)
    assert as_of("load") == (second if moves_on else first)


@on_sqlite
def test_work_that_an_atomic_job_rolls_back_does_not_count(target):
    first = load_items("load", [1], target=target, atomic=True)

    def finds_nothing_new_after_loading(job):
        job.step("step", lambda step: load(step.items("keys", [1])))
        fails_afterwards(job)

    run("load", fails_afterwards, target=target, atomic=True)
    assert as_of("load") == first
    run("other", finds_nothing_new_after_loading, target=target, atomic=True)
    assert as_of("other") is None


@on_sqlite
def test_a_file_that_is_held_back_or_a_missing_folder_holds_the_time(control_url, tmp_path):
    folder = tmp_path / "in"

    def load_files():
        return run("files", lambda job: load(job.files("in", folder / "*.csv", settle="1h")))

    load_files()
    assert as_of("files") is None
    folder.mkdir()
    empty = load_files()
    (folder / "a.csv").write_text("a")
    load_files()
    assert as_of("files") == empty
    os.utime(folder / "a.csv", (0, time.time() - 7200))
    assert load_files() == as_of("files")


@on_sqlite
def test_offsets_that_wait_for_a_lag_are_as_of_the_run_that_saw_them(control_url):
    def load_up_to(end):
        return run("ids", lambda job: load(job.offset_windows("ids", start=0, end=end, lag="1h")))

    first = load_up_to(5)
    load_up_to(6)
    assert as_of("ids") is None
    [(stored,)] = sql(control_url, "SELECT candidate_waits_for FROM etl_source")
    ripe = json.dumps({**json.loads(stored), "ripe_at": day(1).isoformat()})
    sql(control_url, source.update().values(candidate_waits_for=ripe))
    load_up_to(7)
    assert (ControlDb().mark("ids"), as_of("ids")) == (5, first)


@on_sqlite
def test_a_mark_in_the_future_is_no_as_of_time(control_url):
    run("load", lambda job: load(job.time_windows("days", start="2999-01-01", lag="1m")))
    assert as_of("load") <= datetime.now(timezone.utc)


@on_sqlite
def test_sources_at_their_end_or_out_of_use_count_only_if_no_other_does(control_url):
    def both(job):
        load(days(job, "history", 3))
        load(job.items("keys", [1]))

    load_items("load", [1])
    assert run("load", both) == as_of("load")
    consume("consumer", "load")
    consume("of history", "load", source="history")
    assert (as_of("consumer"), as_of("of history")) == (as_of("load"), day(3))

    before = as_of("load")
    run("load", lambda job: (load(job.items("new", [1])), load(job.items("keys", [2]), 2)))
    assert as_of("load") == before  # a failed run drops no source
    assert run("load", lambda job: load(job.items("new", [1]))) == as_of("load")
    run("load", lambda job: None)
    assert as_of("load") == day(3)


@on_sqlite
def test_partitions_count_from_the_start_of_their_job_while_their_key_is_given(control_url):
    def partitioned(keys, fail_on=None):
        def work(job):
            job.partitions("shop", lambda step, key: load(step.items("keys", [key]), fail_on), keys)

        return run("load", work)

    assert partitioned(["a", "b"]) == as_of("load")
    latest = partitioned(["a"])
    consume("consumer", "load/shop")
    assert (as_of("load"), as_of("consumer")) == (latest, latest)


@on_sqlite
def test_a_job_without_sources_is_as_of_the_first_try_at_its_last_success(control_url):
    first_try = start_of(fail("report", params={"day": 1}))
    succeed("report", params={"day": 2})
    assert as_of("report") is None
    succeed("report", params={"day": 1})
    assert as_of("report") == first_try


@on_sqlite
def test_a_consumer_has_the_earliest_of_the_work_items_that_it_takes(control_url):
    load_days("orders", until=3, work_item="de")
    load_days("orders", until=5, work_item="fr")
    consume("all", "orders")
    consume("french", "orders", work_item="fr")
    assert (as_of("all"), as_of("french")) == (day(3), day(5))
    ControlDb().retire("orders", work_item="de")
    consume("all", "orders")
    assert as_of("all") == day(5)


@on_sqlite
def test_a_job_that_consumes_itself_gets_a_time(control_url):
    def work(job):
        job.step("stage", lambda step: load(step.items("keys", [1])))
        job.step("core", lambda step: load(step.upstream("load")))

    assert run("load", work) == as_of("load")


def test_a_consumer_stays_behind_what_it_cannot_take_yet(control_url):
    load_days("orders", until=2)
    consume("core", "orders")
    load_days("orders", until=4)
    ControlDb().replay("orders", start=day(2), end=day(3))
    consume("core", "orders")
    assert (as_of("orders"), as_of("core")) == (day(4), day(2))
    load_days("orders", until=4, fail_on=2)  # cleanup= has taken that day away
    assert as_of("orders") == day(2)
    load_days("orders", until=4)
    load_days("rates", until=3)
    consume("core", "orders")
    consume("revenue", "orders", wait_for="rates")
    assert (as_of("core"), as_of("revenue")) == (day(4), day(3))


@pytest.mark.servers("postgresql")
def test_a_consumer_stays_behind_what_its_snapshot_lacks(target):
    load_days("orders", until=2)
    consume("core", "orders")
    repeatable = engine(target, isolation_level="REPEATABLE READ")
    with job_instance("core", target=repeatable, tables=["loaded"], atomic=True) as job:
        job.connection.exec_driver_sql("SELECT count(*) FROM loaded")
        with ThreadPoolExecutor() as pool:
            pool.submit(load_days, "orders", until=4).result()
        load(job.upstream("orders"))
    [status] = ControlDb().status("core")
    assert (status["waiting_increments"], status["as_of"]) == (2, day(2))


@on_sqlite
def test_a_reset_makes_it_unknown_and_a_rename_keeps_it(control_url):
    load_days("orders", until=4)
    consume("core", "orders")
    ControlDb().rename("job", "orders", "sales")
    assert (as_of("sales"), as_of("core")) == (day(4), day(4))
    ControlDb().reset("sales", allow_shrink=True)
    assert as_of("sales") is None
    load_days("sales", until=4, fail_on=2)
    with suppress(Boom), job_instance("core") as job:
        job.upstream("sales")
        raise Boom
    assert (as_of("sales"), as_of("core")) == (day(2), day(2))


@on_sqlite
@pytest.mark.parametrize(
    ("plan", "after_restore"),
    [
        (lambda job, end: days(job, "days", end), day(2)),
        (lambda job, end: job.items("keys", range(end)), None),
    ],
)
def test_rows_that_the_target_has_lost_set_it_back(target, backups, plan, after_restore):
    def write(end):
        with job_instance("load", target=target, tables=["loaded"]) as job:
            for increment in plan(job, end):
                with increment:
                    increment.write("loaded", [{"n": increment.id}])

    write(2)
    restore = backups.take(target)
    write(4)
    restore()
    ControlDb().reconcile("load", target)
    assert as_of("load") == after_restore
    write(4)
    assert as_of("load") >= day(4)
    sql(target, "DELETE FROM loaded")
    with pytest.raises(Exception, match="empt"):
        write(5)
    assert as_of("load") is None


@on_sqlite
@pytest.mark.parametrize("has_finished_step", [True, False])
def test_a_resumed_run_is_no_later_than_the_steps_that_it_skips(control_url, has_finished_step):
    def attempt(fail_on=None):
        def work(job):
            keys = job.step("list", lambda step: [1, 2]) if has_finished_step else [1, 2]
            job.step("load", lambda step: load(step.items("keys", keys), fail_on))

        return run("load", work, params={"shop": 1})

    first, resumed = attempt(fail_on=2), attempt()
    assert as_of("load") == (first if has_finished_step else resumed)
    assert attempt() == as_of("load")


@on_sqlite
@pytest.mark.parametrize("is_in_step", [True, False])
def test_a_step_without_a_source_is_as_fresh_as_its_job(control_url, is_in_step):
    def work(job):
        if is_in_step:
            job.step("load", lambda step: load(days(step, "days", 3)))
        else:
            load(days(job, "days", 3))
        job.step("sum", lambda step: None)

    run("orders", work)
    consume("report", "orders/sum")
    assert as_of("report") == day(3)
