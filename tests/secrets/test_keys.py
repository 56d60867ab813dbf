"""Partitions, items and files whose keys hold a password: what is shown, and what is loaded."""

import multiprocessing
import os
import re
import shlex
from collections import namedtuple
from concurrent.futures import ProcessPoolExecutor

import pytest

from etlmanage import (
    ControlDb,
    SourceError,
    UnfinishedRun,
    WorkFailed,
    job_instance,
)
from tests.support import ROOT, sql
from tests.support.history import Boom, listed, ok, pick
from tests.support.rows import numbers, put

pytest_plugins = ["tests.support.release"]
pytestmark = pytest.mark.servers("sqlite")

Shard = namedtuple("Shard", "host password")
KEYS = {
    "url": lambda password: f"postgresql://etl:{password}@db/shop",
    "libpq": lambda password: f"host=db password={password}",
    "odbc": lambda password: f"Server=db;PWD={password} x;UID=etl",
    "fields": lambda password: Shard("db", password),
}
any_key = pytest.mark.parametrize("key_with", KEYS.values(), ids=KEYS)


def job_names(url):
    return [job for (job,) in sql(url, "SELECT job FROM etl_instances ORDER BY id")]


def messages(url):
    return str(sql(url, "SELECT message, traceback FROM etl_instances"))


def test_errors_name_a_partition_as_the_views_do(control_url):
    finished = "host=db1 password=Kf81done"
    broken = "postgresql://etl:Kf81broken@db/shop"

    def run(keys, **options):
        def part(step, key):
            if key == broken:
                raise Boom

        with job_instance("nightly", **options) as job:
            job.partitions("p", part, keys, workers=1)

    with pytest.raises(WorkFailed, match=r"nightly/p/postgresql://etl:\*\*\*@db/shop: Boom") as one:
        run([finished, broken])
    with pytest.raises(UnfinishedRun, match=r"nightly/p/host=db1 password=\*\*\*\. Without") as two:
        run([finished, broken])
    with pytest.raises(UnfinishedRun, match=r"nightly/p/host=db1 password=\*\*\*\. They") as three:
        run(["other"], resume=True)
    assert "Kf81" not in repr([one.value, two.value, three.value])
    assert list(one.value.failures) == [f"nightly/p/{broken}"], "a script looks them up by key"


def test_a_mask_ends_with_its_password(control_url):
    keys = ["password=Lm52one host=db1", "password=Lm52one host=db2", "host=db1 password=Lm52/two"]
    with job_instance("j") as job:
        job.partitions("p", lambda step, key: step.step("load", lambda _: None), keys, workers=1)
    shown = ["password=*** host=db1", "password=*** host=db2", "host=db1 password=***"]
    expected = [f"j/p/{key}{step}" for key in shown for step in ("", "/load")]
    assert job_names(control_url)[1:] == expected


def refuse_login(step, key):
    raise Boom(f"login with {step.params['word']} and {step.params['api_key']} refused")


@any_key
def test_a_password_in_a_partitions_key_is_masked_in_any_words(control_url, key_with, request):
    password = f"Nq27{request.node.callspec.id}"
    said = f"{password} x" if key_with is KEYS["odbc"] else password

    def part(step, key):
        raise Boom(f"login with {said} refused")

    with pytest.raises(WorkFailed), job_instance("nightly") as job:
        job.partitions("p", part, [key_with(password)])
    assert messages(control_url).count("login with *** refused") >= 2
    assert "Nq27" not in messages(control_url)


def test_a_worker_process_knows_the_secrets_of_its_key_and_of_the_params(control_url):
    params = {"word": "Pr63key", "api_key": "Pr63param"}
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        pytest.raises(WorkFailed),
        job_instance("nightly", params=params) as job,
    ):
        job.partitions("p", refuse_login, [Shard("db", "Pr63key")], executor=pool)
    assert "login with *** and *** refused" in messages(control_url)
    assert "Pr63" not in messages(control_url)


@pytest.fixture
def load(target):
    """Loads the numbers below `end` in a partition, or in a step of it."""

    def run(key, end, *, fail_at=None, in_step=False, tables=("loaded",)):
        def windows(step):
            for window in step.offset_windows("ids", start=0, end=end, size=2):
                with window:
                    for [number] in window.chunks(range(window.start, window.end), 1):
                        if number == fail_at:
                            raise Boom
                        put(window, [number])

        def part(step, key):
            return step.step("load", windows) if in_step else windows(step)

        with job_instance("nightly", target=target, tables=tables) as job:
            job.partitions("p", part, [key], workers=1)

    return run


def stop_and_rename(run, target):
    """The run loads nothing, and the rename that it advises needs no password."""
    before = numbers(target)
    with pytest.raises(WorkFailed, match="differs only in a password") as raised:
        run()
    [error] = raised.value.failures.values()
    assert isinstance(error, SourceError)
    assert numbers(target) == before
    [(move,)] = sql(os.environ["ETLMANAGE_URL"], "SELECT move FROM etl_findings")
    assert "St94" not in f"{move} {error}"
    ok(*shlex.split(move.partition("etlmanage ")[2].partition(". If they")[0]))


