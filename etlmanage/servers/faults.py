"""What a driver's error means, in terms that are the same for every server."""

from __future__ import annotations

from enum import Enum, auto


class Constraint(Enum):
    """The kinds of constraint that compare a row with other rows."""

    UNIQUE = auto()
    FOREIGN_KEY = auto()


class Fault(Enum):
    """What a driver's error means for the caller."""

    LOCKED = auto()  # waited too long for a lock
    CONFLICT = auto()  # lost a deadlock or a race; trying again will do
    OUTAGE = auto()  # the server is away, or its disk is full
    NO_LOGIN = auto()  # the server has no such user or database, or wants another password
    NO_RIGHT = auto()
    NO_TABLE = auto()
    ABORTED = auto()  # an earlier error has failed the whole transaction
    CONSTRAINT = auto()
    POOL = auto()  # the user's engine had no connection to spare
    OTHER = auto()
