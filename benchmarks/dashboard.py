"""Whether a long history slows the dashboard's pages down."""

from functools import partial

import sqlalchemy as sa

from benchmarks.harness import medians, ratio, table, timed
from benchmarks.scale import Warehouse
from etlmanage.dashboard import create_app
from etlmanage.db.types import now
from etlmanage.ledger.schema.tables import increment, instance, source
from tests.support import sql

PAGES = {
    "overview": "/",
    "graph": "/graph",
    "job with offsets": "/jobs/1",
    "job with hourly windows": "/jobs/2",
    "job with items": "/jobs/3",
    "job, all time": "/jobs/1?span=all",
    "instance": "/instances/{instance}",
    "increment": "/increments/{increment}",
}


def run(bench):
    goals = {f"Dashboard, {name}: a million against a thousand": "" for name in PAGES}
    table(goals, [measure(server) for server in bench.servers])


def measure(server):
    thousand, million = (pages(Warehouse(server, size).url) for size in (1000, 1_000_000))
    cells = []
    for name in PAGES:
        found = medians({"few": thousand[name], "many": million[name]}, 21)
        cells.append(ratio(found["many"], found["few"]))
    return cells


def pages(url):
    """For each page, a function that times it."""
    vary_sources(url)
    client = create_app(url).test_client()
    [newest] = sql(
        url,
        sa.select(
            *(sa.select(sa.func.max(t.c.id)).scalar_subquery() for t in (instance, increment))
        ),
    )

    def fetch(path):
        assert client.get(path.format(instance=newest[0], increment=newest[1])).status_code == 200

    return {name: partial(timed, partial(fetch, path)) for name, path in PAGES.items()}


def vary_sources(url):
    """Recast the second job's windows as hours, and the third job's as items."""
    c = increment.c
    hours = {
        f"time_{side}": now(sa.cast(c[f"offset_{side}"] * 3600, sa.BigInteger))
        for side in ("start", "end")
    }
    no_offsets = {"offset_start": None, "offset_end": None}
    for job_id, kind, values in [(2, "time", hours), (3, "items", {"item_key": c.range_start})]:
        sql(url, increment.update().where(c.job_id == job_id).values(**values, **no_offsets))
        sql(url, source.update().where(source.c.job_id == job_id).values(kind=kind))
    if url.startswith("postgresql"):  # as autovacuum would have
        sql(url, "ANALYZE etl_increment")
