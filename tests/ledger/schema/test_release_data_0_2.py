"""What 0.2.0 stored opens and goes on, and upgrading stops no job that is right.

Each test has a function that 0.2.0 itself runs, so this module imports only what that release has.
When a test here fails, mend the code or add a migration: users cannot write their data again.
"""

import os
import shutil
from functools import partial

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, LedgerMismatch, ReplayRefused, SourceError, job_instance
from tests.support import ROOT, cli, sql
from tests.support.copies import Copy, copy_and_die_after_the_commit
from tests.support.release_scene import die, run_until_killed

pytest_plugins = ["tests.support.release"]
pytestmark = pytest.mark.empty_control

STOPS = (SourceError, LedgerMismatch)
KEYED = {"keys": {"orders": "id"}}


@pytest.fixture
def in_0_2(second_release, control_url, tmp_path):
    """`in_0_2(function)` has 0.2.0 call `function(copy)`, and returns `copy`.

    `copy(name)` is the `Copy` of that name, in either version.
    """

    def run(function, warehouse=None):
        source = f"""
            from functools import partial
            from {__name__} import Copy, {function.__name__}
            {function.__name__}(partial(Copy, {str(tmp_path)!r}, warehouse={warehouse!r}))
        """
        second_release.run(source)
        return partial(Copy, tmp_path, warehouse=warehouse)

    return run


@pytest.mark.parametrize(
    ("home", "revision"),
    [("release_home", "0001_initial.py"), ("second_release_home", "0002_ordinary_life.py")],
)
def test_a_released_revision_is_byte_for_byte_as_it_was(request, home, revision):
    released = request.getfixturevalue(home) / "etlmanage" / "migrations" / "versions" / revision
    assert (ROOT / "migrations" / "versions" / revision).read_bytes() == released.read_bytes()


# Findings.

KINDS = [
    *("other_database", "source_rewound", "already_loaded", "emptied", "upserted_input"),
    *("late_rows", "target_changed", "volume"),
]
GOING_ON = {"late_rows", "target_changed", "volume"}


def give_cause(job, kind):
    job.create(1, 2, 11, 21).load()
    if kind == "other_database":
        shutil.copy(sa.make_url(job.source).database, f"{job.folder}/{job.name}-other.db")
    if kind == "source_rewound":
        job.change("DELETE FROM orders WHERE n = 21")
    if kind == "emptied":
        sql(job.target, "DELETE FROM orders")
    if kind == "late_rows":
        job.add(3)
    if kind == "target_changed":
        sql(job.target, "DELETE FROM orders WHERE n = 1")


def meet_cause(job, kind):
    """Run what has a finding of that kind. Returns whether it was stopped."""
    options = {
        "other_database": {"plan": {"db": f"sqlite:///{job.folder}/{job.name}-other.db"}},
        "already_loaded": {"as_job": f"{job.name}_renamed"},
        "upserted_input": {"upserts": True},
        "late_rows": {"transient": ["orders"]},
        "volume": {"expect_rows": (5, None)},
    }
    if kind == "target_changed":
        ControlDb().verify(job.name)
    try:
        job.load(**options.get(kind, {}))
        if kind == "upserted_input":
            job.sum()
    except STOPS:
        return True
    return False


def leave_findings(copy):
    for state in ("accepted", "open"):
        for kind in KINDS:
            job = copy(f"{state}_{kind}")
            give_cause(job, kind)
            meet_cause(job, kind)
            assert job.findings() == [kind]
        if state == "accepted":
            ControlDb().accept(all=True, reason="it is right")


def test_an_open_finding_stays_open_and_an_accepted_one_accepted(in_0_2):
    def goes_on(job, kind):
        if kind == "volume":  # each run is judged anew
            job.add(*range(30, 35))
        return not meet_cause(job, kind) and not job.findings()

    copy = in_0_2(leave_findings)
    reported = {(problem.job.split("_")[0], problem.kind) for problem in ControlDb().check()}
    assert {kind for state, kind in reported if state == "open"} == set(KINDS)
    assert {kind for state, kind in reported if state == "accepted"} <= {"failed"}

    assert [kind for kind in KINDS if not goes_on(copy(f"accepted_{kind}"), kind)] == []
    for kind in KINDS:
        job = copy(f"open_{kind}")
        before = job.copied()
        assert meet_cause(job, kind) == (kind not in GOING_ON), kind
        assert (job.findings(), job.copied()) == ([kind], before)
    ControlDb().accept(all=True, reason="it is right")
    assert [kind for kind in KINDS if not goes_on(copy(f"open_{kind}"), kind)] == []
    assert ControlDb().check() == []

    late = copy("accepted_late_rows")
    late.add(4)
    meet_cause(late, "late_rows")
    assert late.findings() == ["late_rows"]


# Counts and takings.


