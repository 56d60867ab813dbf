"""The phases of an attempt."""

from __future__ import annotations

from enum import Enum, auto


class Phase(Enum):
    HANDED_OUT = auto()  # claimed, and not yet entered
    OPEN = auto()
    IN_CHUNKS = auto()
    AFTER_CHUNKS = auto()  # a chunks() loop has ended, and no checkpoint has followed
    FAILED = auto()  # it may yet be skipped
    ENDED = auto()


INSIDE_BLOCK = (Phase.OPEN, Phase.IN_CHUNKS, Phase.AFTER_CHUNKS)
OVER = (Phase.FAILED, Phase.ENDED)
