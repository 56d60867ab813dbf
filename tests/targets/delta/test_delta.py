"""What a Delta target does beyond the conformance suite."""

import json
import os
import shutil
import signal
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

import polars as pl
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from etlmanage import (
    ControlDb,
    DatabaseError,
    LedgerMismatch,
    NotFound,
    RowsRefused,
    UsageError,
    job_instance,
)
from etlmanage.system import faults
from etlmanage.targets import open_target
from tests.support.lakes import ON_S3_TOO, SECRET, Lake
from tests.support.manual import readme_script


def load(lake, end=6, *, shift=0, name="load", table="loaded", during=None, **options):
    """Returns the starts of the windows that it loaded."""
    starts = []
    with job_instance(name, target=lake.url, tables=[table], **options) as job:
        for window in job.offset_windows("ids", start=0, end=end, size=2):
            with window:
                starts.append(window.start)
                if during:
                    during(window)
                window.write(table, [{"n": n + shift} for n in range(window.start, window.end)])
    return starts


def stops_and_is_reconciled(lake, end=6):
    before = lake.numbers()
    with pytest.raises(LedgerMismatch, match="restored, emptied or swapped") as stop:
        load(lake, end + 2)
    assert lake.numbers() == before
    assert f"reconcile load --target '{lake.url}'" in str(stop.value) or "s3" in lake.url
    return ControlDb().reconcile("load", lake.url).reopened


# Use.


def test_the_script_of_the_readme_runs_with_another_url(lake, tmp_path, monkeypatch):
    code = readme_script(target=lake.url).replace('keys={"orders": "id"}', 'tables=["orders"]')
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        exec(code, {})
    assert sorted(row["id"] for row in lake.rows("orders")) == [1, 2]
    assert ControlDb().status("load_orders")[0]["job"] == "load_orders"
    assert open_target(lake.url + "/").name == lake.url


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"keys": {"loaded": "n"}}, "Use tables=, not keys="),
        ({"tables": ["a", "b"]}, "covers one table"),
        ({}, "Pass tables="),
        ({"tables": ["../a"]}, "cannot name a table's folder"),
        ({"target": "delta+file://lake"}, "names no folder"),
        ({"target": "delta+s3://"}, "names no folder"),
        ({"target": "delta+ftp://lake"}, "file system or on S3"),
        ({"target": f"delta+s3://key:{SECRET}@bucket/lake"}, "no credentials"),
        ({"target": f"delta+s3://bucket/lake?secret={SECRET}"}, "no credentials"),
    ],
)
def test_what_delta_cannot_do_is_refused_before_the_run(lake, options, said):
    with pytest.raises(UsageError, match=said) as refusal:
        job_instance("load", **{"target": lake.url, **options})
    assert SECRET not in str(refusal.value)


def test_mistakes_about_the_place_are_named(lake):
    with pytest.raises(NotFound, match="does not exist"):
        ControlDb().reconcile("load", lake.url)
    with pytest.raises(UsageError, match="has no connection"):
        load(lake, during=lambda window: window.connection)
    load(lake)
    with pytest.raises(UsageError, match="receipts in the Delta table loaded"):
        load(lake, table="other")
    with pytest.raises(UsageError, match="takes a folder of tables"):
        load(Lake(f"{lake.url}/loaded"), name="inside")
    os.rename(lake.path("loaded"), lake.path("other"))
    assert load(lake, 8, table="other") == [6]
    shutil.rmtree(lake.path("other/_etlmanage/receipts"))
    with pytest.raises(DatabaseError, match="missing or damaged"):
        load(lake, 10, table="other")


def test_a_consumer_follows_replays_and_retractions_in_another_table(lake):
    def consume():
        with job_instance("sums", target=lake.url, tables=["sums"]) as job:
            for taken in job.upstream("load"):
                with taken:
                    rows = lake.rows(where=f"increment_id = {taken.key}")
                    taken.write("sums", [{"n": sum(row["n"] for row in rows)}])
        return lake.numbers("sums")

    load(lake)
    assert consume() == [1, 5, 9]
    version = lake.table().version()
    ControlDb().replay("load", start=0, end=2)
    ControlDb().retract("load", start=2, end=4)
    load(lake, shift=10)
    assert consume() == [9, 21]
    load(lake, 8)
    lake.table().restore(version)
    with pytest.raises(LedgerMismatch, match="upstream increment"):
        consume()


