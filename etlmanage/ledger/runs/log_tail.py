"""The last lines of a run's log."""

from __future__ import annotations

import re
from collections import deque

from etlmanage.secrets.error_text import safe_text

LINES, WIDTH = 200, 500
# More is held than is kept, so that no cut splits a secret before it is masked.
_HELD_LINES, HELD_WIDTH = 300, 2000
_COLOURS = r"\x1b\[[0-9;?]*[a-zA-Z]"


class Tail:
    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=_HELD_LINES)
        self.is_new = False
        """Whether it has gained lines since `text` was called."""

    def add(self, text: str) -> None:
        lines = text.rstrip("\n").split("\n")[-_HELD_LINES:]
        # Of a progress bar, what a terminal would show last.
        self._lines.extend(one.rstrip("\r").rpartition("\r")[2][:HELD_WIDTH] for one in lines)
        self.is_new = True

    def text(self) -> str | None:
        """Masked, and fit to store."""
        self.is_new = False
        if not (held := "\n".join(self._lines.copy())):
            return None
        lines = safe_text(re.sub(_COLOURS, "", held), 2 * len(held) + 100).split("\n")[-LINES:]
        return "\n".join(one if len(one) <= WIDTH else f"{one[:WIDTH]} ..." for one in lines)
