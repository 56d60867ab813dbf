"""MariaDB's values, read and written with each driver and under any settings of the session."""

import shutil
import subprocess
import tracemalloc
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID
from zoneinfo import TZPATH

import pytest
import sqlalchemy as sa

from etlmanage import RowsRefused, job_instance
from tests.support import MariaDb, sql

UTC = timezone.utc
SUMMER = datetime(2025, 7, 1, 10, tzinfo=UTC)
REPEATED = [datetime(2025, 10, 26, hour, 30, tzinfo=UTC) for hour in (0, 1)]
"""Both are 02:30 in Berlin."""
MODES = [
    "",
    "EMPTY_STRING_IS_NULL,NO_BACKSLASH_ESCAPES",
    "ANSI,PAD_CHAR_TO_FULL_LENGTH,TIME_ROUND_FRACTIONAL",
]
pytestmark = pytest.mark.filterwarnings("ignore:Did not recognize type")
both_ways = pytest.mark.parametrize("keyed", [False, True], ids=["plain", "keyed"])


@pytest.fixture(autouse=True)
def _control(tmp_path, monkeypatch):
    monkeypatch.setenv("ETLMANAGE_URL", f"sqlite:///{tmp_path}/control.db")


@pytest.fixture(params=["pymysql", "mysqldb", "mysqlconnector"])
def driver(request):
    if request.param == "mysqldb":
        pytest.importorskip("MySQLdb")  # it is built from source, so only CI installs it
    return request.param


@pytest.fixture
def session():
    """`session(url, driver, time_zone=...)` is an engine whose sessions have those settings."""
    engines = []

    def make(url, driver="pymysql", **settings):
        engine = sa.create_engine(url.replace("://", f"+{driver}://", 1))

        @sa.event.listens_for(engine, "connect", insert=True)
        def change(connection, _):
            cursor = connection.cursor()
            for name, value in settings.items():
                cursor.execute(f"SET SESSION {name} = {value!r}")
            connection.commit()

        engines.append(engine)
        return engine

    yield make
    for engine in engines:
        engine.dispose()


@pytest.fixture(scope="module")
def berlin(mariadb):
    """The name of that zone, which the server now knows."""
    program = shutil.which("mariadb-tzinfo-to-sql") or pytest.skip("no mariadb-tzinfo-to-sql")
    url = mariadb.admin_url()
    if not sql(url, "SELECT 1 FROM mysql.time_zone_name WHERE name = 'Europe/Berlin'"):
        command = [program, "--skip-write-binlog", f"{TZPATH[0]}/Europe/Berlin", "Europe/Berlin"]
        script = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        engine = sa.create_engine(url.replace("://", "+pymysql://", 1))
        with engine.begin() as connection:
            for statement in map(str.strip, script.split(";")):
                if statement.startswith(("INSERT", "SET @time_zone_id")):
                    connection.exec_driver_sql(statement)
        engine.dispose()
    return "Europe/Berlin"


def source_with(server, kind, *literals):
    url = server.new_database()
    sql(url, f"CREATE TABLE t (id INT PRIMARY KEY, day DATE, v {kind})")
    for id, literal in enumerate(literals, 1):
        sql(url, f"INSERT INTO t (id, day, v) VALUES ({id}, '2025-01-01', {literal})")
    return url


def target_with(server, kind):
    url = server.new_database()
    sql(url, f"CREATE TABLE t (id INT PRIMARY KEY, day DATE, increment_id BIGINT, v {kind})")
    return url


def declared(keyed):
    return {"keys": {"t": "id"}} if keyed else {"tables": ["t"]}


def windows(job, source, zone="UTC"):
    day = {"start": "2025-01-01", "end": "2025-01-02", "size": "1d", "lag": "1h"}
    return job.time_windows("t", db=source, column="t.day", timezone=zone, **day)


def copy(source, target, *, keyed=False, in_chunks=False, name="copy"):
    with job_instance(name, target=target, **declared(keyed)) as job:
        for window in windows(job, source):
            with window:
                for rows in (
                    window.chunks(window.read(), size=100) if in_chunks else [window.read()]
                ):
                    window.write("t", rows)


def read(source, query=None, name="read"):
    with job_instance(name) as job:
        for window in windows(job, source):
            with window:
                rows = list(window.read(query))
    return rows


