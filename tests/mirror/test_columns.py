"""Columns, types and keys change in the source, and the table follows."""

import shlex

import pytest

from etlmanage import ControlDb, WorkFailed
from tests.mirror.marks import each, on
from tests.support import cli
from tests.support.mirrors import columns, key, problems


def remake(pair, definition, rows):
    pair.change(
        "DROP TABLE orders",
        f"CREATE TABLE orders ({definition})",
        f"INSERT INTO orders VALUES {rows}",
    )


@pytest.mark.each_server
@each
def test_a_new_column_is_added_and_only_its_rows_are_written(shop):
    shop.change("ALTER TABLE orders ADD COLUMN more INTEGER")
    assert shop.moved() == {"orders": (0, 0)}
    shop.change("UPDATE orders SET more = 7 WHERE id = 2")
    assert shop.moved() == {"orders": (1, 1)}
    shop.assert_equal()
    assert problems() == []


def test_a_dropped_column_stays_as_null_until_it_is_accepted_or_dropped(shop):
    shop.change("ALTER TABLE orders DROP COLUMN note")
    for _ in range(2):
        shop.mirror()
        assert shop.in_target("SELECT DISTINCT note FROM orders") == [(None,)]
        assert problems() == ["source_changed"]
    shop.in_target("ALTER TABLE orders DROP COLUMN note")
    shop.mirror()
    assert problems() == []
    shop.change("ALTER TABLE orders ADD COLUMN note TEXT DEFAULT 'back'")
    shop.mirror()
    shop.assert_equal()


def test_a_column_of_the_users_is_left_alone_until_the_source_has_one_of_its_name(shop):
    shop.in_target("ALTER TABLE orders ADD COLUMN mine TEXT", "UPDATE orders SET mine = 'x'")
    assert shop.moved() == {"orders": (0, 0)}
    assert problems() == []
    shop.change("ALTER TABLE orders ADD COLUMN mine TEXT")
    shop.mirror()
    shop.assert_equal()


RESHAPES = {
    "another type": ("id INTEGER PRIMARY KEY, v INTEGER, note INTEGER", "(1, 1, 7), (2, 2, NULL)"),
    "the same text": ("id VARCHAR(9) PRIMARY KEY, v INTEGER, note TEXT", "('1', 1, 'new')"),
    "a wider key": ("id BIGINT PRIMARY KEY, v INTEGER, note TEXT", "(5000000000, 1, 'new')"),
    "a longer key": (
        "id INTEGER, v INTEGER, note VARCHAR(9), PRIMARY KEY (id, v)",
        "(1, 1, 'new'), (1, 2, 'new')",
    ),
    "a key that the old rows break": (
        "id INTEGER, v INTEGER, note VARCHAR(9) PRIMARY KEY",
        "(1, 1, 'new'), (NULL, 2, 'NEW2')",
    ),
    "no key": ("id INTEGER, v INTEGER, note TEXT", "(1, 1, 'new'), (1, 1, 'new'), (NULL, 1, '')"),
}


@pytest.mark.each_server
@each
@pytest.mark.parametrize("reshape", RESHAPES)
def test_another_type_or_key_is_followed_and_the_users_index_and_view_stay(shop, on, reshape):
    shop.in_target(
        "CREATE INDEX mine ON orders (v)", "CREATE VIEW total AS SELECT sum(v) AS v FROM orders"
    )
    shop.total()
    remake(shop, *RESHAPES[reshape])
    shop.mirror()
    shop.assert_equal()
    assert key(shop.target, "orders") == key(shop.source, "orders")
    [(total,)] = shop.change("SELECT sum(v) FROM orders")
    assert shop.in_target("SELECT v FROM total") == [(total,)]
    assert shop.total() == total
    assert not shop.mirror()["orders"].ddl
    shop.in_target("DROP INDEX mine" + (" ON orders" if on == "mariadb" else ""))


