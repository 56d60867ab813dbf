"""Rows come, change and go, and only those are written."""

import pytest

from etlmanage import ControlDb, WorkFailed
from etlmanage.mirror import feed, hashes, originals
from etlmanage.servers.snapshots import HashingSnapshot
from tests.mirror.marks import each, on
from tests.support import cli
from tests.support.mirrors import columns, increments, key, problems, series


@pytest.mark.each_server
@each
def test_it_follows_inserts_updates_and_deletions(pair):
    pair.with_orders(5)
    assert pair.moved() == {"orders": (5, 0)}
    assert columns(pair.target, "orders") == ["id", "v", "note", "increment_id", "row_hash"]
    assert key(pair.target, "orders") == ["id"]
    assert pair.total() == 15
    assert pair.moved() == {"orders": (0, 0)}
    assert len(increments()) == 1

    pair.change(
        "UPDATE orders SET v = 20 WHERE id = 2",
        "UPDATE orders SET id = 9 WHERE id = 1",
        "DELETE FROM orders WHERE id = 3",
        "INSERT INTO orders VALUES (6, 6, NULL)",
    )
    assert pair.moved() == {"orders": (3, 3)}
    pair.assert_equal()
    assert pair.total() == 36
    assert pair.moved() == {"orders": (0, 0)}
    assert problems() == []


@pytest.mark.each_server
@each
def test_equal_rows_count_as_often_as_they_occur(pair):
    pair.change("CREATE TABLE t (v INTEGER)", "INSERT INTO t VALUES (1), (1), (2), (NULL), (NULL)")
    pair.mirror()
    for change in ["INSERT INTO t VALUES (1), (NULL)", "DELETE FROM t WHERE v = 1"]:
        pair.change(change)
        pair.mirror()
        pair.assert_equal("t")
    assert pair.total("t") == 2


PAIRS_OF_ROWS = [
    ("'a', NULL", "NULL, 'a'"),
    ("'a,b', 'c'", "'a', 'b,c'"),
    ("'', NULL", "NULL, NULL"),
    ("'a', 'b'", "'A', 'b'"),
    ("'a', 'b'", "'a ', 'b'"),
    ("'1:a,1:b', NULL", "'a', 'b'"),
    ("'a'',''b', NULL", "'a', 'b'"),
]


@pytest.mark.each_server
@each
def test_rows_that_look_alike_are_told_apart(pair):
    pair.change("CREATE TABLE t (id INTEGER, a VARCHAR(20), b VARCHAR(20))")
    for side in (0, 1):
        rows = [f"({id}, {values[side]})" for id, values in enumerate(PAIRS_OF_ROWS)]
        pair.change("DELETE FROM t", f"INSERT INTO t VALUES {', '.join(rows)}")
        assert pair.mirror()["t"].inserted == len(rows)
        pair.assert_equal("t")


@pytest.mark.each_server
@each
def test_a_wide_table_is_hashed_in_every_column(pair):
    names = [f"c{number}" for number in range(130)]
    pair.change(f"CREATE TABLE t ({', '.join(f'{name} INTEGER' for name in names)})")
    pair.change("INSERT INTO t (c0) VALUES (1), (2)")
    pair.mirror()
    pair.change("UPDATE t SET c99 = 1 WHERE c0 = 1", "ALTER TABLE t ADD COLUMN a INTEGER")
    assert pair.moved() == {"t": (1, 1)}
    pair.assert_equal("t")


def test_a_run_that_only_deletes_gives_a_consumer_nothing_new(shop):
    assert shop.total() == 6
    shop.change("DELETE FROM orders WHERE id = 3")
    assert shop.moved() == {"orders": (0, 1)}
    assert shop.total() == 3
    assert len(increments("sum")) == 1


def test_an_empty_table_is_created_and_then_left_alone(pair):
    pair.change("CREATE TABLE t (v INTEGER)")
    assert pair.mirror()["t"].is_new
    assert not pair.mirror()["t"].ddl
    assert len(increments()) == 1