def write(target, *values, keyed=False):
    with job_instance("write", target=target, **declared(keyed)) as job:
        job.write("t", [{"id": id, "v": value} for id, value in enumerate(values, 1)])


def stored(url, expression="v"):
    return [value for (value,) in sql(url, f"SELECT {expression} FROM t ORDER BY id")]


def table_of(cases, place):
    return ", ".join(f"c{number} {case[place]}" for number, case in enumerate(cases))


ID = "00112233-4455-1677-8899-aabbccddeeff"
# MariaDB's type and literal, PostgreSQL's type and its text for the value.
INTO_POSTGRESQL = [
    ("FLOAT", "16777216", "real", "1.6777216e+07"),
    ("FLOAT", "51.507351", "real", "51.50735"),
    ("FLOAT", "51.507351", "numeric", "51.50735"),
    ("DOUBLE", "0.30000000000000004", "float8", "0.30000000000000004"),
    ("BIGINT UNSIGNED", "18446744073709551615", "numeric", "18446744073709551615"),
    ("BIT(1)", "1", "boolean", "true"),
    ("BIT(1)", "0", "boolean", "false"),
    ("BIT(10)", "5", "bit(10)", "0000000101"),
    ("BIT(8)", "5", "text", "00000101"),
    ("BINARY(16)", f"X'{UUID(ID).hex}'", "uuid", ID),
    ("UUID", f"'{ID}'", "uuid", ID),
    ("INET6", "'::1'", "inet", "::1/128"),
    ("DATETIME", "'0000-00-00 00:00:00'", "timestamp", None),
    ("TIMESTAMP NULL", "'0000-00-00 00:00:00'", "timestamptz", None),
    ("DATE", "'0000-00-00'", "date", None),
    ("DATE", "'2025-00-15'", "text", "2025-00-15"),
    ("DATETIME(2)", "'2025-01-02 03:04:05.06'", "timestamp", "2025-01-02 03:04:05.06"),
    ("TIME", "'25:30:00'", "interval", "25:30:00"),
    ("TIME(1)", "'-00:00:00.5'", "interval", "-00:00:00.5"),
    ("TIME", "'23:59:59'", "time", "23:59:59"),
    ("YEAR", "2025", "int", "2025"),
    ("INT INVISIBLE", "7", "int", "7"),
    ("SET('a','b')", "'a,b'", "text", "a,b"),
    ("SET('a','b')", "''", "text", ""),
    ("CHAR(5)", "'ab'", "text", "ab"),
    ("VARCHAR(5) COLLATE utf8mb4_bin", "'é😀 '", "text", "é😀 "),
    ("JSON", "'[0.12345678901234567890123]'", "jsonb", "[0.12345678901234567890123]"),
    ("JSON", "'null'", "jsonb", "null"),
    ("JSON", "'\"[1]\"'", "jsonb", '"[1]"'),
]


@pytest.mark.parametrize("in_chunks", [False, True], ids=["whole", "chunks"])
def test_values_reach_postgresql(mariadb, postgres, session, driver, in_chunks):
    source, target = mariadb.new_database(), postgres.new_database()
    names = [f"c{number}" for number in range(len(INTO_POSTGRESQL))]
    literals = ", ".join(case[1] for case in INTO_POSTGRESQL).replace(":", r"\:")
    sql(source, f"CREATE TABLE t (id INT PRIMARY KEY, day DATE, {table_of(INTO_POSTGRESQL, 0)})")
    sql(source, f"INSERT INTO t (id, day, {', '.join(names)}) VALUES (1, '2025-01-01', {literals})")
    sql(source, "INSERT INTO t (id, day) VALUES (2, '2025-01-01')")
    sql(target, f"CREATE TABLE t (id int, day date, {table_of(INTO_POSTGRESQL, 2)})")
    sql(target, "ALTER TABLE t ADD increment_id bigint")
    copy(session(source, driver, sql_mode=",".join(MODES[1:])), target, in_chunks=in_chunks)
    texts = ", ".join(f"CAST({name} AS text)" for name in names)
    values, nulls = sql(target, f"SELECT {texts} FROM t ORDER BY id")
    assert list(values) == [case[3] for case in INTO_POSTGRESQL]
    assert set(nulls) == {None}


