"""The main job on real data: the 336,776 flights of nycflights13."""

import random
import shlex
import signal
import time

import pytest
import sqlalchemy as sa

from tests.support import Scripts, cli, engine, sql, wait_until
from tests.support.examples import EXAMPLES, database_settings

FLIGHTS = 336_776
DAYS = 366  # in UTC, the last evening's flights leave in 2014

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def source_url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flights")
    url = f"sqlite:///{folder}/source.db"
    with Scripts(folder) as script:
        script.run(
            """
            from flights_data import fill, read_flights
            from flights_tables import flights, source
            fill(source, flights, read_flights())
            """,
            env=database_settings(url, url) | {"PYTHONPATH": EXAMPLES},
        )
    assert sql(url, "SELECT count(*) FROM flights") == [(FLIGHTS,)]
    return url


def row_hashes(url, table, columns):
    query = sa.table(table, *(sa.column(*column) for column in columns)).select()
    with engine(url).connect() as connection:
        return sorted(hash(repr(tuple(row))) for row in connection.execute(query))


@pytest.mark.matrix
@pytest.mark.servers("postgresql")  # the demo kills it on SQLite
def test_flights_load_killed_ten_times_ends_with_every_flight_once(
    script, control_url, source_url, target_url
):
    settings = database_settings(target_url, source_url)
    assert cli("db", "upgrade").exit_code == 0
    chance = random.Random(2013)
    done = sa.text("SELECT count(*) FROM etl_increments WHERE status = 'done'")

    with engine(control_url, isolation_level="AUTOCOMMIT").connect() as control:
        for day in sorted(chance.sample(range(300), 10)):
            goal = max(day, control.scalar(done) + 1)
            load = script.spawn(EXAMPLES / "flights.py", env=settings)
            wait_until(lambda: control.scalar(done) >= goal or load.returncode is not None)  # noqa: B023
            time.sleep(chance.uniform(0, 0.03))  # somewhere within a window
            assert load.kill() == -signal.SIGKILL, load
    load = script.spawn(EXAMPLES / "flights.py", env=settings)
    assert load.wait(timeout=200) == 0, load

    columns = [
        (c["name"], c["type"]) for c in sa.inspect(engine(source_url)).get_columns("flights")
    ]
    expected = row_hashes(source_url, "flights", columns)
    assert row_hashes(target_url, "staging_flights", columns) == expected
    runs = sql(control_url, "SELECT status FROM etl_instances ORDER BY id")
    assert runs == [("dead",)] * 10 + [("succeeded",)]
    ledger = "SELECT status, count(source), sum(count_output) FROM etl_increments GROUP BY status"
    assert sql(control_url, ledger) == [("done", DAYS, FLIGHTS)]


@pytest.mark.matrix
def test_demo_verifies_its_warehouse_and_suggests_commands_that_work(script, tmp_path):
    demo = script.spawn(EXAMPLES / "demo.py", env={"DEMO_URL": None})
    assert demo.wait(timeout=380) == 0, demo

    assert "Every flight is there exactly once." in demo.lines
    warehouse, control = (f"sqlite:///{tmp_path}/demo/{n}.db" for n in ("warehouse", "etlmanage"))
    left = sql(
        f"sqlite:///{tmp_path}/demo/source.db", "SELECT count(*), count(dep_time) FROM flights"
    )
    copied = "SELECT count(*), (SELECT sum(departures) FROM daily_delays) FROM staging_flights"
    assert sql(warehouse, copied) == left
    assert left[0][0] < FLIGHTS
    runs = "SELECT job, status, count(*) FROM etl_instances GROUP BY 1, 2 ORDER BY 1, 2"
    assert sql(control, runs) == [
        ("core_departures", "succeeded", 3),
        ("nyc", "dead", 1),
        ("nyc", "succeeded", 3),
        ("stage_flights", "dead", 1),
        ("stage_flights", "succeeded", 3),
        ("summarise_delays", "succeeded", 3),
    ]
    assert "The mirror equals its source." in demo.lines
    assert "in 5 mirrored tables" in demo.stdout
    assert sql(warehouse, "SELECT count(*), count(dep_time) FROM flights") == left
    assert sql(warehouse, "SELECT count(*), count(size) FROM planes") == [(3322, 197)]
    first_load = "SELECT attempts, count_output FROM etl_increment WHERE item_key = 'flights'"
    assert sql(control, f"{first_load} ORDER BY id")[0] == (2, FLIGHTS)
    replayed = (
        "SELECT count(*) FROM etl_increments WHERE job = 'summarise_delays' AND generation > 1"
    )
    assert sql(control, replayed) == [(7 + 3 + 4 + 1,)]

    suggested = [shlex.split(line, comments=True) for line in demo.lines if "  # " in line]
    assert len(suggested) == 6
    for _, *arguments in suggested:
        result = cli(*arguments, env={"ETLMANAGE_URL": control})
        assert result.exit_code == 0, (arguments, result.output)


@pytest.mark.servers("postgresql")
def test_demo_leaves_a_database_that_is_in_use_alone(script, new_database):
    url = new_database()
    sql(url, "CREATE TABLE precious (id INTEGER)")

    demo = script.run(EXAMPLES / "demo.py", env={"DEMO_URL": url}, check=False)

    assert demo.returncode == 1
    assert "empty PostgreSQL database: it holds tables, such as precious" in demo.stderr
    assert sa.inspect(engine(url)).get_table_names() == ["precious"]