def only_german(window):
    window.write("orders", [row for row in window.read() if row["note"] == "de"])


def leave_counts(copy):
    for name in ("late", "shrunk", "purged"):
        copy(name).create(1, 2, 11, 21).load()
    for name in ("shrunk", "purged"):
        copy(name).change("DELETE FROM orders WHERE n = 1")
        copy(name).load()
    tenant = copy("tenant").create(1, 2, 11, 21)
    tenant.change("UPDATE orders SET note = 'fr' WHERE n = 2")
    tenant.load(only_german)


def replay_is_refused(job, **options):
    """Whether the command refuses to replay the first window, or else the run."""
    result = cli("replay", job.name, "--from", 0, "--to", 10)
    if result.exit_code:
        assert "--allow-shrink" in result.output
        return True
    try:
        job.load(**options)
    except ReplayRefused:
        return True
    return False


def test_the_counts_go_on(in_0_2):
    copy = in_0_2(leave_counts)

    late = copy("late")
    late.add(3, 35)
    late.load()  # nothing says that the old load was a plain copy
    assert (late.copied(), late.findings()) == ([1, 2, 11, 21, 35], ["late_rows"])
    assert not replay_is_refused(late)
    assert (late.copied(), late.findings()) == ([1, 2, 3, 11, 21, 35], [])
    late.add(4, 33)
    late.load()
    assert (late.copied(), late.findings()) == ([1, 2, 3, 4, 11, 21, 33, 35], [])

    shrunk = copy("shrunk")
    shrunk.add(3)  # which makes up the count of the load
    shrunk.load()
    assert shrunk.findings() == ["late_rows"]
    assert replay_is_refused(shrunk)
    assert shrunk.copied() == [1, 2, 11, 21]

    purged = copy("purged")
    assert (purged.load(), purged.findings()) == ([], [])

    tenant, german = copy("tenant"), {"plan": {"where": "note = 'de'"}}
    tenant.add(25)
    assert (tenant.load(**german), tenant.findings()) == ([22], [])
    tenant.change("INSERT INTO orders VALUES (3, 3, 'fr'), (4, 4, 'fr')")
    assert (tenant.load(**german), tenant.findings()) == ([], [])
    tenant.add(5)
    assert (tenant.load(**german), tenant.findings()) == ([], ["late_rows"])
    assert not replay_is_refused(tenant, **german)  # the source has lost no row
    assert (tenant.copied(), tenant.findings()) == ([1, 5, 11, 21, 25], [])


def leave_takings(copy):
    for name in ("stale", "in_doubt", "pruned"):
        job = copy(name).create(1, 2, 3, 11, 12, 21, has_keys=True)
        job.load(**KEYED)
        job.sum()
        job.change("UPDATE orders SET n = 25 WHERE id = 1")
    copy("stale").change("DELETE FROM orders WHERE id = 11")
    copy("stale").load(**KEYED, deletes_missing=True)
    copy("pruned").load(**KEYED)
    run_until_killed(copy("in_doubt").load, copy_and_die_after_the_commit, **KEYED)


def test_consumers_follow_the_rows_that_were_taken_over(in_0_2):
    copy = in_0_2(leave_takings)

    stale = copy("stale")
    assert (stale.total(), stale.sum()) == (50, 2 + 3 + 12 + 21 + 25)
    for job in (stale, copy("in_doubt")):
        job.change("UPDATE orders SET n = 26 WHERE id = 2")
        job.change("DELETE FROM orders WHERE id = 11")
        ControlDb().verify(job.name)
        assert job.load(**KEYED, deletes_missing=True) == [26]
        assert job.copied() == [3, 12, 21, 25, 26]
        assert (job.sum(), job.findings()) == (sum(job.copied()), [])
        job.add(4)
        job.load(**KEYED)
        assert job.findings() == ["late_rows"]

    pruned = copy("pruned")
    sql(pruned.target, "DELETE FROM orders WHERE id = 2")
    with pytest.raises(STOPS):
        pruned.sum()
    assert (pruned.total(), pruned.findings()) == (50, ["target_changed"])


# Requests.


def leave_requests(copy):
    control, first = ControlDb(), {"start": 0, "end": 10}
    for name in ("reset", "verify", "ranged", "replay", "shrink", "retract"):
        job = copy(name).create(1, 2, 11, 12, 21)
        job.load()
        job.sum()
    control.reset("reset")
    control.replay("replay", **first)
    control.replay("shrink", **first, allow_shrink=True)
    control.retract("retract", **first)
    control.verify("verify")
    control.verify("ranged", **first)


def carry_out_a_reset(copy):
    job = copy("reset").create(1, 11, 21)
    job.load()
    ControlDb().reset("reset")
    job.load()


