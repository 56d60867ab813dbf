"""`make demo`: load real flights, kill the load, resume it, change the source, and compare.

It does so in both ways: with the command `etlmanage mirror`, and with scripts. It works in the
folder demo/. With DEMO_URL, the control tables and the warehouse are in that empty PostgreSQL
database instead.
"""

import os
import shlex
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import sqlalchemy as sa
from flights_data import fill, fill_other_tables, fingerprint, read_flights
from rich.console import Console

EXAMPLES = Path(__file__).parent
FOLDER = Path("demo").absolute()
ETLMANAGE = Path(sys.executable).with_name("etlmanage")
LOAD = [sys.executable, EXAMPLES / "flights.py"]
DOWNSTREAM = [sys.executable, EXAMPLES / "flights_downstream.py"]
MIRROR = "mirror nyc env:SOURCE_URL env:WAREHOUSE_URL"
KILL_AFTER = 60_000  # rows

console = Console(highlight=False, markup=False, soft_wrap=True)


def heading(text):
    console.print(f"\n{text}", style="bold cyan")


def etlmanage(command):
    console.print(f"$ etlmanage {command}", style="dim")
    subprocess.run([ETLMANAGE, *shlex.split(command)], check=True)


def scalar(engine, query):
    with engine.connect() as connection:
        return connection.scalar(query)


def totals(engine, query):
    with engine.connect() as connection:
        return map(round, connection.execute(query).one())


def count(engine, table, *where):
    return scalar(engine, sa.select(sa.func.count()).select_from(table).where(*where))


def empty_postgresql(text):
    try:
        url = sa.make_url(text)
        if url.get_backend_name() not in ("postgresql", "postgres"):
            raise ValueError("it is not a postgresql:// URL")
        url = url.set(drivername="postgresql+psycopg")
        if tables := sa.inspect(sa.create_engine(url)).get_table_names():
            raise ValueError(f"it holds tables, such as {tables[0]}")
    except (ValueError, sa.exc.SQLAlchemyError) as error:
        reason = getattr(error, "orig", error)
        sys.exit(f"The demo needs the URL of an empty PostgreSQL database: {reason}")
    return url.render_as_string(hide_password=False)


def choose_databases(url):
    """Start afresh, and name the databases in the environment, where the jobs look for them."""
    url = url and empty_postgresql(url)
    FOLDER.mkdir(exist_ok=True)
    files = {"SOURCE": "source.db", "WAREHOUSE": "warehouse.db", "ETLMANAGE": "etlmanage.db"}
    for variable, name in files.items():
        for file in FOLDER.glob(f"{name}*"):
            file.unlink()
        os.environ[f"{variable}_URL"] = f"sqlite:///{FOLDER / name}"
    os.environ["PATH"] = os.pathsep.join([str(ETLMANAGE.parent), *os.get_exec_path()])
    if url:
        os.environ["WAREHOUSE_URL"] = os.environ["ETLMANAGE_URL"] = url


def start_and_kill(command, warehouse, table):
    def rows_loaded():
        return count(warehouse, sa.table(table)) if sa.inspect(warehouse).has_table(table) else 0

    with subprocess.Popen(command) as load:
        while rows_loaded() < KILL_AFTER:
            if load.poll() is not None:
                sys.exit("The load ended before it could be killed.")
            time.sleep(0.1)
        load.kill()
    console.show_cursor()  # the progress bar had no chance to
    console.print(f"\nKilled with SIGKILL after {rows_loaded():,} flights.")


def change_source(tables):
    flights, day = tables.flights, tables.flights.c.time_hour
    late = day.between(datetime(2013, 3, 8), datetime(2013, 3, 10)) & (flights.c.origin == "JFK")
    later = {"dep_delay": flights.c.dep_delay + 30, "updated_at": datetime(2014, 1, 2, 9)}
    struck = day.between(datetime(2013, 10, 1), datetime(2013, 10, 4)) & (flights.c.carrier == "UA")
    with tables.source.begin() as connection:
        updated = connection.execute(flights.update().where(late).values(later)).rowcount
        copied = (flights.c.id + 1_000_000 if one is flights.c.id else one for one in flights.c)
        forgotten = sa.select(*copied).where(day == datetime(2013, 12, 30, 15))
        insert = flights.insert().from_select(flights.c, forgotten)
        added = connection.execute(insert.execution_options(preserve_rowcount=True)).rowcount
        deleted = connection.execute(flights.delete().where(struck)).rowcount
        connection.exec_driver_sql("ALTER TABLE planes ADD COLUMN size TEXT")
        large = connection.exec_driver_sql("UPDATE planes SET size = 'large' WHERE seats > 300")
    console.print(f"Updated {updated:,} flights of March, and deleted {deleted:,} of October.")
    console.print(f"Added {added:,} with the time of December 30, which is long loaded.")
    console.print(f"Gave the planes a new column, and filled it for {large.rowcount:,} of them.")


