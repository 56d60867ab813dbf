"""A control database is milliseconds away, so each round trip counts."""

import time

import pytest
import sqlalchemy as sa

from benchmarks import trips
from etlmanage import ControlDb, Superseded, job_instance
from etlmanage.db import Role, open_database
from etlmanage.ledger import increments
from etlmanage.ledger.run_ledger import RunLedger
from tests.support import engine, sql
from tests.support.proxy import Proxy
from tests.support.rows import numbers, put


@pytest.mark.servers("postgresql")
@pytest.mark.parametrize("case", trips.CASES, ids=lambda case: case.__name__)
def test_the_round_trips_stay_within_their_goal(control_url, target, case):
    with Proxy(control_url) as proxy:
        assert 0 < trips.count(proxy, case, target) <= trips.CASES[case][1]


def test_known_keys_of_a_stream_are_looked_up_in_pages(control_url, monkeypatch):
    def load(keys):
        with job_instance("load") as job:
            return [item.key for item in job.items("keys", iter(keys)) if not item.skip("seen")]

    load(range(30))
    monkeypatch.setattr("etlmanage.sources.items._PAGE", 7)
    reads, read = [], RunLedger.read
    monkeypatch.setattr(RunLedger, "read", lambda *call: reads.append(call[1]) or read(*call))
    assert load([*range(15), "new", *range(15, 30)]) == ["new"]
    assert 0 < reads.count(increments.known_keys) <= 6


@pytest.mark.servers("postgresql", "mariadb")
def test_no_transaction_is_open_between_a_checkpoint_and_the_next_write(target, server):
    if server.name == "postgresql":
        limit = "SET idle_in_transaction_session_timeout = 500"
    else:
        limit = "SET idle_transaction_timeout = 1"
    own = engine(target)
    sa.event.listen(own, "connect", lambda db, _: (db.cursor().execute(limit), db.commit()))
    with job_instance("load", target=own, tables=["loaded"]) as job:
        for page in range(2):
            time.sleep(1.5 * page)  # a slow API
            put(job, [page])
            job.checkpoint(page)
    assert numbers(target) == [0, 1]


@pytest.mark.servers("postgresql", "pgbouncer")
def test_prepared_statements_may_be_dropped_and_still_fence(control_url):
    def run():
        with job_instance("often", params={"text": "100% 'sure'; --"}) as job:
            job.count(output=1)

    for _ in range(8):
        run()
    with open_database(control_url, Role.CONTROL).connection() as db:
        db.exec_driver_sql("DEALLOCATE ALL")
        db.commit()
    for _ in range(8):
        run()
    with pytest.raises(Superseded), job_instance("often") as job:
        ControlDb().stop(job.id, force=True)
    found = ControlDb().instances("often")
    assert [one["status"] for one in found] == ["dead", *["succeeded"] * 16]
    assert sql(control_url, "SELECT count(*) FROM etl_increment") == [(16,)]
