import os
import time
from contextlib import suppress

import pytest

from etlmanage import (
    CannotClear,
    ControlDb,
    LedgerMismatch,
    SourceError,
    UsageError,
    WorkFailed,
    job_instance,
)
from etlmanage.db import close_all
from etlmanage.ledger import entries, moves
from tests.support import history, sql
from tests.support.loads import Boom, consume, failing_at, ledger, load_windows, read, statuses
from tests.support.rows import create_table, increment_ids, numbers, put

# DuckDB is slow to open, so only the tests that turn on the kind of target add it.
pytestmark = pytest.mark.servers("sqlite", "postgresql", "mariadb")


def take(of="load", name="use", **narrowed):
    """The records of the upstream increments that one run is handed."""
    taken = []
    with job_instance(name) as job:
        for increment in job.upstream(of, **narrowed):
            with increment:
                assert increment.key == increment.upstream.id
                taken.append(increment.upstream)
    return taken


def keys(records):
    return [one.item_key for one in records]


def produce(*items, source="keys", **options):
    with job_instance("load", **options) as job:
        for item in job.items(source, items):
            with item:
                pass


def scan_from(control_url):
    return sql(control_url, "SELECT scan_from FROM etl_source WHERE kind = 'upstream'")[0][0]


@pytest.fixture
def chain(target):
    """load -> core -> mart, loaded up to 30. Calling it runs the three."""
    create_table(target, "core")
    create_table(target, "mart")

    def run(**options):
        load_windows(target, **options)
        return consume(target, "core"), consume(target, "mart", "core", "core")

    run()
    return run


def test_work_that_finishes_out_of_order_is_handed_over_once(control_url, script):
    slow = """
        import sys
        from etlmanage import job_instance
        with job_instance("load", params={"as": sys.argv[1]}, concurrent=True) as job:
            if sys.argv[1] == "no source":
                print("began")
                input()
            else:
                for item in job.items("keys", ["slow"]):
                    with item:
                        print("began")
                        input()
    """
    runs = [script.spawn(slow, kind) for kind in ("no source", "item")]
    for run in runs:
        run.wait_for("began")
    produce("quick", concurrent=True)
    assert keys(take()) == ["quick"]
    assert take() == []
    for run, key in zip(runs[::-1], ["slow", None], strict=True):
        run.send()
        assert run.wait() == 0
        assert keys(take()) == [key]
        assert take() == []
    assert scan_from(control_url) > max(row["id"] for row in ledger("load"))


def test_a_consumer_beside_busy_producers_misses_nothing(control_url, script):
    busy = """
        import sys
        from etlmanage import ControlDb, job_instance
        for n in range(12):
            with job_instance("load", work_item=f"{sys.argv[1]}{n % 4}") as job:
                if n % 2:
                    job.step("part", lambda step: None)
            ControlDb().replay("load", increment=job.id, keep_rows=True)
            ControlDb().replay("load", increment=job.id, cancel=True)
    """
    runs = [script.spawn(busy, name) for name in "ab"]
    taken = []
    while any(run.returncode is None for run in runs):
        taken += take()
    assert [run.wait() for run in runs] == [0, 0]
    taken += take()
    assert sorted(one.id for one in taken) == sorted(row["id"] for row in ledger("load"))
    assert len(taken) == 36


def test_unfinished_skipped_and_queued_work_is_offered_only_once_it_is_done(target):
    create_table(target, "core")
    with pytest.raises(Boom):
        load_windows(target, rows=failing_at(20))
    ControlDb().replay("load", start=10, end=20)
    assert [one.upstream.start for one in consume(target, "core")] == [0]
    ControlDb().skip("load", start=20, end=30, reason="later")
    assert consume(target, "core") == []
    ControlDb().replay("load", start=10, end=20, cancel=True)
    assert [one.upstream.start for one in consume(target, "core")] == [10]
    load_windows(target)
    assert consume(target, "core") == []
    ControlDb().replay("load", start=20, end=30)
    load_windows(target)
    consume(target, "core")
    assert numbers(target, "core") == list(range(30))


def test_a_failed_upstream_increment_does_not_hold_the_scan_back(target):
    """It had committed, so the next run finds it finished, under an epoch that is long passed."""
    create_table(target, "core")
    load_windows(target, 10, work_item="a")
    [old] = ledger("load", work_item="a")
    sql(
        os.environ["ETLMANAGE_URL"],
        "UPDATE etl_increment SET status = 'failed', generation = 0, in_doubt = true,"
        " open_since = created_at, receipted_at = NULL",
    )
    with job_instance("load", work_item="b", target=target):
        pass
    assert len(take()) == 1
    assert take() == []
    assert scan_from(os.environ["ETLMANAGE_URL"]) > old["id"]
    load_windows(target, 10, work_item="a")
    assert [one.id for one in take()] == [old["id"]]