def test_a_source_that_it_has_reset_is_still_retired_after_a_lost_ledger(in_0_2, new_database):
    job = in_0_2(carry_out_a_reset)("reset")
    os.environ["ETLMANAGE_URL"] = url = new_database()
    ControlDb().reconcile("reset", job.target)
    assert (job.load(), job.copied()) == ([], [1, 11, 21])
    assert sql(url, "SELECT count(*), count(was_named) FROM etl_source") == [(2, 1)]
    assert sql(url, "SELECT count(*) FROM etl_sources") == [(1,)]


def test_waiting_requests_are_carried_out(in_0_2):
    copy = in_0_2(leave_requests)
    for name in ("reset", "replay"):
        copy(name).change("UPDATE orders SET n = 3 WHERE id = 2")
    copy("shrink").change("DELETE FROM orders WHERE id = 2")
    outcomes = {
        "reset": ([0, 10, 20], [1, 3, 11, 12, 21]),
        "replay": ([0], [1, 3, 11, 12, 21]),
        "shrink": ([0], [1, 11, 12, 21]),
        "retract": ([], [11, 12, 21]),
    }
    for name, (handed, rows) in outcomes.items():
        job = copy(name)
        assert (job.load(), job.copied(), job.sum()) == (handed, rows, sum(rows)), name
        assert job.load() == []
    assert ControlDb().check() == []

    for name, differences in [("verify", 2), ("ranged", 1)]:
        job = copy(name)
        sql(job.target, "DELETE FROM orders WHERE n IN (1, 11)")
        assert (job.load(), job.findings()) == ([], ["target_changed"] * differences)


def load_with_cleanup(job, then=None):
    """The script writes past the job's transaction, as it would to an API."""

    def clean_up(window):
        sql(job.target, f"DELETE FROM orders WHERE increment_id = {window.id}")

    def send(window):
        for row in window.read():
            sql(job.target, f"INSERT INTO orders VALUES (:id, :n, :note, {window.id})", **row)

    return job.load(then or send, target=None, tables=[], cleanup=clean_up)


def load_with_upserts(job, then=None):
    def upsert(window):
        statement = sa.text(f"REPLACE INTO orders VALUES (:id, :n, :note, {window.id})")
        window.connection.execute(statement, list(window.read()))

    return job.load(then or upsert, tables=[], upserts=True)


def leave_own_replays(copy):
    """Each recount queues two windows, and the run is killed in the first."""
    for name, load, block in [
        ("withdrawn", Copy.load, die),
        ("wanted", Copy.load, die),
        ("committed", Copy.load, copy_and_die_after_the_commit),
        ("cleaned", load_with_cleanup, die),
        ("upserts", load_with_upserts, die),
    ]:
        job = copy(name).create(1, 11, 21, has_keys=name == "upserts")
        load(job)
        job.add(2, 12)
        run_until_killed(load, job, block)


def test_a_replay_that_the_recount_queued_runs_only_if_the_script_wants_it(in_0_2):
    copy = in_0_2(leave_own_replays)

    for job, load in [(copy("withdrawn"), Copy.load), (copy("upserts"), load_with_upserts)]:
        assert load(job) == [], job.name
        assert (job.copied(), job.findings()) == ([1, 11, 21], ["late_rows"] * 2)

    wanted = copy("wanted")
    assert wanted.load(plan={"replay_late": "35d"}) == [0, 10]
    assert (wanted.copied(), wanted.findings()) == ([1, 2, 11, 12, 21], [])

    committed = copy("committed")
    assert committed.load() == []
    assert (committed.copied(), committed.findings()) == ([1, 2, 11, 21], ["late_rows"])

    cleaned = copy("cleaned")  # nothing can undo the cleanup, so that replay has to be finished
    assert cleaned.copied() == [11, 21]
    assert load_with_cleanup(cleaned) == [0]
    assert (cleaned.copied(), cleaned.findings()) == ([1, 2, 11, 21], ["late_rows"])


# Ids that SQLite uses again.

BY_ID = {"plan": {"column": "orders.id"}}
LOADED = list(range(1, 26))
"""From 20 rows on, 0.2.0 knew a row by the columns that vary: here `n`, and not `note`."""


def replace_the_last_row(job):
    job.change("DELETE FROM orders WHERE id = 25")
    job.change("INSERT INTO orders (n) VALUES (99)")


def leave_fingerprints(copy):
    for name in ("same", "updated", "replaced", "stopped", "skipped"):
        copy(name).create(*LOADED).load(**BY_ID)
    copy("updated").change("UPDATE orders SET note = 'shipped'")
    assert copy("updated").load(**BY_ID) == []
    for name in ("stopped", "skipped"):
        replace_the_last_row(copy(name))
        with pytest.raises(SourceError, match="AUTOINCREMENT"):
            copy(name).load(**BY_ID)
    ControlDb().skip("skipped", start=20, end=26, reason="it was only updated")


