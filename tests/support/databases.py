"""Plain access to a database, independent of the product, to set a scene and check the result."""

import sqlalchemy as sa

DRIVERS = {"postgresql": "postgresql+psycopg", "mysql": "mysql+pymysql"}
CONNECT_ARGS = {
    "postgresql": {"prepare_threshold": None},  # PgBouncer cannot follow prepared statements
    "sqlite": {"timeout": 30, "check_same_thread": False},
}


def engine(url, **options):
    """An engine without a pool, so it holds no connection or DuckDB file lock between uses."""
    url = sa.make_url(url)
    defaults = {"poolclass": sa.NullPool, "connect_args": CONNECT_ARGS.get(url.drivername, {})}
    driver = DRIVERS.get(url.drivername, url.drivername)
    return sa.create_engine(url.set(drivername=driver), **defaults | options)


def sql(url, statement, /, **params):
    """Run and commit one statement (text with `:name` parameters, or Core); return its rows."""
    if isinstance(statement, str):
        statement = sa.text(statement)
    with engine(url).begin() as connection:
        result = connection.execute(statement, params)
        return result.all() if result.returns_rows else []
