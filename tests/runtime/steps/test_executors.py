"""Steps on threads, process pools and a Dask cluster, with real kills and signals."""

import multiprocessing
import os
import signal
import string
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, UsageError, WorkFailed, job_instance
from tests.support import rows, sql
from tests.support.steps import (
    die_once,
    load,
    load_item,
    outputs,
    running,
    statuses,
    unresolved,
)

sqlite_only = pytest.mark.servers("sqlite")
postgresql_only = pytest.mark.servers("postgresql")

# Each letter loads two numbers in two chunks. From the letter given on, they wait in between.
LETTERS = """
    import multiprocessing, os, string, sys, threading
    from concurrent.futures import ProcessPoolExecutor
    from functools import partial
    from etlmanage import job_instance
    from tests.support import rows, sql, wait_until
    from tests.support.steps import say

    def wait_for_stop(step):
        if threading.current_thread() is threading.main_thread():  # a signal interrupts it
            threading.Event().wait()
        asked = f"SELECT 1 FROM etl_instance WHERE id = {step.id} AND stop_requested_at IS NOT NULL"
        wait_until(lambda: sql(os.environ["ETLMANAGE_URL"], asked), interval=0.2)

    def copy(wait_from, step, letter):
        say("began", letter)
        for chunk in step.chunks([2 * ord(letter), 2 * ord(letter) + 1], 1):
            if chunk[0] % 2 and letter >= wait_from:
                say("waiting", letter)
                wait_for_stop(step)
            rows.put(step, chunk)
        return letter.lower()

    def executor(kind):
        if kind == "dask":
            from distributed import Client, LocalCluster

            cluster = LocalCluster(
                n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
            )
            return Client(cluster).get_executor()
        if kind != "threads":
            return ProcessPoolExecutor(2, multiprocessing.get_context(kind))

    if __name__ == "__main__":
        target, kind, last, wait_from = sys.argv[1:]
        letters = [letter for letter in string.ascii_uppercase if letter <= last]
        pool = executor(kind)
        with job_instance("letters", params={"day": 1}, target=target) as job:
            say("job", job.id)
            workers = 2 if kind in ("threads", "dask") else None
            done = job.partitions(
                "p", partial(copy, wait_from), letters, executor=pool, workers=workers
            )
        say("results", "".join(done.values()))
"""


@pytest.fixture
def nightly(control_url, target_url):
    rows.create_table(target_url)
    return partial(job_instance, "nightly", params={"day": 1}, target=target_url, tables=["loaded"])


@pytest.fixture
def letters(script, control_url, target_url):
    rows.create_table(target_url)
    return partial(script.spawn, script.write(LETTERS), target_url)


def numbers_up_to(letter):
    return list(range(2 * ord("A"), 2 * ord(letter) + 2))


def said(process, word):
    return sorted(line.split()[1] for line in process.lines if line.startswith(word))


def fork_pool(workers=2):
    return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))


def finish_after_kill(letters, kind, control_url, target_url):
    first = letters(kind, "Z", "N")
    first.wait_for("waiting")
    first.kill()

    second = letters(kind, "Z", "never")
    second.wait_for("job")
    assert second.wait() == 0, second
    finished = "SELECT job FROM etl_instances WHERE status = 'succeeded' AND root_id = :id"
    before = {job[-1] for (job,) in sql(control_url, finished, id=int(said(first, "job")[0]))}

    assert 12 <= len(before) <= 13
    assert said(second, "began") == sorted(set(string.ascii_uppercase) - before)
    assert said(second, "results") == [string.ascii_lowercase]
    assert rows.numbers(target_url) == numbers_up_to("Z")
    assert len(rows.increment_ids(target_url)) == 26
    assert sum(outputs(control_url, "letters")) == 52
    assert unresolved(control_url) == []


@sqlite_only
def test_26_partitions_killed_halfway_finish_on_threads(letters, control_url, target_url):
    finish_after_kill(letters, "threads", control_url, target_url)


@pytest.mark.servers("mariadb")
def test_26_partitions_killed_halfway_finish_on_forks(letters, control_url, target_url):
    finish_after_kill(letters, "fork", control_url, target_url)


@postgresql_only
@pytest.mark.parametrize("kind", ["spawn", "dask"])
def test_26_partitions_killed_halfway_finish(letters, kind, control_url, target_url):
    finish_after_kill(letters, kind, control_url, target_url)