@any_key
@pytest.mark.parametrize("options", [{}, {"in_step": True}, {"tables": ()}], ids=str)
def test_a_renewed_password_loads_no_row_again(load, target, control_url, key_with, options):
    load(key_with("St94old"), 2, **options)
    stop_and_rename(lambda: load(key_with("St94new"), 4, **options), target)
    load(key_with("St94new"), 4, **options)
    assert (numbers(target), ControlDb().check()) == ([0, 1, 2, 3], [])
    assert "St94" not in str(job_names(control_url))


@pytest.mark.parametrize("fail_at", [2, 3], ids=["before a checkpoint", "after one"])
def test_a_password_that_is_renewed_after_a_failure_loads_no_row_again(load, target, fail_at):
    with pytest.raises(WorkFailed):
        load(KEYS["url"]("St94old"), 4, fail_at=fail_at)
    stop_and_rename(lambda: load(KEYS["url"]("St94new"), 4), target)
    load(KEYS["url"]("St94new"), 4)
    assert (numbers(target), ControlDb().check()) == ([0, 1, 2, 3], [])


def test_a_password_that_is_renewed_after_a_reconcile_loads_no_row_again(
    load, target, new_database, monkeypatch
):
    load(KEYS["libpq"]("St94old"), 2, in_step=True)
    monkeypatch.setenv("ETLMANAGE_URL", new_database())
    ControlDb().reconcile("nightly", target)
    stop_and_rename(lambda: load(KEYS["libpq"]("St94new"), 4, in_step=True), target)
    load(KEYS["libpq"]("St94new"), 4, in_step=True)
    assert numbers(target) == [0, 1, 2, 3]


def test_a_password_that_names_other_work_is_accepted_once(load, target):
    load(KEYS["url"]("St94north"), 2)
    with pytest.raises(WorkFailed):
        load(KEYS["url"]("St94south"), 2)
    ok("accept", "nightly", "--reason", "another tenant")
    load(KEYS["url"]("St94south"), 2)
    assert numbers(target) == [0, 0, 1, 1]


def test_a_rename_keeps_the_mask_that_only_a_keys_fields_call_for(load, control_url):
    load(Shard("db", "Uv15field"), 2, in_step=True)
    ok("rename", "job", "nightly", "daily")
    assert job_names(control_url) == [
        "daily",
        'daily/p/["db", "***"]',
        'daily/p/["db", "***"]/load',
    ]


def load_files(folder):
    with job_instance("files", cleanup=lambda increment: None) as job:
        for file in job.files("in", folder / "**" / "*.csv", settle=0):
            with file:
                assert file.path.read_text() == "1"


def test_a_files_path_is_masked_like_its_key_also_after_a_move(control_url, tmp_path):
    folder = tmp_path / "in" / "password=Wx38file"
    folder.mkdir(parents=True)
    (folder / "a.csv").write_text("1")
    load_files(tmp_path / "in")
    [row] = listed("increments", "files")
    shown = f"{tmp_path}/in/password=***/a.csv"
    assert (row["item_key"], row["file_path"]) == (shown, shown)
    assert pick(listed("trace", row["id"]), "file_path") == [row["file_path"]]

    ok("replay", "files", "--increment", row["id"])
    load_files(tmp_path / "in")
    folder.rename(tmp_path / "in" / "plain")
    load_files(tmp_path / "in")
    assert pick(listed("increments", "files"), "file_path") == [f"{tmp_path}/in/plain/a.csv"]


OF_0_2 = """
    import sys
    from etlmanage import job_instance
    from tests.support.rows import put

    KEYS = ["Server=db1;PWD=Yz1 Yz2;UID=x", "host=db1 password=Yz1;Yz2=x dbname=y"]

    def part(step, key):
        for item in step.items("rows", [key]):
            with item:
                put(item, [KEYS.index(key)])
                item.checkpoint(key)

    with job_instance("nightly", target=sys.argv[1], tables=["loaded"]) as job:
        job.partitions("p", part, KEYS, workers=1)
        for file in job.files("in", "in/**/*.csv", settle=0):
            with file:
                put(file, [2])
"""


@pytest.mark.empty_control
@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_what_0_2_stored_is_masked_anew_and_not_loaded_again(
    control_url, target, second_release, script, new_database, tmp_path
):
    (tmp_path / "in" / "password=Yz1Yz2").mkdir(parents=True)
    (tmp_path / "in" / "password=Yz1Yz2" / "a.csv").write_text("1")
    second_release.run(OF_0_2, target)
    assert "Yz2" in str(sql(control_url, "SELECT * FROM etl_increments"))
    ControlDb().upgrade()
    ControlDb(rebuilt := new_database()).reconcile("nightly", target)
    for url in (rebuilt, control_url):
        ControlDb(url).reconcile("nightly", target)
        shown = str(sql(url, "SELECT * FROM etl_increments"))
        assert "PWD=***;UID=x" in shown and "password=***/a.csv" in shown
        assert re.findall(r".{0,40}Yz.", shown) == []
        script.run(OF_0_2, target, env={"ETLMANAGE_URL": url, "PYTHONPATH": str(ROOT)})
        assert numbers(target) == [0, 1, 2]
