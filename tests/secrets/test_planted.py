"""A password is planted in every field that a user can fill, and searched for in every output."""

import os
import re
from urllib.parse import urlencode

import pytest
import sqlalchemy as sa

from etlmanage.cli import SECTIONS
from etlmanage.dashboard import create_app
from etlmanage.ledger.schema import views
from etlmanage.secrets import masking
from tests.monitor.backend import Backend
from tests.support import ROOT, cli, engine, sql
from tests.support.rows import create_table

pytestmark = pytest.mark.servers("sqlite")

# Each field has a password of its own, so a hit names the field that it came from.
SCENE = """
    import collections, logging, os, sys, traceback
    from contextlib import contextmanager
    from pathlib import Path

    from etlmanage import EtlManageError, job_instance, log_filter, subscribe
    from tests.support.rows import put

    TARGET, FORM = sys.argv[1:3]
    Shard = collections.namedtuple("Shard", "host password")

    def planted(field):
        return FORM.replace("PASSWORD", f"Zq7{field}")

    @contextmanager
    def errors_to_stderr():
        # What Python prints of a script's own exception is the script's affair.
        try:
            yield
        except EtlManageError as error:
            print(repr(error), *traceback.format_exception_only(error), file=sys.stderr)
        except PermissionError:
            pass

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(job_name)s %(message)s"))
    logging.getLogger("etlmanage").addHandler(handler)
    logging.getLogger("etlmanage").setLevel(logging.DEBUG)
    own_log = logging.getLogger("script")
    own_log.addHandler(logging.FileHandler(os.devnull))
    subscribe(lambda event: print(event, file=sys.stderr))

    JOB = planted("job")
    folder = Path("in", "password=Zq7folder")
    folder.mkdir(parents=True)
    (folder / "a.csv").write_text("1")

    def refuse(item):
        raise ValueError(item)

    def part(step, key):
        print(repr(step), file=sys.stderr)
        if key == planted("broken"):
            raise PermissionError(f"no login at {key}")
        if isinstance(key, Shard):
            raise PermissionError(f"{key.password} is wrong")
        return step.step(planted("inner"), lambda inner: planted("result"))

    def main(keys):
        params = {"dsn": planted("param"), "db": {"password": "Zq7nested"}, planted("name"): 1}
        with job_instance(
            JOB, target=TARGET, tables=["loaded"], params=params, expect_every="1s",
            version=planted("version"), external_id=planted("external"),
        ) as job:
            own_log.warning("Connecting to %s with Zq7nested", planted("log"))
            job.count(**{planted("counter"): 1})
            job.chunked(planted("chunked"), read=lambda _: [planted("skipped")], write=print,
                        process=refuse, skip=ValueError)
            for file in job.files(planted("files"), "in/**/*.csv", settle=0):
                with file:
                    put(file, [1])
            for window in job.offset_windows(planted("windows"), start=0, end=2):
                with window:
                    put(window, [2])
            for read in job.cursor(planted("cursor")):
                with read:
                    read.checkpoint({"next": planted("position"), "api_key": "Zq7token99"})
            keys_of_items = [planted("item"), Shard("a", "Zq7itemfield"), "left", planted("bad")]
            for item in job.items(planted("items"), keys_of_items):
                print(repr(item), file=sys.stderr)
                if item.key == "left":
                    item.skip(planted("skip"))
                    continue
                with errors_to_stderr(), item:
                    item.count(**{planted("itemcounter"): 1})
                    item.checkpoint(planted("checkpoint"))
                    if item.key == planted("bad"):
                        raise PermissionError(planted("message"))
            job.partitions(planted("partitions"), part, keys, workers=1)

    with errors_to_stderr():
        main([planted("key"), planted("broken"), Shard("a", "Zq7field")])
    with errors_to_stderr():
        main([planted("otherkey")])
    with errors_to_stderr(), job_instance("consumer", cleanup=print, work_item="de") as job:
        for taken in job.upstream(JOB, source=planted("files")):
            with taken:
                taken.count(output=1)
    with errors_to_stderr(), job_instance("waiting", cleanup=print) as job:
        list(job.upstream(planted("nojob"), source=planted("nosource"), wait_for=[planted("wait")]))
    with job_instance(planted("volume"), expect_rows=(1, None)):
        with errors_to_stderr(), job_instance(planted("volume")):
            pass
    for mistake in (
        {"work_item": planted("workitem")},
        {"target": planted("target")},
        {"url": planted("control")},
        {"target": TARGET, "tables": [planted("table")], "keys": planted("keys")},
        {"expect_every": planted("duration")},
    ):
        with errors_to_stderr(), job_instance("mistake", **mistake):
            pass
"""
FORMS = {
    "url": "nosuch://etl:PASSWORD@db/shop",
    "libpq": "host=db password=PASSWORD;Zq7tail=x dbname=shop",
    "odbc": "Server=db;PWD=PASSWORD Zq7tail;UID=etl",
}
# Later runs need these exactly as they were, so the manual says to grant only the views.
STORED_UNMASKED = {
    "etl_job": {"name"},
    "etl_source": {"name", "was_named", "upstream_job", "upstream_source", "wait_for"},
    "etl_awaited": {"name"},
    "etl_increment": {"item_json", "file_path", "position", "result"},
    "etl_partition": {"name", "item_json"},
}
WITHOUT_USERS_TEXT = {"completion", "dashboard"}


def found_in(text):
    return set(re.findall(r".{0,30}Zq7\w*", text))


