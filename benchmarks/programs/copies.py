"""Ways to copy the flights from PostgreSQL to PostgreSQL. Each imports only what it needs."""

import sys
from datetime import datetime
from itertools import pairwise

from peers import own_peak_memory, sling

how, source, target, state, *settings = sys.argv[1:]
MONTHS = [datetime(2013 + month // 12, month % 12 + 1, 1) for month in range(14)]


def limit():
    import psycopg

    with psycopg.connect(source) as reader, psycopg.connect(target) as writer:
        for id, (start, end) in enumerate(pairwise(MONTHS)):
            month = f"SELECT *, {id} FROM flights WHERE time_hour >= %s AND time_hour < %s"
            with (
                reader.cursor().copy(f"COPY ({month}) TO STDOUT", [start, end]) as rows,
                writer.cursor().copy("COPY staging_flights FROM STDIN") as copy,
            ):
                for row in rows:
                    copy.write(row)
            writer.commit()


def by_etlmanage(table, column, declared, rows=lambda found: found, size="1mo"):
    from etlmanage import job_instance

    end = settings[0] if settings else MONTHS[-1]
    with job_instance("flights", url=state, target=target, **declared) as job:
        tracked = {"db": source, "column": column, "timezone": "UTC"}
        for window in job.time_windows("flights", start=MONTHS[0], end=end, size=size, **tracked):
            with window:
                window.write(table, rows(window.read()))


def appending(**how):
    by_etlmanage("staging_flights", "flights.time_hour", {"tables": ["staging_flights"]}, **how)


def by_dlt(table, column, *, fastest, **hints):
    import dlt
    from dlt.sources.sql_database import sql_table

    url = source if fastest else source.replace("postgresql://", "postgresql+psycopg2://")
    backend = {"backend": "connectorx"} if fastest else {}
    cursor = dlt.sources.incremental(column)
    flights = sql_table(url, table=table, incremental=cursor, **backend)
    flights.apply_hints(**hints)
    name, destination = state.rpartition("/")[2], dlt.destinations.postgres(target)
    pipeline = dlt.pipeline(name, "pipelines", destination=destination, dataset_name="warehouse")
    pipeline.run(flights, **{"loader_file_format": "parquet"} if fastest else {})


def by_sling(table, column, *options):
    load = ["--src-stream", f"public.{table}", "--tgt-object", f"warehouse.{table}"]
    return sling(source, target, *load, "--mode", "incremental", "--update-key", column, *options)


def each(rows):
    yield from rows


MERGE = {"write_disposition": "merge", "primary_key": "id"}
peak_memory = {
    "limit": limit,
    "etlmanage": appending,
    "etlmanage, ten months": lambda: appending(size="10mo"),
    "dicts": lambda: appending(rows=each),
    "dicts, ten months": lambda: appending(rows=each, size="10mo"),
    "keys": lambda: by_etlmanage(
        "keyed_flights", "live_flights.updated_at", {"keys": {"keyed_flights": "id"}}
    ),
    "dlt": lambda: by_dlt("flights", "time_hour", fastest=False),
    "dlt fastest": lambda: by_dlt("flights", "time_hour", fastest=True),
    "dlt merge": lambda: by_dlt("live_flights", "updated_at", fastest=True, **MERGE),
    "sling": lambda: by_sling("flights", "time_hour"),
    "sling merge": lambda: by_sling("live_flights", "updated_at", "--primary-key", "id"),
}[how]()
print(peak_memory or own_peak_memory())