def test_a_retraction_behind_a_cancelled_replay_still_reaches_the_consumer(target):
    create_table(target, "core")
    load_windows(target, 20)
    consume(target, "core")
    ControlDb().retract("load", start=0, end=10, reason="wrong")
    load_windows(target, 20)
    ControlDb().replay("load", start=0, end=10)
    consume(target, "core")
    ControlDb().replay("load", start=0, end=10, cancel=True)
    consume(target, "core")
    assert numbers(target, "core") == numbers(target) == list(range(10, 20))


def test_the_arguments_narrow_what_is_offered(control_url, caplog):
    assert take(name="early") == []
    assert "load has never run" in caplog.text
    produce("a", work_item="de")
    produce("b", work_item="fr")
    produce("c", work_item="fr", source="other")
    everything = take(name="early")
    assert keys(everything) == ["a", "b", "c"]
    assert keys(take(name="item", work_item="fr")) == ["b", "c"]
    assert keys(take(name="item", work_item="de")) == ["a"]
    assert keys(take(name="source", source="keys")) == ["a", "b"]
    assert keys(take(name="late", start=everything[1].id)) == ["b", "c"]
    assert take(name="late", start=0) == []  # it matters on the first run only
    assert take(name="typo", source="kyes") == []
    assert "load (kyes) has never run" in caplog.text

    for _ in range(2):
        with pytest.raises(SourceError, match=f"again.*start={everything[1].id + 1} "):
            take(name="source")
    assert keys(take(name="source", start=everything[1].id + 1)) == ["c"]
    with pytest.raises(UsageError, match="its own increments"):
        take(name="load", of="load")


def test_a_job_offers_the_increments_of_its_steps(control_url):
    def load(step):
        for item in step.items("keys", ["a"]):
            with item:
                pass

    with job_instance("load") as job:
        job.step("plain", lambda step: None)
        job.step("keyed", load)
    with job_instance("load2"):
        pass
    assert sorted(one.job for one in take()) == ["load", "load/keyed", "load/plain"]
    assert [one.job for one in take("load/keyed", name="other")] == ["load/keyed"]


def test_a_killed_job_without_a_source_gives_its_consumer_every_row(target, script):
    create_table(target, "core")
    load = script.write("""
        import os, sys
        from etlmanage import job_instance
        from tests.support.rows import put
        with job_instance("load", target=sys.argv[1]) as job:
            for chunk in job.chunks(range(10), 2):
                put(job, chunk)
                if 6 in chunk and job.attempt == 1:
                    os.kill(os.getpid(), 9)
    """)
    assert script.run(load, target, check=False).returncode == -9
    assert numbers(target) == list(range(6))
    assert consume(target, "core") == []
    close_all()  # a DuckDB file has one process at a time
    script.run(load, target)
    consume(target, "core")
    assert len(increment_ids(target)) == 1
    assert numbers(target, "core") == list(range(10))


def test_replay_and_retract_cascade_through_every_consumer(target, chain):
    def everywhere():
        [found] = {tuple(numbers(target, table)) for table in ("loaded", "core", "mart")}
        return list(found)

    ids = increment_ids(target, "mart")
    touched = ControlDb().replay("load", start=10, end=20, dry_run=True)
    assert [one.job for one in touched.consumers] == ["core", "mart"]
    assert chain() == ([], [])

    ControlDb().replay("load", start=10, end=20)
    [core], [mart] = chain(rows=lambda start, end: range(start + 100, end + 100))
    assert core.is_replay and mart.is_replay
    assert everywhere() == [*range(10), *range(20, 30), *range(110, 120)]

    ControlDb().replay("load", start=10, end=20, allow_shrink=True)
    chain(rows=lambda start, end: [start])
    assert everywhere() == [*range(11), *range(20, 30)]

    ControlDb().retract("load", start=0, end=10)
    assert chain() == ([], [])
    assert everywhere() == [10, *range(20, 30)]
    assert statuses("mart") == ["skipped", "done", "done"]
    settled = ledger("mart")
    chain()
    assert ledger("mart") == settled
    ControlDb().replay("core", increment=ledger("core")[0]["id"])  # it has no input any more
    assert chain() == ([], [])
    assert statuses("core") == ["skipped", "done", "done"]

    ControlDb().replay("load", start=0, end=10)
    chain()
    assert everywhere() == [*range(11), *range(20, 30)]
    assert increment_ids(target, "mart") == ids


def test_a_consumer_that_would_shrink_unasked_keeps_its_rows(target, chain):
    ControlDb().replay("load", start=0, end=10)
    load_windows(target)
    sql(target, "DELETE FROM loaded WHERE n < 5")
    with pytest.raises(LedgerMismatch, match="target_changed"):
        consume(target, "core")
    ControlDb().accept("core", reason="retention")
    assert consume(target, "core") == []
    assert consume(target, "mart", "core", "core") == []
    assert numbers(target, "core") == list(range(30))


