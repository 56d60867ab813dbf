"""Each statement of the portable path, as Firebird runs it, is compiled for SQL Server and Oracle.

Neither is run. The checks are the limits in their manuals that compiling alone would not show.
"""

import re

import pytest
import sqlalchemy as sa
from sqlalchemy.dialects import mssql, oracle
from sqlalchemy.sql import operators, visitors

from etlmanage import ControlDb, job_instance
from etlmanage.db.types import AnyText
from etlmanage.servers import server_named
from etlmanage.targets import open_target
from etlmanage.targets.table_names import TableName
from tests.support import cli, sql
from tests.support.loads import Boom, consume
from tests.support.rows import numbers

TABLES = (
    "orders (shop INT, id INT, n INT, increment_id BIGINT, PRIMARY KEY (shop, id))",
    "line (shop INT, n INT, increment_id BIGINT,"
    " FOREIGN KEY (shop, n) REFERENCES orders (shop, id) ON DELETE CASCADE)",
    "late (n INT, who VARCHAR(9), increment_id BIGINT)",
    "inbox (n INT PRIMARY KEY, increment_id BIGINT)",
)
LACKED_BY_BOTH = re.compile(
    r"(?i)\b(true|false|limit|if not exists|on conflict|returning|output|for update|temporary"
    r"|now\(\))(?!\w)|\) IN \(SELECT [^()]*,|SELECT EXISTS"
)
LACKED = {
    "mssql": re.compile(r"\bN?TEXT\b|\bBOOLEAN\b|\bTIMESTAMP\b|\|\|"),
    "oracle": re.compile(r"\bBIGINT\b|\bBOOLEAN\b|\bTEXT\b|''|(FROM|JOIN) \S+ AS |\) AS anon"),
}


@pytest.fixture
def sent():
    """What the jobs ask SQLAlchemy to send to Firebird."""
    found = []

    def note(connection, statement, many, one, _):
        is_tests_own = isinstance(connection.engine.pool, sa.NullPool)
        if connection.dialect.name.startswith("firebird") and not is_tests_own:
            found.append((statement, many[0] if many else one))

    sa.event.listen(sa.Engine, "before_execute", note)
    yield found
    sa.event.remove(sa.Engine, "before_execute", note)


def use_everything(target, monkeypatch, tmp_path):
    def copy(*windows, present=None, fails=False, name="copy"):
        with job_instance(name, target=target, keys={"orders": ("shop", "id")}) as job:
            for window in job.offset_windows("versions", start=0, end=len(windows), size=1):
                with window:
                    ids = windows[window.start]
                    for chunk in window.chunks(ids, 200):
                        window.write("orders", [{"shop": 1, "id": n, "n": n} for n in chunk])
                    if fails:
                        raise Boom
            if present:
                job.delete_missing("orders", [(1, n) for n in present])
        if name == "copy":
            consume(target, "loaded", name, "orders")

    def both():
        return numbers(target, "orders"), numbers(target)

    for table in TABLES:
        sql(target, f"CREATE TABLE {table}")
    with pytest.raises(Boom):
        copy(range(120), fails=True)
    copy(range(120), [1, 200])
    sql(target, "INSERT INTO line VALUES (1, 0, NULL)")
    copy((), (), present=range(1, 201))
    assert both() == ([*range(1, 120), 200],) * 2
    ControlDb().replay("copy", start=0, end=1, allow_shrink=True)
    copy([2, 3], [1, 200])
    assert both() == ([1, 2, 3, 200],) * 2
    ControlDb().retract("copy", start=1, end=2)
    for _ in range(2):
        copy([2, 3], [1, 200])
    assert both() == ([2, 3],) * 2
    ControlDb().verify("loaded")
    sql(target, "DELETE FROM loaded WHERE n = 3")
    copy((), ())
    assert len(ControlDb().findings()) == 1
    sql(target, "INSERT INTO inbox VALUES (1, NULL)")
    with job_instance("inbox", target=target, atomic=True) as job:
        for batch in job.unmarked_rows("inbox", column="inbox.increment_id", size=5):
            with batch:
                pass
    assert sql(target, "SELECT * FROM inbox") == [(1, batch.id)]
    ControlDb().rename_job("copy", "renamed")
    copy((), (), name="renamed")
    monkeypatch.setenv("ETLMANAGE_URL", f"sqlite:///{tmp_path}/new.db")
    assert ControlDb().reconcile("renamed", target).added >= 2
    place = open_target(target)
    assert place.find_holder(TableName(None, "inbox"), range(1, 2501)) == batch.id
    assert place.families() == {"renamed", "loaded", "inbox"}
    mend_and_replay(target, f"sqlite:///{tmp_path}/source.db")


