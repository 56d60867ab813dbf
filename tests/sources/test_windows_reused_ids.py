"""SQLite gives the ids of its newest rows out again once those are deleted."""

import re
import shlex
from contextlib import suppress

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, ReplayRefused, SourceError, job_instance
from tests.support import cli, sql
from tests.support.loads import Boom, ledger
from tests.support.rows import numbers, put

pytestmark = pytest.mark.servers("sqlite")


class Cards:
    """A source `card (id, n, ...)`, and a job that copies each `n`."""

    def __init__(self, db, target):
        self.db, self.target = db, target

    def create(self, *ns, key="INTEGER PRIMARY KEY", more=""):
        sql(self.db, f"CREATE TABLE card (id {key}, n INTEGER, state TEXT DEFAULT 'new' {more})")
        self.add(*ns)

    def add(self, *ns):
        for n in ns:
            sql(self.db, "INSERT INTO card (n) VALUES (:n)", n=n)

    def replace(self, first, *ns):
        sql(self.db, f"DELETE FROM card WHERE rowid >= {first}")
        self.add(*ns)

    def load(self, *, clears=True, size=None, column="card.id", after=None, only="1", **options):
        options |= {"tables": ["loaded"]} if clears else {}
        with job_instance("load", target=self.target, **options) as job:
            for window in job.offset_windows("card", db=self.db, column=column, start=0, size=size):
                with suppress(ReplayRefused), window:
                    query = sa.select(sa.text("n FROM card")).where(window.where(), sa.text(only))
                    put(window, window.source.scalars(query).all())
                    if after:
                        after(window)
        return numbers(self.target)

    def stops(self, **options):
        """Returns the commands that the error names."""
        with pytest.raises(SourceError, match="AUTOINCREMENT") as error:
            self.load(**options)
        found = re.findall(
            r"etlmanage ((\w+) load(?: --increment \d+)+ --[\w-]+)", str(error.value)
        )
        return {name: shlex.split(command) for command, name in found}

    def reload(self, **options):
        """Stops with the target as it was, and then follows the advice."""
        before = numbers(self.target)
        commands = self.stops(**options)
        assert (self.stops(**options), numbers(self.target)) == (commands, before)
        cli(*commands["replay"])
        return self.load(**options)


@pytest.fixture
def cards(new_database, target):
    return Cards(new_database(), target)


def fail(_):
    raise Boom


@pytest.mark.parametrize("size", [None, 1, 2])
@pytest.mark.parametrize(
    ("first", "new"), [(5, [60, 70]), (5, [60]), (2, [60, 70, 80, 90]), (3, [60, 70, 80, 90])]
)
def test_used_ids_stop_the_job_until_a_person_replays_them(cards, size, first, new):
    cards.create(10, 20, 30, 40, 50)
    kept = cards.load(size=size)[: first - 1]
    cards.replace(first, *new)
    assert cards.reload(size=size) == kept + new
    assert cards.load(size=size, after=fail) == kept + new  # and then all is done


def test_a_gap_that_is_filled_in_an_earlier_window_is_loaded(cards):
    cards.create(10, 20, 30, 40)
    sql(cards.db, "DELETE FROM card WHERE id = 3")
    assert cards.load(size=4) == [10, 20, 40]
    cards.replace(4, 50, 60)
    assert cards.reload(size=4) == [10, 20, 50, 60]


def test_the_hidden_rowid_is_watched_too(cards):
    cards.create(10, 20, 30, key="TEXT")
    cards.load(column="card.rowid")
    cards.replace(3, 40, 50)
    assert cards.reload(column="card.rowid") == [10, 20, 40, 50]


@pytest.mark.parametrize("key", ["INTEGER PRIMARY KEY", "INTEGER PRIMARY KEY AUTOINCREMENT"])
def test_a_view_is_looked_through(cards, key):
    cards.create(10, 20, 30, key=key)
    sql(cards.db, "CREATE VIEW seen AS SELECT c.n, c.id AS id FROM card c")
    cards.load(column="seen.id")
    cards.replace(3, 40, 50)
    load = cards.load if "AUTO" in key else cards.reload
    assert load(column="seen.id") == [10, 20, *[30] * ("AUTO" in key), 40, 50]


