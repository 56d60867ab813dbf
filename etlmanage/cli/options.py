"""What the commands share: `--url`, examples in the help, common options, and errors."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import click

from etlmanage.cli.output import FORMATS, printable
from etlmanage.control import ControlDb
from etlmanage.errors import EtlManageError
from etlmanage.model.limits import MAX_INTEGER
from etlmanage.model.wording import nearest
from etlmanage.secrets.masking import mask

Function = TypeVar("Function", bound=Callable[..., Any])
Decorator = Callable[[Function], Function]

_URL = "etlmanage.url"


class Failure(click.ClickException):
    """An error as one line with no secret in it."""

    def __init__(self, message: str, code: int = 1) -> None:
        super().__init__(printable(" ".join(map(str.strip, mask(message).splitlines()))))
        self.exit_code = code  # type: ignore[misc, unused-ignore]


def _url_option() -> click.Option:
    def keep(ctx: click.Context, _: click.Parameter, value: str | None) -> None:
        if value is not None:
            ctx.meta[_URL] = value  # one dict for the group and its commands

    return click.Option(
        ["--url"],
        metavar="URL",
        expose_value=False,
        callback=keep,
        help="The control database. Default: ETLMANAGE_URL, else the nearest etlmanage.db.",
    )


class Command(click.Command):
    def __init__(self, *args: Any, example: str, **options: Any) -> None:
        super().__init__(*args, **options)
        self.params.append(_url_option())
        self.example = example

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Example"):
            formatter.write("".join(f"  {line}\n" for line in self.example.splitlines()))


class Group(click.Group):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.params.append(_url_option())

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args if args or ctx.resilient_parsing else ["--help"])

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in self.commands and not ctx.resilient_parsing:
            ctx.fail(f"There is no command {args[0]!r}.{nearest(args[0], self.commands)}")
        return super().resolve_command(ctx, args)


def command(
    name: str, *, example: str, **settings: Any
) -> Callable[[Callable[..., Any]], click.Command]:
    """Declare a command, which takes `--url` and shows `example` in its help."""
    return click.command(name, cls=Command, example=example, **settings)


def url() -> str | None:
    """`--url`, from before or after the command's name."""
    return click.get_current_context().meta.get(_URL)


def control() -> ControlDb:
    return ControlDb(url())


def _complete_job(ctx: click.Context, _: click.Parameter, begun: str) -> list[str]:
    with suppress(EtlManageError):
        return [
            name for name in ControlDb(ctx.meta.get(_URL)).job_names() if name.startswith(begun)
        ]
    return []


def job(*, required: bool = True, name: str = "job") -> Decorator[Any]:
    return click.argument(name, required=required, shell_complete=_complete_job)


def formats(*more: str) -> Decorator[Any]:
    return click.option(
        "--format",
        "form",
        type=click.Choice([*FORMATS, *more], case_sensitive=False),
        default="table",
        help="Default: table.",
    )


def together(*decorators: Decorator[Any]) -> Decorator[Any]:
    def apply(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _check_program(ctx: click.Context, _: click.Parameter, words: tuple[str, ...]) -> Any:
    """Before anything is changed, so that a mistyped name leaves nothing half done."""
    if words and not ctx.resilient_parsing:
        from etlmanage.runtime.process import program

        program.require(words)
    return words


instance_id = click.argument("id", type=int)
work_item = click.option("--work-item", metavar="X", help="The job's work item.")
source = click.option("--source", metavar="NAME", help="The job's source.")
reason = click.option("--reason", metavar="TEXT", help="Why, for the record.")
needed_reason = click.option("--reason", metavar="TEXT", required=True, help="Why, for the record.")
stretch = together(
    click.option("--from", "start", metavar="X", help="Each window that overlaps X up to Y."),
    click.option("--to", "end", metavar="Y", help="Exclusive. Times are in the source's zone."),
)
dry_run = click.option("--dry-run", is_flag=True, help="Show what it would do, and change nothing.")
then_run = click.argument("program", nargs=-1, metavar="[-- COMMAND]", callback=_check_program)
limit = click.option(
    "--limit",
    type=click.IntRange(1, MAX_INTEGER - 1),
    metavar="N",
    help="Only N rows. Default: all, but a table is cut short.",
)
since = click.option(
    "--since", metavar="WHEN", help="A time (UTC unless it has an offset), or how long ago: 2d."
)
