"""What tests, the chaos run, the soak and the benchmarks share. Nothing here needs pytest."""

from tests.support.databases import engine, sql
from tests.support.processes import ROOT, Process, Scripts, cli
from tests.support.servers import MariaDb, MissingProgram, PgBouncer, Postgres, Sqlite, free_port
from tests.support.waiting import wait_until

__all__ = [
    "ROOT",
    "MariaDb",
    "MissingProgram",
    "PgBouncer",
    "Postgres",
    "Process",
    "Scripts",
    "Sqlite",
    "cli",
    "engine",
    "free_port",
    "sql",
    "wait_until",
]