def test_verify_rename_and_reset(lake):
    load(lake)
    lake.table().delete("n = 3")
    ControlDb().verify("load")
    load(lake)
    [found] = ControlDb().findings("load")
    assert "has 1 row in loaded, and left 2" in found["message"]
    ControlDb().rename("job", "load", "new")
    assert load(lake, 8, name="new") == [6]
    target = open_target(lake.url)
    assert (len(target.receipts_of("load")), len(target.receipts_of("new"))) == (0, 4)
    ControlDb().reset("new")
    load(lake, 4, name="new", shift=10)
    assert lake.numbers() == [10, 11, 12, 13]


def test_a_skipped_increment_gets_its_receipt(lake):
    with pytest.raises(ZeroDivisionError):
        load(lake, during=lambda window: 1 / (window.start - 2))
    ControlDb().skip("load", start=2, end=4, reason="bad")
    assert load(lake) == [4]
    outcomes = [one.outcome for one in open_target(lake.url).receipts_of("load")]
    assert outcomes == ["done", "skipped", "done"]


PARTITIONS = """
    import multiprocessing, sys
    from concurrent.futures import ProcessPoolExecutor
    from etlmanage import job_instance

    def part(step, n):
        if n == 2 and sys.argv[3] == "fail":
            step.write("loaded", [{"n": "no number"}, {"n": n}])
        return step.write("loaded", ({"n": 100 * n + i} for i in range(100)))

    def pool(kind):
        if kind == "dask":
            from distributed import Client
            local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
            return Client(n_workers=2, threads_per_worker=1, **local).get_executor()
        return kind != "threads" and ProcessPoolExecutor(2, multiprocessing.get_context(kind))

    if __name__ == "__main__":
        executor = pool(sys.argv[2]) or None
        with job_instance("parts", target=sys.argv[1], tables=["loaded"], params={"a": 1}) as job:
            print(job.partitions("part", part, range(4), executor=executor, workers=2))
"""


@pytest.mark.parametrize(
    "kind", ["threads", "fork", pytest.param("spawn", marks=pytest.mark.exhaustive), "dask"]
)
def test_partitions_share_a_new_table(lake, script, kind):
    if kind == "fork":  # an error comes back whole from the process that stands in for a fork
        failed = script.run(PARTITIONS, lake.url, kind, "fail", check=False)
        assert "loaded cannot take column n" in failed.stderr
    assert "3: 100" in script.run(PARTITIONS, lake.url, kind, "ok").stdout
    assert lake.numbers() == list(range(400))


def test_a_job_runs_in_a_fork_of_a_script_that_has_used_deltalake_itself(lake, script):
    source = """
        import os, sys
        from deltalake import DeltaTable
        from etlmanage import job_instance

        DeltaTable.is_deltatable(".")
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        with job_instance("load", target=sys.argv[1], tables=["loaded"]) as job:
            job.write("loaded", [{"n": 1}])
    """
    script.run(source, lake.url)
    assert lake.numbers() == [1]


def test_a_job_on_another_target_imports_none_of_it(script):
    source = """
        import sys
        from etlmanage import job_instance

        with job_instance("light", url="sqlite:///c.db", target="sqlite:///t.db"):
            print([name for name in sys.modules if "delta" in name.split(".") + [name[:5]]])
    """
    assert script.run(source).stdout == "[]\n"


