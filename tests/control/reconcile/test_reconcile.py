"""LedgerMismatch and reconcile, after a real loss or restore of either database."""

import os
from contextlib import suppress

import pytest

from etlmanage import (
    AlreadyRunning,
    ControlDb,
    LedgerMismatch,
    NotFound,
    UnfinishedRun,
    UsageError,
    WorkFailed,
    job_instance,
)
from etlmanage.control.reconcile.command import Reconciled
from tests.support import sql
from tests.support.loads import Boom, consume, failing_at, ledger, load_windows, read, statuses
from tests.support.rows import create_table, increment_ids, numbers, put

# DuckDB is slow to open, so only the tests that turn on the kind of target add it.
pytestmark = pytest.mark.servers("sqlite", "postgresql", "mariadb")

INCIDENTS = ["control lost", "control restored", "target restored"]


@pytest.fixture
def lose_control(new_database):
    def lose():
        os.environ["ETLMANAGE_URL"] = new_database()

    return lose


@pytest.fixture
def foresee(target, backups, lose_control):
    """`foresee(incident)` takes any backup now, and returns what makes the incident happen."""

    def prepare(incident):
        if incident == "control lost":
            return lose_control
        return backups.take(target if "target" in incident else os.environ["ETLMANAGE_URL"])

    return prepare


def mend(job, target, run):
    """The run is refused before it writes, and one reconcile is enough."""
    before = numbers(target)
    with pytest.raises(LedgerMismatch, match=f"etlmanage reconcile {job} --target") as caught:
        run()
    assert "s3cr" not in str(caught.value)
    assert numbers(target) == before
    changes = ControlDb().reconcile(job, target)
    after = ledger(job)
    assert ControlDb().reconcile(job, target) == Reconciled()
    assert [row["status"] for row in after] == statuses(job)
    return changes


def load_all_kinds(target, folder, upto, fail=None):
    """Each kind of source loads the numbers below `upto`, into a hundred of its own."""

    def write(increment, base, ns):
        for chunk in increment.chunks(ns, 1):
            if chunk == [fail]:
                raise Boom
            put(increment, [base + chunk[0]])

    for n in range(upto):
        (folder / f"{n}.csv").write_text(str(n))
        if (n,) not in sql(target, "SELECT n FROM inbox"):
            sql(target, "INSERT INTO inbox (n) VALUES (:n)", n=n)
    with job_instance("load", target=target, tables=["loaded"]) as job:
        days = {"start": "2024-01-01", "end": f"2024-01-0{upto + 1}", "size": "1d"}
        plans = [
            (job.offset_windows("ids", start=0, end=upto, size=2), lambda w: range(w.start, w.end)),
            (job.time_windows("days", **days), lambda day: [day.start.day - 1]),
            (job.items("keys", range(upto)), lambda item: [item.key]),
            (
                job.files("files", folder / "*.csv", settle=0),
                lambda file: [int(file.path.read_text())],
            ),
            (
                job.unmarked_rows("inbox", column="inbox.increment_id", size=2),
                lambda rows: sorted(read(rows, "inbox")),
            ),
            (job.upstream("load", source="keys"), lambda taken: [int(taken.upstream.item_key)]),
        ]
        for kind, (plan, rows) in enumerate(plans):
            for increment in plan:
                with suppress(Boom), increment:
                    write(increment, 100 * kind, rows(increment))
        for changes in job.cursor("changes", start=0):
            with changes:
                for n in range(changes.position, upto if fail is None else fail):
                    put(changes, [600 + n])
                    changes.checkpoint(n + 1)


@pytest.mark.parametrize("incident", INCIDENTS)
def test_every_kind_of_source_ends_with_each_row_once(target, tmp_path, foresee, incident):
    create_table(target, "inbox")
    with pytest.raises(WorkFailed):
        load_all_kinds(target, tmp_path, 2, fail=1)
    happen = foresee(incident)
    with pytest.raises(WorkFailed):
        load_all_kinds(target, tmp_path, 5, fail=3)
    happen()
    mend("load", target, lambda: load_all_kinds(target, tmp_path, 6))
    load_all_kinds(target, tmp_path, 6)
    assert numbers(target) == [100 * kind + n for kind in range(7) for n in range(6)]
    assert set(statuses("load")) == {"done"}
    assert increment_ids(target) <= {row["id"] for row in ledger("load")}


