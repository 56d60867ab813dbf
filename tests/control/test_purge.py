"""`etlmanage purge` drops history, and nothing that decides anything."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, job_instance
from etlmanage.control.purge import command as purge_command
from etlmanage.db.types import now
from etlmanage.ledger.schema.tables import finding, talend_instance
from tests.support import sql
from tests.support.history import (
    Boom,
    backdate,
    consume,
    fail,
    listed,
    load_days,
    ok,
    pick,
    refused,
    succeed,
)
from tests.support.runs import everything_stored


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(purge_command, "BATCH", 3)


def ids():
    return sorted(pick(listed("list"), "id"))


def purge_all(url):
    backdate(url, [row["id"] for row in listed("list") if row["ended_at"]], days=40)
    expected = ControlDb().purge("30d", dry_run=True).dropped
    before = len(ids())
    assert ControlDb().purge("30d").dropped == expected == before - len(ids())


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_no_old_closed_run_keeps_the_values_of_a_row(target, control_url, caplog):
    sql(target, "CREATE TABLE people (email VARCHAR(50) UNIQUE, increment_id BIGINT)")
    sql(target, "INSERT INTO people (email) VALUES ('anna@example.com')")

    def refuse(item):
        raise ValueError(f"cannot read {item}")

    def people(step):
        for item in step.items("people", [1]):
            with item:
                logging.warning("Loading anna@example.com")
                item.connection.exec_driver_sql(
                    f"INSERT INTO people VALUES ('anna@example.com', {item.id})"
                )

    def load():
        with job_instance("load", target=target, tables=["people"], params={"n": 1}) as job:
            job.step("people", people)
            job.chunked(
                "rows",
                read=lambda _: ["anna@example.com"],
                process=refuse,
                write=print,
                skip=ValueError,
                skip_limit=1,
            )

    with pytest.raises(sa.exc.IntegrityError):
        load()
    still_open = fail("other", "bob@example.com is bad")
    purge_all(control_url)
    assert "anna@" in ControlDb().check("load")[0].text + str(ControlDb().show(1).instance)

    sql(target, "DELETE FROM people")
    load()
    load()
    assert "anna@" in everything_stored(control_url)
    ControlDb().purge("30d", dry_run=True)
    assert "anna@" in ControlDb().show(1).instance["message"]
    purge_all(control_url)
    assert "anna@" not in everything_stored(control_url)
    failed_attempts = sql(control_url, "SELECT message FROM etl_attempts WHERE message IS NOT NULL")
    assert failed_attempts == [("Its text was purged.",)]
    assert "bob@" in ControlDb().show(still_open).instance["traceback"]


def with_steps(name, *, fails=False, **options):
    ran = []
    with suppress(Boom), job_instance(name, **options) as job:
        job.partitions("part", lambda step, key: ran.append(step.count(output=1)), "AB", workers=1)
        if fails:
            raise Boom
    return job.id, len(ran)


def test_only_what_is_older_goes_and_a_dry_run_changes_nothing(control_url):
    runs = [succeed("a", {"late": 1}) for _ in range(4)]
    backdate(control_url, runs[:2], days=40)
    assert ok("purge", "--older-than", "30d", "--dry-run").startswith("Would drop 2 instances")
    assert ids() == runs
    assert ok("purge", "--older-than", "30d").startswith("Dropped 2 instances")
    assert ids() == runs[2:]
    assert sorted(sql(control_url, "SELECT instance_id FROM etl_counter")) == [
        (runs[2],),
        (runs[3],),
    ]
    assert "write 30d" in refused("purge", "--older-than", "30")


def test_nothing_is_loaded_again_and_every_id_keeps_its_meaning(control_url):
    first = load_days("stage", until=3)
    for until in (4, 5):
        consume("core", "stage")
        load_days("stage", until=until)
    last = consume("core", "stage")
    ledger = listed("increments", "stage") + listed("increments", "core")
    purge_all(control_url)
    assert first not in ids()

    assert load_days("stage", until=5) > ledger[-1]["id"] > last
    consume("core", "stage")
    assert listed("increments", "stage") + listed("increments", "core") == ledger
    assert pick(listed("trace", ledger[4]["id"]), "job") == ["core", "stage"]
    assert pick(listed("trace", first), "increment_id") == pick(ledger[:2], "id")
    assert len(sql(control_url, "SELECT id FROM etl_id WHERE id <= :last", last=last)) == 0


def test_the_trend_and_the_status_survive(control_url):
    for days, seconds in [(50, 2), (50, 8), (50, 3), (45, 1), (45, 7), (45, 4), (41, 5)]:
        before = ids() if seconds != 2 else []
        with_steps("a", fails=seconds in (3, 7), params={"n": seconds}, resume=False)
        new = sorted(set(ids()) - set(before))
        backdate(control_url, new, days=days, seconds=seconds)
        if seconds in (3, 7):
            ok("abandon", new[0])
    trend, status = listed("report", "trend"), listed("status")

    for age in ("48d", "30d", "30d"):
        ControlDb().purge(age)
        assert (listed("report", "trend"), listed("status")) == (trend, status)
    assert pick(trend, "runs", "failures", "count_output") == [(1, 0, 2), (3, 1, 6), (3, 1, 6)]
    assert pick(listed("list", "a"), "status") == ["succeeded", "failed"]
    assert len(ids()) == 6  # each with its steps


def test_previous_still_finds_the_last_run_of_each_status(control_url):
    runs = [run("a") for run in (succeed, fail, succeed, fail, succeed)]
    purge_all(control_url)
    assert ids() == runs[-2:]
    with job_instance("a") as job:
        assert (job.previous().id, job.previous("failed").id) == (runs[-1], runs[-2])


def test_open_work_is_kept_whole_and_resumes(control_url):
    with_steps("a", fails=True, params={"day": 1})
    with_steps("a", fails=True, params={"day": 1})
    open_work = ids()
    for day in (2, 3):
        ok("abandon", with_steps("a", fails=True, params={"day": day})[0])
    purge_all(control_url)
    assert ids()[:-3] == open_work
    assert with_steps("a", params={"day": 1})[1] == 0


def with_keys(keys, *, monthly=False):
    """Which keys ran, each with the id of its run before."""
    ran = {}

    def part(step, key):
        ran[key] = step.previous() and step.previous().id
        step.step("inner", lambda inner: inner.count(output=1))

    with job_instance("a", params={"day": keys[0]}, cleanup=lambda increment: None) as job:
        job.partitions("part", part, keys, workers=1)
        if monthly:
            job.step("monthly", lambda step: None)
    return ran


def test_partitions_whose_key_is_past_go_and_can_still_be_consumed_and_replayed(control_url):
    for day in range(3):
        with_keys([f"{day}/x", f"{day}/y", "always"], monthly=day == 1)
    ledger = listed("increments", "a")
    purge_all(control_url)
    parts = [f"a/part/{key}{inner}" for key in ("2/x", "2/y", "always") for inner in ("", "/inner")]
    assert sorted(pick(listed("list"), "job")) == ["a", "a", "a/monthly", *parts]
    assert listed("increments", "a") == ledger
    consume("core", "a")
    assert len(listed("increments", "core")) == len(ledger)

    [old] = [row["id"] for row in ledger if row["job"] == "a/part/0/y"]
    ok("replay", "a", "--increment", old)
    assert with_keys(["0/x"]) == {"0/y": None}
    assert with_keys(["3/x", "always"])["always"]


def test_a_past_partition_stays_while_a_finding_rests_on_its_success(control_url):
    for day in range(2):
        with_keys([day])
    [run] = listed("list", "a/part/0")
    about = {"job_id": run["job_id"], "family_id": 1, "instance_id": run["parent_id"]}
    texts = dict.fromkeys(("key_hash", "seen", "message", "move"), "x")
    stop = {"kind": "already_loaded", "stops": True, "found_at": now()}
    sql(control_url, sa.insert(finding).values(**about, **texts, **stop))
    purge_all(control_url)
    assert ControlDb().findings() == []


def test_the_parents_of_what_stays_stay(control_url):
    with job_instance("outer") as outer, job_instance("middle") as middle:
        inner = succeed("inner")
    for _ in range(2):
        with job_instance("outer") as last:
            nested = succeed("middle")
    purge_all(control_url)
    assert ids() == [outer.id, middle.id, inner, last.id, nested]


def test_instances_imported_from_talend_stay(control_url):
    imported, _, last = (succeed("a") for _ in range(3))
    sql(control_url, sa.insert(talend_instance).values(instance_id=imported))
    purge_all(control_url)
    assert ids() == [imported, last]


def test_purges_beside_each_other_and_beside_jobs_count_each_run_once(control_url):
    backdate(control_url, [succeed("a", {"output": 1}) for _ in range(20)], days=40)
    with ThreadPoolExecutor(3) as pool:
        purges = [pool.submit(ControlDb().purge, "30d") for _ in range(2)]
        new = pool.submit(lambda: [succeed("a", {"output": 1}) for _ in range(10)]).result()
    dropped = sum(purge.result().dropped for purge in purges)
    assert dropped in (19, 20) and len(ids()) == 30 - dropped
    assert ids()[-10:] == new
    assert sum(pick(listed("report", "trend"), "count_output")) == 30