def test_a_consumer_that_cannot_clear_stops_instead_of_loading_twice(target):
    create_table(target, "core")
    load_windows(target, 10)
    consume(target, "core", tables=())
    ControlDb().replay("load", start=0, end=10)
    load_windows(target, 10)
    with pytest.raises(CannotClear):
        consume(target, "core", tables=())
    consume(target, "core")
    assert numbers(target, "core") == list(range(10))


def test_a_consumer_that_upserts_follows_a_replay_but_retracts_only_the_one(target):
    create_table(target, "core")
    load_windows(target)
    consume(target, "core", upserts=True)
    assert len(ControlDb().replay("load", start=10, end=20).consumers) == 2
    load_windows(target)
    assert [one.upstream.start for one in consume(target, "core", upserts=True)] == [10, 20]
    ControlDb().retract("load", start=0, end=10)
    load_windows(target)
    consume(target, "core", upserts=True)
    assert numbers(target, "core") == list(range(10, 30))


def test_a_consumer_that_read_during_a_replay_takes_the_increment_again(target, new_database):
    mart = new_database()
    create_table(mart)
    load_windows(target, 10)
    with job_instance("use", target=mart, tables=["loaded"]) as job:
        for increment in job.upstream("load"):
            with increment:
                put(increment, numbers(target))
                if increment.attempt == 1:
                    ControlDb().replay("load", start=0, end=10)
                    load_windows(target, 10, rows=lambda start, end: range(50, 60))
    assert numbers(mart) == list(range(50, 60))


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb")
def test_a_half_consumed_increment_follows_what_became_of_its_input(target):
    def use(fail):
        with job_instance("use", target=target, tables=["core"]) as job:
            for increment in job.upstream("load"):
                with suppress(Boom), increment:
                    for chunk in increment.chunks(sorted(read(increment, "loaded")), 5):
                        put(increment, chunk, "core")
                        if fail and chunk[0] % 10:
                            raise Boom

    create_table(target, "core")
    load_windows(target, 20)
    with pytest.raises(WorkFailed):
        use(fail=True)
    assert len(numbers(target, "core")) == 10
    ControlDb().replay("load", start=0, end=10)
    ControlDb().retract("load", start=10, end=20)
    load_windows(target, 20, rows=lambda start, end: range(50, 60))
    use(fail=False)
    assert numbers(target, "core") == list(range(50, 60))


@pytest.mark.servers("postgresql")
def test_a_producer_may_have_more_steps_than_a_statement_has_parameters(control_url):
    history.load_days("load", 3)
    sql(
        control_url,
        "INSERT INTO etl_job (key_hash, name, owner_id, clearing, created_at)"
        " SELECT n, 'load/' || n, 1, 'none', now() FROM generate_series(1, 66000) n",
    )
    history.consume("report", "load")
    assert len(list(ControlDb().increments("report", status="done"))) == 2


def test_len_inside_the_loop_does_not_switch_off_the_check_for_a_restore(target, backups):
    def take(fails=False):
        with job_instance("core", target=target, tables=["core"]) as job:
            plan = job.upstream("load")
            for increment in plan:
                with increment:
                    if fails:
                        raise Boom
                    put(increment, read(increment, "loaded"), "core")
                print(len(plan), "left")

    create_table(target, "core")
    load_windows(target, 10)
    with pytest.raises(Boom):
        take(fails=True)
    restore = backups.take(target)
    load_windows(target, 20)
    close_all()
    restore()
    with pytest.raises(LedgerMismatch):
        take()


CONSUME = """
    import sys
    from tests.support.loads import consume
    print("begins")
    consume(sys.argv[1], "core")
"""
DIE_AFTER_THE_FIRST_COMMIT = """
    import os, sys
    from etlmanage.ledger.runs.run_ledger import RunLedger
    from tests.support.loads import load_windows
    RunLedger.record = lambda *_: os._exit(9)
    load_windows(sys.argv[1], 10)
"""


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "mariadb")
@pytest.mark.parametrize("how", ["recovery", "cancel"])
def test_a_consumer_that_begins_while_an_old_epoch_is_finished_gets_it(
    target, script, monkeypatch, how
):
    def stall(module, name):
        """The consumer's first run falls between that change and its commit."""
        real = getattr(module, name)

        def slowly(*args, **kwargs):
            result = real(*args, **kwargs)
            started.append(script.spawn(CONSUME, target))
            started[0].wait_for("begins")
            time.sleep(1)  # it may wait for the commit
            return result

        monkeypatch.setattr(module, name, slowly)

    started = []
    create_table(target, "core")
    if how == "recovery":
        script.run(DIE_AFTER_THE_FIRST_COMMIT, target, check=False)
        stall(entries, "settle")
    else:
        load_windows(target, 10)
        ControlDb().replay("load", all=True)
        stall(moves, "put_back")
        ControlDb().replay("load", all=True, cancel=True)
    load_windows(target, 20)
    started[0].wait()
    assert started[0].returncode == 0, started[0].output
    consume(target, "core")
    assert numbers(target, "core") == numbers(target) == list(range(20))
