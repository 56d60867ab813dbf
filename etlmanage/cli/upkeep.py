"""The commands that look after the control database, and shell completion."""

from __future__ import annotations

from typing import Any

import click
from click.shell_completion import get_completion_class

from etlmanage.cli import options
from etlmanage.cli.options import command, control
from etlmanage.cli.output import say
from etlmanage.control.upkeep import Upgraded
from etlmanage.model.wording import counted


@command("retire", example="etlmanage retire old_export")
@options.job()
@options.work_item
@click.option("--undo", is_flag=True, help="Watch it again.")
@options.reason
def retire(**request: Any) -> None:
    """Take a job out of status and check, until it runs again.

    Its history and its ledger stay.
    """
    job = control().retire(**request)
    say(f"{job.label} is {'retired until it runs again' if job.retired_at else 'watched again'}.")


@command("purge", example="etlmanage purge --older-than 90d --dry-run")
@click.option("--older-than", metavar="DURATION", required=True, help="Such as 90d or 6mo.")
@options.dry_run
def purge(older_than: str, dry_run: bool) -> None:
    """Drop old instances, also while jobs run.

    The ledger, the daily trend, open work and each job's latest runs stay.
    """
    purged = control().purge(older_than, dry_run=dry_run)
    say(
        f"{'Would drop' if dry_run else 'Dropped'} {counted(purged.dropped, 'instance')} that "
        f"ended before {purged.cutoff:%Y-%m-%d %H:%M} UTC."
    )


@command("upgrade", example="etlmanage db upgrade --url postgresql://owner@db/control")
def upgrade() -> None:
    """Create or migrate the schema, as a job's first use would.

    It also creates each view that is missing.
    """
    done = control().upgrade()
    if done.before == done.after:
        say(f"{done.database} is up to date, at revision {done.after}.")
    else:
        say(f"{done.database} is now at revision {done.after}.")
    say_if_talend_view_is_missing(done)


def say_if_talend_view_is_missing(done: Upgraded) -> None:
    if not done.has_talend_view:
        say("The name job_instance_status is taken, so that table or view was left alone.")
        say("To create etlmanage's view elsewhere, see: etlmanage db sql --talend")


@command("sql", example="etlmanage db sql --dialect postgresql > control.sql")
@click.option(
    "--dialect",
    metavar="NAME",
    help="sqlite, postgresql or mariadb; with --receipts any SQLAlchemy dialect. "
    "Default: the URL's.",
)
@click.option("--talend", is_flag=True, help="Only the view job_instance_status.")
@click.option("--receipts", is_flag=True, help="The tables that a target needs instead.")
def sql(dialect: str | None, **parts: bool) -> None:
    """Print the tables and views as SQL, for a DBA to apply."""
    click.echo(control().schema_sql(dialect, **parts), nl=False)


db = options.Group("db", commands=[upgrade, sql], help="Create, migrate or print the schema.")


@command("completion", example='eval "$(etlmanage completion bash)"')
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
def completion(shell: str) -> None:
    """Print a script that completes commands and job names."""
    kind = get_completion_class(shell)
    assert kind
    main = click.get_current_context().find_root().command
    click.echo(kind(main, {}, "etlmanage", "_ETLMANAGE_COMPLETE").source())