@pytest.mark.parametrize("lake", ["s3"], indirect=True)
def test_other_threads_go_on_while_s3_is_awaited(lake, script):
    """Each request passes through a thread of the job's process, or it is never answered."""
    source = """
        import os, socket, sys, threading
        from contextlib import suppress
        from etlmanage import job_instance
        from etlmanage.targets.delta.store import Store

        def copy(source, sink):
            with suppress(OSError):
                while data := source.recv(65536):
                    sink.sendall(data)
                sink.shutdown(socket.SHUT_WR)

        def relay():
            while True:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=copy, args=ends, daemon=True).start()

        port = int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])
        listener = socket.create_server(("127.0.0.1", 0))
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{listener.getsockname()[1]}"
        threading.Thread(target=relay, daemon=True).start()
        with job_instance("load", target=sys.argv[1], tables=["loaded"]) as job:
            job.write("loaded", [{"n": 1}])
        store = Store(sys.argv[1].removeprefix("delta+"))
        store.write("notes/a", "text")
        print(store.names("notes"), store.read("notes/a"))
        store.delete("notes/a")
        print(store.names("notes"), store.read("notes/a"))
    """
    assert script.run(source, lake.url).stdout == "['a'] b'text'\n[] None\n"
    assert lake.numbers() == [1]


# Fencing.

FREEZING = """
    import os, signal, sys
    from etlmanage import job_instance
    from etlmanage.system import faults

    def freeze(point):
        if point == sys.argv[2]:
            faults.hooks.clear()
            print("instance", job.id, flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)

    with job_instance("load", target=sys.argv[1], tables=["loaded"]) as job:
        faults.hooks.append(freeze)
        for window in job.offset_windows("ids", start=0, end=2, size=2):
            with window:
                window.write("loaded", [{"n": -1}, {"n": -2}])
"""


@ON_S3_TOO
@pytest.mark.parametrize(
    ("point", "is_replay"),
    [
        ("before target table", False),
        ("before target finish", False),
        ("before target finish", True),
    ],
)
def test_a_frozen_writer_that_wakes_up_commits_nothing(lake, script, point, is_replay):
    """At "before target finish" it has checked its epoch already. It wakes in the new attempt."""
    if is_replay:
        load(lake, 2, shift=10)
        ControlDb().replay("load", all=True)
    frozen = script.spawn(FREEZING, lake.url, point)
    instance = int(frozen.wait_for("instance").split()[1])
    os.waitid(os.P_PID, frozen.pid, os.WSTOPPED)
    ControlDb().stop(instance, force=True)

    def wake(window):
        version = lake.table().version()
        frozen.signal(signal.SIGCONT)
        assert frozen.wait() != 0
        assert "was taken over" in frozen.stderr
        assert lake.table().version() == version

    assert load(lake, 2, during=wake) == [0]
    assert lake.numbers() == [0, 1]


@pytest.mark.parametrize("point", ["before target checkpoint", "after target checkpoint"])
def test_a_commit_that_reports_an_error_is_not_repeated(lake, monkeypatch, point):
    def fail_once(passing):
        if passing == point:
            faults.hooks.clear()
            raise OSError("no answer")

    def run():
        with job_instance("load", target=lake.url, tables=["loaded"]) as job:
            if job.position is None:
                job.write("loaded", [{"n": 1}])
                with suppress(DatabaseError):
                    job.checkpoint("written")

    monkeypatch.setattr(faults, "hooks", [fail_once])
    if point.startswith("before"):
        with pytest.raises(DatabaseError, match="may yet arrive"):
            run()
    run()
    assert lake.numbers() == [1]


# What others do to the table.


def test_no_retention_of_transactions_reaches_a_receipt(lake):
    """Spark keeps a transaction only if it has a `lastUpdated` within the table's retention."""
    load(lake)
    lake.table().create_checkpoint()
    log = Path(lake.path("loaded"), "_delta_log")
    lines = [line for file in log.glob("*.json") for line in file.read_text().splitlines()]
    committed = [action["txn"] for action in map(json.loads, lines) if "txn" in action]
    kept = pl.read_parquet(max(log.glob("*.checkpoint.parquet")))["txn"].drop_nulls().to_list()
    assert len(committed) >= len(kept) == 3
    far_ahead = datetime(2150, 1, 1, tzinfo=timezone.utc).timestamp() * 1000
    assert all(txn["lastUpdated"] > far_ahead for txn in committed + kept)