def test_the_fingerprints_of_ids_go_on(in_0_2):
    copy = in_0_2(leave_fingerprints)
    for name in ("same", "updated", "skipped"):
        job = copy(name)
        job.add(26)
        assert (job.load(**BY_ID), job.copied(), job.findings()) == ([26], [*LOADED, 26], []), name

    replace_the_last_row(copy("replaced"))
    for job in (copy("replaced"), copy("stopped")):
        job.add(26)
        for _ in range(2):
            with pytest.raises(SourceError):
                job.load(**BY_ID)
        assert (job.copied(), job.findings()) == (LOADED, ["source_rewound"]), job.name
        ControlDb().accept(job.name, reason="it was only updated")
        assert (job.load(**BY_ID), job.copied()) == ([26], [*LOADED, 26]), job.name


# Receipts.


def in_chunks(window, fatal=None):
    for chunk in window.chunks(window.read(), size=2):
        window.write("orders", chunk)
        if chunk[0]["n"] == fatal:
            die()


def leave_a_killed_attempt(copy):
    job = copy("killed").create(1, 2, 11, 12, 13, 14, 15, 21)
    run_until_killed(job.load, partial(in_chunks, fatal=13))


def finish_the_killed_attempt(job):
    assert job.copied() == [1, 2, 11, 12]
    assert job.load(in_chunks) == [10, 20]
    assert (job.copied(), ControlDb().check()) == ([1, 2, 11, 12, 13, 14, 15, 21], [])
    job.add(3, 16)
    assert (job.load(in_chunks), job.findings()) == ([], ["late_rows"] * 2)
    ControlDb().replay(job.name, start=0, end=20)
    job.load(in_chunks)
    assert (job.copied(), ControlDb().check()) == ([1, 2, 3, 11, 12, 13, 14, 15, 16, 21], [])


def test_a_killed_attempt_goes_on_from_its_checkpoint(in_0_2, target_url):
    finish_the_killed_attempt(in_0_2(leave_a_killed_attempt, target_url)("killed"))


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize("control", ["kept", "lost"])
def test_delta_receipts_go_on(lake, in_0_2, new_database, control):
    job = in_0_2(leave_a_killed_attempt, lake.url)("killed")
    if control == "lost":
        os.environ["ETLMANAGE_URL"] = new_database()
        ControlDb().reconcile(job.name, job.target)
    finish_the_killed_attempt(job)


def leave_receipts(copy):
    job = copy("orders").create(1, 2, 11, 12, 21, 31, has_keys=True)
    job.load(**KEYED)
    job.sum()
    ControlDb().retract(job.name, start=20, end=30)
    job.change("UPDATE orders SET n = 35 WHERE id = 1")
    job.change("DELETE FROM orders WHERE id = 11")
    job.load(**KEYED, deletes_missing=True)
    job.add(41, 42, 43)
    run_until_killed(job.load, partial(in_chunks, fatal=43), **KEYED)


def test_the_receipts_rebuild_a_lost_control_database(in_0_2, target_url, new_database):
    job = in_0_2(leave_receipts, target_url)("orders")
    assert (job.copied(), job.total()) == ([2, 12, 31, 35, 41, 42], 78)
    os.environ["ETLMANAGE_URL"] = new_database()
    for name in ("orders", "orders_sums"):
        ControlDb().reconcile(name, job.target)

    ControlDb().verify(job.name)
    job.load(in_chunks, **KEYED)
    assert job.copied() == [2, 12, 31, 35, 41, 42, 43]
    assert (job.sum(), ControlDb().check()) == (sum(job.copied()), [])
    job.add(3, 4)
    assert (job.load(**KEYED), job.findings()) == ([], ["late_rows"])


# Freshness.


def load_plan(name, plan):
    with job_instance(name) as job:
        for increment in plan(job):
            with increment:
                pass


def load_days(name, end):
    load_plan(name, lambda job: job.time_windows("days", start="2024-03-01", end=end, size="1d"))


def load_revenue():
    load_plan("revenue", lambda job: job.upstream("orders", wait_for=["rates"]))


def wait_for_rates(copy):
    load_days("orders", "2024-03-04")
    load_days("rates", "2024-03-02")
    load_revenue()


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_a_wait_goes_on_and_only_marks_are_as_of_times_until_the_next_run(in_0_2):
    def facts():
        return [(row["as_of"] and row["as_of"].day, row["waits_for"]) for row in control.status()]

    in_0_2(wait_for_rates)
    control = ControlDb()
    load_days("orders", "2024-03-04")  # migrates
    assert facts() == [(4, None), (2, None), (None, "rates to reach 2024-03-03 00:00 UTC")]
    load_days("rates", "2024-03-03")
    assert facts()[2] == (None, None)
    load_revenue()
    assert facts()[2] == (3, "rates to reach 2024-03-04 00:00 UTC")
