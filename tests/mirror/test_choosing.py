"""Which tables are copied, whose they are, and what happens when they go."""

import shutil

import pytest
import sqlalchemy as sa

from etlmanage import SourceError, UsageError, WorkFailed, job_instance
from tests.mirror.marks import each, on
from tests.support import cli
from tests.support.mirrors import Pair, columns, increments, problems, run, tables


@pytest.fixture
def many(pair):
    for name in ("orders", "order_lines", "users"):
        pair.change(f"CREATE TABLE {name} (v INTEGER, secret TEXT)")
        pair.change(f"INSERT INTO {name} VALUES (1, 'hush')")
    pair.change("CREATE VIEW order_view AS SELECT v FROM orders")
    return pair


CHOICES = [
    (None, {}, ["order_lines", "orders", "users"]),
    ("order*", {}, ["order_lines", "orders"]),
    ("ORDER?", {}, ["orders"]),
    (["Users", "order_view", "users"], {}, ["order_view", "users"]),
    ("main.*", {"exclude": "order_*"}, ["orders", "users"]),
    ("*", {"exclude": ["users", "nothing"]}, ["order_lines", "orders"]),
    ({"a": "main.orders", "b": "SELECT v FROM users; "}, {}, ["a", "b"]),
    (["users", {"a": sa.text("SELECT 1 AS v"), "b": "SELECT 1 v -- one"}], {}, ["a", "b", "users"]),
]


@pytest.mark.parametrize(("given", "options", "expected"), CHOICES)
def test_names_patterns_and_mappings(many, given, options, expected):
    assert list(many.mirror(given, **options)) == tables(many.target) == expected


@pytest.mark.parametrize(
    ("given", "error", "says"),
    [
        (["users", "ordrs"], SourceError, "'ordrs' matches no table.*Did you mean 'orders'"),
        ("x*", SourceError, "matches no table"),
        ({"a": "ordrs"}, SourceError, "matches no table"),
        ([], UsageError, "tables= is empty"),
        ([sa.select(1)], UsageError, "For a query, write"),
        (["users", {"USERS": "orders"}], UsageError, "Two tables would be called USERS"),
    ],
)
def test_a_wrong_choice_copies_nothing(many, given, error, says):
    with pytest.raises(error, match=says):
        many.mirror(given)
    assert tables(many.target) == []


@pytest.mark.each_server
@each
def test_views_and_queries_keep_their_types(many):
    orders = sa.table("orders", sa.column("v"), sa.column("secret"))
    queries = {
        "by_select": sa.select(orders).where(orders.c.secret.in_(["hush", "50%"])),
        "by_text": "SELECT v, secret FROM orders WHERE secret LIKE 'h%' AND secret <> ':x'",
    }
    for inserted in (1, 0):
        results = many.mirror(["*", "order_view", queries])
        assert {result.inserted for result in results.values()} == {inserted}
    assert many.in_target("SELECT v FROM order_view") == [(1,)]
    for name in queries:
        assert many.in_target(f"SELECT v, secret FROM {name}") == [(1, "hush")]


@pytest.mark.each_server
@on("postgresql", "duckdb", "mariadb")
def test_other_schemas_on_both_sides(pair, on, database):
    schema, raw = "sales", "raw"
    if on == "mariadb":
        schema, raw = (sa.make_url(database(on)).database for _ in range(2))
    else:
        pair.change("CREATE SCHEMA sales")
    pair.with_orders().change(f"CREATE TABLE {schema}.orders (v INTEGER)")
    assert list(pair.mirror(f"{schema}.*", target_schema=raw)) == [f"{raw}.orders"]
    assert columns(pair.target, f"{raw}.orders") == ["v", "increment_id", "row_hash"]
    assert pair.moved(f"{schema}.*", target_schema=raw) == {f"{raw}.orders": (0, 0)}
    with pytest.raises(UsageError, match="Two tables would be called orders"):
        pair.mirror(["orders", f"{schema}.orders"])


