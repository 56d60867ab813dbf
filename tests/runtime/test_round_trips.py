"""A control database is milliseconds away, so each round trip counts."""

import pytest
import sqlalchemy as sa

from benchmarks import trips
from etlmanage import ControlDb, NotFound, Superseded, job_instance
from etlmanage.db import Role, open_database
from etlmanage.ledger import increments
from etlmanage.ledger.runs.run_ledger import RunLedger
from tests.support import sql
from tests.support.proxy import Proxy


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


@pytest.mark.each_server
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


@pytest.mark.servers("postgresql")
def test_a_rollback_leaves_no_prepared_statements_behind(control_url):
    for _ in range(10):
        for _ in range(6):
            with job_instance("empty"):
                pass
        with pytest.raises(NotFound):
            ControlDb().retire("no such job")
    with open_database(control_url, Role.CONTROL).engine.connect() as connection:
        assert connection.scalar(sa.text("SELECT count(*) FROM pg_prepared_statements")) < 15
