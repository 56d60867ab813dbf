"""`etlmanage list`."""

from __future__ import annotations

from typing import Any

import click

from etlmanage.cli.shared import columns, options, output
from etlmanage.cli.shared.commands import command, control
from etlmanage.ledger.schema import views
from etlmanage.model.records import InstanceStatus


@command("list", example="etlmanage list load_orders --status failed,dead --since 7d")
@options.job(required=False)
@options.work_item
@options.status(InstanceStatus)
@options.since
@click.option("--until", metavar="WHEN", help="Only those that started before this.")
@click.option(
    "--steps/--no-steps", default=None, help="List steps too. Default: unless JOB is given."
)
@options.limit
@options.formats()
def list_instances(form: str, limit: int | None, **query: Any) -> None:
    """List instances, newest first."""
    output.listing(
        form,
        control().instances(limit=output.fetch_limit(form, limit), **query),
        names=views.names(views.instances),
        columns=lambda rows: columns.for_instances(),
        empty="No instance matches.",
        cut=slice(limit or output.TABLE_ROWS),
    )
