"""The last lines of a run's log."""

from __future__ import annotations

import re
from collections import deque

from etlmanage.secrets.error_text import safe_text

LINES = 200
WIDTH = 500
# More is held than is stored, so that no cut splits a secret before it is masked.
_HELD_LINES = 300
HELD_WIDTH = 2000
_COLOURS = r"\x1b\[[0-9;?]*[a-zA-Z]"


class Tail:
    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=_HELD_LINES)
        self.is_new = False
        """Whether it has gained lines since `text` was called."""

    def add(self, text: str) -> None:
        lines = text.rstrip("\n").split("\n")[-_HELD_LINES:]
        self._lines.extend(_last_shown(line)[:HELD_WIDTH] for line in lines)
        self.is_new = True

    def text(self) -> str | None:
        """The lines, masked and fit to store. None if there are none."""
        self.is_new = False
        held = "\n".join(self._lines.copy())  # another thread may add to them
        if not held:
            return None
        # The limit leaves room for masks, since here the lines are cut one by one.
        masked = safe_text(re.sub(_COLOURS, "", held), limit=2 * len(held) + 100)
        return "\n".join(_shortened(line) for line in masked.split("\n")[-LINES:])


def _last_shown(line: str) -> str:
    """What a terminal would show in the end, of a line that a progress bar has rewritten."""
    return line.rstrip("\r").rpartition("\r")[2]


def _shortened(line: str) -> str:
    return line if len(line) <= WIDTH else f"{line[:WIDTH]} ..."