@on("postgresql")
def test_a_partitioned_table_is_copied_once_and_an_inherited_one_without_its_key(pair):
    pair.change(
        "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id)",
        "CREATE TABLE t_low PARTITION OF t DEFAULT",
        "CREATE TABLE parent (id int PRIMARY KEY)",
        "CREATE TABLE child () INHERITS (parent)",
        *(f"INSERT INTO {name} VALUES (1)" for name in ("t", "parent", "child")),
    )
    assert pair.moved() == {"t": (1, 0), "parent": (2, 0), "child": (1, 0)}


def test_a_full_text_index_is_left_out(shop):
    shop.change("CREATE VIRTUAL TABLE words USING fts5(body)")
    assert list(shop.mirror()) == ["orders"]


@pytest.mark.each_server
@on("postgresql", "mariadb")
def test_select_is_the_only_right_that_it_needs(many, on, request):
    server = request.getfixturevalue("postgres" if on == "postgresql" else on)
    reading = Pair(server.new_role(many.source, "SELECT"), many.target)
    reading.mirror()
    many.change("UPDATE users SET v = 2")
    assert reading.moved()["users"] == (1, 1)


@on("postgresql")
def test_a_table_that_the_role_could_never_read_is_skipped_and_a_lost_right_fails(many, postgres):
    reading = Pair(postgres.new_role(many.source), many.target)
    role = sa.make_url(reading.source).username
    many.change(f"REVOKE ALL ON users, orders FROM {role}", f"GRANT SELECT (v) ON orders TO {role}")
    assert list(reading.mirror(exclude_columns="orders.secret")) == ["order_lines", "orders"]
    many.change(f"REVOKE ALL ON order_lines FROM {role}")
    with pytest.raises(WorkFailed, match="permission denied for table order_lines"):
        reading.mirror(exclude_columns="orders.secret")


class TestExcludedColumns:
    def test_it_is_neither_copied_nor_hashed(self, many):
        many.mirror(exclude_columns=["*.SECRET"])
        assert columns(many.target, "users") == ["v", "increment_id", "row_hash"]
        many.change("UPDATE users SET secret = 'new'")
        assert many.moved(exclude_columns=["*.secret"])["users"] == (0, 0)

    def test_a_rename_stops_the_run_before_it_copies(self, many):
        many.mirror(exclude_columns="users.secret")
        many.change("ALTER TABLE users RENAME COLUMN secret TO hidden", "DELETE FROM orders")
        with pytest.raises(SourceError, match=r"'users.secret' matches nothing"):
            many.mirror(exclude_columns="users.secret")
        assert "hidden" not in columns(many.target, "users")
        assert many.in_target("SELECT count(*) FROM orders") == [(1,)]

    def test_excluding_it_later_takes_its_values_away(self, many):
        many.mirror()
        many.mirror(exclude_columns="main.users.secret")
        assert many.in_target("SELECT v, secret FROM users") == [(1, None)]
        assert problems() == []


class TestGone:
    @pytest.mark.parametrize("given", [None, ["orders", "users"], {"orders": "Orders"}])
    def test_the_table_stays_with_a_finding_until_it_returns(self, many, given):
        many.mirror(given)
        many.change("DROP VIEW order_view", "ALTER TABLE orders RENAME TO etl_job")
        assert many.mirror(given)["orders"].is_gone
        assert many.in_target("SELECT v FROM orders") == [(1,)]
        assert problems() == ["table_gone"]
        many.change("ALTER TABLE etl_job RENAME TO orders")
        assert many.moved(given)["orders"] == (0, 0)
        assert problems() == []

    def test_one_that_is_no_longer_asked_for_is_no_finding(self, many):
        many.mirror()
        many.change("DROP TABLE users")
        many.mirror()
        many.mirror(exclude="users")
        assert problems() == []

    @pytest.mark.parametrize("way", ["dropped", "excluded"])
    def test_its_failed_increment_does_not_stay_open(self, many, way):
        many.mirror()
        many.in_target(
            "CREATE TRIGGER t BEFORE INSERT ON users BEGIN SELECT raise(ABORT, 'no'); END"
        )
        many.change("UPDATE users SET v = 2")
        with pytest.raises(WorkFailed):
            many.mirror()
        if way == "dropped":
            many.change("DROP TABLE users")
        many.mirror(exclude="users" if way == "excluded" else ())
        assert {row["status"] for row in increments()} == {"done"}
        assert many.in_target("SELECT v FROM users") == [(1,)]


