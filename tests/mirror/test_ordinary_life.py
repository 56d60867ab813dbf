"""What happens around a mirror: migrations in the source, renames, and wrong set-ups."""

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, SourceError, UsageError, WorkFailed
from etlmanage.db import close_all
from etlmanage.mirror.results import Unwatched
from etlmanage.servers.sql_text import Syntax, read_tables
from tests.mirror.marks import on
from tests.mirror.test_freshness import as_of, mirror_target
from tests.support import cli, engine
from tests.support.mirrors import columns, problems


class TestAPatternOfColumns:
    @pytest.fixture
    def users(self, pair):
        for name in ("admins", "users"):
            pair.change(f"CREATE TABLE {name} (v INTEGER, secret TEXT)")
            pair.change(f"INSERT INTO {name} VALUES (1, 'hush')")
        pair.mirror(exclude_columns="*.secret*")
        return pair

    def test_a_rename_in_one_table_stops_the_run_until_the_new_name_is_excluded(self, users):
        users.change("ALTER TABLE users RENAME secret TO hidden", "ALTER TABLE users ADD w INTEGER")
        for _ in range(2):
            with pytest.raises(SourceError, match=r"lost the excluded secret.*'users.hidden'"):
                users.mirror(exclude_columns="*.secret*")
        users.mirror(exclude_columns=["*.secret*", "users.hidden"])
        assert columns(users.target, "users") == ["v", "increment_id", "row_hash", "w"]

    @pytest.mark.parametrize("change", ["DROP secret", "RENAME secret TO secret_2"])
    def test_a_change_that_uncovers_nothing_stops_nothing(self, users, change):
        users.change(f"ALTER TABLE users {change}")
        users.mirror(exclude_columns="*.secret*")
        users.change("ALTER TABLE users ADD w INTEGER")
        users.mirror(exclude_columns="*.secret*")
        assert columns(users.target, "users") == ["v", "increment_id", "row_hash", "w"]

    def test_it_covers_a_column_that_comes_during_the_run(self, users):
        class Migration(Unwatched):
            def begins(self, names):
                users.change("ALTER TABLE users ADD secret_2 TEXT DEFAULT 'hush'")

        ControlDb().mirror(
            "shop", users.source, users.target, exclude_columns="*.secret*", watcher=Migration()
        )
        assert columns(users.target, "users") == ["v", "increment_id", "row_hash"]

    def test_it_covers_a_query_on_a_table_that_the_call_is_yet_to_make(self, shop):
        queries = {
            "first": "SELECT id, note AS secret FROM orders",
            "second": "SELECT id, 'hush' AS secret FROM first",
        }
        mirror_target(shop, queries, exclude_columns="*.secret")
        assert columns(shop.target, "second") == ["id", "increment_id", "row_hash"]


@on("postgresql>sqlite")
def test_a_new_table_that_cannot_be_read_stops_no_other(pair):
    pair.with_orders().change(
        "CREATE TABLE locked (v INTEGER)",
        f"ALTER DATABASE {sa.make_url(pair.source).database} SET lock_timeout = 50",
    )
    with engine(pair.source).begin() as migration:
        migration.exec_driver_sql("LOCK TABLE locked")
        with pytest.raises(WorkFailed) as raised:
            pair.mirror()
    assert list(raised.value.failures) == ["locked"]
    pair.assert_equal()


@on("sqlite>postgresql")
def test_rows_that_a_policy_hides_in_the_copy_are_not_loaded_twice(pair):
    pair.change("CREATE TABLE orders (v INTEGER)", "INSERT INTO orders VALUES (1), (2)")
    pair.mirror()
    pair.in_target(
        "ALTER TABLE orders ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
        "CREATE POLICY low ON orders USING (v < 2) WITH CHECK (true)",
    )
    with pytest.raises(WorkFailed, match="row-level security"):
        pair.mirror()
    pair.in_target("ALTER POLICY low ON orders USING (true)")
    pair.change("DELETE FROM orders WHERE v = 1")
    pair.mirror()
    pair.assert_equal()


def test_a_table_that_a_view_replaces_is_still_followed(shop):
    shop.change(
        "ALTER TABLE orders RENAME TO purchases", "CREATE VIEW orders AS SELECT * FROM purchases"
    )
    for value in (7, 8):
        shop.change(f"UPDATE purchases SET v = {value}")
        shop.mirror()
        shop.assert_equal()
    assert problems() == []


