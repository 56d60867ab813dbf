"""`shared_key`: work items that copy their rows into one table, and a row that changes sides."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest

from etlmanage import ControlDb, EtlManageError, UsageError
from tests.support import sql
from tests.support.days import follow, plain, problem, problems
from tests.support.loads import ledger

pytest_plugins = ["tests.support.days"]
on_sqlite = pytest.mark.servers("sqlite")


def run(days, item, name="copy"):
    return days.run(job={"name": name, "work_item": item}, where=f"who = '{item}'")


def stop(days, item="fr"):
    with pytest.raises(UsageError, match=r"Nothing was overwritten \(shared_key\)") as stopped:
        run(days, item)
    return stopped.value


def advice():
    return " ".join(found.move for found in ControlDb().check())


def verify(days, *items):
    for item in items:
        ControlDb().verify("copy", work_item=item)
        run(days, item)
    return problems()


@pytest.fixture
def moved(days):
    """`de` has loaded rows 1 to 4, and `fr` row 5. Then row 1 has changed to `fr`."""
    days.with_keys().add(5, 2, who="fr")
    run(days, "de")
    run(days, "fr")
    days.move(1, 4, who="fr")
    return days


@pytest.fixture
def shared(moved):
    """`fr` has taken row 1, after the sum of `de` was made."""
    assert moved.sum(work_item="de") == 10
    follow(stop(moved), "accept")
    run(moved, "fr")
    return moved


def test_after_one_accept_the_last_load_wins_in_both_directions(moved):
    assert moved.sum(work_item="de") == 10
    assert "would overwrite a row of copy [de] in o" in str(stop(moved))
    stop(moved)
    assert (problems(), moved.rows("who")[0]) == (["shared_key"], "de")
    assert "skip" not in advice()
    follow(problem("shared_key").move, "accept")
    assert "skip" not in advice()
    run(moved, "fr")
    assert (moved.rows(), moved.rows("who")[0]) == ([1, 2, 3, 4, 5], "fr")
    assert (moved.sum(work_item="de"), problems()) == (9, [])
    moved.move(1, 5, who="de")
    moved.move(2, 5, who="it")
    for item in ("de", "it", "fr"):
        run(moved, item)
    assert moved.rows("who") == ["de", "it", "de", "de", "fr"]
    assert (moved.sum(work_item="de"), verify(moved, "de", "fr")) == (8, [])


@on_sqlite
def test_it_ends_when_its_cause_is_gone(moved):
    stop(moved)
    moved.move(1, 1, who="de")
    run(moved, "fr")
    assert problems() == []
    assert sql(os.environ["ETLMANAGE_URL"], "SELECT kind FROM etl_finding") == []


@on_sqlite
def test_a_stop_in_a_worker_is_one_problem_too(moved):
    moved.until = 6

    def load():
        with moved.job(work_item="fr") as job, ThreadPoolExecutor(1) as pool:
            job.map(plain, moved.windows(job, where="who = 'fr'"), executor=pool)

    with pytest.raises(EtlManageError):
        load()
    assert problems() == ["shared_key"]
    follow(problem("shared_key").move, "accept")
    load()
    assert (moved.rows("who")[0], problems()) == ("fr", [])


@on_sqlite
def test_the_accept_covers_no_other_job_and_no_other_table(shared):
    with pytest.raises(UsageError, match=r"would overwrite a row of copy \[fr\]") as refused:
        with shared.job("other") as job:
            job.write("o", [{"id": 1}])
    assert "accept" not in str(refused.value) and "shared_key" not in problems()
    shared.create_copy("p", keyed=True)

    def write(item):
        with shared.job(work_item=item, keys={"o": "id", "p": "id"}) as job:
            job.write("p", [{"id": 1}])

    write("de")
    with pytest.raises(UsageError, match="shared_key"):
        write("fr")


@on_sqlite
def test_the_accept_survives_a_rename(shared):
    ControlDb().rename("job", "copy", "orders")
    ControlDb().rename("work-item", "orders", "fr", "france")
    shared.move(1, 5, who="de")
    run(shared, "de", "orders")
    assert shared.rows("who")[0] == "de"


@on_sqlite
def test_a_retraction_brings_back_the_row_of_the_other_work_item(shared):
    shared.move(1, 1, who="de")
    ControlDb().retract("copy", work_item="fr", start="2024-01-04", end="2024-01-05")
    run(shared, "fr")
    run(shared, "de")
    assert (shared.rows(), shared.rows("who")[0]) == ([1, 2, 3, 4, 5], "de")


@on_sqlite
@pytest.mark.parametrize("order", list(permutations(["de", "fr", "sums"])))
def test_takings_survive_the_loss_of_the_control_database(shared, new_database, order):
    os.environ["ETLMANAGE_URL"] = new_database()
    for name in order * 2:
        job, item = ("sums", None) if name == "sums" else ("copy", name)
        ControlDb().reconcile(job, shared.target, work_item=item)
    assert [row["rows_taken"] or 0 for row in ledger("copy") if row["work_item"] == "de"] == [
        1,
        0,
        0,
    ]
    assert (shared.sum(work_item="de"), verify(shared, "de", "fr")) == (9, [])


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
@pytest.mark.parametrize("restored", ["neither", "control", "target"])
def test_a_reconcile_counts_each_taking_once(moved, backups, restored):
    follow(stop(moved), "accept")
    urls = {"control": os.environ["ETLMANAGE_URL"], "target": moved.target}
    restore = backups.take(urls[restored]) if restored in urls else lambda: None
    run(moved, "fr")
    restore()
    for item in ("de", "fr"):
        ControlDb().reconcile("copy", moved.target, work_item=item)
    run(moved, "fr")
    assert sum(row["rows_taken"] or 0 for row in ledger("copy")) == 1
    assert verify(moved, "de", "fr") == []