@each
def test_a_table_gains_a_key_once_its_doubles_are_gone(pair):
    pair.change("CREATE TABLE orders (id INTEGER)", "INSERT INTO orders VALUES (1), (1), (2)")
    pair.mirror()
    remake(pair, "id INTEGER PRIMARY KEY", "(1), (2)")
    pair.mirror()
    pair.assert_equal()
    assert key(pair.target, "orders") == ["id"]


@pytest.mark.each_server
@on("postgresql", "mariadb", "duckdb")
def test_a_narrower_type_changes_nothing(shop):
    rows = "(1, 1, 'new'), (2, 2, 'new'), (3, 3, 'new')"
    remake(shop, "id INTEGER PRIMARY KEY, v SMALLINT, note VARCHAR(5)", rows)
    result = shop.mirror()["orders"]
    assert (result.ddl, result.inserted) == ((), 0)


@pytest.mark.each_server
@each
def test_a_reload_that_fails_is_made_up_for_even_if_the_source_goes_back(shop, on):
    remake(shop, "id INTEGER PRIMARY KEY, v INTEGER, note INTEGER", "(1, 1, 7)")

    class Interrupt:
        begins = is_done_with = lambda *_: None

        def works_on(self, name, rows=0):
            if rows:
                raise OSError("interrupted")

    with pytest.raises(WorkFailed, match="interrupted"):
        ControlDb().mirror("shop", shop.source, shop.target, watcher=Interrupt())
    note = None if on == "mariadb" else "new"  # whose DDL has committed
    assert shop.in_target("SELECT id, note FROM orders ORDER BY id") == [
        (1, note),
        (2, note),
        (3, note),
    ]
    shop.change("DROP TABLE orders")
    shop.with_orders().mirror()
    shop.assert_equal()


@on("postgresql")
def test_the_views_that_prevent_another_type_are_named_and_grants_stay(shop, postgres):
    reader = postgres.new_role(shop.target)
    shop.in_target(
        "CREATE VIEW a AS SELECT note FROM orders",
        "CREATE MATERIALIZED VIEW b AS SELECT * FROM orders",
        "CREATE VIEW unconcerned AS SELECT v FROM orders",
    )
    shop.change("ALTER TABLE orders ALTER note TYPE integer USING 7")
    with pytest.raises(WorkFailed, match=r"note to integer.* views prevent that: a, b\. Drop"):
        shop.mirror()
    assert shop.in_target("SELECT DISTINCT note FROM orders") == [("new",)]
    shop.in_target("DROP VIEW a", "DROP MATERIALIZED VIEW b")
    shop.mirror()
    shop.target = reader
    shop.assert_equal()


@pytest.mark.each_server
@on("sqlite>postgresql", "sqlite>mariadb", "sqlite>duckdb")
def test_a_value_that_does_not_fit_fails_its_table_and_the_advised_query_gets_past(shop):
    shop.change("UPDATE orders SET v = 'many' WHERE id = 2", "CREATE TABLE other (v INTEGER)")
    result = cli("mirror", "shop", shop.source, shop.target)
    assert result.exit_code == 1
    assert "cannot take column v" in result.stderr and "(id=2)" in result.stderr
    assert columns(shop.target, "other")
    assert shop.in_target("SELECT v FROM orders ORDER BY id") == [(1,), (2,), (3,)]

    advised = shlex.split(result.stderr[result.stderr.index("'*' --exclude") :])
    assert cli("mirror", "shop", shop.source, shop.target, *advised).exit_code == 0
    assert shop.in_target("SELECT v FROM orders ORDER BY id") == [("1",), ("many",), ("3",)]
    assert problems() == []


@on("sqlite>postgresql")
def test_a_key_that_the_target_cannot_hold_has_a_way_out_too(pair):
    pair.change("CREATE TABLE t (k TEXT PRIMARY KEY)", "INSERT INTO t VALUES (NULL), ('a')")
    result = cli("mirror", "shop", pair.source, pair.target)
    advised = shlex.split(result.stderr[result.stderr.index("'*' --exclude") :])
    assert cli("mirror", "shop", pair.source, pair.target, *advised).exit_code == 0
    pair.assert_equal("t")