def in_the_database(url):
    """The passwords in the views, and in the tables' columns that no run needs unmasked."""
    found = set()
    inspector = sa.inspect(engine(url))
    assert {view.name for view in views.ALL} <= set(inspector.get_view_names())
    for name in inspector.get_table_names() + inspector.get_view_names():
        for row in sql(url, f"SELECT * FROM {name}"):
            for column, value in row._mapping.items():
                if column not in STORED_UNMASKED.get(name, ()):
                    found |= {f"{name}.{column}: {hit}" for hit in found_in(str(value))}
    return found


def on_pages(url, planted):
    client = create_app(url).test_client()
    waiting = ["/", "/?q=db", "/?" + urlencode({"q": planted("search")}), "/jobs/999999"]
    seen = set(waiting)
    found = set()
    while waiting:
        address = waiting.pop()
        page = client.get(address)
        assert page.status_code in (200, 302, 404)
        found |= {f"{address}: {hit}" for hit in found_in(page.text)}
        links = set(re.findall(r'href="(/[^"#?.]*)["#?]', page.text)) - seen
        seen |= links
        waiting += links
    assert {address.split("/")[1] for address in seen} >= {"jobs", "instances", "increments"}
    return found


def commands(url, target, planted):
    """Every command, with the planted names in full. Those that read come in every format."""
    job = planted("job")
    runs = [id for (id,) in sql(url, "SELECT id FROM etl_instances WHERE NOT is_step")]
    increments = sql(url, "SELECT id FROM etl_increments WHERE source IS NOT NULL")
    [(failed,)] = sql(url, "SELECT id FROM etl_increments WHERE status = 'failed' AND source > ''")
    [(last,)] = sql(url, "SELECT max(id) FROM etl_failures WHERE is_open AND job LIKE '%*%'")
    listings = [["status"], ["status", job], ["list"], ["increments", job], ["check"]]
    listings += [["report", name] for name in ("failures", "gaps", "slowest", "trend")]
    listings += [["trace", id] for (id,) in increments]
    for listing in listings:
        for form in ("table", "csv", "json"):
            yield [*listing, "--format", form]
    yield ["check", "--format", "prometheus"]
    yield from (["show", id, "--all"] for id in runs)

    reason = ["--reason", planted("reason")]
    files = ["--source", planted("files")]
    yield ["verify", job]
    yield ["skip", job, "--increment", failed, *reason]
    yield ["replay", job, *files, "--all", *reason]
    yield ["retract", job, *files, "--all", *reason]
    yield ["mark", job, "--source", planted("windows"), "--set", 9, *reason]
    yield ["accept", planted("volume"), *reason]
    yield ["resume", last]
    yield ["abandon", last, *reason]
    yield ["reset", job, "--source", planted("windows"), "--yes", "--keep-rows", *reason]
    yield ["reconcile", job, "--target", target]
    yield ["reconcile", "--all", "--target", target]
    yield ["rename", "source", job, planted("items"), planted("newsource")]
    yield ["rename", "job", job, planted("newjob")]
    yield ["retire", planted("volume"), *reason]
    yield ["run", planted("program"), "--", "true", planted("argument")]
    query = ["--query", "logins", f"SELECT '{planted('query')}' AS dsn"]
    yield ["mirror", planted("mirror"), target, target, *query, "--dry-run"]
    yield ["mirror", planted("mirror"), target, target, *query]
    yield ["db", "upgrade"]
    yield ["purge", "--older-than", "1d"]
    yield ["check"]


def mistakes(target, planted):
    """Commands that are refused, and may repeat what they were given."""
    yield ["status", planted("nojob")]
    yield ["increments", planted("newjob"), "--source", planted("nosource")]
    yield ["status", "--url", planted("url")]
    yield ["stop", planted("id")]
    yield ["reconcile", "consumer", "--target", planted("target")]
    yield ["mirror", "shop", planted("source"), "sqlite:///mirror.db"]
    yield ["mirror", "shop", target, planted("mirrortarget")]
    yield ["mirror", "shop", target, target, planted("pattern")]
    yield ["mirror", "shop", target, target, "--query", "wrong", f"SELECT FROM '{planted('sql')}'"]
    yield ["import-talend", planted("talend")]
    yield ["rename", "work-item", "consumer", "de", planted("workitem")]
    yield [planted("command")]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_no_output_has_a_planted_password(control_url, new_database, script, form, caplog):
    def planted(field):
        return form.replace("PASSWORD", f"Zq7{field}")

    create_table(target := new_database())
    with Backend() as alerts, Backend() as lineage:
        os.environ["ETLMANAGE_NOTIFY"] = f"json://127.0.0.1:{alerts.server_port}/"
        os.environ["OPENLINEAGE_URL"] = lineage.url
        alerts.status = 200
        scene = script.run(
            SCENE, target, form, "--password", "Zq7option", env={"PYTHONPATH": str(ROOT)}
        )
        found = (
            found_in(scene.stderr) | in_the_database(control_url) | on_pages(control_url, planted)
        )

        succeeding = list(commands(control_url, target, planted))
        refused = list(mistakes(target, planted))
        for command in succeeding + refused:
            # As in a new process, which knows no secret but from the ledger.
            masking._known.clear()
            masking._known_names.clear()
            result = cli(*command)
            if ("Error:" in result.stderr) != (command in refused):
                found.add(f"{command[0]} has not done what this test expects: {result.output}")
            found |= {f"{command[0]}: {hit}" for hit in found_in(result.output)}
        found |= in_the_database(control_url) | found_in(caplog.text)
    found |= found_in("\n".join(alerts.bodies + lineage.bodies))
    assert not found, "\n".join(sorted(found))

    names = {command.name for section in SECTIONS.values() for command in section}
    assert names - {command[0] for command in succeeding + refused} == WITHOUT_USERS_TEXT
    masked = form.partition("PASSWORD")[0] + "***"
    for text in (scene.stderr, str(alerts.bodies), str(lineage.bodies)):
        assert masked in text
