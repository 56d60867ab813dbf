"""Which piece of work a run's params name."""

import json

import pytest

from etlmanage import ControlDb, UnfinishedRun, job_instance
from tests.support.rows import numbers
from tests.support.steps import Boom, fail, load

pytest_plugins = ["tests.support.release"]

SAME, OTHER, DOUBTFUL = "the same work", "other work", "doubtful"
LONG = "Zm9vYmFyMTIzNDU2Nzg5"
PAIRS = [
    ("password", "old", "new", SAME),
    ("dbPassword", 1234, 5678, SAME),
    ("api_key", "k-1", "k-2", SAME),
    ("access_token", "abcdefghij", "klmnopqrst", SAME),
    ("aws_secret_access_key", LONG, LONG[::-1], SAME),
    ("db", "postgresql://etl:old@db.test/a", "postgresql://etl:new@db.test/a", SAME),
    ("dsn", "host=db.test password=old", "host=db.test password=new", SAME),
    ("args", ["--password", "old"], ["--password", "new"], SAME),
    ("credentials", {"user": "a", "password": "x"}, {"user": "a", "password": "y"}, SAME),
    ("credentials", {"user": "a", "password": "x"}, {"user": "b", "password": "x"}, OTHER),
    ("account_key", 1001, 2002, OTHER),
    ("accountKey", "ACME", "GLOBEX", OTHER),
    ("subscription_keys", [1, 2], [3, 4], OTHER),
    ("args", ["--account-key", "1001"], ["--account-key", "2002"], OTHER),
    ("access_key", "35240112345678000190", "35240112345678000191", OTHER),
    ("pwd", "/data/north", "/data/south", OTHER),
    ("db", "postgresql://etl:old@db.test/a", "postgresql://etl:old@db.test/b", OTHER),
    ("page_token", "abcdefgh1", "abcdefgh2", OTHER),
    ("token", "BTC", "ETH", OTHER),
    ("pass", 1, 2, OTHER),
    ("secret_name", "tenant_a", "tenant_b", OTHER),
    ("credentials_file", "a.json", "b.json", OTHER),
    ("pwd", "C:\\north", "C:\\south", OTHER),
    ("headers", {"Authorization": "Bearer a"}, {"Authorization": "Bearer b"}, SAME),
    ("authorization", "AUTH-1001", "AUTH-2002", DOUBTFUL),
    ("api_key_id", "key_8f3a21bc", "key_77aa01de", DOUBTFUL),
    ("api_key", 1001, 2002, DOUBTFUL),
    ("has_password", 0, 1, DOUBTFUL),
    ("token", "0xaaaaaaaa", "0xbbbbbbbb", DOUBTFUL),
    ("account_key", LONG, LONG[::-1], DOUBTFUL),
    ("secret", "prod/tenant_a", "prod/tenant_b", DOUBTFUL),
    ("cookie", "chocolate", "ginger", DOUBTFUL),
    ("password_policy", "strict", "lax", DOUBTFUL),
    ("signature", "abc123def", "abc124def", DOUBTFUL),
    ("dbs", "mysql://u:p@h1/a,mysql://u:p@h/z", "mysql://u:p@h2/b,mysql://u:p@h/z", DOUBTFUL),
    ("dsn", "password=x,tenant=1", "password=x,tenant=2", DOUBTFUL),
]


def position(params, name="load", *, fails=False, **options):
    """What a run with these params resumes from."""
    with job_instance(name, params=params, **options) as job:
        found = job.position
        job.checkpoint("halfway")
        if fails:
            fail()
    return found


def test_only_an_unmistakable_credential_may_differ_in_the_same_work(control_url):
    def verdict(job, name, one, other):
        with pytest.raises(Boom):
            position({name: one}, job, fails=True)
        try:
            return SAME if position({name: other}, job) else OTHER
        except UnfinishedRun:
            return DOUBTFUL

    found = [(*pair[:3], verdict(f"job {n}", *pair[:3])) for n, pair in enumerate(PAIRS)]
    assert found == PAIRS


def test_a_run_for_another_account_skips_no_step(target):
    def run(account, second):
        with job_instance("load", target=target, params={"account_key": account}) as job:
            job.step("orders", load, account)
            job.step("invoices", second, account + 1)

    with pytest.raises(Boom):
        run(1001, fail)
    run(2002, load)
    assert [problem.kind for problem in ControlDb().check()] == ["failed"]
    run(1001, load)
    assert (numbers(target), ControlDb().check()) == ([1001, 1002, 2002, 2003], [])


def test_a_doubtful_value_is_resumed_when_it_is_the_same_or_someone_says_so(control_url):
    with pytest.raises(Boom):
        position({"token": "0xaaaaaaaa"}, fails=True)
    with pytest.raises(UnfinishedRun, match="but for a token"):
        position({"token": "0xbbbbbbbb"})
    with pytest.raises(Boom):
        position({"token": "0xaaaaaaaa"}, fails=True)
    assert position({"token": "0xbbbbbbbb"}, resume=True) == "halfway"


def test_a_replay_is_not_done_by_a_run_that_may_be_other_work(target):
    def run(token, n):
        with job_instance("load", target=target, tables=["loaded"], params={"token": token}) as job:
            load(job, n)
        return job.id

    first = run("0xaaaaaaaa", 1)
    ControlDb().replay("load", instance=first)
    with pytest.raises(UnfinishedRun, match=f"etlmanage resume {first}"):
        run("0xbbbbbbbb", 2)
    assert numbers(target) == [1]
    ControlDb().resume(first)
    run("0xbbbbbbbb", 3)
    assert numbers(target) == [3]


LEAVES_THEM_OPEN = """
    import contextlib, json, sys
    from etlmanage import job_instance

    for number, params in enumerate(json.loads(sys.argv[1])):
        with contextlib.suppress(KeyError), job_instance(f"job {number}", params=params) as job:
            job.checkpoint("halfway")
            raise KeyError
"""


@pytest.mark.servers("sqlite")
def test_every_run_that_the_release_left_open_resumes(control_url, release):
    release.run(LEAVES_THEM_OPEN, json.dumps([{name: one} for name, one, *_ in PAIRS]))
    found = [position({name: one}, f"job {n}") for n, (name, one, *_) in enumerate(PAIRS)]
    assert found == ["halfway"] * len(PAIRS)