@ON_S3_TOO
def test_receipts_outlast_upkeep_and_do_not_disturb_readers(lake):
    load(lake)
    before, table = open_target(lake.url).receipts_of("load"), lake.table()
    forget = "interval 0 seconds"
    table.alter.set_table_properties(
        {"delta.logRetentionDuration": forget, "delta.setTransactionRetentionDuration": forget}
    )
    assert table.optimize.compact()["numFilesRemoved"] == 3
    gone = table.vacuum(0, dry_run=False, enforce_retention_duration=False, full=True)
    assert len(gone) == 3
    table.create_checkpoint()
    table.cleanup_metadata()
    assert len(list(lake.table().history())) < 3
    assert open_target(lake.url).receipts_of("load") == before
    ControlDb().replay("load", start=2, end=4)
    assert load(lake, 8, shift=10) == [2, 6]
    assert lake.numbers() == [0, 1, 4, 5, 12, 13, 16, 17]
    if "s3" not in lake.url:
        assert sorted(pl.read_delta(lake.path("loaded"))["n"]) == lake.numbers()


@ON_S3_TOO
@pytest.mark.parametrize("by_time", [False, True])
def test_a_restore_is_noticed_and_reconcile_redoes_what_it_undid(lake, by_time):
    load(lake)
    back = (
        datetime.now(timezone.utc) if by_time and "s3" not in lake.url else lake.table().version()
    )
    ControlDb().replay("load", start=0, end=2)  # which leaves as many rows as there were
    ControlDb().retract("load", start=2, end=4)
    load(lake, 8, shift=10)
    lake.table().restore(back)
    assert stops_and_is_reconciled(lake, 8) == 3
    load(lake, 8, shift=10)
    assert lake.numbers() == [4, 5, 10, 11, 16, 17]


def test_a_restore_sets_a_checkpoint_back(lake):
    def run(fail_at=None):
        with job_instance("load", target=lake.url, tables=["loaded"]) as job:
            for chunk in job.chunks(range(6), 2):
                assert fail_at not in chunk
                job.write("loaded", [{"n": n} for n in chunk])

    with pytest.raises(AssertionError):
        run(fail_at=4)
    lake.table().restore(lake.table().version() - 1)
    assert lake.numbers() == [0, 1]
    run()
    assert lake.numbers() == list(range(6))


def test_a_restore_during_a_run_stops_it(lake):
    with pytest.raises(LedgerMismatch, match="during this run"):
        load(lake, during=lambda window: window.start == 4 and lake.table().restore(1))
    assert stops_and_is_reconciled(lake) == 1
    load(lake)
    assert lake.numbers() == list(range(6))


@pytest.mark.parametrize("has_log", [True, False])
def test_an_overwrite_is_noticed_unless_it_keeps_the_rows(lake, has_log):
    def overwrite(where):
        rows = pa.Table.from_pylist(lake.rows(where=where))
        write_deltalake(table := lake.table(), rows, mode="overwrite")
        if not has_log:
            table.alter.set_table_properties({"delta.logRetentionDuration": "interval 0 seconds"})
            table.create_checkpoint()
            table.cleanup_metadata()

    load(lake, 4)
    overwrite("true")
    assert load(lake) == [4]
    overwrite("n > 2")  # the newest increment is whole
    assert stops_and_is_reconciled(lake) == 2
    ControlDb().skip("load", start=0, end=2, reason="They have expired.")
    assert (load(lake), load(lake)) == ([2], [])
    assert lake.numbers() == [2, 3, 4, 5]
    assert not any(Path(lake.path("loaded/_etlmanage/set_back")).iterdir())


def test_an_emptied_or_dropped_table_stops_the_run_unless_it_is_transient(lake):
    load(lake, name="staging", table="staged", transient=["staged"])
    write_deltalake(
        lake.table("staged"), pa.table({"n": [9], "increment_id": [0]}), mode="overwrite"
    )
    assert load(lake, 8, name="staging", table="staged", transient=["staged"]) == [6]
    load(lake)
    lake.table().delete()
    with pytest.raises(LedgerMismatch, match="was emptied"):
        load(lake, 8)
    shutil.rmtree(lake.path("loaded"))
    assert stops_and_is_reconciled(lake) == 3
    assert load(lake) == [0, 2, 4]