@postgresql_only
@pytest.mark.parametrize(
    ("kind", "how"),
    [("threads", "SIGTERM"), ("fork", "stop"), ("fork", "SIGTERM"), ("fork", "Ctrl-C")],
)
def test_a_stop_rolls_back_the_workers_and_starts_no_more(
    letters, kind, how, control_url, target_url
):
    process = letters(kind, "F", "B")
    id = int(process.wait_for("job").split()[1])
    process.wait_for("waiting")
    process.wait_for("waiting")
    if how == "stop":
        ControlDb().stop(id)
    elif how == "Ctrl-C":
        os.killpg(process.pid, signal.SIGINT)
    else:
        process.signal(signal.SIGTERM)

    assert process.wait() == (-signal.SIGINT if how == "Ctrl-C" else 143), process
    assert running(control_url) == []
    found = statuses(control_url)
    assert found.pop("letters/p/A") == "succeeded"
    assert set(found.values()) == {"stopped"}
    assert set(rows.numbers(target_url)) & set(range(133, 200, 2)) == set()
    assert outputs(control_url, "letters") == [len(rows.numbers(target_url))]
    if how != "Ctrl-C":  # which also reaches the workers, and sets them free for a moment
        assert said(process, "began") == ["A", "B", "C"]


@pytest.mark.servers("sqlite", "postgresql")
def test_workers_that_outlive_their_job_give_way_to_its_next_run(letters, control_url, target_url):
    orphans = letters("fork", "F", "B")
    orphans.wait_for("waiting")
    orphans.signal(signal.SIGKILL)

    second = letters("threads", "F", "never")

    assert second.wait() == 0, second
    assert rows.numbers(target_url) == numbers_up_to("F")
    assert unresolved(control_url) == []


def load_in_halves(marker, holder, key=None):
    """Key 1 takes its worker down, once, with one chunk committed and one written."""
    key = holder.key if key is None else key
    for chunk in holder.chunks([10 * key, 10 * key + 1], 1):
        rows.put(holder, chunk)
        if chunk == [11]:
            die_once(marker)
    return key


def halves(keys):
    return [10 * key + half for key in keys for half in (0, 1)]


def test_a_killed_worker_loses_and_repeats_nothing(nightly, control_url, target_url, tmp_path):
    copy = partial(load_in_halves, tmp_path / "died")
    with pytest.raises(WorkFailed, match="BrokenProcessPool"), fork_pool() as pool:
        with nightly() as job:
            try:
                job.partitions("p", copy, range(4), executor=pool)
            finally:
                assert running(control_url) == [("etl_instance", job.id)]
    assert statuses(control_url)["nightly/p/1"] == "dead"

    with nightly() as job, fork_pool() as pool:
        assert job.partitions("p", copy, range(4), executor=pool) == {n: n for n in range(4)}
    assert rows.numbers(target_url) == halves(range(4))
    assert sum(outputs(control_url, "nightly")) == 8


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_a_broken_pool_gives_back_what_map_had_claimed(nightly, control_url, target_url, tmp_path):
    copy = partial(load_in_halves, tmp_path / "died")
    with nightly() as job:
        plan = job.items("i", range(6))
        with fork_pool(1) as pool:
            for _ in range(2):  # it breaks, and is broken
                with pytest.raises(WorkFailed, match="BrokenProcessPool"):
                    job.map(copy, plan, executor=pool)
                assert running(control_url) == [("etl_instance", job.id)]
        with fork_pool() as pool:
            assert job.map(copy, plan, executor=pool) == [1, 2, 3, 4, 5]

    assert rows.numbers(target_url) == halves(range(6))
    assert outputs(control_url, "nightly") == [12]


@pytest.fixture(scope="module")
def dask():
    from distributed import Client, LocalCluster

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, silence_logs=50, **options) as cluster:
        with Client(cluster) as client:
            yield client.get_executor()


@postgresql_only
def test_dask_takes_up_the_work_of_a_killed_worker(
    dask, nightly, control_url, target_url, tmp_path
):
    with nightly() as job:
        copy = partial(load_in_halves, tmp_path / "died")
        assert job.partitions("p", copy, range(3), executor=dask) == {0: 0, 1: 1, 2: 2}
        copy = partial(load_in_halves, tmp_path / "died again")
        assert job.map(copy, job.items("i", [1, 3]), executor=dask) == [1, 3]
        assert job.parallel({"closure": lambda step: load(step, 99)}, executor=dask)

    assert rows.numbers(target_url) == sorted([*halves([0, 1, 2, 1, 3]), 99])
    assert sql(control_url, "SELECT count(*) FROM etl_instances WHERE status = 'dead'") == [(2,)]
    assert outputs(control_url, "nightly") == [11]
    assert unresolved(control_url) == []


