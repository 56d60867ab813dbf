"""What every command has: `--url`, an example in its help, and errors of one line."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import click

from etlmanage.cli.shared.output import printable
from etlmanage.control import ControlDb
from etlmanage.model.wording import did_you_mean
from etlmanage.secrets.masking import mask_own_message

URL_KEY = "etlmanage.url"
"""Where `--url` is kept in `Context.meta`, which is one dict for a group and its commands."""


class Failure(click.ClickException):
    """An error as one line with no secret in it."""

    def __init__(self, message: str, code: int = 1) -> None:
        lines = [line.strip() for line in mask_own_message(message).splitlines()]
        super().__init__(printable(" ".join(lines)))
        self.exit_code = code  # type: ignore[misc, unused-ignore]


def _url_option() -> click.Option:
    def keep_url(ctx: click.Context, _: click.Parameter, value: str | None) -> None:
        if value is not None:
            ctx.meta[URL_KEY] = value

    return click.Option(
        ["--url"],
        metavar="URL",
        expose_value=False,
        callback=keep_url,
        help="The control database. Default: ETLMANAGE_URL, else the nearest etlmanage.db.",
    )


class Command(click.Command):
    """A command that takes `--url`, and ends its help with an example."""

    def __init__(self, *args: Any, example: str, **options: Any) -> None:
        super().__init__(*args, **options)
        self.params.append(_url_option())
        self.example = example

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Example"):
            for line in self.example.splitlines():
                formatter.write(f"  {line}\n")


class Group(click.Group):
    """A group that takes `--url`, shows its help if given nothing, and suggests a near name."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.params.append(_url_option())

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args and not ctx.resilient_parsing:
            args = ["--help"]
        return super().parse_args(ctx, args)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in self.commands and not ctx.resilient_parsing:
            ctx.fail(f"There is no command {args[0]!r}.{did_you_mean(args[0], self.commands)}")
        return super().resolve_command(ctx, args)


def command(name: str, *, example: str) -> Callable[[Callable[..., Any]], click.Command]:
    """Declare a command, which takes `--url` and shows `example` in its help."""
    return click.command(name, cls=Command, example=example)


def given_url() -> str | None:
    """Return `--url`, from before or after the command's name."""
    return click.get_current_context().meta.get(URL_KEY)


def control() -> ControlDb:
    return ControlDb(given_url())


def launch(program: Sequence[str]) -> None:
    """Run what follows `--`, if anything does, and exit as it does."""
    if program:
        try:
            sys.exit(control().launch(program))
        except KeyboardInterrupt:
            sys.exit(130)
