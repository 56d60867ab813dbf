"""`etlmanage accept`."""

from __future__ import annotations

from typing import Any

import click

from etlmanage.cli.shared import columns, options
from etlmanage.cli.shared.commands import command, control
from etlmanage.cli.shared.output import say
from etlmanage.ledger.findings import Kind


@command("accept", example='etlmanage accept load_orders --reason "moved to the new server"')
@options.job(required=False)
@options.source
@options.work_item
@click.option(
    "--kind",
    type=click.Choice([str(kind) for kind in Kind]),
    metavar="KIND",
    help="Only the findings of this kind, such as volume.",
)
@click.option("--all", is_flag=True, help="The findings of every job.")
@options.required_reason
def accept(**request: Any) -> None:
    """Say that what a run has found is right.

    What it saw becomes the baseline, and a further change is a new finding.
    """
    for finding in control().accept(**request):
        say(f"Accepted {finding['kind']} of {columns.label(finding)}: {finding['message']}")
