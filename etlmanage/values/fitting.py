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
from etlmanage.values.rules import Leeway, Rules, Unfit, Zone
from etlmanage.values.spelling import scalar_text
from etlmanage.values.temporal import zones
from etlmanage.values.types import ColumnType, Family, Origin

_SHOWN = 60
"""The most characters of a value in a message."""


class Rows(Protocol):
    """What is needed of a batch."""

    names: tuple[str, ...]
    origin: Origin

    @property
    def columns(self) -> Sequence[Sequence[Any]]: ...


class Fitter:
    """One write's. `key` is the table's primary key, and `zone` that of its session, if any."""

    def __init__(
        self,
        table: object,
        rules: Rules,
        key: Collection[str] = (),
        zone: Callable[[], Zone | None] = lambda: None,
    ) -> None:
        self._table, self._rules, self._own_zone = table, rules, zone
        self._keys = [[name.lower() for name in names] for names in (rules.key, key) if names]
        self.rows_before = 0
        """Its caller counts the rows of earlier batches here."""

    def fit(
        self,
        batch: Rows,
        place: int,
        name: str,
        to: ColumnType,
        *,
        each: bool = False,
        is_exact: bool = False,
    ) -> Sequence[Any]:
        """That column of the batch, for the table's column `name`. Raises RowsRefused.

        Some values are left for the server to refuse. With `each`, none is.
        With `is_exact`, none is rounded.
        """
        values = batch.columns[place]
        if not each and (ready := shortcuts.as_they_are(values, to)) is not None:
            return ready
        origin = batch.origin.types.get(batch.names[place])
        leeway = Leeway(
            is_copy=self._rules.is_copy,
            is_key=any(name.lower() in key for key in self._keys),
            is_from_text=origin is not None
            and not origin.parts
            and origin.family is not Family.JSON,
            is_from_uuid=origin is not None and origin.family is Family.UUID,
            zone=lambda: self._zone,
            is_exact=is_exact,
        )
        fitted: list[Any] = []
        try:
            for value in values:
                fitted.append(convert(value, to, leeway))
        except Unfit as unfit:
            why = f"{_shown(values[len(fitted)])} {unfit}"
            column = f"{name} ({to.sql})" if to.sql else name
            raise self.refusal(batch, len(fitted), column, why, unfit.move) from None
        return fitted

    def refusal(self, batch: Rows, row: int, column: str, why: str, move: str) -> RowsRefused:
        """`row` is a place in the batch. `column` is empty if none is to blame."""
        what = f"column {column} of " if column else ""
        return RowsRefused(
            mask(f"{self._table} cannot take {what}{self._row_name(batch, row)}: {why}. {move}")
        )

    def _row_name(self, batch: Rows, row: int) -> str:
        """Its number among the rows given, with its key if it has one."""
        number = self.rows_before + row + 1
        places = {name.lower(): place for place, name in enumerate(batch.names)}
        for key in (*self._keys, batch.origin.key):
            if key and places.keys() >= set(key):
                parts = (f"{name}={_shown(batch.columns[places[name]][row])}" for name in key)
                return f"row {number} ({', '.join(parts)})"
        return f"row {number}"

    @cached_property
    def _zone(self) -> tzinfo:
        if self._rules.timezone:
            return self._rules.timezone
        own = self._own_zone()
        return zones.agreed([*self._rules.zones(), *([own] if own else [])])


def _shown(value: Any) -> str:
    """Masked before it is cut, or the start of a password could stay."""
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
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."
