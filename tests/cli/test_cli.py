"""The command line: its output, its errors, and the commands that change things."""

import csv
import io
import os
import pty
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import click
import pytest

from etlmanage import ControlDb, LedgerMismatch, job_instance
from etlmanage.cli import main
from etlmanage.cli.shared.output import TABLE_ROWS
from etlmanage.ledger.schema import views
from etlmanage.model.wording import duration_text
from tests.support import cli, free_port, generate, sql
from tests.support.history import (
    Boom,
    consume,
    fail,
    listed,
    load_days,
    ok,
    pick,
    refused,
    succeed,
)
from tests.support.rows import create_table, numbers, put

ETLMANAGE = Path(sys.executable).with_name("etlmanage")
HOSTILE = "[bold red]x[/] :smile: \x1b]0;title\x07\x1b[2J\r\u202e"
only_sqlite = pytest.mark.servers("sqlite")


def on_terminal(*args):
    ours, theirs = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "80", "ETLMANAGE_URL": os.environ["ETLMANAGE_URL"]}
    with subprocess.Popen([ETLMANAGE, *args], stdout=theirs, env=environment):
        os.close(theirs)
        printed = b""
        with suppress(OSError):  # how a terminal says that the program has closed it
            while part := os.read(ours, 4096):
                printed += part
    os.close(ours)
    return printed.decode()


def test_json_and_csv_have_the_views_columns_and_the_same_values_on_every_server(
    control_url, monkeypatch
):
    monkeypatch.setattr("sys.argv", ["load.py"])  # an xdist worker's "-c" would be escaped in CSV
    id = fail("load", 'Grüße, "quoted"\nsecond line', work_item="de")
    succeed("load", {"output": 2**62}, work_item="fr")

    rows = listed("list")
    assert list(rows[0]) == views.names(views.instances)
    assert rows[0]["count_output"] == listed("report", "trend")[1]["count_output"] == 2**62
    assert pick(rows[1:], "id", "message") == [(id, 'Boom: Grüße, "quoted"\nsecond line')]
    assert rows[1]["is_open"] is True and rows[1]["is_step"] is False
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}\+00:00", rows[0]["started_at"])

    spelled = {None: "", "True": "true", "False": "false"}
    as_text = [{name: None if v is None else str(v) for name, v in row.items()} for row in rows]
    assert list(csv.DictReader(io.StringIO(ok("list", "--format", "CSV")))) == [
        {name: spelled.get(value, value) for name, value in row.items()} for row in as_text
    ]


@only_sqlite
def test_csv_cells_cannot_act_as_formulas(control_url):
    formulas = ["=1+1", "+1", "-1+cmd|x", "@SUM(A1)", " =1", "\t=1", "\r=1", "\n=1"]
    with job_instance("load") as job:
        for item in job.items("keys", [*formulas, "-5", "a=b"]):
            with item:
                pass
    printed = cli("increments", "load", "--format", "csv").stdout_bytes.decode()
    keys = pick(list(csv.DictReader(io.StringIO(printed, newline=""))), "item_key")
    assert keys == [*(f"'{one}" for one in formulas), "-5", "a=b"]
    assert pick(listed("increments", "load"), "item_key")[:-2] == formulas


@only_sqlite
def test_only_tables_are_cut_short(control_url):
    with job_instance("load") as job:
        for item in job.items("keys", [f"key{n}" for n in range(TABLE_ROWS + 1)]):
            with item:
                pass
    table = ok("increments", "load")
    assert "key0 " not in table and f"key{TABLE_ROWS} " in table and "There are more" in table
    assert "There are more" not in ok("increments", "load", "--limit", 100)
    assert len(listed("increments", "load")) == TABLE_ROWS + 1
    assert listed("list", "--status", "dead") == []
    assert ok("list", "--status", "dead", "--format", "csv").startswith("id,job,")


