"""`etlmanage run`."""

from __future__ import annotations

import sys
from typing import Any

import click

from etlmanage.cli.shared import options
from etlmanage.cli.shared.commands import Failure, command, control


def _parse_params(ctx: click.Context, _: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    params = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not name or not equals or name in params:
            raise click.BadParameter("Write each as NAME=VALUE, and each name once.")
        params[name] = value
    return params


@command("run", example="etlmanage run backup --expect-every 25h -- pg_dump -f shop.sql shop")
@click.argument("name")
@click.argument("program", nargs=-1, required=True, metavar="-- COMMAND")
@options.work_item
@click.option(
    "--param",
    "params",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parse_params,
    help="Which piece of work this is. Repeatable.",
)
@click.option("--version", metavar="TEXT", help="Default: the working directory's git commit.")
@click.option("--external-id", metavar="TEXT", help="A scheduler's id for the run.")
@click.option("--wait", metavar="DURATION", default="0", help="Queue behind a live instance.")
@click.option("--concurrent", is_flag=True, help="Run beside other instances of the job.")
@click.option(
    "--expect-every", metavar="DURATION", help="Let check report the job if it succeeds less often."
)
def run(name: str, program: tuple[str, ...], **settings: Any) -> None:
    """Run any program as an instance of the job NAME.

    Exits as the program does, with 128 + n if signal n ended it, and with 127 if it is missing.
    SIGTERM, Ctrl-C and etlmanage stop are passed on to it and all that it started, and give 143 or
    130 once those have ended. If etlmanage is killed, so are they.
    """
    from etlmanage.runtime.process.program import CannotStart

    try:
        sys.exit(control().run(name, program, **settings))
    except CannotStart as error:
        raise Failure(str(error), code=error.code) from None