def test_an_emptied_table_is_loaded_beside_its_old_rows_with_keep_rows(cards):
    cards.create(10)
    cards.load()
    cards.replace(1, 20, 30)
    cli(*cards.stops()["replay"][:-1], "--keep-rows")
    assert cards.load() == cards.load() == [10, 20, 30]


def test_a_script_that_marks_the_rows_it_has_read_is_not_stopped(cards):
    def mark(window):
        window.source.rollback()
        sql(cards.db, f"UPDATE card SET state = 'sent' WHERE id < {window.end}")

    cards.create(*range(10, 210, 10))
    for n in (210, 220):
        cards.add(n)
        assert cards.load(size=8, only="state = 'new'", after=mark) == list(range(10, n + 1, 10))


def test_an_id_that_is_used_again_during_the_run_is_noticed(cards):
    cards.create(10, 20, 30, 40)

    def meanwhile(window):
        if window.start == 0 and not window.is_replay:
            window.source.rollback()
            cards.replace(2, 50, 60, 70)

    cards.stops(size=3, after=meanwhile)
    assert cards.reload(size=3) == [10, 50, 60, 70]


def test_a_failed_window_hides_nothing_behind_it(cards):
    cards.create(10, 20)
    cards.load()
    cards.add(30)
    with pytest.raises(Boom):
        cards.load(after=fail)
    cards.replace(2, 40, 50)
    assert cards.reload() == [10, 40, 50]


def test_a_job_that_cannot_clear_stays_stopped(cards):
    cards.create(10, 20, 30)
    cards.load(clears=False)
    cards.replace(3, 40)
    cards.stops(clears=False)
    cards.add(50)
    cards.stops(clears=False)
    sql(cards.db, "UPDATE card SET state = 'paid' WHERE id = 3")
    cards.stops(clears=False)
    assert numbers(cards.target) == [10, 20, 30]


def test_the_skip_that_the_error_names_accepts_one_change(cards):
    cards.create(10, 20, 30)
    cards.load(clears=False)
    for n in (31, 32):
        sql(cards.db, f"UPDATE card SET n = {n} WHERE id = 3")
        cli(*cards.stops(clears=False)["skip"], "only updated")
        assert cards.load(clears=False) == cards.load(clears=False) == [10, 20, 30]
    cards.add(40)
    assert cards.load(clears=False) == [10, 20, 30, 40]


@pytest.mark.parametrize("emptied", [True, False])
def test_rows_that_only_the_target_still_has_are_not_replayed_away_unasked(cards, emptied):
    cards.create(10, 20, 30)
    cards.load()
    if emptied:
        cards.replace(1, 40, 50, 60, 70)
    else:
        cards.replace(3, 60, 70)
        sql(cards.db, "DELETE FROM card WHERE id = 2")
    cards.stops()
    commands = cards.stops()
    assert numbers(cards.target) == [10, 20, 30]
    cli(*commands["replay"])
    assert cards.load() == ([40, 50, 60, 70] if emptied else [10, 60, 70])


@pytest.mark.parametrize("clears", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        "DELETE FROM card WHERE id < 3",
        "ALTER TABLE card ADD note TEXT DEFAULT 'none'",
        "ALTER TABLE card RENAME state TO status",
    ],
)
def test_a_row_that_is_plainly_the_same_stops_and_replays_nothing(cards, change, clears):
    cards.create(10, 20, 30)
    cards.load(clears=clears)
    sql(cards.db, change)
    cards.add(40)
    assert cards.load(clears=clears) == [10, 20, 30, 40]
    assert [row["generation"] for row in ledger("load")] == [1, 1]


def test_the_ids_of_a_skipped_window_are_watched_too(cards):
    cards.create(10, 20)
    cards.load()
    cards.add(-1)
    cards.load(after=lambda window: window.skip("a bad row"))
    cards.replace(3, 30)
    assert cards.reload() == [10, 20, 30]