@only_sqlite
def test_in_80_columns_the_times_of_status_give_way_to_a_name(control_url, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    load_days("load_orders", until=3)
    sql(control_url, "UPDATE etl_source SET recount_percent = 100")
    assert "load_orders" in ok("status")


@only_sqlite
def test_retire_says_what_it_leaves_undone(control_url):
    load_days("load", until=3)
    assert "leaves" not in ok("retire", "load")
    ok("replay", "load", "--all")
    assert "That leaves 2 increments unfinished" in ok("retire", "load")


@only_sqlite
def test_tables_fit_80_columns_and_users_text_stays_text(control_url, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("FORCE_COLOR", "1")
    name = "[bold]" + "a_long_name_" * 12
    load_days(name, until=3, work_item="ü" + " " * 90 + "x")
    with suppress(Boom), job_instance(name, version=HOSTILE) as job:
        job.count(output=10**12)
        for item in job.items("keys", [HOSTILE * 9]):
            with item:
                raise Boom(HOSTILE * 9)
    reports = [["report", one] for one in ("trend", "failures", "slowest", "gaps")]
    for args in (["status"], ["list"], ["increments", name], ["trace", item.id], *reports):
        printed = ok(*args)
        assert "[bold" in printed
        assert all(line.isprintable() for line in printed.split("\n")), args
        assert max(len(line) for line in printed.split("\n") if name not in line) <= 80, printed
    for args in (["show", job.id], ["check"]):
        printed = cli(*args).stdout
        assert r"[bold red]x[/] :smile: \x1b]0;title" in printed
        assert all(line.isprintable() for line in printed.split("\n")), args


@only_sqlite
def test_a_terminal_gets_colour_and_none_of_the_users_escapes(control_url):
    fail("load", HOSTILE)
    assert re.search(r"\x1b\[[\d;]*31mfailed", table := on_terminal("status"))
    assert "\x1b[2J" not in table + on_terminal("list", "--format", "csv")


@only_sqlite
def test_a_closed_pipe_or_an_ascii_locale_gives_no_traceback(control_url, script):
    fail("Grüße", "x" * 1500)
    commands = "etlmanage list --format csv | true; export PYTHONIOENCODING=ascii; etlmanage list"
    shell = script.command("sh", "-c", f"{commands}; etlmanage list --format csv")
    assert (shell.wait(), shell.stderr) == (0, "")
    assert r"Gr\xfc\xdfe" in shell.stdout and "Grüße" in shell.stdout


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0.042, "0.04s"),
        (9.96, "10s"),
        (59.7, "1m"),
        (200, "3m 20s"),
        (86_461, "1d"),
        (9e4, "1d 1h"),
    ],
)
def test_durations_are_short(seconds, text):
    assert duration_text(seconds) == text


def test_the_url_comes_from_either_side_then_the_environment_then_the_folders_above(
    tmp_path, monkeypatch
):
    urls = {name: f"sqlite:///{tmp_path}/{name}.db" for name in ("given", "env", "etlmanage")}
    for name, url in urls.items():
        succeed(name, url=url)
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    assert pick(listed("status"), "job") == ["etlmanage"]
    monkeypatch.setenv("ETLMANAGE_URL", urls["env"])
    assert pick(listed("status"), "job") == ["env"]
    assert listed("--url", urls["given"], "status") == listed("status", "--url", urls["given"])
    assert "given.db" in ok("db", "--url", urls["given"], "upgrade")


def test_a_command_that_reads_creates_no_database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for args in (["status"], ["list"], ["show", 1], ["purge", "--older-than", "1d"], ["mark", "a"]):
        assert "--url or ETLMANAGE_URL" in refused(*args)
        assert "db upgrade" in refused(*args, "--url", "sqlite:///typo.db")
    assert not list(tmp_path.iterdir())


def test_errors_are_one_line_without_the_password(tmp_path):
    url = f"postgresql://etl:s3cret-word@127.0.0.1:{free_port()}/control"
    (tmp_path / "text.db").write_text("not a database, " * 20)
    lines = [
        refused("status", "--url", url),
        refused("status", "--url", url.replace("://", ":/")),
        refused("show", 1, url.replace("s3cret", "s3cret2"), code=2),
        refused("show", url.replace("s3cret", "s3cret3"), code=2),
        refused(url.replace("s3cret", "s3cret4"), code=2),
        refused("status", "--url", f"sqlite:///{tmp_path}/text.db"),
    ]
    assert all(line.startswith("Error: ") and "s3cret" not in line for line in lines), lines
    assert "password" in refused("reconcile", "a", "--target", "postgresql://etl:***@dwh/dwh")


def test_a_mistyped_name_suggests_the_nearest(control_url):
    load_days("load_orders", until=2)
    for command in ("status", "list", "increments", "mark", "retire"):
        assert "Did you mean 'load_orders'?" in refused(command, "Load_Orders")
    assert "Did you mean 'days'?" in refused("increments", "load_orders", "--source", "day")
    assert "Did you mean 'status'?" in refused("staus", code=2)
    assert "no instance" in refused("show", 10**30)


