"""Values under the types of the script's own `Table`, and in queries of its own."""

import enum
import json
from decimal import Decimal
from functools import partial

import pytest
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import HSTORE, JSONB, TSRANGE

from etlmanage import RowsRefused, UsageError, job_instance
from tests.support import engine
from tests.support.column_copies import Column, execute

pytestmark = pytest.mark.servers("sqlite")
Mood = enum.Enum("Mood", {"sad": 1, "ok": 2})


class Document(sa.TypeDecorator):
    impl, cache_ok = JSONB, True


class Hashed(sa.TypeDecorator):
    impl, cache_ok = sa.Text, True

    def bind_expression(self, value):
        return sa.func.md5(value)


@pytest.fixture
def url(control_url, postgres):
    return postgres.new_database()


def write(url, kind, value, **options):
    """Returns the server's text of it."""
    columns = sa.Column("id", sa.Integer, primary_key=True), sa.Column("v", kind)
    table = sa.Table("t", sa.MetaData(), *columns, sa.Column("increment_id", sa.BigInteger))
    target = engine(url, **options)
    table.create(target)
    with job_instance("load", target=target, tables=["t"]) as job:
        job.write(table, [{"id": 7, "v": value}])
    return execute(url, "SELECT v::text FROM t")[0]


@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        (sa.ARRAY(sa.Enum(Mood, native_enum=False)), [Mood.ok], "{ok}"),
        (JSONB, sa.JSON.NULL, "null"),
        (Document, "[1]", '"[1]"'),
        (HSTORE, {'a"': None, "bbb": "\\"}, '"a\\""=>NULL, "bbb"=>"\\\\"'),
        (sa.DateTime, "Jan 2 2025 10:00 pm", "2025-01-02 22:00:00"),
    ],
)
def test_a_value_is_stored_as_its_type_says(url, kind, value, text):
    execute(url, "CREATE EXTENSION hstore")
    assert write(url, kind, value) == text


def test_the_engines_own_serializer_applies_under_a_decorator(url):
    dumps = partial(json.dumps, default=list)
    assert write(url, Document, {"a": {1}}, json_serializer=dumps) == '{"a": [1]}'


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Document, {"a": float("nan")}),
        (sa.Enum(Mood), 5),
        (sa.DateTime, "Wed, 01 Jan 2025 10:00:00 +0200"),
        (sa.DateTime, "2025-01-01 10:00 CET"),
        (sa.Date, "01/02/2025 10:00"),
    ],
)
def test_what_a_type_cannot_take_whole_is_refused_by_name(url, kind, value):
    with pytest.raises(RowsRefused, match=r"t cannot take column v .*\(id=7\)"):
        write(url, kind, value)


def test_a_conversion_in_sql_is_not_left_out(url):
    with pytest.raises(UsageError, match="converts its values in SQL"):
        write(url, Hashed, "secret")


@pytest.mark.parametrize(
    ("kind", "declared", "text"),
    [
        ("tsrange", TSRANGE, '["2025-01-01 00:00:00",infinity)'),
        ("int[]", sa.ARRAY(sa.Integer), "[0:1]={1,2}"),
    ],
)
def test_text_passes_a_declared_type_and_a_query_may_end_in_a_comment(url, kind, declared, text):
    table = sa.table("s", sa.column("id"), sa.column("v", declared))

    def copy(window):
        window.write("t", list(window.read(sa.select(table).suffix_with("-- tag"))))

    assert Column(url, url).make(kind, f"'{text}'").copy(copy) == [text]


@pytest.mark.parametrize(
    ("place", "kind", "into", "literal", "text"),
    [
        ("postgres", "bit(4)", "int", "B'1010'", "10"),
        ("postgres", "hstore", "jsonb", "'a=>b'", '{"a": "b"}'),
        ("postgres", "hstore", None, "'a=>b'", '"a"=>"b"'),
        ("postgres", "int4multirange", None, "'{[1,5)}'", "{[1,5)}"),
        ("postgres", "jsonb", "date", """'"2025-01-01"'""", "2025-01-01"),
        ("sqlite", "DATETIME", None, "'2025-01-01 10:00:00.123456789'", None),
        ("sqlite", "DATETIME", None, "'n/a'", None),
        ("sqlite", "NUMERIC", None, "9007199254740993", None),
    ],
)
def test_a_reflected_table_changes_no_value(request, control_url, place, kind, into, literal, text):
    url = request.getfixturevalue(place).new_database()
    if kind == "hstore":
        execute(url, "CREATE EXTENSION hstore")
    column = Column(url, url).make(kind, literal, into=into)
    table = sa.Table("s", sa.MetaData(), autoload_with=engine(url))
    for rows in (lambda read: read, list):

        def copy(window, rows=rows):
            window.write("t", rows(window.read(sa.select(table))))

        assert column.copy(copy) == [text or literal.strip("'")]