@on("postgresql>mariadb")
def test_keys_are_compared_byte_for_byte_where_the_target_can_hold_them(pair):
    for table, kind in {"short": "VARCHAR(9)", "endless": "TEXT"}.items():
        pair.change(
            f"CREATE TABLE {table} (k {kind} PRIMARY KEY)",
            f"INSERT INTO {table} VALUES ('a'), ('A'), ('a '), ('ä')",
        )
    pair.mirror()
    pair.assert_equal("short")
    pair.assert_equal("endless")
    assert (key(pair.target, "short"), key(pair.target, "endless")) == (["k"], [])


def test_columns_with_the_mirrors_own_names_get_a_prefix(pair):
    pair.change(
        "CREATE TABLE t (Increment_Id INT, row_hash INT, source_row_hash INT, source_v INT)",
        "INSERT INTO t VALUES (1, 2, 3, 4)",
    )
    pair.mirror()
    names = "source_Increment_Id, source_row_hash, source_source_row_hash, source_v"
    assert pair.in_target(f"SELECT {names} FROM t") == [(1, 2, 3, 4)]


@on("sqlite>postgresql")
def test_a_column_without_a_type_gets_the_one_that_holds_its_values(shop):
    query = "SELECT sum(v) whole, avg(v) mean, max(note) || '!' said, NULL blank FROM orders"
    shop.mirror({"t": query})
    assert shop.in_target("SELECT whole, mean, said, blank FROM t") == [(6, 2.0, "new!", None)]
    shop.change("DELETE FROM orders")
    assert not shop.mirror({"t": query})["t"].ddl


AWKWARD = [
    "we\"ird `name' x",
    "50% :v ? %s $1",
    "%(id)s",
    "a.b; DROP TABLE t --",
    "Ünï*[c]",
    "back\\",
]


@pytest.mark.each_server
@each
def test_names_stay_names(pair, on):
    def quoted(name):
        mark = "`" if on == "mariadb" else '"'
        return mark + name.replace(mark, mark * 2) + mark

    every_column = ", ".join(f"{quoted(name)} INTEGER" for name in AWKWARD)
    for name in AWKWARD:
        pair.change(
            f"CREATE TABLE {quoted(name)} ({every_column}, PRIMARY KEY ({quoted(name)}))",
            f"INSERT INTO {quoted(name)} VALUES (1, 1, 1, 1, 1, 1), (2, 2, 2, 2, 2, 2)",
        )
    assert set(pair.mirror(AWKWARD)) == set(AWKWARD)
    for name in AWKWARD:
        pair.change(f"UPDATE {quoted(name)} SET {quoted(name)} = 3 WHERE {quoted(name)} = 2")
    assert pair.moved() == dict.fromkeys(AWKWARD, (1, 1))
    assert cli("verify", "shop").exit_code == 0
    pair.mirror()
    for name in AWKWARD:
        query = f"SELECT {', '.join(map(quoted, AWKWARD))} FROM {quoted(name)} ORDER BY 1"
        assert pair.in_target(query) == pair.change(query)
    assert problems() == []


@on("postgresql>sqlite")
def test_names_that_the_target_takes_for_one_are_refused(pair):
    pair.change('CREATE TABLE t ("a" INT, "A" INT)')
    with pytest.raises(WorkFailed, match="takes the columns 'a' and 'A' of t for one"):
        pair.mirror()


@on("sqlite>postgresql")
def test_a_name_that_the_target_would_cut_short_is_refused(pair):
    pair.change(f"CREATE TABLE t ({'a' * 64} INT)")
    with pytest.raises(WorkFailed, match="too long for the target"):
        pair.mirror()
