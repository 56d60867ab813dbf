"""The one place where the values of a write are made to fit a table, or refused by name."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from datetime import tzinfo
from decimal import Decimal
from functools import cached_property
from typing import Any, Protocol

from etlmanage.errors import RowsRefused
from etlmanage.secrets.masking import mask
from etlmanage.values import shortcuts
from etlmanage.values.conversion import convert
from etlmanage.values.rules import ColumnRules, Unfit, WriteRules, Zone
from etlmanage.values.spelling import scalar_text
from etlmanage.values.temporal import zones
from etlmanage.values.types import ColumnType, Family, SourceColumns

_MOST_SHOWN = 60
"""The most characters of a value in a message."""


class Rows(Protocol):
    """What a Fitter needs of a `Batch`."""

    names: tuple[str, ...]
    source_columns: SourceColumns

    @property
    def columns(self) -> Sequence[Sequence[Any]]: ...


class Fitter:
    """Fits the values of one write to its table.

    `key` is the table's primary key. `zone` gives the zone of the target's session, if it has one.
    """

    def __init__(
        self,
        table: object,
        rules: WriteRules,
        key: Collection[str] = (),
        zone: Callable[[], Zone | None] = lambda: None,
    ) -> None:
        self._table = table
        self._rules = rules
        self._target_zone = zone
        self._keys = [[name.lower() for name in names] for names in (rules.key, key) if names]
        self.rows_before = 0
        """The number of rows in earlier batches, which the caller keeps up to date."""

    def fit(
        self,
        batch: Rows,
        place: int,
        name: str,
        to: ColumnType,
        *,
        check_every_value: bool = False,
        is_exact: bool = False,
    ) -> Sequence[Any]:
        """Convert the batch's column at `place` for the table's column `name`. Raises RowsRefused.

        Some values are left for the server to refuse. With `check_every_value`, none is.
        With `is_exact`, none is rounded.
        """
        values = batch.columns[place]
        if not check_every_value:
            ready = shortcuts.as_they_are(values, to)
            if ready is not None:
                return ready
        source_type = batch.source_columns.types.get(batch.names[place])
        rules = self._column_rules(name, source_type, is_exact=is_exact)
        fitted: list[Any] = []
        try:
            for value in values:
                fitted.append(convert(value, to, rules))
        except Unfit as unfit:
            row = len(fitted)
            why = f"{shown(values[row])} {unfit}"
            move = self.move_for(name, unfit.move)
            raise self.refusal(batch, row, name, why, move, sql=to.sql) from None
        return fitted

    def move_for(self, column: str, usual: str) -> str:
        """The next move after a value that the column's type cannot hold."""
        return self._rules.way_out(column) if self._rules.way_out else usual

    def refusal(
        self, batch: Rows, row: int, column: str, why: str, move: str, *, sql: str = ""
    ) -> RowsRefused:
        """The error for the row at that place in the batch.

        `column` is "" if none is to blame, and `sql` is its type.
        """
        with_type = f"{column} ({sql})" if sql else column
        column_of = f"column {with_type} of " if column else ""
        row_name = self._row_name(batch, row)
        return RowsRefused(mask(f"{self._table} cannot take {column_of}{row_name}: {why}. {move}"))

    def _column_rules(
        self, name: str, source_type: ColumnType | None, *, is_exact: bool
    ) -> ColumnRules:
        is_from_text = is_from_uuid = is_from_instant = False
        if source_type is not None:
            is_from_text = not source_type.parts and source_type.family is not Family.JSON
            is_from_uuid = source_type.family is Family.UUID
            is_from_instant = source_type.family is Family.INSTANT
        return ColumnRules(
            is_copy=self._rules.is_copy,
            is_key=any(name.lower() in key for key in self._keys),
            is_from_text=is_from_text,
            is_from_uuid=is_from_uuid,
            is_from_instant=is_from_instant,
            zone=lambda: self._zone,
            is_exact=is_exact or name in self._rules.undeclared,
        )

    def _row_name(self, batch: Rows, row: int) -> str:
        """Name a row by its number among the rows given, and by its key if it has one."""
        number = self.rows_before + row + 1
        places = {name.lower(): place for place, name in enumerate(batch.names)}
        for key in (*self._keys, batch.source_columns.key):
            if key and all(name in places for name in key):
                parts = (f"{name}={shown(batch.columns[places[name]][row])}" for name in key)
                return f"row {number} ({', '.join(parts)})"
        return f"row {number}"

    @cached_property
    def _zone(self) -> tzinfo:
        """The zone of `timezone=`, or else the one on which the source and the target agree."""
        if self._rules.timezone:
            return self._rules.timezone
        target_zone = self._target_zone()
        in_play = list(self._rules.zones())
        if target_zone:
            in_play.append(target_zone)
        return zones.agreed(in_play)


def shown(value: Any) -> str:
    """A value for a message. It is masked before it is cut, or a password's start could stay."""
    if isinstance(value, (str, bytes)):
        text = repr(value[:4096])
    elif isinstance(value, bool) or value is None:
        text = repr(value)
    elif isinstance(value, Decimal):
        text = str(value)
    else:
        try:
            text = scalar_text(value)
        except Unfit:
            text = "this value"
    text = mask(text)
    return text if len(text) <= _MOST_SHOWN else f"{text[:_MOST_SHOWN]}..."
