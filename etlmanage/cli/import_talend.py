"""`etlmanage import-talend`."""

from __future__ import annotations

import re
from typing import Any

import click

from etlmanage.cli.db import say_if_talend_view_is_missing
from etlmanage.cli.shared.commands import command, control
from etlmanage.cli.shared.output import say
from etlmanage.control.talend.command import HEADROOM
from etlmanage.control.talend.handovers import Handover
from etlmanage.model.records import job_label
from etlmanage.model.wording import counted


def _parse_codes(ctx: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[int]:
    """Parse the values of `--ok-codes`, each of which may list several numbers."""
    words = re.findall(r"[^\s,;]+", " ".join(given))
    return [click.INT(word, option, ctx) for word in words]


@command(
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
    callback=_parse_codes,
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
def import_talend(talend_url: str, timezone: str, **settings: Any) -> None:
    """Copy the history of Talend's JobInstance tables.

    Ids are kept, Talend's tables are only read, and a second import picks up what is new.
    """
    control_db = control()
    imported = control_db.import_talend(talend_url, timezone=timezone, **settings)
    say(
        f"Imported {counted(imported.added, 'run')} and updated {imported.updated:,}. New ids "
        f"start at {imported.next_id}."
    )
    say_if_talend_view_is_missing(control_db.upgrade())
    for index, handover in enumerate(control_db.talend_handovers(timezone)):
        if index == 0:
            say()
            say("Talend does not record whether a range's end was loaded. Look at each job's")
            say("filter, and pass the start= that fits to time_windows or offset_windows.")
        _say_handover(handover)


def _say_handover(handover: Handover) -> None:
    job = job_label(handover.job, handover.work_item)
    say()
    say(f"{job} last ended at {handover.range_end} (instance {handover.instance_id})", style="bold")
    if handover.start_if_exclusive is None:
        say("  That is not one instant or whole number. Choose the start yourself.")
    else:
        say(f"  if rows at that value were not loaded (<):  start={handover.start_if_exclusive!r}")
        say(f"  if they were (<=):                          start={handover.start_if_inclusive!r}")
