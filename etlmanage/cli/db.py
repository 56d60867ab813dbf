"""`etlmanage db upgrade` and `db sql`."""

from __future__ import annotations

import click

from etlmanage.cli.shared.commands import Group, command, control
from etlmanage.cli.shared.output import say
from etlmanage.control.db import Upgraded


@command("upgrade", example="etlmanage db upgrade --url postgresql://owner@db/control")
def upgrade() -> None:
    """Create or migrate the schema, as a job's first use would.

    It also creates each view that is missing.
    """
    upgraded = control().upgrade()
    if upgraded.before == upgraded.after:
        say(f"{upgraded.database} is up to date, at revision {upgraded.after}.")
    else:
        say(f"{upgraded.database} is now at revision {upgraded.after}.")
    say_if_talend_view_is_missing(upgraded)


def say_if_talend_view_is_missing(upgraded: Upgraded) -> None:
    if not upgraded.has_talend_view:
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
def sql(dialect: str | None, talend: bool, receipts: bool) -> None:
    """Print the tables and views as SQL, for a DBA to apply."""
    click.echo(control().schema_sql(dialect, talend=talend, receipts=receipts), nl=False)


db = Group("db", commands=[upgrade, sql], help="Create, migrate or print the schema.")
