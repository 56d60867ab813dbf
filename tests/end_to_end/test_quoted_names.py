"""Tables and columns with capitals, which the script has SQLAlchemy quote.

`lower()` leaves such a name as it is, so a comparison that ignores case would go wrong unseen.
"""

import traceback
from datetime import datetime

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, job_instance
from tests.support import ROOT, engine


@pytest.fixture
def unlowered(monkeypatch):
    """The places where etlmanage has called `lower()` on a quoted name with capitals."""
    places = set()

    def lower(name):
        if not name.quote or name == str.lower(name):
            return str.lower(name)
        caller = traceback.extract_stack(limit=2)[0]
        if caller.filename.startswith(str(ROOT / "etlmanage")):
            places.add(f"{caller.filename}:{caller.lineno}")
        return name

    monkeypatch.setattr(sa.quoted_name, "lower", lower)
    return places


def create(url, name, *more):
    table = sa.Table(
        name,
        sa.MetaData(),
        sa.Column("Id", sa.Integer, primary_key=True, autoincrement=False, quote=True),
        sa.Column("At", sa.DateTime, quote=True),
        sa.Column("Stamp", sa.BigInteger, quote=True),
        *more,
        quote=True,
    )
    table.create(engine(url))
    return table


@pytest.mark.each_server
@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb", "firebird")
def test_copies_consumers_mending_and_replays(
    control_url, target_url, new_database, tmp_path, unlowered
):
    shop = f"duckdb:///{tmp_path}/shop.db" if target_url.startswith("duckdb") else new_database()
    orders = create(shop, "Orders")
    keyed, plain, taken = (
        create(target_url, name, sa.Column("increment_id", sa.BigInteger))
        for name in ("Keyed", "Plain", "Taken")
    )

    def add(*ids):
        with engine(shop).begin() as connection:
            rows = [{"Id": id, "At": datetime(2024, 1, 1, id)} for id in ids]
            connection.execute(orders.insert(), rows)

    def run():
        day = {"start": "2024-01-01", "end": "2024-01-02", "timezone": "UTC", "lag": 0}
        with job_instance("keyed", target=target_url, keys={"Keyed": "Id"}) as job:
            for window in job.time_windows("day", db=shop, column=orders.c.At, **day):
                with window:
                    window.write(keyed, window.read(sa.select(orders.c.Id, orders.c.At)))
            job.delete_missing(keyed, [{"Id": id} for id in range(10)])
        with job_instance("plain", target=target_url, tables=["Plain"]) as job:
            for window in job.offset_windows("ids", start=0, db=shop, column=orders.c.Id, lag=0):
                with window:
                    window.write(plain, window.read(sa.select(orders.c.Id)))
        with job_instance("taken", target=target_url, tables=["Taken"]) as job:
            for increment in job.upstream("plain"):
                with increment:
                    query = sa.select(plain.c.Id).where(increment.where())
                    increment.write(taken, increment.connection.execute(query))
        with job_instance("stamps", target=target_url) as job:
            for increment in job.unmarked_rows("new", column=keyed.c.Stamp, size=10):
                with increment:
                    pass

    def ids_in(table):
        with engine(target_url).connect() as connection:
            return sorted(connection.scalars(sa.select(table.c.Id)))

    add(1, 5, 9)
    run()
    add(2)
    run()
    assert ids_in(keyed) == ids_in(plain) == ids_in(taken) == [1, 2, 5, 9]
    for name in ("keyed", "plain"):
        ControlDb().replay(name, all=True)
        ControlDb().verify(name)
    run()
    assert ids_in(keyed) == ids_in(plain) == ids_in(taken) == [1, 2, 5, 9]
    assert (ControlDb().check(), unlowered) == ([], set())
