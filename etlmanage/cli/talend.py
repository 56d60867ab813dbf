"""`etlmanage import-talend`."""

from __future__ import annotations

import re
from typing import Any

import click

from etlmanage.cli import options
from etlmanage.cli.output import say
from etlmanage.cli.upkeep import say_if_talend_view_is_missing
from etlmanage.control.talend.command import HEADROOM, Handover
from etlmanage.model.records import job_label
from etlmanage.model.wording import counted


def _codes(ctx: click.Context, _: click.Parameter, given: tuple[str, ...]) -> list[int]:
    return [click.INT(code, _, ctx) for text in given for code in re.findall(r"[^\s,;]+", text)]


@options.command(
    "import-talend",
    example="etlmanage import-talend postgresql://etl@db/dwh --timezone Europe/Berlin",
)
@click.argument("talend_url")
@click.option("--timezone", required=True, metavar="ZONE", help="The zone of Talend's JVM.")
@click.option("--schema", metavar="NAME", help="Default: the connection's, else dwh_manage.")
@click.option(
    "--ok-codes",
    multiple=True,
    metavar="N,N",
    callback=_codes,
    help="Return codes besides 0 that meant success.",
)
@click.option(
    "--headroom",
    type=click.IntRange(0),
    default=HEADROOM,
    metavar="N",
    help=f"Ids left free for Talend. Default: {HEADROOM}.",
)
@click.option("--status-table", default="job_instance_status", metavar="NAME", help="If renamed.")
@click.option(
    "--counters-table", default="job_instance_counters", metavar="NAME", help="If renamed."
)
def command(talend_url: str, timezone: str, **settings: Any) -> None:
    """Copy the history of Talend's JobInstance tables.

    Ids are kept, Talend's tables are only read, and a second import picks up what is new.
    """
    control = options.control()
    done = control.import_talend(talend_url, timezone=timezone, **settings)
    say(
        f"Imported {counted(done.added, 'run')} and updated {done.updated:,}. New ids start at "
        f"{done.next_id}."
    )
    say_if_talend_view_is_missing(control.upgrade())
    for place, handover in enumerate(control.talend_handovers(timezone)):
        if not place:
            say("")
            say("Talend does not record whether a range's end was loaded. Look at each job's")
            say("filter, and pass the start= that fits to time_windows or offset_windows.")
        _show(handover)


def _show(found: Handover) -> None:
    name = job_label(found.job, found.work_item)
    say("")
    say(f"{name} last ended at {found.range_end} (instance {found.instance_id})", style="bold")
    if found.start_if_exclusive is None:
        say("  That is not one instant or whole number. Choose the start yourself.")
    else:
        say(f"  if rows at that value were not loaded (<):  start={found.start_if_exclusive!r}")
        say(f"  if they were (<=):                          start={found.start_if_inclusive!r}")
