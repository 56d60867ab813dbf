"""Copies into tables with constraints, identities, collations and triggers of their own."""

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, DatabaseError, RowsRefused, job_instance
from tests.support import sql
from tests.support.loads import ledger

on = pytest.mark.servers
DROP_UNIQUE = "drop that unique constraint or index in the target"


class Copy:
    """The source's `t` is copied into the target's `t`, in windows of one `tick`."""

    def __init__(self, source, target):
        self.source, self.target = source, target
        self.kind = sa.make_url(target).get_backend_name().replace("mysql", "mariadb")
        self.columns = ""

    def create(self, columns, *, target=None, constraint=""):
        """`target` has the target's columns, if they are others."""
        self.columns = f"{target or columns}, tick INT, increment_id BIGINT"
        sql(self.source, f"CREATE TABLE t ({columns}, tick INT)")
        sql(self.target, f"CREATE TABLE t ({self.columns}{constraint and ', '}{constraint})")

    def change(self, *statements):
        for statement in statements:
            sql(self.source, statement)

    def drop(self, constraint):
        if self.kind not in ("sqlite", "duckdb"):
            return sql(self.target, f"ALTER TABLE t DROP CONSTRAINT {constraint}")
        sql(self.target, f"CREATE TABLE anew ({self.columns})")
        sql(self.target, "INSERT INTO anew SELECT * FROM t")
        sql(self.target, "DROP TABLE t")
        return sql(self.target, "ALTER TABLE anew RENAME TO t")

    def run(self, rows=lambda read: read, *, keyed=True, deletes=False):
        [(last,)] = sql(self.source, "SELECT max(tick) FROM t")
        declared = {"keys": {"t": "id"}} if keyed else {"tables": ["t"]}
        ticks = {"db": self.source, "column": "t.tick", "start": 1, "end": last + 1, "size": 1}
        with job_instance("copy", target=self._checking_target(), **declared) as job:
            for window in job.offset_windows("t", **ticks):
                with window:
                    window.write("t", rows(window.read()))
            if deletes:
                job.delete_missing("t", [id for (id,) in sql(self.source, "SELECT id FROM t")])

    def rows(self, columns):
        return sorted(map(tuple, sql(self.target, f"SELECT {columns} FROM t")))

    def assert_equal(self, columns):
        wanted = sorted(map(tuple, sql(self.source, f"SELECT {columns} FROM t")))
        assert (self.rows(columns), ControlDb().check()) == (wanted, [])

    def _checking_target(self):
        if self.kind != "sqlite":
            return self.target
        made = sa.create_engine(self.target, poolclass=sa.NullPool)
        sa.event.listen(made, "connect", lambda db, _: db.execute("PRAGMA foreign_keys = ON"))
        return made


@pytest.fixture
def copy(control_url, target_url, new_database):
    return Copy(new_database(), target_url)


# Constraints.

everywhere = on("sqlite", "postgresql", "mariadb", "duckdb", "firebird")
EMAILS = "id INT NOT NULL PRIMARY KEY, email VARCHAR(9)"
BOSSES = "id INT NOT NULL PRIMARY KEY, boss INT"
ONE_EMAIL = "CONSTRAINT one_email UNIQUE (email)"
HAS_BOSS = "CONSTRAINT has_boss FOREIGN KEY (boss) REFERENCES t (id)"


@everywhere
@pytest.mark.parametrize(
    "gives_up",
    ["DELETE FROM t WHERE id = 1", "UPDATE t SET email = 'b', tick = 3 WHERE id = 1"],
    ids=["deleted", "changed later"],
)
def test_a_unique_value_that_passes_to_another_row_says_the_way_out(copy, gives_up):
    copy.create(EMAILS, constraint=ONE_EMAIL)
    copy.change("INSERT INTO t VALUES (1, 'a', 1), (9, 'z', 1)")
    copy.run(deletes=True)
    copy.change(gives_up, "INSERT INTO t VALUES (2, 'a', 2)")
    with pytest.raises(RowsRefused, match=f"(?i)email.*{DROP_UNIQUE}"):
        copy.run(deletes=True)
    assert copy.rows("id, email") == [(1, "a"), (9, "z")]
    copy.drop("one_email")
    copy.run(deletes=True)
    copy.assert_equal("id, email")


@pytest.mark.each_server
@everywhere
@pytest.mark.parametrize("keyed", [True, False])
def test_a_row_that_refers_to_a_later_one_says_the_way_out(copy, keyed):
    copy.create(BOSSES, constraint=HAS_BOSS)
    copy.change("INSERT INTO t VALUES (1, NULL, 1), (2, 3, 2), (3, 1, 3)")
    with pytest.raises(RowsRefused, match=r"drop th\w+ foreign key") as refusal:
        copy.run(keyed=keyed)
    assert ('"id: 3"' if copy.kind == "duckdb" else "boss") in str(refusal.value).lower()
    copy.drop("has_boss")
    copy.run(keyed=keyed)
    copy.assert_equal("id, boss")