@pytest.mark.parametrize(
    ("place", "into"),
    [("postgres", "int"), ("postgres", "float8"), ("postgres", "numeric"), ("sqlite", "INTEGER")],
)
@pytest.mark.parametrize("text", ["007", "+4930123", "70"])
def test_a_plain_copy_makes_no_number_of_a_code(request, control_url, place, into, text):
    url = request.getfixturevalue(place).new_database()
    column = Column(url, url).make("text", f"'{text}'", into=into)

    def copy(window):
        window.write("t", window.read())

    if text == "70":
        assert column.copy(copy) == ["70"]
    else:
        with pytest.raises(RowsRefused, match="would lose the zero or plus sign"):
            column.copy(copy)


class Sorted(sa.TypeDecorator):
    impl, cache_ok = sa.JSON, True

    def process_bind_param(self, value, dialect):
        return dict(sorted(value.items()))


class Encoded(sa.TypeDecorator):
    impl, cache_ok = sa.Text, True

    def process_bind_param(self, value, dialect):
        return json.dumps(value, sort_keys=True)


@pytest.mark.parametrize(("kind", "rows"), [(Sorted, list), (Encoded, list), (Sorted, lambda r: r)])
def test_the_scripts_own_type_gets_a_document_and_not_its_text(url, sqlite, kind, rows):
    column = Column(url, sqlite.new_database()).make("json", """'{"b":1,"a":2}'""", into="TEXT")
    table = sa.Table("t", sa.MetaData(), sa.Column("v", kind))
    assert column.copy(lambda window: window.write(table, rows(window.read()))) == [
        '{"a": 2, "b": 1}'
    ]


@pytest.mark.parametrize("place", ["postgresql", "duckdb"])
def test_the_scripts_own_type_reads_a_document_once(url, tmp_path, place):
    source = url if place == "postgresql" else f"duckdb:///{tmp_path}/source.db"
    query, seen = sa.select(sa.table("s", sa.column("v", Sorted))), []
    Column(source, url).make("json", "'[1]'").copy(lambda window: seen.extend(window.read(query)))
    assert seen == [{"v": [1]}]


def test_the_engines_own_deserializer_applies(url):
    source, seen = engine(url, json_deserializer=partial(json.loads, parse_float=Decimal)), []
    column = Column(url, url).make("jsonb", "'[1.10]'")
    column.copy(lambda window: seen.extend(window.read()), source=source)
    assert repr(seen[0].v) == "[Decimal('1.10')]"


def test_none_that_the_script_assigns_is_null(url):
    def copy(window):
        rows = list(window.read())
        rows[0]["v"] = None
        window.write("t", rows)

    assert Column(url, url).make("jsonb", "'null'", "'null'").copy(copy) == [None, "null"]


@pytest.mark.parametrize("form", [str, str.encode])
def test_a_refusal_shows_no_start_of_a_password(url, form):
    with pytest.raises(RowsRefused) as refusal:
        write(url, sa.Integer, form("x" * 30 + " postgresql://u:hunter2hunter2hunter2@h/d"))
    assert "hunter" not in str(refusal.value)


@pytest.mark.filterwarnings("ignore:Column-expression-level unary distinct")
def test_mariadb_reads_floats_through_a_star_in_a_join_and_through_distinct(control_url, mariadb):
    url, seen = mariadb.new_database(), []
    execute(url, "CREATE TABLE s (id INT, v FLOAT)", "INSERT INTO s VALUES (1, 51.507351)")
    execute(url, "CREATE TABLE other AS SELECT id AS n, v FROM s")
    table = sa.table("s", sa.column("v"))
    joined = sa.select(sa.text("s.*")).select_from(table, sa.table("other"))
    with job_instance("read") as job:
        for window in job.offset_windows("s", db=url, column="s.id", start=0, lag=0):
            with window:
                for query in (joined, sa.select(sa.distinct(table.c.v))):
                    seen.extend([*row.values()][-1] for row in window.read(query))
    assert seen == [51.50735, 51.50735]