@pytest.mark.parametrize(
    ("kind", "literal", "into"),
    [("TIME", "'25:30:00'", "time"), ("TIME", "'-01:00:00'", "time"), ("DATE", "20250015", "date")],
)
def test_what_postgresql_has_no_value_for_is_refused(mariadb, postgres, kind, literal, into):
    with pytest.raises(RowsRefused, match=r"t cannot take column v .*\(id=1\)"):
        copy(source_with(mariadb, kind, literal), target_with(postgres, into))


def test_bits_and_zero_dates_reach_sqlite_as_numbers_and_null(mariadb, sqlite):
    bits, dates = target_with(sqlite, "BOOLEAN"), target_with(sqlite, "DATETIME")
    copy(source_with(mariadb, "BIT(1)", 1, 0), bits, name="bits")
    copy(source_with(mariadb, "DATETIME", 0), dates, name="dates")
    assert (stored(bits), stored(dates)) == ([1, 0], [None])


# A type and a literal.
OWN = [
    ("FLOAT", "51.507351"),
    ("FLOAT", "3.4028234e38"),
    ("FLOAT(7,2)", "12345.67"),
    ("DOUBLE", "5e-324"),
    ("DECIMAL(65,30)", "0.000000000000000000000000000001"),
    ("BIT(64)", "18446744073709551615"),
    ("TIME", "'-00:30:00'"),
    ("TIME(6)", "'-838:59:59.999999'"),
    ("DATETIME(6)", "'0001-01-01 00:00:00.000001'"),
    ("TIMESTAMP(6) NULL", "'2038-01-19 03:14:07.999999'"),
    ("YEAR", "0"),
    ("VARCHAR(9)", "''"),
    ("VARCHAR(9)", "CONCAT(CHAR(92, 39, 0, 37 USING utf8mb4), 's😀 ')"),
    ("CHAR(9)", "'a'"),
    ("BLOB", "X'005c27ff'"),
    ("BLOB", "''"),
    ("ENUM('2','1','it''s','a\\\\b')", "'1'"),
    ("ENUM('2','1','it''s','a\\\\b')", "3"),
    ("ENUM('2','1','it''s','a\\\\b')", "4"),
    ("ENUM('😀')", "1"),
    ("SET('a','b')", "'a,b'"),
    ("SET('a','b')", "''"),
    ("JSON", "'1.10'"),
    ("UUID", f"'{ID}'"),
    ("INET6", "'::1'"),
    ("POINT", "POINT(1, 2)"),
    ("INT INVISIBLE", "7"),
]


@pytest.mark.parametrize("mode", MODES)
def test_values_reach_mariadb_in_any_mode(mariadb, session, driver, mode):
    source = mariadb.new_database()
    names = [f"c{number}" for number in range(len(OWN))]
    columns = f"id INT PRIMARY KEY, day DATE, twice INT AS (2 * id), {table_of(OWN, 0)}"
    literals = ", ".join(literal for _, literal in OWN).replace(":", r"\:")
    sql(source, f"CREATE TABLE t ({columns})")
    sql(source, f"INSERT INTO t (id, day, {', '.join(names)}) VALUES (1, '2025-01-01', {literals})")
    everything = f"SELECT c0 * 1e0, c1 * 1e0, twice, {', '.join(names)} FROM t"
    for keyed in (False, True):
        target = mariadb.new_database()
        sql(target, f"CREATE TABLE t ({columns}, increment_id BIGINT)")
        ends = (session(url, driver, sql_mode=mode) for url in (source, target))
        copy(*ends, keyed=keyed, in_chunks=keyed, name=f"copy_{keyed}")
        assert list(*sql(target, everything)) == list(*sql(source, everything))


UNFIT = [
    ("TINYINT UNSIGNED", -1),
    ("DECIMAL(4,2) UNSIGNED", Decimal("-1.00")),
    ("YEAR", 25),
    ("FLOAT", 1e39),
    ("FLOAT(4,2)", 123.0),
    ("DOUBLE", float("nan")),
    ("ENUM('a','b')", "A"),
    ("ENUM('a','b')", "2"),
    ("SET('a','b')", "3"),
    ("BINARY(4)", b"ab"),
    ("BIT(2)", 4),
    ("BIT(8)", b"\x01\x00"),
    ("VARCHAR(2)", "ab "),
    ("TINYTEXT", "é" * 127 + "  "),
    ("VARCHAR(9) CHARSET latin1", "ж"),
    ("VARCHAR(9) CHARSET utf8mb3", "😀"),
    ("DATE", "20255-01-01"),
    ("DATE", datetime(2025, 1, 1, 12)),
    ("TIME", timedelta(hours=839)),
    ("TIMESTAMP NULL", datetime(1970, 1, 1, tzinfo=UTC)),
    ("TIMESTAMP NULL", datetime(2200, 1, 1, tzinfo=UTC)),
    ("UUID", "abc"),
    ("INET6", "abc"),
]