class TestAnotherDatabase:
    def test_it_stops_until_one_accept(self, many, database):
        many.mirror()
        other = Pair(database("sqlite"), many.target)
        shutil.copy(*(sa.make_url(side.source).database for side in (many, other)))
        other.change("DELETE FROM users")
        with pytest.raises(SourceError, match="other_database"):
            other.mirror()
        assert many.in_target("SELECT v FROM users") == [(1,)]
        assert cli("accept", "shop", "--reason", "moved").exit_code == 0
        for _ in range(2):
            other.mirror()
            assert problems() == []
        other.assert_equal("users")
        with pytest.raises(SourceError, match="other_database"):
            many.mirror()

    def test_two_databases_in_one_job(self, shop, database):
        crm = database("sqlite")
        run(crm, "CREATE TABLE leads (v INTEGER)")
        for _ in range(2):
            with job_instance("shop", target=shop.target) as job:
                job.mirror(shop.source)
                job.mirror(crm)
            assert problems() == []

    def test_two_calls_may_not_fill_one_table(self, shop):
        with pytest.raises(UsageError, match="mirrored a table as orders already"):
            with job_instance("shop", target=shop.target) as job:
                job.mirror(shop.source)
                job.mirror(shop.source)
                job.mirror(shop.source, {"orders": "SELECT 1 AS id"})
        shop.assert_equal()

    def test_a_source_file_that_is_missing_is_not_made(self, shop, tmp_path):
        with pytest.raises(SourceError, match="does not exist"):
            Pair(f"sqlite:///{tmp_path}/none.db", shop.target).mirror()
        assert not (tmp_path / "none.db").exists()


class TestOwnership:
    @pytest.mark.parametrize("own", ["", ", increment_id BIGINT, row_hash BIGINT"])
    def test_a_table_of_the_users_is_not_touched(self, pair, own):
        pair.with_orders().in_target(
            f"CREATE TABLE orders (id INTEGER{own})", "INSERT INTO orders (id) VALUES (77)"
        )
        with pytest.raises(WorkFailed, match="no mirror of this job's"):
            pair.mirror()
        assert pair.in_target("SELECT id FROM orders") == [(77,)]

    @pytest.mark.parametrize("job", [{"name": "other"}, {"work_item": "de"}])
    def test_nor_is_that_of_another_job_or_work_item(self, shop, job):
        with pytest.raises(WorkFailed, match="orders is the mirror of shop, so"):
            shop.mirror(job=job)
        shop.in_target("DROP TABLE orders")
        shop.mirror(job=job)
        with pytest.raises(WorkFailed, match="is the mirror of"):
            shop.mirror()

    def test_a_table_is_never_its_own_mirror(self, shop):
        with pytest.raises(WorkFailed, match="no mirror of this job's"):
            Pair(shop.source, shop.source).mirror(job={"name": "self"})
        assert columns(shop.source, "orders") == ["id", "v", "note"]

    @each
    def test_it_survives_a_rename(self, shop):
        assert cli("rename", "job", "shop", "store").exit_code == 0
        assert cli("rename", "work-item", "store", "", "de").exit_code == 0
        assert shop.moved(job={"name": "store", "work_item": "de"}) == {"orders": (0, 0)}

    def test_it_follows_a_table_that_is_renamed_with_its_source(self, shop):
        shop.in_target("ALTER TABLE orders RENAME TO sales")
        assert cli("rename", "source", "shop", "orders", "sales").exit_code == 0
        assert shop.moved({"sales": "orders"}) == {"sales": (0, 0)}

    def test_it_survives_the_loss_of_the_ledger(self, shop, database, monkeypatch):
        shop.change("UPDATE orders SET v = 10 WHERE id = 1")
        shop.mirror()
        assert shop.total() == 15
        monkeypatch.setenv("ETLMANAGE_URL", database("sqlite"))
        for job in ("shop", "sum"):
            assert cli("reconcile", job, "--target", shop.target).exit_code == 0
        assert shop.moved() == {"orders": (0, 0)}
        shop.change("DELETE FROM orders WHERE id = 2")
        assert shop.moved() == {"orders": (0, 1)}
        assert shop.total() == 13
