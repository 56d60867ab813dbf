"""A plain target table, `loaded (n, increment_id)`, for tests that count what arrived."""

from sqlalchemy import text

from tests.support.databases import sql


def create_table(url, name="loaded"):
    """Without a unique key, so that a row that is loaded twice shows twice."""
    sql(url, f"CREATE TABLE {name} (n BIGINT, increment_id BIGINT)")


def put(holder, numbers, table="loaded"):
    """Write and count rows through an increment, or through a job or step without a source."""
    id = holder.increment_id if hasattr(type(holder), "increment_id") else holder.id
    rows = [{"n": n, "id": id} for n in numbers]
    if rows:
        holder.connection.execute(text(f"INSERT INTO {table} VALUES (:n, :id)"), rows)
    holder.count(output=len(rows))


def numbers(url, table="loaded"):
    return sorted(n for (n,) in sql(url, f"SELECT n FROM {table}"))


def increment_ids(url, table="loaded"):
    return {id for (id,) in sql(url, f"SELECT DISTINCT increment_id FROM {table}")}
