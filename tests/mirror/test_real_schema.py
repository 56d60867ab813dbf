"""What PostgreSQL itself ships: views with domains, and tables with arrays and types of its own.

`make applications` does the same with the tables of Airflow, procrastinate and pgbench.
"""

from tests.mirror.marks import on
from tests.support.mirrors import SERVERS
from tests.support.real_schemas import mirror_and_verify

ORIGINS = [
    *("information_schema.domains", "information_schema.sequences"),
    *("pg_catalog.pg_namespace", "pg_catalog.pg_index", "pg_catalog.pg_constraint"),
    *("pg_catalog.pg_attrdef", "pg_catalog.pg_enum"),
]
TABLES = {f"copy_of_{origin.partition('.')[2]}": origin for origin in ORIGINS}


@on(*(f"postgresql>{target}" for target in SERVERS))
def test_the_servers_own_catalog_is_mirrored_and_followed(pair):
    mirror_and_verify(pair, TABLES, "catalog")
    pair.change(
        "CREATE TYPE mood AS ENUM ('sad', 'so so')",
        "CREATE DOMAIN price AS NUMERIC(6, 2) CHECK (VALUE > 0)",
        "CREATE TABLE t (id SERIAL, at DATE, PRIMARY KEY (id, at))",
        "GRANT CREATE ON SCHEMA public TO PUBLIC",
    )
    results = mirror_and_verify(pair, TABLES, "catalog")
    moved = {name: (result.inserted, result.deleted) for name, result in results.items()}
    assert {name.removeprefix("copy_of_"): rows for name, rows in moved.items()} == {
        "domains": (1, 0),
        "sequences": (1, 0),
        "pg_namespace": (1, 1),
        "pg_index": (1, 0),
        "pg_constraint": (2, 0),
        "pg_attrdef": (1, 0),
        "pg_enum": (2, 0),
    }


@on("postgresql>sqlite")
def test_no_pattern_matches_the_servers_own_tables(pair):
    assert list(pair.with_orders().mirror("*.*")) == ["orders"]