@ON_S3_TOO
def test_a_table_that_was_made_beforehand_is_used_as_it_is(lake):
    columns = [pa.field("N", pa.int32(), False), ("day", pa.date32()), ("increment_id", pa.int64())]
    made = DeltaTable.create(lake.path("loaded"), pa.schema(columns), partition_by=["day"])
    write_deltalake(made, pa.Table.from_pylist([{"N": 99}], pa.schema(columns)), mode="append")
    made.alter.add_constraint({"small": '"N" < 100'})

    def run(*rows):
        with job_instance("load", target=lake.url, tables=["loaded"]) as job:
            for item in job.items("keys", ["a"]):
                with item:
                    item.write("loaded", rows)

    for row, said in [
        ({"n": 1, "other": 2}, "has no column 'other'"),
        ({"n": None}, "cannot be NULL"),
        ({"n": 100}, "refused rows"),
    ]:
        with pytest.raises(RowsRefused, match=said):
            run(row)
    run({"n": 1, "day": "2025-01-01"}, {"n": 2, "day": "2025-01-02"})
    ControlDb().replay("load", all=True)
    run({"n": 3, "day": "2025-01-02"}, {"n": 4, "day": "2025-01-03"})
    now = lake.table()
    assert sorted(row["N"] for row in lake.rows()) == [3, 4, 99]
    assert sorted(str(one["day"]) for one in now.partitions())[:2] == ["2025-01-02", "2025-01-03"]
    assert (now.schema(), now.metadata().configuration) == (
        made.schema(),
        made.metadata().configuration,
    )


def test_a_table_without_the_id_column_is_refused(lake):
    write_deltalake(lake.path("loaded"), pa.table({"n": [1]}))
    with pytest.raises(UsageError, match="needs a column increment_id"):
        load(lake)
    assert lake.numbers() == [1]


# S3.


@pytest.mark.parametrize("lake", ["s3"], indirect=True)
def test_credentials_are_not_stored_and_an_unsafe_setting_is_refused(lake, tmp_path, monkeypatch):
    import fsspec

    load(lake, 2)
    stored = fsspec.filesystem("s3").cat(lake.path(""), recursive=True, on_error="omit")
    assert any("receipts" in name for name in stored)
    here = [one.read_bytes() for one in Path(tmp_path).glob("control.db*")]
    assert not any(SECRET.encode() in one for one in (*stored.values(), *here))
    with pytest.raises(DatabaseError, match="Cannot use the Delta tables in s3://no-such"):
        load(Lake("delta+s3://no-such-bucket/lake"), name="astray")
    monkeypatch.setenv("AWS_S3_ALLOW_UNSAFE_RENAME", "true")
    with pytest.raises(UsageError, match="Unset it"):
        load(lake)


def test_a_job_that_was_renamed_just_before_the_ledger_was_lost_stops(lake, tmp_path):
    load(lake)
    ControlDb().rename_job("load", "sales")
    os.environ["ETLMANAGE_URL"] = f"sqlite:///{tmp_path}/new.db"
    with pytest.raises(LedgerMismatch):
        load(lake, name="sales")
    ControlDb().reconcile("sales", lake.url)
    with pytest.raises(LedgerMismatch, match="etlmanage reconcile load"):
        load(lake, name="sales")
    assert lake.numbers() == list(range(6))


def test_a_long_run_loads_each_row_once_and_still_has_old_log_files_removed(lake):
    expires = {"delta.logRetentionDuration": "interval 0 seconds", "delta.checkpointInterval": "10"}
    columns = pa.schema([("n", pa.int64()), ("increment_id", pa.int64())])
    DeltaTable.create(lake.path("loaded"), columns, configuration=expires)
    with job_instance("load", target=lake.url, tables=["loaded"]) as job:
        for window in job.offset_windows("ids", start=0, end=45, size=1):
            with window:
                window.write("loaded", [{"n": window.start}])
    assert lake.numbers() == list(range(45))
    assert len(list(Path(lake.path("loaded"), "_delta_log").glob("*.json"))) < 25