TAMPERINGS = [
    "DELETE FROM orders WHERE id = 2",
    "DELETE FROM orders",
    "DROP TABLE orders",
    "INSERT INTO orders (id, v) VALUES (9, 9)",
    "INSERT INTO orders SELECT 9, 9, note, increment_id, NULL FROM orders WHERE id = 1",
    "INSERT INTO orders SELECT 9, 9, note, increment_id, row_hash FROM orders WHERE id = 1",
    "UPDATE orders SET increment_id = NULL WHERE id = 1",
    "UPDATE orders SET increment_id = (SELECT max(increment_id) FROM orders)",
    "UPDATE orders SET row_hash = 'x' WHERE id = 1",
    "ALTER TABLE orders DROP COLUMN note",
]


@pytest.mark.parametrize("tampering", TAMPERINGS)
def test_what_someone_does_to_the_copy_is_put_right_for_consumers_too(shop, tampering):
    shop.change("INSERT INTO orders VALUES (4, 4, 'new')")
    shop.mirror()
    shop.in_target(tampering)
    if "DROP TABLE" not in tampering:
        shop.total()  # which sums what it finds
    shop.mirror()
    shop.assert_equal()
    assert shop.total() == 10
    assert shop.moved() == {"orders": (0, 0)}
    assert problems() == []


@pytest.mark.each_server
@on("postgresql", "sqlite")
def test_a_query_that_gives_other_rows_each_time_is_reloaded_in_one_read(shop, on):
    dice = "abs(random()) % 1000000" if on == "sqlite" else "(random() * 1e6)::int"
    query = f"SELECT id, v, CASE WHEN id = 1 THEN {dice} ELSE 0 END AS dice FROM orders"
    for _ in range(3):
        shop.mirror({"t": query})
        assert shop.in_target("SELECT id FROM t ORDER BY id") == [(1,), (2,), (3,)]
        assert shop.total("t") == 6


@pytest.mark.each_server
@on("postgresql", "postgresql>sqlite", "mariadb", "duckdb")
@pytest.mark.parametrize("changed", [25, 95], ids=["in three lists", "chosen afterwards"])
def test_more_changes_than_one_list_holds(pair, monkeypatch, changed):
    monkeypatch.setattr(HashingSnapshot, "most_listed", lambda _: 10)
    assert 25 <= 10 * originals._MOST_SCANS < 95
    pair.with_orders(100).mirror()
    pair.change(f"UPDATE orders SET v = 0 WHERE id <= {changed}")
    assert pair.moved() == {"orders": (changed, changed)}
    pair.assert_equal()


def test_hashes_that_fill_many_blocks_and_files(pair, monkeypatch):
    for name, value in {"_BLOCK": 7, "_RUN": 100, "_SPOOL_MEMORY": 64}.items():
        monkeypatch.setattr(hashes, name, value)
    pair.with_orders(12_000).mirror()
    pair.change("UPDATE orders SET v = 0 WHERE id % 100 = 0")
    assert pair.moved() == {"orders": (120, 120)}
    pair.assert_equal()


@on("sqlite", "postgresql", "mariadb>duckdb")
def test_a_first_load_that_fails_goes_on_where_it_was(pair, monkeypatch):
    monkeypatch.setattr(feed, "PART_BYTES", 1)
    pair.with_orders(12_000)

    class StopAfterOnePart:
        begins = is_done_with = lambda *_: None
        parts = 0

        def works_on(self, name, rows=0):
            self.parts += bool(rows)
            if self.parts == 2:
                raise OSError("the disk is gone")

    with pytest.raises(WorkFailed, match="the disk is gone"):
        ControlDb().mirror("shop", pair.source, pair.target, watcher=StopAfterOnePart())
    [(committed, first_id)] = pair.in_target("SELECT count(*), min(id) FROM orders")
    assert 0 < committed < 12_000
    assert pair.total() == 0

    pair.change(f"UPDATE orders SET v = v + 1 WHERE id = {first_id}")
    assert pair.moved() == {"orders": (12_000 - committed + 1, 1)}
    pair.assert_equal()
    assert key(pair.target, "orders") == ["id"]
    assert len(increments()) == 1
    assert pair.total() == sum(range(12_001)) + 1