def test_a_value_that_does_not_fit_is_refused_without_strict_mode(mariadb, session, driver):
    url = mariadb.new_database()
    sql(url, f"CREATE TABLE t (id INT PRIMARY KEY, increment_id BIGINT, {table_of(UNFIT, 0)})")
    target = session(url, driver, sql_mode="")
    for number, (_, value) in enumerate(UNFIT):
        name = f"c{number}"
        with pytest.raises(RowsRefused, match=r"row 2 \(id=8\)") as refusal:
            with job_instance(name, target=target, tables=["t"]) as job:
                job.write("t", [{"id": 7, name: None}, {"id": 8, name: value}])
        assert name in str(refusal.value)
    assert stored(url, "id") == []


@pytest.mark.parametrize("mode", ["", "TIME_ROUND_FRACTIONAL"])
def test_a_scripts_time_is_rounded_in_any_mode(mariadb, session, mode):
    target = target_with(mariadb, "DATETIME")
    write(session(target, sql_mode=mode), datetime(2025, 1, 1, 12, 0, 0, 750_000))
    assert stored(target) == [datetime(2025, 1, 1, 12, 0, 1)]


def test_a_uuid_becomes_its_bytes(mariadb):
    target = target_with(mariadb, "BINARY(16)")
    copy(source_with(mariadb, "UUID", repr(ID)), target, in_chunks=True)
    assert stored(target) == [UUID(ID).bytes]


def test_null_does_not_become_the_current_time(mariadb):
    with pytest.raises(RowsRefused, match=r"column v .*\(id=2\).*Let the column take NULL"):
        write(target_with(mariadb, "TIMESTAMP NOT NULL"), SUMMER, None)


def test_the_refused_row_is_named_in_a_later_statement(mariadb, session, driver):
    target = session(target_with(mariadb, "LONGTEXT CHARSET latin1"), driver)
    with pytest.raises(RowsRefused, match=r"row 13 \(id=13\)"):
        write(target, *["x" * 400_000] * 12, "ж")


def test_other_values_are_spelled_in_a_text_as_an_insert_does(mariadb):
    values = [True, 1.0, 0.1, 1e14, 1e15, 1234567890123456.8, 1.5e22, 1e-7, 1.5e-15, 1e-16]
    values += [timedelta(hours=25, microseconds=500), -timedelta(minutes=30), time(1, 2, 3, 400)]
    values += [date(2025, 1, 2), datetime(2025, 1, 2, 3, 4, 5, 600), Decimal("1E-7")]
    written, inserted = target_with(mariadb, "TEXT"), target_with(mariadb, "TEXT")
    write(written, *values)
    for id, value in enumerate(values):
        sql(inserted, "INSERT INTO t (id, v) VALUES (:id, :v)", id=id, v=value)
    assert stored(written) == stored(inserted)


@both_ways
def test_key_zero_is_not_renumbered(mariadb, postgres, session, driver, keyed):
    source, target = source_with(postgres, "int"), target_with(mariadb, "INT")
    sql(source, "INSERT INTO t VALUES (0, '2025-01-01', 0), (5, '2025-01-01', 5)")
    sql(target, "ALTER TABLE t MODIFY id INT AUTO_INCREMENT")
    engine = session(target, driver, sql_mode="")
    copy(source, engine, keyed=keyed)
    assert stored(target, "id") == [0, 5]
    with engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT @@sql_mode").scalar() == ""


def test_a_late_row_with_key_zero_is_not_renumbered(mariadb, sqlite):
    source, target = source_with(sqlite, "INT", 1), target_with(mariadb, "INT")
    sql(source, "CREATE INDEX by_day ON t (day)")
    sql(target, "ALTER TABLE t MODIFY id INT AUTO_INCREMENT")
    copy(source, target)
    sql(source, "INSERT INTO t VALUES (0, '2025-01-01', 0)")
    copy(source, target)
    assert stored(target, "id") == [0, 1]


