"""`etlmanage reconcile`."""

from __future__ import annotations

from dataclasses import asdict

import click

from etlmanage.cli.shared import options
from etlmanage.cli.shared.commands import Failure, command, control
from etlmanage.cli.shared.output import say
from etlmanage.model.masks import MASK


@command("reconcile", example="etlmanage reconcile load_orders --target postgresql://etl@dwh/dwh")
@options.job()
@click.option("--target", metavar="URL", required=True, help="The database that the job writes to.")
@options.work_item
def reconcile(job: str, target: str, work_item: str | None) -> None:
    """Bring the ledger in line with a target's receipts.

    For a LedgerMismatch, after the control database or the target was lost or restored.
    """
    if f":{MASK}@" in target:
        raise Failure(
            f"The --target URL has {MASK} for its password, as error messages show it. Put the "
            "real password in its place."
        )
    reconciled = control().reconcile(job, target, work_item=work_item)
    changes = [f"{count:,} {change}" for change, count in asdict(reconciled).items() if count]
    summary = ", ".join(changes) or "none changed"
    say(f"The ledger of {job} agrees with the target. Increments: {summary}.")
    if reconciled.reopened:
        say("The job's next run loads the reopened ones.")
