"""`etlmanage mirror`, and the other commands on a mirror."""

import os
import pty
import shlex

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb
from etlmanage.db import close_all
from tests.mirror.marks import each, on
from tests.support import cli, sql
from tests.support.mirrors import increments, problems, tables


def mirror(pair, *args, **options):
    return cli("mirror", "shop", pair.source, pair.target, *args, **options)


def summary(result):
    return [line.split() for line in result.stdout.splitlines() if line.startswith("orders")]


def test_it_takes_urls_from_the_environment_and_prints_a_summary(pair):
    pair.with_orders(1200)
    options = [
        "--query",
        "big",
        "SELECT id FROM orders WHERE v > 9",
        "--exclude-column",
        "orders.note",
    ]
    result = cli(
        "mirror", "shop", "env:SHOP", pair.target, "*", *options, env={"SHOP": pair.source}
    )
    assert summary(result) == [["orders", "1,200", "1,200", "0", "created"]]
    assert tables(pair.target) == ["big", "orders"]
    missing = cli("mirror", "shop", "env:NO_SUCH", pair.target)
    assert (missing.exit_code, "no variable NO_SUCH" in missing.stderr) == (2, True)


def test_a_terminal_shows_progress(pair, script):
    pair.with_orders()
    main, terminal = pty.openpty()
    command = shlex.join(["etlmanage", "mirror", "shop", pair.source, pair.target])
    process = script.command(
        "sh", "-c", f"{command} 2>{os.ttyname(terminal)}", env={"TERM": "xterm"}
    )
    assert process.wait() == 0
    assert "orders: 3 rows written" in os.read(main, 100_000).decode()
    os.close(main)
    os.close(terminal)


@pytest.mark.each_server
@each
def test_a_dry_run_prints_the_ddl_and_the_rows_and_changes_nothing(pair, on):
    pair.with_orders()
    first = mirror(pair, "--dry-run")
    assert "CREATE TABLE" in first.stdout
    assert summary(first) == [["orders", "3", "3", "0", "created"]]
    if on in ("sqlite", "duckdb"):
        assert not os.path.exists(sa.make_url(pair.target).database)
    assert tables(pair.target) == ControlDb().job_names() == []

    pair.mirror()
    pair.change("ALTER TABLE orders ADD COLUMN more INTEGER", "DELETE FROM orders WHERE id = 1")
    pair.change("UPDATE orders SET more = 1 WHERE id = 2")
    second = mirror(pair, "--dry-run")
    assert "ADD COLUMN" in second.stdout
    assert summary(second) == summary(mirror(pair)) == [["orders", "2", "1", "2", "altered"]]


@each
def test_verify_names_edited_rows_and_a_replay_loads_the_table_afresh(shop):
    assert shop.total() == 6
    shop.in_target(
        "UPDATE orders SET v = 50 WHERE id = 2", "UPDATE orders SET note = NULL WHERE id = 3"
    )
    shop.mirror()
    assert problems() == []

    cli("verify", "shop")
    shop.mirror()
    [problem] = ControlDb().check()
    assert "2 rows had other values than in the source: id=2; id=3." in problem.text
    assert cli(*shlex.split(problem.move.partition("etlmanage ")[2])).exit_code == 0
    assert shop.moved() == {"orders": (3, 3)}
    shop.assert_equal()
    assert shop.total() == 6
    assert problems() == []


def test_an_accepted_edit_stays_accepted_once_a_purge_has_erased_its_key(shop):
    def verified():
        cli("verify", "shop")
        shop.mirror()
        return problems()

    def stored():
        return str(sql(os.environ["ETLMANAGE_URL"], "SELECT * FROM etl_finding"))

    shop.in_target("UPDATE orders SET v = 50 WHERE id = 2")
    assert verified()
    ControlDb().purge(0)
    assert "id=2" in stored()

    cli("accept", "shop", "--reason", "it may stay")
    ControlDb().purge("1d")
    assert "id=2" in stored()
    ControlDb().purge(0)
    assert "id=2" not in stored()
    assert verified() == []


@on("sqlite")
def test_verify_runs_the_command_and_says_that_all_is_equal(shop, script):
    command = ["etlmanage", "mirror", "shop", shop.source, shop.target]
    process = script.command("etlmanage", "verify", "shop", "--", *command)
    assert process.wait() == 0
    assert "Compared the values of 3 rows in 1 mirrored table" in process.stdout


def test_a_replay_can_be_previewed_and_cancelled(shop):
    assert "Would queue a fresh load" in cli("replay", "shop", "--all", "--dry-run").stdout
    assert len(increments()) == 1
    for _ in range(2):
        cli("replay", "shop", "--all")
    assert cli("replay", "shop", "--all", "--cancel").exit_code == 0
    assert shop.moved() == {"orders": (0, 0)}
    assert problems() == []


@pytest.mark.parametrize(
    "command", [["retract", "--all"], ["skip", "--instance", 1, "--reason", "x"], ["reset"]]
)
def test_what_would_leave_it_unequal_is_refused(shop, command):
    result = cli(command[0], "shop", *command[1:], input="y\n")
    assert result.exit_code == 1
    assert f"so it has nothing to {command[0]}" in result.stderr


def test_status_and_trace_show_it(shop):
    shop.total()
    assert "shop" in cli("status").stdout
    [increment] = increments("sum")
    traced = cli("trace", increment["id"]).stdout
    assert "orders" in traced and "sum" in traced


def test_after_a_restore_of_the_target_the_increments_are_loaded_again(shop, tmp_path):

    assert shop.total() == 6
    file = tmp_path.joinpath(sa.make_url(shop.target).database)
    backup = file.read_bytes()
    for id in (4, 5):
        shop.change(f"INSERT INTO orders VALUES ({id}, {id}, 'x')", "UPDATE orders SET v = v + 1")
        shop.mirror()
        shop.total()
    close_all()
    file.write_bytes(backup)
    for job in ("shop", "sum"):
        assert cli("reconcile", job, "--target", shop.target).exit_code == 0
    shop.mirror()
    shop.assert_equal()
    assert shop.total() == 24
    assert shop.moved() == {"orders": (0, 0)}
    assert problems() == []