def test_a_refused_replay_is_not_forgotten(cards):
    cards.create(10, 20, 30)
    cards.load(only="n != 40")
    cards.replace(3, 40, 50)
    cli(*cards.stops()["replay"][:-1])
    with suppress(Exception):
        cards.load(only="n != 40")
    assert cards.reload(only="n != 40") == [10, 20, 50]


@pytest.mark.parametrize("was_skipped", [True, False])
def test_a_replay_that_a_person_asks_for_loads_corrected_rows(cards, was_skipped):
    cards.create(10, 20, 30)
    cards.load()
    sql(cards.db, "UPDATE card SET n = n + 1")
    if was_skipped:
        cli(*cards.stops()["skip"], "only updated")
    ControlDb().replay("load", increment=ledger("load")[0]["id"])
    assert cards.load() == cards.load() == [11, 21, 31]


@pytest.mark.parametrize("clears", [True, False])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([(10, "paid"), (20, "paid"), (30, "paid")], (30, "new")),
        ([(10, "new"), (10, "paid"), (10, "sent")], (99, "sent")),
        ([(10, "awaiting_payment"), (10, "payment_received")], (99, "payment_received")),
        ([(n, f"2025-01-01 09:{n:02}:00") for n in range(30)], (99, "2025-01-01 09:29:00")),
    ],
)
def test_a_value_that_comes_again_does_not_hide_a_new_row(cards, old, new, clears):
    def add(n, state):
        sql(cards.db, "INSERT INTO card (n, state) VALUES (:n, :state)", n=n, state=state)

    cards.create()
    for row in old:
        add(*row)
    cards.load(clears=clears)
    cards.replace(len(old))
    add(*new)
    cards.stops(clears=clears)


@pytest.mark.parametrize(("rows", "key"), [(3, "hex(randomblob(16))"), (30, "random() % 1e9")])
def test_an_updated_row_is_known_by_the_values_that_no_other_row_has(cards, rows, key):
    cards.create(*[1] * rows, more=f", code DEFAULT ({key}), updated_at DEFAULT ({key})")
    cards.load()
    sql(cards.db, f"UPDATE card SET n = 2, state = 'paid', updated_at = {key}")
    assert cards.load() == [1] * rows
    cards.replace(rows, 1)
    cards.stops()


def test_a_newest_row_that_is_deleted_after_a_newer_came_is_no_error(cards):
    cards.create(10, 20, 30)
    cards.load(clears=False)
    cards.add(40)
    sql(cards.db, "DELETE FROM card WHERE id = 3")
    assert cards.load(clears=False) == [10, 20, 30, 40]


def test_a_table_that_never_reuses_an_id_is_not_watched(cards):
    cards.create(10, 20, 30, key="INTEGER PRIMARY KEY AUTOINCREMENT")
    cards.load(clears=False)
    sql(cards.db, "UPDATE card SET n = n + 1")
    assert cards.load(clears=False) == [10, 20, 30]


def test_a_checkpoint_stands_when_the_newest_row_is_updated(cards):
    def checkpoint_and_fail(window):
        window.checkpoint("half")
        raise Boom

    def resume(window):
        assert window.position == "half"

    cards.create(10, 20, 30, more=", code DEFAULT (hex(randomblob(16)))")
    with pytest.raises(Boom):
        cards.load(clears=False, after=checkpoint_and_fail)
    sql(cards.db, "UPDATE card SET state = 'paid'")
    assert cards.load(clears=False, only="0", after=resume) == [10, 20, 30]


def test_a_ledger_without_digests_goes_on(cards, control_url):
    cards.create(10, 20, 30)
    cards.load()
    sql(control_url, "UPDATE etl_increment SET content_hash = NULL")
    cards.add(40, 50)
    assert cards.load() == [10, 20, 30, 40, 50]
    cards.replace(5, 60)
    assert cards.reload() == [10, 20, 30, 40, 60]
    assert ControlDb().check() == []
