"""`etlmanage completion`."""

from __future__ import annotations

import click
from click.shell_completion import get_completion_class

from etlmanage.cli.shared.commands import command


@command("completion", example='eval "$(etlmanage completion bash)"')
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
def completion(shell: str) -> None:
    """Print a script that completes commands and job names."""
    completion_class = get_completion_class(shell)
    assert completion_class
    main = click.get_current_context().find_root().command
    completer = completion_class(
        main, ctx_args={}, prog_name="etlmanage", complete_var="_ETLMANAGE_COMPLETE"
    )
    click.echo(completer.source())