def compare_mirror(tables):
    """Read both sides without etlmanage. Returns each table's fingerprint."""
    originals = sa.MetaData()
    originals.reflect(tables.source)
    fingerprints = {}
    for name, table in sorted(originals.tables.items()):
        rows, checksum = fingerprints[name] = fingerprint(tables.source, table.select())
        if fingerprint(tables.warehouse, table.select()) != (rows, checksum):
            sys.exit(f"The mirror of {name} differs from the source.")
        console.print(f"{name:10} {rows:7,} rows, checksum {checksum} on both sides")
    console.print("The mirror equals its source.", style="bold green")
    return fingerprints


def compare_scripts(tables, source):
    """`source` is the fingerprint of the flights in the source."""
    staged = sa.select(*(tables.staging_flights.c[column.name] for column in tables.flights.c))
    warehouse = fingerprint(tables.warehouse, staged)
    flights, days = tables.flights.c, tables.daily_delays.c
    left = sa.select(sa.func.count(), sa.func.sum(flights.dep_delay))
    summed = sa.select(sa.func.sum(days.departures), sa.func.sum(days.departures * days.mean_delay))
    sides = {
        "source": (*source, *totals(tables.source, left.where(flights.dep_time.is_not(None)))),
        "warehouse": (*warehouse, *totals(tables.warehouse, summed)),
    }
    for name, facts in sides.items():
        line = "{:,} rows, checksum {}, {:,} departures, {:,} minutes late".format(*facts)
        console.print(f"{name:10} {line}")
    if sides["source"] != sides["warehouse"]:
        sys.exit("The warehouse differs from the source.")
    console.print("Every flight is there exactly once.", style="bold green")


def suggest(tables, url):
    summary = tables.daily_delays
    summary_id = scalar(tables.warehouse, sa.select(sa.func.max(summary.c.increment_id)))
    console.print(f"  export PATH={shlex.quote(str(ETLMANAGE.parent))}:$PATH")
    control = "THE_URL_THAT_YOU_GAVE" if url else shlex.quote(os.environ["ETLMANAGE_URL"])
    console.print(f"  export ETLMANAGE_URL={control}")
    for command, answer in [
        ("check", "is anything broken?"),
        ("report failures", "what went wrong before?"),
        ("show 1", "what happened to the killed mirror?"),
        ("status", "how far behind is each job?"),
        (f"trace {summary_id}", "where does a row of daily_delays come from?"),
        ("replay stage_flights --from 2013-12-24 --to 2013-12-27 --dry-run", "what would change?"),
    ]:
        console.print(f"  etlmanage {command:16}  # {answer}")


def main():
    url = os.environ.get("DEMO_URL")
    choose_databases(url)
    import flights_tables as tables  # it reads the environment

    heading("1. Fill a source database with five tables about the flights from New York in 2013")
    fill(tables.source, tables.flights, read_flights())
    fill_other_tables(tables.source)
    tables.metadata.create_all(tables.warehouse)

    heading("2. The first way to load is one command. Mirror all tables, and kill it partway")
    console.print(f"$ etlmanage {MIRROR}", style="dim")
    start_and_kill([ETLMANAGE, *shlex.split(MIRROR)], tables.warehouse, "flights")

    heading("3. Run the same command again: it inserts only what is missing")
    etlmanage(MIRROR)

    heading("4. The second way is a script. Load by days (examples/flights.py), and kill that too")
    start_and_kill(LOAD, tables.warehouse, tables.staging_flights.name)

    heading("5. Run the same script again: it resumes")
    subprocess.run(LOAD, check=True)
    etlmanage("list")

    heading("6. Build a core and a summary table from it (examples/flights_downstream.py)")
    subprocess.run(DOWNSTREAM, check=True)

    heading("7. Replay one week: the jobs downstream follow")
    etlmanage("replay stage_flights --from 2013-07-01 --to 2013-07-08")
    subprocess.run(LOAD, check=True)
    subprocess.run(DOWNSTREAM, check=True)

    heading("8. Change the source: the mirror, the script's copy and the sums follow")
    change_source(tables)
    etlmanage(MIRROR)
    subprocess.run([*LOAD, "2014-01-03"], check=True)
    subprocess.run(DOWNSTREAM, check=True)
    etlmanage("status")

    heading("9. Have etlmanage compare each value of the mirror with the source")
    etlmanage(f"verify nyc -- etlmanage {MIRROR}")

    heading("10. Compare the warehouse with the source, without etlmanage")
    fingerprints = compare_mirror(tables)
    compare_scripts(tables, fingerprints["flights"])

    heading("Now ask the control database yourself")
    suggest(tables, url)


if __name__ == "__main__":
    main()
