"""What etlmanage's own listeners need of an event."""

import dataclasses
import pickle

import pytest

from etlmanage import job_instance, subscribe
from etlmanage.ledger import events, jobs
from etlmanage.ledger.ledger import Ledger
from etlmanage.ledger.runs import instances

pytestmark = pytest.mark.servers("sqlite")


@pytest.fixture
def heard():
    unsubscribe = subscribe((found := []).append)
    yield found
    unsubscribe()


def test_an_event_knows_its_control_database_and_stays_plain_data(new_database, heard):
    with job_instance("outer", url=new_database()), job_instance("inner", url=new_database()):
        pass
    assert {one.kind for one in heard} >= {"run_started", "run_ended"}
    for one in heard:
        assert Ledger(one.control).read(instances.get, one.instance_id).job == one.job
        assert "control" not in dataclasses.asdict(one)
        assert b"sqlite" not in pickle.dumps(one) and pickle.loads(pickle.dumps(one)) == one


def test_a_finding_is_heard_once_it_is_committed(control_url, heard):
    with job_instance("load", work_item="north") as job:
        pass
    ledger = Ledger(heard[0].control)
    heard.clear()

    def note(connection, divisor):
        job_id = jobs.find(connection, "load", "north").id
        events.note_finding(connection, job_id, "volume", "No rows, password=hunter22", job.id)
        return 1 / divisor

    with pytest.raises(ZeroDivisionError):
        ledger.write(note, 0)
    ledger.write(note, 1)
    assert [dataclasses.astuple(one) for one in heard] == [
        ("finding", "load", "north", job.id, None, "volume", "No rows, password=***")
    ]
