"""Real backups of a database, each made and restored with its server's own means."""

import shutil
import sqlite3
import subprocess
from contextlib import closing
from itertools import count
from pathlib import Path

import sqlalchemy as sa

from etlmanage.db import close_all
from tests.support.databases import engine


class Backups:
    """`take(url)` returns a function that puts the database back as it is now, under its URL."""

    def __init__(self, server, folder):
        self._server = server
        self._folder = Path(folder)
        self._numbers = count(1)
        self._copies = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for url in self._copies:
            self._server.drop_database(url)

    def take(self, url):
        close_all()  # PostgreSQL copies, and DuckDB lets go of, only what nobody is connected to
        url = sa.make_url(url)
        file = self._folder / f"backup_{next(self._numbers)}"
        put_back = getattr(self, f"_{url.get_backend_name()}")(url, file)

        def restore():
            close_all()
            put_back()

        return restore

    def _sqlite(self, url, file):
        def copy(source, to):
            with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(to)) as new:
                old.backup(new)

        copy(url.database, file)
        return lambda: copy(file, url.database)

    def _duckdb(self, url, file):
        shutil.copy(url.database, file)
        return lambda: shutil.copy(file, url.database)

    _firebird = _duckdb  # the server closes a file with its last connection

    def _postgresql(self, url, file):
        def copy(source, to):
            admin = engine(self._server.admin_url(), isolation_level="AUTOCOMMIT")
            with admin.connect() as db:
                db.exec_driver_sql(f"DROP DATABASE IF EXISTS {to} WITH (FORCE)")
                db.exec_driver_sql(f"CREATE DATABASE {to} TEMPLATE {source} OWNER {url.username}")

        name = f"{url.database}_{file.name}"
        copy(url.database, name)
        self._copies.append(self._server.url(name))
        return lambda: copy(name, url.database)

    def _mysql(self, url, file):
        admin = sa.make_url(self._server.admin_url())
        login = ["--no-defaults", "-h", admin.host, "-P", str(admin.port), "-u", admin.username]
        login.append(f"--password={admin.password}")
        dump = ["mariadb-dump", *login, "--add-drop-database", "--databases", url.database]
        made = subprocess.run(dump, check=True, capture_output=True).stdout
        return lambda: subprocess.run(["mariadb", *login], input=made, check=True)