@pytest.mark.each_server
@on("sqlite", "postgresql", "mariadb", "firebird")
def test_a_deleted_row_that_the_copy_still_refers_to_says_the_way_out(copy):
    copy.create(BOSSES, constraint=HAS_BOSS)
    copy.change("INSERT INTO t VALUES (1, NULL, 1), (2, 1, 2)")
    copy.run()
    copy.change("DELETE FROM t WHERE id = 1")
    with pytest.raises(RowsRefused, match=r"drop th\w+ foreign key") as refusal:
        copy.run(deletes=True)
    assert "boss" in str(refusal.value).lower()
    copy.drop("has_boss")
    copy.run(deletes=True)
    copy.assert_equal("id")


@on("postgresql")
@pytest.mark.parametrize(
    ("name", "constraint"),
    [("has_boss", HAS_BOSS), ("one_boss", "CONSTRAINT one_boss UNIQUE (boss)")],
)
def test_a_constraint_that_is_checked_at_the_commit_says_the_way_out(copy, name, constraint):
    copy.create(BOSSES, constraint=f"{constraint} DEFERRABLE INITIALLY DEFERRED")
    copy.change("INSERT INTO t VALUES (1, 2, 1), (2, 2, 2)")
    with pytest.raises(DatabaseError, match=f"{name}.*drop the constraint"):
        copy.run()
    copy.drop(name)
    copy.run()
    copy.assert_equal("id, boss")


@pytest.mark.each_server
@everywhere
def test_nothing_advises_dropping_what_keeps_a_row_from_doubling_or_checks_one_row(copy):
    copy.create(EMAILS, constraint="CHECK (email <> 'bad')")
    copy.change("INSERT INTO t VALUES (1, 'a', 1)")
    copy.run(keyed=False)
    for change in ("tick = 2", "id = 2, email = 'bad'"):
        copy.change(f"UPDATE t SET {change}")
        with pytest.raises(RowsRefused) as refusal:
            copy.run(keyed=False)
        assert "drop" not in str(refusal.value)


# Identities.

NUMBERED = 'id INT PRIMARY KEY, "No" INT GENERATED ALWAYS AS IDENTITY (START {}), v INT'


@on("postgresql")
@pytest.mark.parametrize("rows", [lambda read: read, list], ids=["piped", "through Python"])
def test_an_identity_outside_the_key_has_the_sources_number_or_is_refused(copy, rows):
    copy.create(NUMBERED.format(70), target=NUMBERED.format(1))
    copy.change("INSERT INTO t (id, v, tick) VALUES (1, 0, 1), (2, 0, 1)")
    copy.run(rows)
    copy.change(
        "UPDATE t SET v = 5, tick = 2 WHERE id = 2", "INSERT INTO t VALUES (3, DEFAULT, 0, 2)"
    )
    copy.run(rows)
    assert copy.rows('id, "No", v') == [(1, 70, 0), (2, 71, 5), (3, 72, 0)]
    copy.change('UPDATE t SET "No" = DEFAULT, tick = 3 WHERE id = 1')
    with pytest.raises(
        RowsRefused, match=r"t cannot take column No of the row \(id=1\)"
    ) as refusal:
        copy.run(rows)
    sql(copy.target, str(refusal.value).partition("Run: ")[2])
    copy.run(rows)
    copy.assert_equal('id, "No", v')


# Collations.

EXACT = {"mariadb": "VARCHAR(9) COLLATE utf8mb4_bin"}
NOCASE = "VARCHAR(9) COLLATE NOCASE"
FOLDING = {
    "sqlite": NOCASE,
    "duckdb": NOCASE,
    "mariadb": "VARCHAR(9) COLLATE utf8mb4_general_ci",
    "postgresql": "TEXT COLLATE folding",
}
"""Types that take `ab` and `AB` for one."""


def define_types(url):
    if url.startswith("postgresql"):
        options = "provider = icu, locale = 'und-u-ks-level2', deterministic = false"
        sql(url, f"CREATE COLLATION folding ({options})")
        sql(url, "CREATE EXTENSION citext")


def check_refusal(copy, folding, tick):
    define_types(copy.target)
    exact = EXACT.get(copy.kind, "VARCHAR(9)")
    copy.create(f"id {exact} PRIMARY KEY, v INT", target=f"id {folding} PRIMARY KEY, v INT")
    copy.change(f"INSERT INTO t VALUES ('ab', 1, 1), ('AB', 2, {tick})")
    with pytest.raises(RowsRefused, match="Give id a type that tells them apart"):
        copy.run()
    assert copy.rows("id, v") == ([("ab", 1)] if tick == 2 else [])


