"""`etlmanage reconcile`."""

from __future__ import annotations

from dataclasses import asdict

import click

from etlmanage.cli.shared import options
from etlmanage.cli.shared.commands import Failure, command, control
from etlmanage.cli.shared.output import say
from etlmanage.model.masks import MASK


@command(
    "reconcile",
    example="etlmanage reconcile load_orders --target postgresql://etl@dwh/dwh\n"
    "etlmanage reconcile --all --target postgresql://etl@dwh/dwh",
)
@options.job(required=False)
@click.option("--target", metavar="URL", required=True, help="The database that the job writes to.")
@options.work_item
@click.option("--all", "every_job", is_flag=True, help="Every job that has receipts there.")
def reconcile(job: str | None, target: str, work_item: str | None, every_job: bool) -> None:
    """Bring the ledger in line with a target's receipts.

    For a LedgerMismatch, after the control database or the target was lost or restored.
    """
    if job is None and not every_job:
        raise click.UsageError("Name a job, or pass --all for every job that has receipts there.")
    if every_job and (job, work_item) != (None, None):
        raise click.UsageError("--all takes every job and work item. Leave it out to name one.")
    if f":{MASK}@" in target:
        raise Failure(
            f"The --target URL has {MASK} for its password, as error messages show it. Put the "
            "real password in its place."
        )
    if job is None:
        by_job = control().reconcile_all(target)
    else:
        by_job = {job: control().reconcile(job, target, work_item=work_item)}
    for name, reconciled in by_job.items():
        changes = [f"{count:,} {change}" for change, count in asdict(reconciled).items() if count]
        summary = ", ".join(changes) or "none changed"
        say(f"The ledger of {name} agrees with the target. Increments: {summary}.")
        if reconciled.reopened:
            say("The job's next run loads the reopened ones.")
