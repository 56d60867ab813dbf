"""`etlmanage increments`."""

from __future__ import annotations

from typing import Any

from etlmanage.cli.shared import columns, options, output
from etlmanage.cli.shared.commands import command, control
from etlmanage.ledger.schema import views
from etlmanage.model.records import IncrementStatus


@command("increments", example="etlmanage increments load_orders --status failed")
@options.job()
@options.source
@options.work_item
@options.status(IncrementStatus)
@options.limit
@options.formats()
def increments(form: str, limit: int | None, **query: Any) -> None:
    """Show the ledger of a job and its steps.

    The oldest comes first, and a limit keeps the newest.
    """
    newest = slice(-(limit or output.TABLE_ROWS), None)
    output.listing(
        form,
        control().increments(limit=output.fetch_limit(form, limit), **query),
        names=views.names(views.increments),
        columns=columns.for_increments,
        empty="No increment matches.",
        cut=newest,
    )