def check_new_spelling(copy, folding):
    define_types(copy.source)
    define_types(copy.target)
    copy.create(f"id {folding} PRIMARY KEY, v INT")
    copy.change("INSERT INTO t VALUES ('ab', 1, 1), ('cd', 1, 1)")
    copy.run()
    copy.change("UPDATE t SET id = 'AB', v = 2, tick = 2 WHERE id = 'ab'")
    copy.run()
    assert copy.rows("id, v") == [("AB", 2), ("cd", 1)]


@on(*FOLDING)
@pytest.mark.parametrize("tick", [1, 2], ids=["one window", "two windows"])
def test_keys_that_only_the_target_takes_for_one_are_refused(copy, tick):
    check_refusal(copy, FOLDING[copy.kind], tick)


@on(*FOLDING)
def test_a_key_that_is_one_in_the_source_too_takes_its_new_spelling(copy):
    check_new_spelling(copy, FOLDING[copy.kind])


@on("postgresql")
def test_keys_that_citext_takes_for_one_are_refused(copy):
    check_refusal(copy, "citext", tick=2)


@on("postgresql")
def test_a_key_of_citext_on_both_sides_takes_its_new_spelling(copy):
    check_new_spelling(copy, "citext")


@on("mariadb")
def test_a_source_that_folds_less_than_the_target_is_refused_only_where_they_differ(copy):
    column = "id VARCHAR(9) COLLATE utf8mb4_{} PRIMARY KEY"
    copy.create(column.format("bin"), target=column.format("general_ci"))
    copy.change("INSERT INTO t VALUES ('a', 1)")
    copy.run()
    copy.change("UPDATE t SET id = 'a ', tick = 2")  # both ignore spaces at the end
    copy.run()
    copy.change("INSERT INTO t VALUES ('ä', 3)")
    with pytest.raises(RowsRefused, match="tells them apart"):
        copy.run()
    assert copy.rows("id") == [("a ",)]


@on("sqlite")
def test_a_row_whose_key_changes_is_there_twice_until_delete_missing(copy):
    copy.create("id INT PRIMARY KEY")
    copy.change("INSERT INTO t VALUES (1, 1), (2, 1)")
    copy.run()
    copy.change("UPDATE t SET id = 9, tick = 2 WHERE id = 1")
    copy.run()
    assert copy.rows("id") == [(1,), (2,), (9,)]
    copy.run(deletes=True)
    copy.assert_equal("id")


# Many keys.


@on("postgresql")
@pytest.mark.parametrize(
    ("kind", "value", "by_index"),
    [("BIGINT", "n", True), ("UUID", "md5(n::text)::uuid", True), ("TEXT", "n", False)],
)
def test_many_keys_update_and_add_their_rows_by_the_index_where_it_serves(
    copy, kind, value, by_index
):
    def note(connection, cursor, statement, *_):
        if statement.startswith("UPDATE t "):
            updates.append(statement)

    updates = []
    copy.create(f"id {kind} PRIMARY KEY, v INT")
    copy.change(f"INSERT INTO t SELECT {value}, n, 1 FROM generate_series(1, 3000) n")
    copy.run()
    sql(copy.target, "ANALYZE t")
    copy.change("UPDATE t SET v = -v, tick = 2 WHERE v <= 1000")
    copy.change(f"INSERT INTO t SELECT {value}, n, 2 FROM generate_series(3001, 3010) n")
    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        copy.run()
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)
    assert ["= ANY" in statement for statement in updates] == [by_index]
    assert [record["count_output"] for record in ledger("copy")] == [3000, 1010]
    copy.assert_equal("id, v")


# Triggers.

ROUTE = """CREATE FUNCTION route() RETURNS trigger LANGUAGE plpgsql AS
    $$ BEGIN INSERT INTO part VALUES (NEW.*); RETURN NULL; END $$"""


@on("postgresql")
@pytest.mark.parametrize("rows", [lambda read: read, list], ids=["piped", "through Python"])
def test_rows_that_a_trigger_routes_to_another_table_are_counted(copy, rows):
    copy.create("id INT PRIMARY KEY")
    sql(copy.target, "CREATE TABLE part () INHERITS (t)")
    sql(copy.target, ROUTE)
    sql(copy.target, "CREATE TRIGGER r BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION route()")
    copy.change("INSERT INTO t VALUES (1, 1), (2, 1)")
    copy.change("INSERT INTO t SELECT n, 2 FROM generate_series(3, 20002) n")
    with pytest.raises(RowsRefused, match="a trigger"):
        copy.run(rows)
    copy.run(rows, keyed=False)
    counts = [(record["count_input"], record["count_output"]) for record in ledger("copy")]
    assert counts == [(2, 2), (20_000, 20_000)]
    copy.assert_equal("id")
