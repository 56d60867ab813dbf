"""Listeners hear of each start and end, once it is committed."""

import collections
import dataclasses

import pytest

from etlmanage import ControlDb, UsageError, job_instance, subscribe
from tests.support import sql, wait_until
from tests.support.rows import numbers, put
from tests.support.runs import PAUSE, PAUSING_LOAD, endings, paused, runs


@pytest.fixture
def listen():
    ends = []
    yield lambda listener: ends.append(subscribe(listener))
    for unsubscribe in ends:
        unsubscribe()


@pytest.fixture
def heard(listen):
    listen((events := []).append)
    return events


def story(events):
    return [f"{one.job} {one.kind} {one.status}" for one in events]


def load(target, keys, **options):
    with job_instance("load", target=target, **options) as job:
        for item in job.items("keys", keys):
            with item:
                put(item, [6 // item.key])
    return job


def test_a_run_and_its_increments_start_and_end_in_order(target, heard):
    with pytest.raises(ZeroDivisionError):
        load(target, [1, 0], work_item="north")
    run, [done, failed] = (
        heard[0].instance_id,
        [one["id"] for one in ControlDb().increments("load")],
    )
    why = "ZeroDivisionError: integer division or modulo by zero"
    assert [dataclasses.astuple(one)[:-1] for one in heard] == [
        ("run_started", "load", "north", run, None, "running"),
        ("increment_started", "load", "north", run, done, "running"),
        ("increment_ended", "load", "north", run, done, "done"),
        ("increment_started", "load", "north", run, failed, "running"),
        ("increment_ended", "load", "north", run, failed, "failed"),
        ("run_ended", "load", "north", run, None, "failed"),
    ]
    assert [one.message and one.message[:17] for one in heard] == [None] * 4 + [why[:17]] * 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        heard[0].status = "dead"


def test_another_connection_sees_what_an_event_tells(control_url, target, listen):
    seen = []

    def look(event):
        table = "etl_increment" if event.increment_id else "etl_instance"
        id = event.increment_id or event.instance_id
        [(status,)] = sql(control_url, f"SELECT status FROM {table} WHERE id = {id}")
        seen.append((status == event.status, len(numbers(target)) if status == "done" else None))

    listen(look)
    load(target, [1])
    assert seen == [(True, None), (True, None), (True, 1), (True, None)]


def test_an_atomic_job_ends_nothing_before_its_one_commit(target, heard):
    with pytest.raises(KeyError), job_instance("all", target=target, atomic=True):
        load(target, [1])
        assert story(heard)[-1] == "load increment_started running"
        raise KeyError
    assert story(heard)[3:] == [
        "load increment_ended queued",
        "load run_ended rolled_back",
        "all run_ended failed",
    ]


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_whoever_finds_a_run_dead_hears_of_it(target, script, heard):
    paused(script, PAUSING_LOAD, target).kill()
    ControlDb().status()
    ControlDb().skip("load", start=2, end=4, reason="Not needed.")
    assert story(heard) == [
        "load increment_ended failed",
        "load run_ended dead",
        "load increment_ended skipped",
    ]
    assert heard[-1].message == "Not needed."


def test_a_run_without_a_source_is_an_increment_and_its_steps_are_runs(control_url, heard):
    with job_instance("night") as job:
        job.step("postgresql://etl:hunter2@db/shop", lambda step: None)
    step = "night/postgresql://etl:***@db/shop"
    ending = ("increment_started running", "increment_ended done", "run_ended succeeded")
    assert story(heard) == [
        "night run_started running",
        f"{step} run_started running",
        *(f"{name} {what}" for name in (step, "night") for what in ending),
    ]


def test_a_failing_listener_is_logged_and_harms_nobody(target, listen, caplog):
    listen(lambda event: 1 / 0)
    unsubscribe = subscribe((events := []).append)
    load(target, [1])
    unsubscribe()
    unsubscribe()
    load(target, [1, 2])
    assert (numbers(target), len(events)) == ([3, 6], 4)
    assert caplog.text.count("A listener failed") == 8


def test_a_listener_that_would_never_run_is_refused():
    async def listener(event):
        pass

    with pytest.raises(UsageError, match="plain function"):
        subscribe(listener)


@pytest.mark.parametrize("atomic", [False, True])
def test_a_listener_may_run_a_job_which_is_its_own_and_which_it_does_not_hear(
    control_url, target, listen, atomic
):
    audited = []

    def audit(event):
        if event.kind == "run_ended" and len(audited) < 3:
            audited.append(event.job)
            with job_instance("audit", target=target) as job:
                put(job, [0])

    listen(audit)
    load(target, [1], atomic=atomic)
    assert (audited, numbers(target)) == (["load"], [0, 6])
    assert [(one.status, one.parent_id) for one in runs(control_url)] == [("succeeded", None)] * 2


@pytest.mark.servers("postgresql")
def test_a_listeners_failing_job_does_not_roll_back_an_atomic_one(target, listen):
    def audit(event):
        if (event.job, event.kind) == ("load", "increment_started"):
            with job_instance("audit", target=target):
                raise KeyError

    listen(audit)
    load(target, [1], atomic=True)
    assert numbers(target) == [6]


@pytest.mark.servers("sqlite")
def test_a_run_is_tended_while_its_start_is_heard(control_url, listen, monkeypatch):
    monkeypatch.setenv("ETLMANAGE_LEASE", "0.4")

    def slow(event):
        if event.kind == "run_started":
            first = runs(control_url)[0].lease_expires_at
            wait_until(lambda: runs(control_url)[0].lease_expires_at != first)
            raise KeyboardInterrupt

    listen(slow)
    with pytest.raises(KeyboardInterrupt), job_instance("load"):
        pass
    assert endings(control_url) == [("stopped", 130)]


@pytest.mark.servers("sqlite")
def test_a_password_that_only_its_field_names_is_in_no_event(target, script, heard):
    source = f"""
        import collections, sys
        from etlmanage import job_instance
        from tests.support.waiting import pause

        key = collections.namedtuple("Shard", "host password")("a", "hunter2")
        with job_instance("load", target=sys.argv[1], params={{"day": 1}}) as job:
            job.partitions("shards", lambda step, key: step.connection and {PAUSE}, [key])
    """
    paused(script, source, target).kill()
    key = collections.namedtuple("Shard", "host password")("a", "hunter2")
    with job_instance("load", target=target, params={"day": 1}) as job:
        job.partitions("shards", lambda step, key: None, [key])
    assert {one.job for one in heard} == {"load", 'load/shards/["a", "***"]'}


@pytest.mark.servers("sqlite")
def test_a_death_that_the_receipts_correct_is_corrected_once(target, script, heard):
    source = """
        import os, sys
        from etlmanage.system import faults
        from tests.ledger.test_events import load

        faults.hooks.append(lambda point: point == "after target atomic job" and os._exit(9))
        load(sys.argv[1], [1, 2, 3], atomic=True)
    """
    script.run(source, target, check=False)
    job = load(target, [1, 2, 3])
    ends = [one for one in heard if one.kind == "run_ended" and one.instance_id != job.id]
    assert [one.status for one in ends] == ["dead", "succeeded"]
