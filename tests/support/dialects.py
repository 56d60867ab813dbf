"""Real servers under names that etlmanage does not know, so that they take the portable path."""

import sqlalchemy as sa
from sqlalchemy.dialects import registry
from sqlalchemy.dialects.mysql.pymysql import MySQLDialect_pymysql
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg


class OtherPostgresql(PGDialect_psycopg):
    name = "otherpostgresql"
    supports_statement_cache = True


class OtherMysql(MySQLDialect_pymysql):
    name = "othermysql"
    supports_statement_cache = True


for dialect in (OtherPostgresql, OtherMysql):
    registry.register(dialect.name, __name__, dialect.__name__)


def unknown(url, **options):
    """The URL of the same PostgreSQL or MariaDB database, with further options."""
    url = sa.make_url(url).update_query_dict(options)
    return url.set(drivername=f"other{url.drivername}").render_as_string(hide_password=False)