def test_only_a_first_load_commits_in_parts(shop, monkeypatch):
    monkeypatch.setattr(feed, "PART_BYTES", 1)
    shop.change(
        f"INSERT INTO orders SELECT i, i, 'new' FROM {series(12_000, start=4)}",
        "UPDATE orders SET v = 0 WHERE id = 1",
    )
    shop.in_target(
        "CREATE TRIGGER stop BEFORE INSERT ON orders WHEN new.id = 12000 "
        "BEGIN SELECT raise(ABORT, 'no'); END"
    )
    with pytest.raises(WorkFailed):
        shop.mirror()
    assert shop.in_target("SELECT count(*), sum(v) FROM orders") == [(3, 6)]


class TestShrinking:
    @pytest.fixture
    def shop(self, pair):
        pair.with_orders(300).mirror()
        return pair

    @pytest.mark.parametrize(("left", "options"), [(150, {}), (199, {}), (0, {"max_share": 1})])
    def test_up_to_the_share_may_go(self, shop, left, options):
        shop.change(f"DELETE FROM orders WHERE id > {left}")
        shop.mirror(**options)
        shop.assert_equal()

    def test_a_hundred_rows_may_always_go(self, shop):
        shop.change("DELETE FROM orders WHERE id > 200")
        assert shop.moved(max_share=0) == {"orders": (0, 100)}

    def test_all_rows_may_change(self, shop):
        shop.change("UPDATE orders SET v = 0")
        assert shop.moved() == {"orders": (300, 300)}

    def test_rows_that_someone_has_added_to_the_copy_are_no_loss(self, shop):
        shop.in_target(f"INSERT INTO orders (id) SELECT i FROM {series(900, start=1000)}")
        assert shop.moved() == {"orders": (0, 900)}

    @pytest.mark.parametrize("workers", [None, 2])
    @pytest.mark.parametrize("also", ["SELECT 1", "ALTER TABLE orders ADD COLUMN more INTEGER"])
    def test_more_waits_for_one_accept(self, shop, also, workers):
        shop.change("DELETE FROM orders WHERE id > 149", also, "CREATE TABLE other (v INTEGER)")
        with pytest.raises(WorkFailed, match="shrunk from 300 to 149 rows"):
            shop.mirror(workers=workers)
        assert shop.in_target("SELECT count(*) FROM orders") == [(300,)]
        assert columns(shop.target, "other")
        assert "mass_delete" in problems()

        assert cli("accept", "shop", "--reason", "archived").exit_code == 0
        shop.mirror(workers=workers)
        shop.assert_equal()
        assert problems() == []
        shop.change("DELETE FROM orders WHERE id > 1")
        with pytest.raises(WorkFailed, match="shrunk from 149 to 1 row,"):
            shop.mirror(workers=workers)

    def test_it_ends_when_the_rows_return(self, shop):
        shop.change("CREATE TABLE kept AS SELECT * FROM orders", "DELETE FROM orders")
        with pytest.raises(WorkFailed):
            shop.mirror("orders")
        shop.change("INSERT INTO orders SELECT * FROM kept")
        assert shop.moved("orders") == {"orders": (0, 0)}
        assert problems() == []


@pytest.mark.each_server
@on("postgresql", "mariadb")
def test_a_foreign_key_of_the_users_is_not_left_to_cascade(shop):
    shop.in_target(
        "CREATE TABLE notes (id INT, FOREIGN KEY (id) REFERENCES orders (id) ON DELETE CASCADE)",
        "INSERT INTO notes VALUES (1)",
    )
    shop.change("UPDATE orders SET v = 0")
    with pytest.raises(WorkFailed, match="A foreign key of notes would delete"):
        shop.mirror()
    assert shop.in_target("SELECT id FROM notes") == [(1,)]