@pytest.mark.parametrize("incident", INCIDENTS)
@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb")
def test_replays_retractions_skips_marks_and_backfills_survive(target, foresee, incident):
    def load(end, **options):
        return load_windows(target, end, start=10, **options)

    load(40)
    happen, control = foresee(incident), ControlDb()
    control.replay("load", start=0, end=20)
    control.retract("load", start=20, end=30)
    with pytest.raises(Boom):
        load(50, rows=failing_at(40))
    control.skip("load", start=40, end=50, reason="poison")
    control.set_mark("load", 60)
    load(70)
    happen()
    mend("load", target, lambda: load(80))
    load(80)
    assert numbers(target) == [*range(20), *range(30, 40), *range(60, 80)]
    assert ControlDb().mark("load") == 80
    assert statuses("load").count("skipped") == 3


def test_a_window_that_left_no_receipt_is_loaded_from_its_gap(target, lose_control):
    def load(fail=None):
        with job_instance("load", target=target) as job:
            for window in job.offset_windows("ids", start=0, end=40, size=10):
                with suppress(Boom), window:
                    put(window, failing_at(0, 20)(window.start, window.end) if fail else [])
                    put(window, [] if fail else range(window.start, window.end))

    with pytest.raises(WorkFailed):
        load(fail=True)
    lose_control()
    assert mend("load", target, load) == Reconciled(added=2, reopened=2)
    assert ControlDb().mark("load") == 0
    load()
    assert numbers(target) == list(range(40))


def nightly(target, day, fail=None, params=True):
    def work(holder, ns):
        for [n] in holder.chunks(ns, 1):
            if n == fail:
                raise Boom
            put(holder, [10 * day + n])

    given = {"day": day} if params else None
    with job_instance("nightly", params=given, target=target, tables=["loaded"]) as job:
        job.step("first", work, [0])
        job.step("second", work, [1, 2])
        work(job, [3, 4])


@pytest.mark.parametrize("incident", INCIDENTS)
def test_runs_with_steps_resume_where_the_target_has_them(target, foresee, incident):
    with pytest.raises(Boom):
        nightly(target, 0, fail=2)
    happen = foresee(incident)
    for day, fail in ((1, 1), (2, 4), (0, None)):
        with suppress(Boom):
            nightly(target, day, fail)
    happen()
    mend("nightly", target, lambda: nightly(target, 1))
    unfinished = (0, 1, 2) if "target" in incident else (1, 2)
    for day in (*unfinished, 3):
        nightly(target, day)
    assert numbers(target) == [10 * day + n for day in range(4) for n in range(5)]
    assert len(increment_ids(target)) == 12
    assert ControlDb().check() == []


def test_steps_beside_a_source_are_not_repeated_on_a_guess(target, lose_control):
    def run(fail=False):
        with job_instance("nightly", params={"day": 1}, target=target) as job:
            job.step("first", put, [1])
            for item in job.items("items", [2]):
                with item:
                    put(item, [item.key])
            if fail:
                raise Boom

    with pytest.raises(Boom):
        run(fail=True)
    lose_control()
    mend("nightly", target, run)
    with pytest.raises(UnfinishedRun, match="not whether that run succeeded") as caught:
        run()
    ControlDb().resume(int(str(caught.value).split()[-1].rstrip(".")))
    run()
    assert numbers(target) == [1, 2]


def test_a_refused_run_is_not_taken_for_the_lost_run_whose_id_it_drew(target, lose_control):
    with pytest.raises(Boom):
        nightly(target, 0, fail=1, params=False)
    lose_control()
    mend("nightly", target, lambda: nightly(target, 0, params=False))
    with pytest.raises(UnfinishedRun) as caught:
        nightly(target, 0, params=False)
    ControlDb().resume(int(str(caught.value).split()[1]))
    nightly(target, 0, params=False)
    assert numbers(target) == list(range(5))


@pytest.mark.parametrize("incident", INCIDENTS)
def test_other_jobs_stay_mismatched_and_new_ids_never_collide(target, foresee, incident):
    create_table(target, "core")
    load_windows(target, 10)
    consume(target, "core")
    happen = foresee(incident)
    ControlDb().replay("load", start=0, end=10)
    load_windows(target, 30, rows=lambda start, end: range(start + 100, end + 100))
    consume(target, "core")
    used = increment_ids(target) | increment_ids(target, "core")
    happen()
    mend("load", target, lambda: load_windows(target))
    *_, new = load_windows(target, 40, rows=lambda start, end: range(start + 100, end + 100))
    assert new.id > max(used)
    mend("core", target, lambda: consume(target, "core"))
    consume(target, "core")
    assert numbers(target, "core") == numbers(target) == list(range(100, 140))


