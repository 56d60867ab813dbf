"""What one `write()` may do to a value, and how a value is refused."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from datetime import tzinfo

from etlmanage.model.frozen import frozen

ADVICE_TO_CONVERT = (
    "Give the column a type that holds it, or convert the value in the query or the script."
)
"""The usual next move after a refusal."""


class Unfit(Exception):
    """A column cannot hold a value.

    `why` follows the value in the message, as in "has a fraction". `move` says what to do.
    """

    def __init__(self, why: str, move: str = ADVICE_TO_CONVERT) -> None:
        super().__init__(why)
        self.move = move


@frozen
class Zone:
    """A time zone in play for a write: that of a session, or of the windows."""

    owner: str
    """Whose zone it is, for a message."""
    name: str
    rules: tzinfo | None
    """None if nothing on this machine has its offsets."""


@frozen
class WriteRules:
    """The rules of one call of `write()` or `delete_missing()`."""

    is_copy: bool = False
    """Whether the rows are a source table's own, which are never rounded."""
    key: Sequence[str] = ()
    """The table's key in `keys=`."""
    timezone: tzinfo | None = None
    zones: Callable[[], list[Zone]] = list
    """Gives the zones of the source's side. Called only if a time gains or loses its zone."""
    undeclared: Collection[str] = ()
    """The columns whose precision etlmanage has chosen, so that not even a float is rounded."""
    way_out: Callable[[str], str] | None = None
    """Given the name of a refused column, returns the next move in place of the usual one."""


@frozen
class ColumnRules:
    """What follows from the rules for one column."""

    is_copy: bool
    is_key: bool
    is_from_text: bool
    """Whether the values come from a source's column that is no JSON to its server."""
    zone: Callable[[], tzinfo]
    """Gives the zone of the times that have none. Raises Unfit if that is not known."""
    is_from_uuid: bool = False
    """Whether they come from a column of UUIDs, which a driver may give as text."""
    is_from_instant: bool = False
    """Whether they come from a column of instants, which are text beyond Python's years."""
    is_exact: bool = False
    """Whether nobody has declared the column's precision, so that nothing is rounded to it."""

    def check_rounding(
        self, precision: str, *, is_float: bool = False, remedy: str = "Give the column more digits"
    ) -> None:
        """Raise Unfit unless a fraction may be rounded to `precision`, such as "2 places"."""
        move = f"{remedy}, or round the value in the query or the script."
        if self.is_exact:
            raise Unfit(f"would be rounded to {precision}, which nobody has asked for", move)
        if self.is_key:
            raise Unfit(f"would be rounded to {precision}, and a key is never rounded", move)
        if self.is_copy and not is_float:
            raise Unfit(f"would be rounded to {precision}, and a plain copy never rounds", move)