def test_a_view_that_was_named_once_is_not_matched_by_a_pattern(shop):
    shop.change("CREATE VIEW a_view AS SELECT v FROM orders")
    shop.mirror("a_view")
    assert list(shop.mirror()) == ["orders"]


@on("postgresql>sqlite")
def test_one_of_two_tables_that_differ_by_case_can_be_excluded(pair):
    pair.change('CREATE TABLE "Foo" (a INTEGER)', "CREATE TABLE foo (b INTEGER)")
    with pytest.raises(UsageError, match=r"called foo \(Foo and foo\)"):
        pair.mirror()
    assert list(pair.mirror(exclude="Foo")) == ["foo"]


def test_it_says_so_if_no_table_is_left(shop, caplog):
    assert shop.mirror(exclude="ORDERS") == {}
    assert "No table is left to mirror" in caplog.text


@on("sqlite", "postgresql")
def test_a_constraint_of_the_users_is_named_as_a_cause(shop):
    shop.in_target("CREATE UNIQUE INDEX mine ON orders (v)")
    shop.change("UPDATE orders SET v = 1 WHERE id = 2")
    with pytest.raises(WorkFailed) as raised:
        shop.mirror()
    assert "added that constraint to the copy" in str(raised.value.failures["orders"])


class TestTheCommand:
    def test_a_dry_run_follows_a_rename(self, shop):
        ControlDb().rename_job("shop", "store")
        assert cli("mirror", "store", shop.source, shop.target, "--dry-run").exit_code == 0
        other = cli("mirror", "other", shop.source, shop.target, "--dry-run")
        assert "is the mirror of shop" in other.stderr

    def test_a_long_name_cuts_no_number_off(self, pair):
        pair.with_orders(1200)
        query = ("--query", "x" * 63, "orders")
        result = cli("mirror", "shop", pair.source, pair.target, *query, env={"COLUMNS": "80"})
        assert result.stdout.splitlines()[2].split()[1:] == ["1,200", "1,200", "0", "created"]
        assert result.stdout.count("x") == 63

    def test_a_lake_is_refused_as_no_target_for_it(self, pair, tmp_path):
        result = cli("mirror", "shop", pair.with_orders().source, f"delta+file://{tmp_path}/lake")
        assert "A mirror's target is PostgreSQL" in result.stderr

    @on("sqlite>mariadb")
    def test_a_target_needs_a_database(self, pair):
        server = sa.make_url(pair.target)._replace(database=None).render_as_string(False)
        result = cli("mirror", "shop", pair.with_orders().source, server)
        assert "No database selected" in result.stderr


class TestWhatAQueryReads:
    @pytest.mark.parametrize(
        ("sql", "names"),
        [
            ("SELECT x, y AS z FROM a ORDER BY x, y", "a"),
            ('SELECT 1 FROM s.a x, "b c" LEFT JOIN d ON x.order = d.y, e', "s.a|b c|d|e"),
            ("SELECT (SELECT max(x) FROM a WHERE y), z FROM b GROUP BY x, y", "a|b"),
            ("SELECT 1 FROM (a JOIN b ON 1 = 1), c", "a|b|c"),
            ("SELECT 1 FROM a WHERE x IN b UNION TABLE c", "a|b|c"),
        ],
    )
    def test_names_count_where_a_table_may_stand(self, sql, names):
        found = [".".join(part.text for part in name) for name in read_tables(sql, Syntax())]
        assert found == names.split("|")

    def test_a_column_with_the_name_of_a_later_table_does_not_stop_the_time(self, shop):
        queries = {
            "sales": "SELECT id, v AS revenue FROM orders",
            "revenue": "SELECT sum(revenue) AS total FROM sales",
        }
        for _ in range(2):
            shop.mirror()
            assert mirror_target(shop, queries) == as_of()

    @on("postgresql")
    def test_a_table_on_the_search_path_counts(self, shop):
        shop.in_target(
            "CREATE SCHEMA more",
            "CREATE TABLE more.by_hand (w INTEGER)",
            f"ALTER DATABASE {sa.make_url(shop.target).database} SET search_path = public, more",
        )
        close_all()
        assert mirror_target(shop, {"total": "SELECT v FROM orders, by_hand"}) is None