def test_a_consumer_elsewhere_follows_a_restored_target(target, new_database, backups):
    def use():
        with job_instance("use", target=mart, tables=["loaded"]) as job:
            for taken in job.upstream("load"):
                with taken:
                    mine = "SELECT n FROM loaded WHERE increment_id = :id"
                    put(taken, [n for (n,) in sql(target, mine, id=taken.key)])

    create_table(mart := new_database())
    load_windows(target, 10)
    restore = backups.take(target)
    load_windows(target, 20)
    use()
    restore()
    assert mend("load", target, lambda: load_windows(target)) == Reconciled(reopened=1)
    load_windows(target, 20, rows=lambda start, end: range(50, 60))
    use()
    assert numbers(mart) == [*range(10), *range(50, 60)]


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb")
def test_a_consumer_never_takes_what_a_restored_target_has_lost(target, backups):
    create_table(target, "core")
    load_windows(target, 10)
    restore = backups.take(target)
    load_windows(target, 20)
    restore()
    mend("load", target, lambda: consume(target, "core", tables=()))
    consume(target, "core", tables=())
    load_windows(target, 20)
    consume(target, "core", tables=())
    assert numbers(target, "core") == list(range(20))


def test_a_waiting_request_survives_a_restored_target(target, backups):
    load_windows(target, 10)
    restore = backups.take(target)
    load_windows(target, 30)
    ControlDb().replay("load", start=10, end=20)
    ControlDb().retract("load", start=20, end=30)
    restore()
    mend("load", target, lambda: load_windows(target))
    load_windows(target)
    assert numbers(target) == list(range(20))


def test_a_second_restore_is_seen_even_if_it_loses_only_a_replay(target, backups, lose_control):
    load_windows(target)
    restore = backups.take(target)
    ControlDb().replay("load", start=0, end=10)
    load_windows(target)
    lose_control()
    ControlDb().reconcile("load", target)
    restore()
    assert mend("load", target, lambda: load_windows(target)) == Reconciled(reopened=1)


def test_a_second_control_database_is_refused_before_it_writes(target, new_database):
    load_windows(target, 10)
    with pytest.raises(LedgerMismatch, match="belongs to another control database"):
        load_windows(target, name="other", url=new_database())
    load_windows(target, 20)
    assert numbers(target) == list(range(20))


def test_ids_that_a_job_without_a_target_drew_meanwhile_are_given_back(target, lose_control):
    def ping(*keys):
        with job_instance("ping") as job:
            for item in job.items("keys", keys):
                with item:
                    pass

    def use():
        with job_instance("use", target=target) as job:
            for taken in job.upstream("ping"):
                with taken:
                    put(taken, [int(taken.upstream.item_key)])

    ping(1, 2)
    use()
    lose_control()
    ping(*range(3, 9))
    assert mend("use", target, use).renumbered == 4  # two ids that it took, and its own two
    use()
    assert numbers(target) == list(range(1, 9))


def test_two_histories_are_never_merged(target, new_database, lose_control):
    def keys(url, *keys):
        with job_instance("keys", target=url) as job:
            for item in job.items("keys", keys):
                with item:
                    pass

    create_table(other := new_database())
    load_windows(target, 20)
    keys(target, "a")
    lose_control()
    load_windows(other, 20, name="stranger")
    with pytest.raises(LedgerMismatch, match="stranger has since drawn that id"):
        ControlDb().reconcile("load", target)
    keys(other, "a")
    with pytest.raises(LedgerMismatch, match="have a under different ids"):
        ControlDb().reconcile("keys", target)
    assert statuses("keys") == ["done"]
    lose_control()
    ControlDb().reconcile("stranger", other)
    with pytest.raises(LedgerMismatch, match="stranger has since drawn that id"):
        ControlDb().reconcile("load", target)


def test_work_items_are_reconciled_each_or_all_at_once(target, lose_control):
    def load(item, end):
        return load_windows(target, end, start=end - 10, work_item=item)

    items = {"de": 10, "DE": 20, ("fr", 1): 30}
    for item, end in items.items():
        load(item, end)
    lose_control()
    assert ControlDb().reconcile("load", target, work_item=("fr", 1)).added == 1
    assert load(("fr", 1), 30) == []
    assert mend("load", target, lambda: load("de", 10)).added == 2
    assert [load(item, end) for item, end in items.items()] == [[], [], []]


def test_reconcile_names_what_is_wrong_with_its_arguments(target, tmp_path):
    nightly(target, 0)
    with pytest.raises(NotFound, match="Did you mean 'nightly'"):
        ControlDb().reconcile("nigthly", target)
    with pytest.raises(UsageError, match="Reconcile nightly, which"):
        ControlDb().reconcile("nightly/first", target)
    with pytest.raises(NotFound, match="does not exist"):
        ControlDb().reconcile("nightly", f"sqlite:///{tmp_path}/typo.db")
    with job_instance("nightly"), pytest.raises(AlreadyRunning):
        ControlDb().reconcile("nightly", target)