class SendsTwice(ProcessPoolExecutor):
    """As a cluster does when it has lost a worker on another host."""

    def __init__(self, url):
        super().__init__(1, multiprocessing.get_context("fork"))
        self.url = url

    def submit(self, *call):
        with fork_pool(1) as lost:
            assert lost.submit(*call).exception()
        sql(self.url, "UPDATE etl_instance SET machine = 'other' WHERE scope_id IS NOT NULL")
        return super().submit(*call)


@postgresql_only
def test_a_task_that_is_sent_again_waits_for_the_lease_of_the_first(
    nightly, control_url, target_url, tmp_path, monkeypatch
):
    copy = partial(load_in_halves, tmp_path / "died")
    with nightly() as job, SendsTwice(control_url) as pool:
        monkeypatch.setenv("ETLMANAGE_LEASE", "1")
        assert job.map(copy, job.items("i", [1]), executor=pool) == [1]

    assert rows.numbers(target_url) == [10, 11]


def load_file(file):
    load(file, int(file.open().read()))


def load_rows(increment):
    source = getattr(increment, "source", None) or increment.connection
    found = sa.select(sa.column("id")).select_from(sa.table("raw")).where(increment.where())
    load(increment, *source.scalars(found))


def load_upstream(increment):
    load(increment, -increment.upstream.count_output)


@postgresql_only
def test_every_kind_of_increment_travels_to_a_process(nightly, target_url, tmp_path):
    sql(target_url, "CREATE TABLE raw (id BIGINT PRIMARY KEY, at TIMESTAMPTZ, mark BIGINT)")
    sql(target_url, "INSERT INTO raw (id, at) VALUES (1, '2024-01-01Z'), (2, '2024-01-02Z')")
    (tmp_path / "a.csv").write_text("7")
    days = {"start": "2024-01-01", "end": "2024-01-03", "size": "1d"}

    with nightly() as job, fork_pool() as pool:
        send = partial(job.map, executor=pool)
        send(load_file, job.files("inbox", tmp_path / "*.csv", settle=0))
        send(load_rows, job.time_windows("days", **days, db=target_url, column="raw.at"))
        send(load_rows, job.offset_windows("ids", start=0, size=2, db=target_url, column="raw.id"))
        send(load_rows, job.unmarked_rows("new", column="raw.mark", size=1))
    with job_instance("next", target=target_url) as job, fork_pool() as pool:
        job.map(load_upstream, job.upstream("nightly", source="inbox"), executor=pool)

    assert rows.numbers(target_url) == [-1, 1, 1, 1, 2, 2, 2, 7]


def raise_in_worker(step, key):
    class Local(Exception):
        pass

    raise KeyError("plain") if key == "plain" else Local("cannot travel")


def return_a_lock(item):
    load_item(item)
    return threading.Lock()


@sqlite_only
def test_errors_come_back_from_a_process_and_leave_the_pool_usable(nightly, target_url):
    with fork_pool() as pool:
        with pytest.raises(WorkFailed) as caught, nightly() as job:
            job.partitions("p", raise_in_worker, ["plain", "odd"], executor=pool)
        plain, odd = (caught.value.failures[f"nightly/p/{key}"] for key in ("plain", "odd"))
        assert type(plain) is KeyError and "raise_in_worker" in plain.__notes__[0]
        assert str(odd) == "Local: cannot travel"

        with pytest.raises(WorkFailed, match="result for increment"), nightly() as job:
            job.map(return_a_lock, job.items("i", [1]), executor=pool)
        with nightly() as job:
            assert job.map(load_item, job.items("i", [1]), executor=pool) == [1]

    assert rows.numbers(target_url) == [1]


@sqlite_only
def test_what_cannot_be_sent_to_a_process_is_refused_before_any_work(nightly, control_url):
    with nightly() as job, fork_pool() as pool:
        for call in [
            partial(job.parallel, {"fine": load, "closure": lambda step: None}),
            partial(job.partitions, "p", partial(load, threading.Lock()), [1]),
            partial(job.map, lambda item: None, job.items("i", [1])),
        ]:
            with pytest.raises(UsageError, match=r"cannot be sent to another process.*top level"):
                call(executor=pool)

    assert statuses(control_url) == {"nightly": "succeeded"}
    assert sql(control_url, "SELECT * FROM etl_increments") == []
