"""A password in a name, key or checkpoint is in no view, page or output, nor in a subprocess."""

import re

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, job_instance
from etlmanage.dashboard import create_app
from etlmanage.ledger.schema import views
from tests.support import cli, engine, sql
from tests.support.servers import PASSWORD

pytest_plugins = ["tests.support.release"]

JOB = "copy postgresql://etl:hunter2A@shard/db"
SCENE = f"""
    import collections, contextlib, sys
    import sqlalchemy as sa
    from etlmanage import WorkFailed, job_instance

    Shard = collections.namedtuple("Shard", "host password")
    KEYS = [f"postgresql://etl:hunter2{{n}}@shard/db" for n in "BC"]
    KEYS += ["host=a password=hunter2D", sa.make_url("mysql://etl:hunter2E@shard/db")]
    if sys.argv[2] == "new":
        KEYS += [Shard("a", "hunter2F"), "https://api.test/v1?api_key=hunter2G"]
    fails = sys.argv[3] == "fails"

    def part(step, key):
        step.step("inner", lambda inner: print("part", key))

    with contextlib.suppress(KeyError), job_instance(
        {JOB!r}, target=sys.argv[1], tables=["loaded"], params={{"day": 1}}
    ) as job:
        job.partitions("shards", part, KEYS, workers=1)
        job.step("ping mysql://etl:hunter2H@shard/db", lambda step: None)
        for item in job.items("keys of mysql://etl:hunter2I@shard/db", KEYS):
            with item:
                print("item", item.key, item.position)
                item.checkpoint({{"next": "https://u:hunter2J@api.test/2", "password": "hunter2K"}})
                if fails and item.key == KEYS[1]:
                    raise KeyError
    with job_instance("core") as job:
        for taken in job.upstream({JOB!r}):
            with taken:
                print("taken", taken.upstream.item_key)
"""


def in_views(url):
    names = [view.name for view in views.ALL] + ["job_instance_status"]
    return "\n".join(str(sql(url, f"SELECT * FROM {name}")) for name in names)


def on_pages(url):
    client, seen, waiting, found = create_app(url).test_client(), {"/"}, ["/"], []
    while waiting:
        page = client.get(waiting.pop())
        assert page.status_code in (200, 302)
        found.append(page.text)
        links = set(re.findall(r'href="(/(?:jobs|instances|increments)/\d+)', page.text)) - seen
        seen |= links
        waiting += links
    assert len(seen) > 20
    return "\n".join(found)


def from_commands(url):
    shown = JOB.replace("hunter2A", "***")
    [(run,)] = sql(url, "SELECT min(id) FROM etl_instance")
    done = [id for (id,) in sql(url, "SELECT id FROM etl_increments WHERE status = 'done'")]
    listings = [["status"], ["list"], ["increments", shown], ["report", "gaps"], ["check"]]
    listings += [["report", "trend"], ["report", "failures"], *(["trace", id] for id in done)]
    commands = [[*one, "--format", form] for one in listings for form in ("table", "json")]
    commands += [["show", run, "--all"], ["replay", shown, "--instance", run, "--dry-run"]]
    results = [cli(*command) for command in commands]
    assert [one.output for one in results if "Error" in one.stderr] == []
    return "\n".join(one.output for one in results) + cli("resume", run).output


@pytest.mark.parametrize("written_by", ["new", "release"])
@pytest.mark.exhaustive("duckdb")
def test_passwords_in_names_keys_and_checkpoints_are_shown_nowhere_and_still_work(
    control_url, target, script, release, written_by
):
    first = (script if written_by == "new" else release).run(SCENE, target, written_by, "fails")
    ControlDb().upgrade()
    for text in (in_views(control_url), on_pages(control_url), from_commands(control_url)):
        assert "etl:***@shard" in text
        assert re.findall(r".{0,40}hunter2.", text) == []

    second = script.run(SCENE, target, written_by, "succeeds")
    parts = [line for line in first.lines + second.lines if line.startswith("part")]
    assert len(parts) == (6 if written_by == "new" else 4), "each key is a partition, and runs once"
    assert "item postgresql://etl:hunter2C@shard/db {'next': 'https://u:hunter2J" in second.stdout
    assert "taken postgresql://etl:hunter2C@shard/db" in second.lines
    assert "hunter2" not in in_views(control_url)


@pytest.mark.servers("sqlite")
def test_reconcile_shows_no_password_that_the_releases_receipts_hold(target, release, new_database):
    release.run(SCENE, target, "release", "fails")
    ControlDb(url := new_database()).reconcile(JOB, target)
    assert "etl:***@shard" in in_views(url)
    assert "hunter2" not in in_views(url)


CHILD = "from etlmanage import job_instance\nwith job_instance('child'): pass"
on_servers = pytest.mark.servers("postgresql", "mariadb")


def has_password(process):
    assert process.wait() == 0
    return "s3cr" in process.stdout


@pytest.mark.each_server
@on_servers
def test_a_subprocess_gets_the_password_only_if_the_script_hands_it_over(new_database, script):
    url = new_database()
    in_query = sa.make_url(url)._replace(password=None).update_query_dict({"password": PASSWORD})
    for given in (url, engine(url), in_query):
        with job_instance("parent", url=given) as job:
            assert not has_password(script.command("env"))
            assert has_password(script.command("env", env=job.environ))
    with job_instance("parent", url=url) as job:
        assert "job.environ" in script.run(CHILD, check=False).stderr
        script.run(CHILD, env=job.environ)
    assert next(ControlDb(url).instances("child"))["parent_id"] == job.id
    assert not has_password(script.command("etlmanage", "run", "env", "--url", url, "--", "env"))


@pytest.mark.each_server
@on_servers
def test_a_password_that_the_environment_has_already_is_handed_on(
    new_database, script, monkeypatch
):
    monkeypatch.setenv("CONTROL_DATABASE", url := new_database())
    with job_instance("parent", url=url) as job:
        script.run(CHILD)
    assert next(ControlDb(url).instances("child"))["parent_id"] == job.id


FORKED = f"""
    import multiprocessing, subprocess, sys
    from etlmanage import job_instance

    def child():
        subprocess.run(["env"])
        exec({CHILD!r})

    with job_instance("parent", url=sys.argv[1]):
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
"""


@pytest.mark.each_server
@on_servers
def test_a_forked_child_reaches_the_control_database_and_hands_no_password_on(new_database, script):
    assert not has_password(script.spawn(FORKED, url := new_database()))
    assert next(ControlDb(url).instances("child"))["parent_id"] == 1
