"""Control databases that have their schema already. Migrating takes longer than most tests."""

import shutil

import sqlalchemy as sa

from etlmanage import ControlDb
from etlmanage.db import close_all
from etlmanage.ledger.schema.tables import metadata
from tests.support.databases import engine, sql

SHAPE = """
    SELECT (SELECT count(*) FROM information_schema.columns WHERE table_schema = database()),
        (SELECT count(*) FROM information_schema.triggers WHERE trigger_schema = database()),
        (SELECT count(*) FROM information_schema.tables
         WHERE table_schema = database() AND engine = 'InnoDB'),
        (SELECT max(version_num) FROM etl_version), (SELECT max(guid) FROM etl_control)
"""


class Controls:
    """Copies of one database, or on MariaDB, which cannot copy, the same one emptied again."""

    def __init__(self, server):
        self._server, self._model, self._shape = server, None, None

    def take(self):
        server = self._server
        if server.name == "pgbouncer":
            return server.new_database()
        if self._model is None:
            self._model = server.new_database()
            ControlDb(self._model).upgrade()
            close_all()
            self._shape = server.name == "mariadb" and sql(self._model, SHAPE)
        model = sa.make_url(self._model).database
        if server.name == "postgresql":
            return server.new_database(like=model)
        if server.name == "sqlite":
            shutil.copy(model, sa.make_url(url := server.new_database()).database)
            return url
        return self._model

    def drop_database(self, url):
        if url != self._model or not self._empty(url):
            self._server.drop_database(url)
            self._model = None if url == self._model else self._model

    def _empty(self, url):
        self._server.end_sessions(url)
        names = [name for name in metadata.tables if name != "etl_control"]
        used = (f"SELECT '{name}' FROM dual WHERE EXISTS (SELECT 1 FROM {name})" for name in names)
        try:
            with engine(self._server.admin_url(url)).begin() as db:
                if db.exec_driver_sql(SHAPE).all() != self._shape:
                    return False
                db.exec_driver_sql("SET foreign_key_checks = 0, lock_wait_timeout = 20")
                found = db.exec_driver_sql(" UNION ALL ".join(used)).scalars()
                for name in {*found, "etl_id"}:
                    db.exec_driver_sql(f"TRUNCATE {name}")  # which also starts its ids over
        except sa.exc.DBAPIError:
            return False
        return True
