"""Values and set-ups that the matrix of test_values.py does not reach."""

import json
import shlex
import tracemalloc

import pytest
import sqlalchemy as sa

from etlmanage import WorkFailed
from tests.mirror.marks import each, on
from tests.support import cli, engine, sql
from tests.support.mirrors import Pair, increments, problems, series
from tests.support.values import sessions

pytestmark = pytest.mark.each_server

PACKET = 2**20


def assert_settled(pair, tables=None):
    """`verify` finds nothing, and a run has nothing to do."""
    made = len(increments())
    cli("verify", "shop")
    pair.mirror(tables)
    assert (len(increments()), problems()) == (made, [])


def in_session(url, server, turn):
    return sessions.sessions("source", server)[turn].database(url)


def advised_query(refusal):
    *_, name, query = shlex.split(str(refusal.value).partition("the command takes: ")[2])
    return {name: query}


# Zones.


@on("postgresql", "postgresql>sqlite")
def test_a_query_keeps_the_sessions_zone_beside_a_table_that_is_read_in_utc(pair):
    pair.change(
        "CREATE TABLE stays (during TSTZRANGE)",
        "INSERT INTO stays VALUES ('[2025-01-02 01:00+00,)')",
    )
    tables = ["stays", {"x": "SELECT lower(during)::date::text AS day, during FROM stays"}]
    Pair(in_session(pair.source, "postgresql", 1), pair.target).mirror(tables, job={"atomic": True})
    assert pair.in_target("SELECT day FROM x") == [("2025-01-01",)]
    assert pair.in_target("SELECT CAST(during AS TEXT) FROM stays") == [
        ('["2025-01-02 01:00:00+00",)',)
    ]
    assert_settled(Pair(in_session(pair.source, "postgresql", 1), pair.target), tables)
    cli("verify", "shop")
    assert pair.moved(tables) == {"stays": (0, 0), "x": (1, 1)}
    assert problems() == []


@on("duckdb>sqlite")
def test_instants_inside_other_values_do_not_follow_the_sessions_zone(pair):
    at = "'2025-01-02 01:00+00'::TIMESTAMPTZ"
    pair.change(f"CREATE TABLE t AS SELECT [[{at}]] a, {{'it''s': [{at}]}} b, MAP {{{at}: {at}}} c")
    Pair(in_session(pair.source, "duckdb", 1), pair.target).mirror()
    in_utc = "2025-01-02 01:00:00+00:00"
    [row] = pair.in_target("SELECT a, b, c FROM t")
    assert list(map(json.loads, row)) == [[[in_utc]], {"it's": [in_utc]}, {in_utc: in_utc}]
    assert_settled(pair)


# Values that only look alike.


@pytest.mark.parametrize(
    ("on", "type", "first", "second"),
    [
        ("postgresql", "NUMERIC", "1.0", "1.00"),
        ("postgresql", "INTERVAL", "'1 day'", "'24 hours'"),
        ("postgresql", "INT[]", "'{1,2}'", "'[2:3]={1,2}'"),
        ("postgresql", "TIMESTAMPTZ[]", "'{infinity}'", "'{{infinity}}'"),
        ("postgresql>duckdb", "FLOAT8", "'0'", "'-0'"),
        ("mariadb", "GEOMETRY", "POINT(1, 2)", "POINT(2, 1)"),
        ("mariadb", "DATE NOT NULL", "'2025-01-02'", "'0000-00-00'"),
        ("mariadb", "DATETIME NOT NULL", "'2025-01-02'", "'0000-00-00'"),
        ("mariadb", "VARCHAR(9) CHARSET cp1250", "x'41'", "x'61'"),
        ("sqlite", "", "1", "1.0"),
        ("sqlite", "", "'a'", "x'61'"),
        ("sqlite", "BOOLEAN", "1", "'yes'"),
        ("sqlite", "DATETIME", "'2025-01-02 03:04:05'", "'2025-01-02T03:04:05Z'"),
        ("sqlite", "JSON", "'[1]'", "'[1, 2]'"),
        ("sqlite", "NUMERIC(5,2)", "1.5", "1.555"),
        ("duckdb", "MAP(TEXT, TEXT)", "MAP {'a': 'b, c=d'}", "MAP {'a': 'b', 'c': 'd'}"),
    ],
)
def test_a_change_is_seen_and_arrives(pair, on, type, first, second):
    pair.change(
        f"CREATE TABLE t (id INT, c {type})", f"INSERT INTO t VALUES (1, {first}), (2, {first})"
    )
    pair.mirror()
    pair.change(f"UPDATE t SET c = {second} WHERE id = 1")
    assert pair.moved() == {"t": (1, 1)}
    shown = "quote(c)" if on == "sqlite" else "hex(c)" if type == "GEOMETRY" else "concat(c)"
    query = f"SELECT {shown} FROM t WHERE id = 1"
    [(copied,)], [(given,)] = pair.in_target(query), pair.change(query)
    if "0000" in second:
        assert copied is None
    else:
        assert copied.removesuffix(".0") == given.removesuffix(".0")
    assert_settled(pair)


@on("postgresql")
@pytest.mark.parametrize("depth", [40, 1100])
def test_verify_compares_a_deep_document(pair, depth):
    def document(innermost):
        return "'" + '{"a": [' * depth + f'"{innermost}"' + "]}" * depth + "'"

    pair.change("CREATE TABLE t (c JSONB)", f"INSERT INTO t VALUES ({document('x')})")
    pair.mirror()
    assert_settled(pair)
    pair.in_target(f"UPDATE t SET c = {document('y')}")
    cli("verify", "shop")
    pair.mirror()
    assert problems() == ["target_changed"]