def test_a_batch_larger_than_a_packet_arrives(mariadb, session, driver):
    target = target_with(mariadb, "LONGTEXT")
    write(session(target, driver), *["x" * 10**6] * 32)
    assert stored(target, "length(v)") == [10**6] * 32


def test_a_slow_target_does_not_break_the_source_off(mariadb, postgres, session):
    source, target = source_with(mariadb, "TEXT"), target_with(postgres, "text")
    sql(source, "INSERT INTO t SELECT seq, '2025-01-01', repeat('x', 10000) FROM seq_1_to_4000")
    sql(
        target,
        "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN PERFORM pg_sleep(3); RETURN NEW; END'",
    )
    sql(
        target,
        "CREATE TRIGGER slow BEFORE INSERT ON t FOR EACH ROW WHEN (NEW.id = 1) "
        "EXECUTE FUNCTION slow()",
    )
    copy(session(source, net_write_timeout=1), target)
    assert sql(target, "SELECT count(*) FROM t") == [(4000,)]


def test_reading_takes_little_memory(mariadb, session, driver):
    source = source_with(mariadb, "LONGTEXT")
    sql(source, "INSERT INTO t SELECT seq, '2025-01-01', repeat('x', 500000) FROM seq_1_to_120")
    with job_instance("read") as job:
        for window in windows(job, session(source, driver)):
            with window:
                tracemalloc.start()
                try:
                    size = sum(len(row["v"]) for row in window.read())
                    _, peak = tracemalloc.get_traced_memory()
                finally:
                    tracemalloc.stop()
    assert size == 60 * 10**6
    assert peak < size / 2


@pytest.mark.parametrize("charset", ["latin1", "utf8"])
def test_a_narrow_connection_reads_every_character(mariadb, session, driver, charset):
    source = session(f"{source_with(mariadb, 'TEXT', repr('é😀'))}?charset={charset}", driver)
    assert [row["v"] for row in read(source)] == ["é😀"]
    with source.connect() as connection:
        asked = connection.exec_driver_sql("SELECT @@character_set_results, 'é'").one()
    assert tuple(asked) == (charset.replace("utf8", "utf8mb3"), "é")


def test_a_query_keeps_its_order_and_its_floats(mariadb, session, driver):
    source = session(source_with(mariadb, "FLOAT", 16777216, 51.507351, 16777215), driver)
    table = sa.table("t", sa.column("id"), sa.column("v", sa.Float))
    lists = [
        [table.c.v],
        [sa.func.coalesce(table.c.v), table.c.v],
        [sa.func.coalesce(table.c.v, table.c.v).label("v")],
        [sa.text("t.*")],
        [sa.text("id, t.v")],
        [sa.text("DISTINCT IF(id IN (1, 2, 3), v, v) AS `v` /* , id v */, id, day")],
        [sa.literal_column("v AS w"), sa.literal_column("v")],
        [sa.text("COALESCE(v)v")],
    ]
    for number, columns in enumerate(lists):
        query = sa.select(*columns).select_from(table).order_by(table.c.id.desc())
        rows = read(source, query, f"read_{number}")
        assert [row["v"] for row in rows] == [16777215, 51.50735, 16777216]


@pytest.mark.parametrize(
    ("kind", "literal"),
    [("TIMESTAMP", "'2025-07-01 10:00'"), ("TIME", "'-25:30'"), ("BIT(9)", "257"), ("JSON", "1")],
)
def test_a_script_gets_what_its_driver_gives_and_takes(mariadb, session, driver, kind, literal):
    urls = source_with(mariadb, kind, literal), target_with(mariadb, kind)
    source, target = (session(url, driver, time_zone="+02:00") for url in urls)
    [row] = read(source)
    with source.connect() as connection:
        assert row["v"] == connection.exec_driver_sql("SELECT v FROM t").scalar()
    with job_instance("insert", target=target, tables=["t"]) as job:
        insert = sa.text("INSERT INTO t (id, v, increment_id) VALUES (1, :v, :id)")
        job.connection.execute(insert, {"v": row["v"], "id": job.increment_id})
    assert stored(urls[1]) == stored(urls[0])