def mend_and_replay(target, source):
    def copy():
        with job_instance("late", target=target, tables=["late"]) as job:
            for window in job.offset_windows("s", db=source, column="s.n", start=0, end=4):
                with window:
                    window.write("late", window.read())

    sql(source, "CREATE TABLE s (n INT, who TEXT, PRIMARY KEY (n, who))")
    for n in (3, 2):
        sql(source, f"INSERT INTO s VALUES ({n}, 'de')")
        copy()
    assert numbers(target, "late") == [2, 3]
    ControlDb().replay("late", all=True)
    copy()


def faults(statement, values, name):
    dialect = server_named(name).offline_dialect(name)
    options = {}
    if not isinstance(statement, sa.schema.ExecutableDDLElement):
        is_dml = statement.is_insert or statement.is_update
        options = {"column_keys": list(values)} if is_dml else {}
    compiled = statement.compile(dialect=dialect, **options)
    text = str(compiled)
    if "POSTCOMPILE" in text:
        text = compiled.construct_expanded_state(values).statement
    for pattern in (LACKED_BY_BOTH, LACKED[name]):
        yield from (found[0] for found in pattern.finditer(text))
    if len(re.findall(r":\w", text)) >= 2100:
        yield "more than 2,100 parameters"
    if any(found.count(",") >= 1000 for found in re.findall(r" IN \(([^()]*)\)", text)):
        yield "more than 1,000 in a list"
    yield from (word for word in re.findall(r"\w+", text) if len(word) > 30)
    reserved = {"mssql": mssql, "oracle": oracle}[name].base.RESERVED_WORDS
    for part in visitors.iterate(statement):
        if isinstance(part, sa.ColumnClause) and part.name.lower() in reserved:
            yield from re.findall(rf"(?<![\w\"[]){part.name}\b", text)
        if isinstance(part, sa.BinaryExpression) and isinstance(part.left.type, AnyText):
            yield from ["compares a LOB"] * (part.operator is not operators.like_op)
        if isinstance(part, sa.Select):
            types = [one.type for one in part.selected_columns]
            ranked = [*part._order_by_clauses, *part._group_by_clauses]
            ranked += list(part.selected_columns) * part._distinct
            yield from ("sorts a LOB" for one in ranked if isinstance(one.type, AnyText))
            for one, kind in zip(part.selected_columns, types, strict=True):
                if isinstance(kind, sa.Boolean) and not isinstance(one, sa.Column):
                    yield "a condition as a value"


@pytest.mark.servers("firebird")
@pytest.mark.filterwarnings("ignore:Column .* is marked as a member")  # str() has no values
def test_every_statement_of_every_feature_suits_both(target, sent, monkeypatch, tmp_path):
    use_everything(target, monkeypatch, tmp_path)
    built = {}
    for statement, values in {(id(one[0]), *one[1]): one for one in sent}.values():
        if isinstance(statement, (str, sa.TextClause)):  # the dialect's, or the consumer's own
            assert re.search(r"rdb\$|INSERT INTO loaded VALUES", str(statement))
        elif not isinstance(statement, sa.ReleaseSavepointClause):  # both dialects leave it out
            built[str(statement), tuple(values)] = statement, values
    assert len(built) > 50
    for statement, values in built.values():
        for name in LACKED:
            assert list(faults(statement, values, name)) == [], f"{name}: {statement}"


def test_the_checks_find_what_they_are_for():
    t = sa.table("t", sa.column("n"), sa.column("note", AnyText()))
    for bad in (
        sa.select(t.c.n > 1),
        sa.select(t.c.note).distinct(),
        sa.select(t.c.n).where(t.c.note == "a"),
        sa.select(t.c.n).where(t.c.n.in_(range(1001))),
        sa.select(t.c.n).where(sa.or_(*(t.c.n == n for n in range(2100)))),
        sa.select(t.c.n).with_for_update(),
    ):
        assert list(faults(bad, {}, "oracle"))


@pytest.mark.parametrize("name", LACKED)
def test_receipts_hold_only_ascii_and_nothing_empty_and_a_dba_gets_their_tables(name):
    dialect = server_named(name).offline_dialect(name)
    kind = AnyText().dialect_impl(dialect)
    for text in ("", "é😀", "a "):
        stored = kind.bind_processor(dialect)(text)
        assert stored.isascii() and stored == stored.strip() != ""
        assert kind.result_processor(dialect, None)(stored) == text
    printed = cli("db", "sql", "--receipts", "--dialect", name).stdout
    assert printed.count("CREATE TABLE") == 3 and not LACKED[name].search(printed)
