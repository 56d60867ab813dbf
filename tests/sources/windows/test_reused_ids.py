"""SQLite gives the ids of its newest rows out again once those are deleted."""

from contextlib import suppress

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, ReplayRefused, SourceError, job_instance
from tests.support import cli, sql
from tests.support.days import commands
from tests.support.loads import Boom, ledger
from tests.support.rows import numbers, put

pytest_plugins = ["tests.support.release"]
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
        """Returns the commands that the error names, by their last option."""
        with pytest.raises(SourceError, match=r"source_rewound.*AUTOINCREMENT") as error:
            self.load(**options)
        return {
            next(word for word in reversed(words) if word.startswith("--")): words
            for words in commands(error.value)
        }

    def accept(self, **options):
        assert cli(*self.stops(**options)["--reason"]).exit_code == 0

    def reload(self, **options):
        """Stops with the target as it was, and then follows the advice."""
        before = numbers(self.target)
        advised = self.stops(**options)
        assert (self.stops(**options), numbers(self.target)) == (advised, before)
        assert cli(*advised["--allow-shrink"], input="y\n").exit_code == 0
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


def test_the_id_may_be_a_quoted_column_with_capitals(cards):
    sql(cards.db, 'CREATE TABLE card ("Id" INTEGER PRIMARY KEY, n INTEGER)')
    cards.add(10, 20, 30)
    column = sa.Column("Id", sa.Integer, quote=True)
    sa.Table("card", sa.MetaData(), column, sa.Column("n", sa.Integer))

    def load():
        with job_instance("load", target=cards.target, tables=["loaded"]) as job:
            for window in job.offset_windows("card", db=cards.db, column=column, start=0):
                with window:
                    put(window, [row.n for row in window.read()])

    load()
    cards.replace(3, 40, 50)
    with pytest.raises(SourceError, match=r"source_rewound.*AUTOINCREMENT"):
        load()


def test_an_emptied_table_is_loaded_beside_its_old_rows_with_keep_rows(cards):
    cards.create(10)
    cards.load()
    cards.replace(1, 20, 30)
    cli(*cards.stops()["--keep-rows"], input="y\n")
    assert cards.load() == cards.load() == [10, 20, 30]


def test_a_script_that_marks_the_rows_it_has_read_needs_one_accept(cards):
    def mark(window):
        window.source.rollback()
        sql(cards.db, f"UPDATE card SET state = 'sent' WHERE id < {window.end}")

    cards.create(*range(10, 210, 10))
    cards.accept(size=8, only="state = 'new'", after=mark)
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
    assert list(cards.stops(clears=False)) == ["--reason", "--keep-rows"]
    cards.add(50)
    cards.stops(clears=False)
    sql(cards.db, "UPDATE card SET state = 'paid' WHERE id = 3")
    cards.stops(clears=False)
    assert numbers(cards.target) == [10, 20, 30]


def test_one_accept_lets_a_column_change_for_good_and_hides_no_new_row(cards):
    cards.create(10, 20, 30)
    cards.load(size=2)
    sql(cards.db, "UPDATE card SET state = 'paid'")
    cards.accept()
    for n in (40, 50):
        cards.add(n)
        assert cards.load() == list(range(10, n + 1, 10))
        sql(cards.db, "UPDATE card SET state = 'sent'")
    assert (cards.load(), ControlDb().check()) == ([10, 20, 30, 40, 50], [])
    ControlDb().reset("load")  # nothing is known to be lost
    ControlDb().reset("load", cancel=True)
    cards.replace(5, 60)
    assert cards.reload() == [10, 20, 30, 40, 60]


def test_an_accept_does_not_cover_a_row_that_comes_after_the_stop(cards):
    cards.create(10, 20, 30)
    cards.load()
    sql(cards.db, "UPDATE card SET state = 'paid'")
    cards.accept()
    cards.replace(3, 40)
    assert cards.reload() == [10, 20, 40]


def test_an_accept_that_would_leave_no_column_to_compare_covers_one_change(cards):
    cards.create(10, 20, 30)
    cards.load(clears=False)
    for n in (31, 32):
        sql(cards.db, f"UPDATE card SET n = {n}, state = 'paid {n}' WHERE id = 3")
        cards.accept(clears=False)
        assert cards.load(clears=False) == cards.load(clears=False) == [10, 20, 30]
    cards.add(40)
    assert cards.load(clears=False) == [10, 20, 30, 40]


def test_the_stop_outlasts_the_row_that_showed_it(cards):
    cards.create(10, 20, 30)
    cards.load()
    cards.replace(2, 40, 50, 60)
    cards.stops()
    sql(cards.db, "DELETE FROM card WHERE id = 3")
    assert cards.reload() == [10, 40, 60]