@pytest.mark.parametrize("in_chunks", [False, True], ids=["whole", "chunks"])
def test_a_timestamp_is_read_as_its_instant(mariadb, postgres, session, driver, berlin, in_chunks):
    instants = [SUMMER, *REPEATED]
    source = source_with(mariadb, "TIMESTAMP(3)", *(f"'{at:%F %T}'" for at in instants))
    for number, zone in enumerate(["+02:00", berlin]):
        target = target_with(postgres, "timestamptz")
        engine = session(source, driver, time_zone=zone)
        copy(engine, target, in_chunks=in_chunks, name=f"copy_{number}")
        assert stored(target) == instants


@both_ways
def test_an_instant_is_stored_in_any_zone(mariadb, postgres, session, driver, berlin, keyed):
    instants = [SUMMER, *REPEATED]
    url = source_with(postgres, "timestamptz", *(f"'{at}'" for at in instants))
    source = session(url, "psycopg", timezone=berlin)
    for zone, hours in {"-03:00": [7, 21, 22], berlin: [12, 2, 2]}.items():
        target = target_with(mariadb, "TIMESTAMP NULL, seen INT")
        sql(target, "CREATE TRIGGER see BEFORE INSERT ON t FOR EACH ROW SET NEW.seen = HOUR(NEW.v)")
        copy(source, session(target, driver, time_zone=zone), keyed=keyed, name=f"copy_{hours[0]}")
        assert stored(target, "UNIX_TIMESTAMP(v)") == [at.timestamp() for at in instants]
        assert stored(target, "seen") == hours


def test_the_repeated_hour_is_updated_and_makes_two_keys(mariadb, session, berlin):
    url = mariadb.new_database()
    sql(url, "CREATE TABLE t (id TIMESTAMP PRIMARY KEY, v TIMESTAMP NULL, increment_id BIGINT)")
    for values in (REPEATED, REPEATED[::-1]):
        with job_instance("a", target=session(url, time_zone=berlin), keys={"t": "id"}) as job:
            job.write("t", [{"id": id, "v": v} for id, v in zip(REPEATED, values, strict=True)])
        assert stored(url, "UNIX_TIMESTAMP(v)") == [at.timestamp() for at in values]


def test_an_instant_needs_no_right_to_temporary_tables(mariadb, session, berlin):
    url = target_with(mariadb, "TIMESTAMP NULL")
    write(url)
    role = mariadb.new_role(url, "SELECT, INSERT, UPDATE, DELETE")
    with job_instance("limited", target=session(role, time_zone=berlin), tables=["t"]) as job:
        job.write("t", [{"id": id, "v": at} for id, at in enumerate(REPEATED)])
    assert stored(url, "UNIX_TIMESTAMP(v)") == [at.timestamp() for at in REPEATED]


def test_a_user_who_may_only_read_gets_json_as_documents(mariadb, postgres):
    source = mariadb.new_role(source_with(mariadb, "JSON", "'null'", "'12'"), "SELECT")
    target = target_with(postgres, "jsonb")
    copy(source, target, in_chunks=True)
    assert stored(target, "jsonb_typeof(v)") == ["null", "number"]


def test_a_time_gains_a_zone_only_if_that_is_known(postgres):
    source = source_with(postgres, "timestamp", "'2025-07-01 12:00'")
    target = target_with(postgres, "timestamptz")

    def load(**zone):
        with job_instance("copy", target=target, tables=["t"]) as job:
            for window in windows(job, source, "Europe/Berlin"):
                with window:
                    window.write("t", window.read(), **zone)

    with pytest.raises(RowsRefused, match=r"column v .*\(id=1\).*timezone="):
        load()
    load(timezone="Europe/Berlin")
    assert stored(target) == [SUMMER]


def test_a_time_without_a_zone_is_in_that_of_the_servers_machine(monkeypatch):
    monkeypatch.setenv("TZ", "Europe/Berlin")
    with MariaDb(default_time_zone="SYSTEM") as server:
        target = target_with(server, "TIMESTAMP NULL")
        write(target, datetime(2025, 7, 1, 12), REPEATED[0], datetime(2025, 10, 26, 2, 30))
        assert stored(target, "UNIX_TIMESTAMP(v)") == [at.timestamp() for at in (SUMMER, *REPEATED)]
