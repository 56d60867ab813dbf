"""Reading MariaDB. Where its text for a value is not whole, a second column gives the rest."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from datetime import date, datetime, timedelta, timezone
from functools import partial
from typing import Any

import sqlalchemy as sa

from etlmanage.servers.inserts import each
from etlmanage.servers.mariadb import cursors, selected, types
from etlmanage.servers.mariadb.session import Session
from etlmanage.servers.reads import Reader
from etlmanage.values.exact import BitNumber, Bits, JsonText, shortest_single, without_zone
from etlmanage.values.rows import feeds
from etlmanage.values.rows.feeds import Columns
from etlmanage.values.temporal import intervals
from etlmanage.values.temporal.moments import EPOCH
from etlmanage.values.types import DOUBLE, SINGLE, UNKNOWN, ColumnType, Family

Load = Callable[[Any], Any]

_BY_CODE = {
    **dict.fromkeys(cursors.INTEGERS, ColumnType(family=Family.INTEGER)),
    cursors.DECIMAL: ColumnType(family=Family.DECIMAL),
    cursors.FLOAT: ColumnType(family=Family.FLOAT, precision=SINGLE),
    cursors.DOUBLE: ColumnType(family=Family.FLOAT, precision=DOUBLE),
    cursors.TIMESTAMP: ColumnType(family=Family.INSTANT),
    cursors.DATETIME: ColumnType(family=Family.TIMESTAMP),
    cursors.DATE: ColumnType(family=Family.DATE),
    cursors.TIME: ColumnType(family=Family.INTERVAL),
    cursors.BIT: ColumnType(family=Family.BITS),
    cursors.JSON: ColumnType(family=Family.JSON),
}
_SECOND_FORM: dict[int, Callable[[Any], Any]] = {
    cursors.FLOAT: lambda column: column.op("*")(sa.literal_column("1e0")),  # a DOUBLE
    cursors.TIMESTAMP: sa.func.unix_timestamp,
    # The bits of an expression, such as MAX(), may come as decimal digits.
    cursors.BIT: lambda column: column.op("|")(sa.literal_column("0")),
}


class MariaReader(Reader):
    def describe(self) -> None:
        known = self.types_in_table()
        no_rows = self.query.limit(sa.literal_column("0"))
        with self.connection.execute(no_rows) as result:
            self.names = list(result.keys())
            self._labels = [column[0] for column in result.cursor.description]
            self.codes = [column[1] for column in result.cursor.description]
            self._sizes = [column[3] for column in result.cursor.description]
        self.types = [
            known.get(name.lower()) or _BY_CODE.get(code, UNKNOWN)
            for name, code in zip(self.names, self.codes, strict=True)
        ]

    def types_in_table(self) -> dict[str, ColumnType]:
        if not isinstance(self.table, sa.TableClause):
            return {}
        columns = types.columns_of(self.connection, self.table)
        return {column.name.lower(): types.type_of(self.connection, column) for column in columns}

    def portions(self) -> Iterator[Columns]:
        return self.until_closed.enter_context(closing(self._portions()))

    def as_driver_gives(self, place: int) -> Load | None:
        family = self.types[place].family
        if family is Family.BITS and self.connection.dialect.driver == "mysqlconnector":
            return BitNumber.of
        return without_zone if family is Family.INSTANT else None

    def _portions(self) -> Generator[Columns, None, None]:
        session, width = Session(self.connection), len(self.names)
        # Nothing takes a column whose name is there twice, and that name may not be selected.
        twofold = [
            place
            for place, name in enumerate(self.names)
            if self.codes[place] in _SECOND_FORM and self.names.count(name) == 1
        ]
        query = self.query.add_columns(*map(self._second_form, twofold))
        loaders = [self._loader(place, session) for place in range(width)]
        with session.in_unicode(), cursors.streamed(self.connection, query) as rows:
            for fetched in feeds.portions(rows):
                pairs = zip(fetched[:width], loaders, strict=True)
                columns = [each(load, values) if load else values for values, load in pairs]
                for place, seconds in zip(twofold, fetched[width:], strict=True):
                    columns[place] = self._whole(place, columns[place], seconds)
                yield columns

    def _second_form(self, place: int) -> Any:
        column = selected.expression(self.query, self._labels, place)
        if isinstance(column, sa.Label):
            column = column.element
        untyped = sa.type_coerce(sa.Grouping(column), sa.types.NullType())
        return _SECOND_FORM[self.codes[place]](untyped).label(f"etlmanage_{place}")

    def _whole(self, place: int, shown: Sequence[Any], second: Sequence[Any]) -> list[Any]:
        if self.codes[place] == cursors.TIMESTAMP:
            return list(map(_instant, shown, second))
        if self.codes[place] == cursors.FLOAT:
            return each(shortest_single, second)
        length = self.types[place].length or self._sizes[place] or 1
        return each(lambda bits: Bits.of(bits, max(length, bits.bit_length())), second)

    def _loader(self, place: int, session: Session) -> Load | None:
        if self.codes[place] == cursors.CHAR and "PAD_CHAR_TO_FULL_LENGTH" in session.modes:
            return _without_padding
        own: dict[Family, Load] = {
            Family.DATE: partial(_dated, date.fromisoformat),
            Family.TIMESTAMP: partial(_dated, _datetime),
            Family.INSTANT: partial(_dated, _datetime),
            Family.INTERVAL: intervals.load,
            Family.JSON: JsonText,
        }
        return own.get(self.types[place].family)


def _dated(parse: Load, text: str) -> Any:
    """The zero date is no value. Any other day that does not exist stays text."""
    try:
        return parse(text)
    except ValueError:
        return text if text.strip("0-:. ") else None


def _datetime(text: str) -> datetime:
    # Python 3.10 reads only a fraction of three or six digits.
    return datetime.fromisoformat(text.ljust(26, "0") if "." in text else text)


def _instant(shown: datetime | None, unix_time: Any) -> datetime | None:
    """With the offset that the session shows it at."""
    if shown is None:
        return None
    in_utc = EPOCH + timedelta(seconds=int(unix_time), microseconds=shown.microsecond)
    return shown.replace(tzinfo=timezone(shown - in_utc))


def _without_padding(value: str | bytes) -> str | bytes:
    return value.rstrip(" ") if isinstance(value, str) else value