@on("mariadb")
def test_a_wide_table_has_the_same_hashes_where_an_empty_text_is_null(pair):
    pair.change(f"CREATE TABLE t ({', '.join(f'c{n} INT' for n in range(60))})")
    pair.change("INSERT INTO t (c0) VALUES (1)")
    pair.mirror()
    assert_settled(Pair(in_session(pair.source, "mariadb", 2), pair.target))


@on("sqlite>postgresql")
def test_the_advised_query_keeps_all_of_a_float_and_of_bytes(pair):
    values = "(1), (0.30000000000000004), ('x'), (x'ff'), (NULL)"
    pair.change("CREATE TABLE t (c INTEGER)", f"INSERT INTO t VALUES {values}")
    with pytest.raises(WorkFailed) as refusal:
        pair.mirror()
    pair.mirror(advised_query(refusal))
    texts = [text for (text,) in pair.in_target("SELECT c FROM t ORDER BY c")]
    one, fraction = sorted(map(float, texts[:2]), reverse=True)
    assert [one, fraction, *texts[2:]] == [1, 0.30000000000000004, "X'FF'", "x", None]


# Ways to a server.


@on("postgresql")
def test_both_sides_may_be_behind_a_pooler(pair, pgbouncer):
    pair.change(
        "CREATE TABLE t (id INT PRIMARY KEY, at TIMESTAMPTZ, during TSTZRANGE, f FLOAT8)",
        f"INSERT INTO t SELECT i, now(), tstzrange(now(), NULL), i / 3.0 FROM {series(9)}",
    )
    pooled = Pair(pgbouncer.through(pair.source), pgbouncer.through(pair.target))
    settings = "SELECT name, setting FROM pg_settings WHERE name <> 'application_name'"
    before = pooled.change(settings)
    for id in range(7):  # after five, psycopg would prepare a statement
        pair.change(f"UPDATE t SET f = -f WHERE id = {id}")
        assert pooled.moved() == {"t": (1, 1) if id else (9, 0)}
    pair.assert_equal("t")
    assert_settled(pooled)
    assert pooled.change(settings) == before


@each
def test_a_users_engines_get_their_connections_back_as_they_were(pair, on):
    pair.with_orders()
    options = {} if on == "duckdb" else {"isolation_level": "AUTOCOMMIT"}
    source = engine(pair.source, poolclass=sa.QueuePool, **options)
    target = engine(pair.target, poolclass=sa.QueuePool)
    own = Pair(source, target)
    own.mirror()
    with source.begin() as connection:
        connection.exec_driver_sql("UPDATE orders SET v = 9 WHERE id = 1")
    assert own.moved() == {"orders": (1, 1)}
    assert_settled(own)
    assert source.pool.checkedout() == target.pool.checkedout() == 0
    source.dispose()
    target.dispose()
    pair.assert_equal()


# Large values.


@pytest.mark.parametrize(
    "on",
    [
        "postgresql>sqlite",
        *(
            pytest.param(on, marks=pytest.mark.exhaustive)
            for on in ("postgresql", "sqlite>mariadb", "mariadb>duckdb", "duckdb>postgresql")
        ),
    ],
)
def test_large_values_take_little_memory(pair, on):
    rows, size = 100, 10**6
    body = f"hex(zeroblob({size // 2}))" if on.startswith("sqlite") else f"repeat('0', {size})"
    pair.change(
        f"CREATE TABLE docs (id INT, body {'LONGTEXT' if on.startswith('mariadb') else 'TEXT'})",
        f"INSERT INTO docs SELECT i, {body} FROM {series(rows)}",
    )
    pair.mirror({"warm": "SELECT 1 AS one"}, job={"name": "imports"})
    tracemalloc.start()
    try:
        pair.mirror()
        pair.change("UPDATE docs SET id = -id WHERE id > 1")
        assert pair.moved() == {"docs": (rows - 1, rows - 1)}
        assert_settled(pair)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert pair.in_target("SELECT sum(length(body)) FROM docs") == [(rows * size,)]
    assert peak < rows * size * 0.6


@pytest.fixture
def shrink_packets(mariadb):
    [(usual,)] = sql(mariadb.admin_url(), "SELECT @@max_allowed_packet")
    yield lambda: sql(mariadb.admin_url(), f"SET GLOBAL max_allowed_packet = {PACKET}")
    sql(mariadb.admin_url(), f"SET GLOBAL max_allowed_packet = {usual}")


@on("mariadb>sqlite")
@pytest.mark.parametrize("type", ["LONGTEXT", "LONGTEXT CHARSET latin1", "LONGBLOB"])
def test_the_end_of_a_value_above_the_sources_packet_limit_is_hashed(pair, shrink_packets, type):
    rows = (f"(concat(repeat('x', {2 * PACKET}), '{end}'))" for end in "ab")
    pair.change(f"CREATE TABLE docs (body {type})", f"INSERT INTO docs VALUES {', '.join(rows)}")
    shrink_packets()
    pair.mirror()
    counts = "SELECT count(DISTINCT row_hash), count(DISTINCT body), min(length(body)) FROM docs"
    assert pair.in_target(counts) == [(2, 2, 2 * PACKET + 1)]


@on("sqlite>mariadb")
def test_a_row_above_the_targets_packet_limit_names_that_limit_as_the_way_out(pair, shrink_packets):
    pair.change(
        "CREATE TABLE docs (id INT PRIMARY KEY, body TEXT)",
        f"INSERT INTO docs VALUES (7, hex(zeroblob({PACKET})))",
    )
    shrink_packets()
    with pytest.raises(WorkFailed, match=r"column body .*\(id=7\).*Raise max_allowed_packet"):
        pair.mirror()
