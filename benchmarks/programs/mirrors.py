"""Ways to make every table of a target equal to its source. Each imports only what it needs."""

import sys

from peers import own_peak_memory, sling

how, source, target, state = sys.argv[1:]


def by_etlmanage():
    from etlmanage.cli import main

    main(["mirror", "flights", source, target, "--url", state], standalone_mode=False)


def limit():
    """Only for the flights, into a table that has no index."""
    import psycopg

    with psycopg.connect(source) as reader, psycopg.connect(target) as writer:
        writer.execute("TRUNCATE live_flights")
        with (
            reader.cursor().copy("COPY live_flights TO STDOUT") as rows,
            writer.cursor().copy("COPY live_flights FROM STDIN") as copy,
        ):
            for row in rows:
                copy.write(row)


def by_dlt():
    import dlt
    from dlt.sources.sql_database import sql_database

    tables = sql_database(source.replace("mysql:", "mysql+pymysql:"), backend="connectorx")
    is_sqlite = target.startswith("sqlite")
    destination = dlt.destinations.sqlalchemy if is_sqlite else dlt.destinations.postgres
    pipeline = dlt.pipeline(
        state.rpartition("/")[2],
        "pipelines",
        destination=destination(target),
        dataset_name="main" if is_sqlite else "public",
    )
    pipeline.run(tables, write_disposition="replace", loader_file_format="parquet")


def by_sling():
    """Truncating is faster than its full refresh."""
    schemas = {"postgresql": "public", "sqlite": "main"}
    source_schema = schemas.get(source.partition(":")[0]) or source.rpartition("/")[2]
    target_object = schemas[target.partition(":")[0]] + ".{stream_table}"
    load = ["--src-stream", f"{source_schema}.*", "--tgt-object", target_object]
    return sling(source, target, *load, "--mode", "truncate", SLING_DIRECT_INSERT="true")


peak_memory = {
    "etlmanage": by_etlmanage,
    "limit": limit,
    "dlt": by_dlt,
    "sling": by_sling,
}[how]()
print(peak_memory or own_peak_memory())
