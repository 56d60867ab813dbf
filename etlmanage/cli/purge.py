"""`etlmanage purge`."""

from __future__ import annotations

import click

from etlmanage.cli.shared import options
from etlmanage.cli.shared.commands import command, control
from etlmanage.cli.shared.output import say
from etlmanage.model.wording import counted


@command("purge", example="etlmanage purge --older-than 90d --dry-run")
@click.option("--older-than", metavar="DURATION", required=True, help="Such as 90d or 6mo.")
@options.dry_run
def purge(older_than: str, dry_run: bool) -> None:
    """Drop old instances, also while jobs run.

    The ledger, the daily trend, open work and each job's latest runs stay. Old runs that are
    closed lose their messages, tracebacks and logs.
    """
    purged = control().purge(older_than, dry_run=dry_run)
    verb = "Would drop" if dry_run else "Dropped"
    instances = counted(purged.dropped, "instance")
    say(f"{verb} {instances} that ended before {purged.cutoff:%Y-%m-%d %H:%M} UTC.")