def test_every_command_has_an_example_that_parses(monkeypatch):
    monkeypatch.setenv("SHOP_URL", "postgresql://shop/live")
    root = click.Context(main, info_name="etlmanage")
    for context in generate.leaves(main, root):
        command = context.command
        assert command.example.splitlines()[0] in context.get_help()
        for line in command.example.splitlines():
            words = re.search(rf"etlmanage (?:db |rename )?{command.name}([^|>)]*)", line)[1]
            command.make_context(command.name, shlex.split(words.replace("python", "true")))
    assert "Example" not in ok() and "replay" in ok()


@only_sqlite
def test_the_shell_completes_commands_and_job_names(control_url, script):
    succeed("load_orders")
    shell = script.command(
        "bash",
        "-c",
        """
        eval "$(etlmanage completion bash)"
        try() { COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMPREPLY=()
                _etlmanage_completion etlmanage; echo "${COMPREPLY[*]}"; }
        try etlmanage sta
        try etlmanage replay lo
        ETLMANAGE_URL=nonsense try etlmanage replay lo
        """,
    )
    shell.wait()
    assert (shell.lines, shell.stderr) == (["status", "load_orders", ""], "")


def test_a_dry_run_says_what_a_replay_would_touch(control_url):
    load_days("stage", until=20)
    consume("core", "stage")
    replay = ["replay", "stage", "--from", "2024-03-02", "--to", "2024-03-15"]

    printed = ok(*replay, "--dry-run", "--", "false")
    assert "Would queue the replay of 13 increments" in printed
    assert "2024-03-02 .. 2024-03-03" in printed and "2024-03-14 .. 2024-03-15" in printed
    assert "core follows with 13 increments (13 rows)" in printed
    assert "no program 'pyton'" in refused(*replay, "--", "pyton", "load.py")
    assert listed("increments", "stage", "--status", "queued") == []

    ok(*replay)
    assert len(listed("increments", "stage", "--status", "queued")) == 13
    assert "Cancelled the replay of 13" in ok(*replay, "--cancel")
    assert listed("increments", "stage", "--status", "queued") == []


@only_sqlite
def test_the_command_after_a_replay_gets_the_database_and_gives_the_exit_code(
    control_url, script, monkeypatch
):
    run = load_days("stage", until=3)
    monkeypatch.delenv("ETLMANAGE_URL")
    job = "from tests.support.history import load_days; load_days('stage', until=3); exit(7)"
    words = ["retract", "stage", "--instance", run, "--url", control_url]
    assert script.command("etlmanage", *words, "--", "python", "-c", job).wait() == 7
    assert pick(list(ControlDb(control_url).increments("stage")), "is_retracted") == [True, True]


def test_skip_and_mark_change_the_ledger(control_url):
    run = load_days("load", until=4, fail_on=2)
    assert "--reason" in refused("skip", "load", "--instance", run, code=2)
    assert "Skipped 1 increment" in ok("skip", "load", "--instance", run, "--reason", "bad day")
    assert ok("mark", "load", "--set", "2024-03-10") == "2024-03-10T00:00:00+00:00\n"
    assert pick(listed("increments", "load"), "status") == ["done", "skipped", "skipped"]
    assert "bad day" in ok("increments", "load")


@pytest.mark.parametrize(("command", "times"), [("resume", 1), ("abandon", 2)])
def test_resume_skips_finished_steps_and_abandon_does_not(control_url, command, times):
    ran = []
    with suppress(Boom), job_instance("nightly") as first:
        first.step("extract", ran.append)
        raise Boom
    assert str(first.id) in ok(command, first.id, "--reason", "asked by finance")
    with job_instance("nightly") as job:
        job.step("extract", ran.append)
    assert len(ran) == times
    assert "asked by finance" in ok("show", first.id)


def test_reconcile_adopts_a_target(control_url, new_database):
    def load(url):
        with job_instance("load", url=url, target=target) as job:
            for item in job.items("keys", [1, 2]):
                with item:
                    put(item, [item.key])

    target = new_database()
    create_table(target)
    load(new_database())
    with pytest.raises(LedgerMismatch):
        load(control_url)
    assert "2 added" in ok("reconcile", "load", "--target", target)
    load(control_url)
    assert numbers(target) == [1, 2]
