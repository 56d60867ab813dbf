"""`etlmanage skip`."""

from __future__ import annotations

from typing import Any

from etlmanage.cli.replays.increment_table import say_increments
from etlmanage.cli.shared import options
from etlmanage.cli.shared.commands import command, control
from etlmanage.model.wording import counted


@command("skip", example='etlmanage skip load_files --increment 4711 --reason "corrupt file"')
@options.select_increments
@options.required_reason
def skip(**request: Any) -> None:
    """Give up unfinished increments.

    What their checkpoints committed stays in the target.
    """
    skipped = control().skip(**request)
    say_increments(f"Skipped {counted(len(skipped), 'increment')}", skipped)