def test_a_replay_of_only_the_newest_window_hides_nothing_before_it(cards):
    cards.create(10, 20, 30, 40)
    cards.load(size=3)
    cards.replace(2, 50, 60, 70)
    ControlDb().replay("load", increment=ledger("load")[-1]["id"])
    assert cards.reload(size=3) == [10, 50, 60, 70]


def test_the_last_row_is_known_again_from_the_receipts(cards, new_database, monkeypatch):
    cards.create(10, 20, 30)
    cards.load()
    monkeypatch.setenv("ETLMANAGE_URL", new_database())
    ControlDb().reconcile("load", cards.target)
    cards.replace(3, 40)
    cards.stops()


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
    advised = cards.stops()
    assert numbers(cards.target) == [10, 20, 30]
    cli(*advised["--allow-shrink"], input="y\n")
    assert cards.load() == ([40, 50, 60, 70] if emptied else [10, 60, 70])


@pytest.mark.parametrize("clears", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        "DELETE FROM card WHERE id < 3",
        "ALTER TABLE card ADD note TEXT DEFAULT 'none'",
        "ALTER TABLE card RENAME state TO status",
        "ALTER TABLE card DROP state",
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
    cli(*cards.stops()["--allow-shrink"][:-1], input="y\n")
    with suppress(Exception):
        cards.load(only="n != 40")
    assert cards.reload(only="n != 40") == [10, 20, 50]


@pytest.mark.parametrize("was_accepted", [True, False])
def test_a_replay_that_a_person_asks_for_loads_corrected_rows(cards, was_accepted):
    cards.create(10, 20, 30)
    cards.load()
    sql(cards.db, "UPDATE card SET n = n + 1")
    if was_accepted:
        cards.accept()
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
    sql(control_url, "UPDATE etl_increment SET evidence = NULL")
    cards.add(40, 50)
    assert cards.load() == [10, 20, 30, 40, 50]
    cards.replace(5, 60)
    assert cards.reload() == [10, 20, 30, 40, 60]
    assert ControlDb().check() == []


BY_THE_SECOND_RELEASE = """
    import sys
    import sqlalchemy as sa
    from etlmanage import job_instance
    db, target = sys.argv[1:]
    with job_instance("load", target=target, tables=["loaded"]) as job:
        for window in job.offset_windows("card", db=db, column="card.id", start=0, size=2):
            with window:
                query = sa.select(sa.text("n FROM card")).where(window.where())
                window.write("loaded", [{"n": n} for n in window.source.scalars(query)])
"""


@pytest.mark.empty_control
def test_what_the_second_release_loaded_goes_on_and_is_watched(cards, second_release):
    cards.create(10, 20, 30)
    second_release.run(BY_THE_SECOND_RELEASE, cards.db, cards.target)
    assert (cards.load(), ControlDb().check()) == ([10, 20, 30], [])
    cards.replace(3, 40)
    assert cards.reload() == [10, 20, 40]


@pytest.mark.empty_control
@pytest.mark.parametrize("accepts", [True, False])
def test_ids_that_are_used_again_during_the_upgrade_are_noticed(cards, second_release, accepts):
    cards.create(10, 20, 30, 40, 50)
    second_release.run(BY_THE_SECOND_RELEASE, cards.db, cards.target)
    cards.replace(3, 60, 70, 80)
    cards.stops()
    if accepts:
        cards.accept()
        assert cards.load() == [10, 20, 30, 40, 50]
    else:
        assert cards.reload() == [10, 20, 60, 70, 80]
    assert ControlDb().check() == []


@pytest.mark.empty_control
@pytest.mark.servers("sqlite", "postgresql", "mariadb")
@pytest.mark.parametrize("accepts", [True, False])
def test_a_replay_that_the_second_release_held_back_becomes_the_finding(
    target, second_release, tmp_path, accepts
):
    cards = Cards(f"sqlite:///{tmp_path}/cards.db", target)
    cards.create(10, 20, 30, 40)
    second_release.run(BY_THE_SECOND_RELEASE, cards.db, target)
    cards.replace(3, 50, 60, 70)
    stopped = second_release.run(BY_THE_SECOND_RELEASE, cards.db, target, check=False)
    assert "AUTOINCREMENT" in stopped.stderr
    cards.stops()
    assert [problem.kind for problem in ControlDb().check()] == ["source_rewound"]
    if accepts:
        cards.accept()
        assert cards.load() == [10, 20, 30, 40, 70]
    else:
        assert cards.reload() == [10, 20, 50, 60, 70]
    assert ControlDb().check() == []
