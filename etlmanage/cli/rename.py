"""`etlmanage rename`."""

from __future__ import annotations

import click

from etlmanage.cli.shared import options
from etlmanage.cli.shared.commands import Group, command, control
from etlmanage.cli.shared.output import say


def _say_renamed() -> None:
    say("Renamed. Change the scripts, of its consumers too, before they run again.")


@command("job", example="etlmanage rename job load_orders orders")
@options.job(name="old")
@click.argument("new")
def rename_job(old: str, new: str) -> None:
    """Rename a job, with its steps and under all work items."""
    control().rename_job(old, new)
    _say_renamed()


@command("source", example="etlmanage rename source load_orders orders shop_orders")
@options.job()
@click.argument("old")
@click.argument("new")
def rename_source(job: str, old: str, new: str) -> None:
    """Rename a source of a job."""
    control().rename_source(job, old, new)
    _say_renamed()


@command("work-item", example='etlmanage rename work-item load_orders "" north')
@options.job()
@click.argument("old")
@click.argument("new")
def rename_work_item(job: str, old: str, new: str) -> None:
    """Rename a work item of a job. "" stands for none."""
    control().rename_work_item(job, old, new)
    _say_renamed()


rename = Group(
    "rename",
    commands=[rename_job, rename_source, rename_work_item],
    help="Rename a job, source or work item, and keep its ledger.",
)
