"""A source file that is replaced between two runs of one process."""

import os
import sqlite3
from contextlib import closing

import duckdb
import pytest
import sqlalchemy as sa

from etlmanage import job_instance

pytestmark = pytest.mark.servers("sqlite")


def connect(kind, path):
    if kind == "duckdb":
        return closing(duckdb.connect(str(path)))
    return closing(sqlite3.connect(path, isolation_level=None))


def put_in_place(kind, path, ids, *first):
    with connect(kind, new := path.with_name("new.db")) as db:
        for statement in (*first, "CREATE TABLE s (id INTEGER PRIMARY KEY)"):
            db.execute(statement)
        db.executemany("INSERT INTO s VALUES (?)", [(id,) for id in ids])
    os.replace(new, path)


def load(db, **options):
    with job_instance("load") as job:
        windows = job.offset_windows("ids", db=db, column="s.id", start=0, **options)
        each = job.map(lambda window: [row.id for row in window.read()], windows)
    return [id for ids in each for id in ids]


@pytest.mark.parametrize(
    ("kind", "given_as"), [("sqlite", str), ("sqlite", sa.create_engine), ("duckdb", str)]
)
def test_the_next_run_reads_the_new_file(control_url, tmp_path, kind, given_as):
    db, options = given_as(f"{kind}:///{tmp_path}/shop.db"), {"lag": 0} if kind == "duckdb" else {}
    put_in_place(kind, tmp_path / "shop.db", [1, 2])
    assert load(db, **options) == [1, 2]
    put_in_place(kind, tmp_path / "shop.db", [1, 2, 3])
    assert load(db, **options) == [3]


def test_no_write_ahead_log_of_the_old_file_is_kept_alive(control_url, tmp_path):
    path, in_wal_mode = tmp_path / "shop.db", "PRAGMA journal_mode = WAL"
    put_in_place("sqlite", path, [1], in_wal_mode)
    assert load(f"sqlite:///{path}") == [1]
    with connect("sqlite", path) as shop:
        shop.execute("INSERT INTO s VALUES (2)")
    put_in_place("sqlite", path, [1, 2, 3], in_wal_mode)
    assert load(f"sqlite:///{path}") == [2, 3]
